"""Turn a recording into rows, one for each window, and their tokens into one transcript."""

import itertools
import statistics
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, WhisperFeatureExtractor

from serve_app.base.load import explaining_errors
from serve_app.engine.process import on_a_passing_thread
from serve_app.engine.tasks.row import Row
from serve_app.engine.tasks.speech import Align, Aligned, Listen
from serve_app.errors import LoadError, RequestError
from serve_app.events import Event, Output, SpeechSegment, Start, Transcript, Update, Word
from serve_app.files import audio
from serve_app.files.audio import SAMPLE_RATE, Samples
from serve_app.files.versions import PROCESSOR_FILES
from serve_app.messages import Audio, Options, RowSpec
from serve_app.private.transformers import whisper_words
from serve_app.runtime.generating import Generation
from serve_app.runtime.loaded import LoadedAdapter, new_row
from serve_app.runtime.parts import Parts, part_id
from serve_app.settings.server import Limits
from serve_app.text.prompts import EncodedPrompt
from serve_app.text.speech import SECONDS_PER_STEP, SpeechTokens, language_name, token_times

_FALLBACK = Options(max_new_tokens=2**31, skip_special_tokens=True)  # which is cut to the context
_LEAST_REST_S = 0.5
_FULL_SCALE = 2**15


class Ear:
    """From samples to what a base's encoder reads."""

    def __init__(self, folder: Path, config: PreTrainedConfig) -> None:
        self._extractor = WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        if any((folder / name).is_file() for name in PROCESSOR_FILES):
            with explaining_errors(folder):
                self._extractor = WhisperFeatureExtractor.from_pretrained(folder)
        if self._extractor.sampling_rate != SAMPLE_RATE:
            raise LoadError(f"The model in {folder} hears at another rate than {SAMPLE_RATE} Hz.")
        self.places: int = config.max_source_positions
        self.window_samples = round(self.places * SECONDS_PER_STEP * SAMPLE_RATE)

    def features(self, samples: Samples) -> Tensor:
        waveform = samples.astype(np.float32) / _FULL_SCALE
        options = {"sampling_rate": SAMPLE_RATE, "max_length": self.window_samples}
        return torch.from_numpy(self._extractor(waveform, **options).input_features[0])


@dataclass(eq=False)
class _Window:
    samples: slice
    features: Tensor
    updates: list[Update] = field(default_factory=list)
    sent: int = 0
    no_speech: float = 0
    words: list[Word] = field(default_factory=list)
    is_done: bool = False

    @property
    def start_s(self) -> float:
        return float(self.samples.start / SAMPLE_RATE)

    @property
    def length_s(self) -> float:
        return float((self.samples.stop - self.samples.start) / SAMPLE_RATE)

    @property
    def answer(self) -> list[int]:
        return [update.token.id for update in self.updates]


class Transcription(Parts):
    """Its windows share the batch, and their text is sent in order."""

    def __init__(
        self,
        spec: RowSpec,
        loaded: LoadedAdapter,
        ear: Ear,
        generation: Generation,
        limits: Limits,
    ) -> None:
        speech = spec.prompt
        if not isinstance(speech, Audio):
            raise RequestError(f"inputs: this model takes {audio.FORMATS} files.", field="inputs")
        asked = spec.options
        if (asked.num_return_sequences or 1) > 1:
            message = "num_return_sequences: a recording gets one transcript."
            raise RequestError(message, field="num_return_sequences")
        if asked.timestamps and asked.top_logprobs is None:  # segments report their mean
            asked = replace(asked, top_logprobs=0)
        self._spec = replace(spec, options=asked, fallback=_FALLBACK)
        self._loaded = loaded
        self._ear = ear
        self._generation = generation
        self._options = generation.options(self._spec, loaded, taken=1)
        self._tokens = SpeechTokens(loaded.text_config, self._options.language, asked.speech_task)
        self._language = self._tokens.language
        self._is_timed = bool(asked.timestamps)
        if asked.timestamps is None:
            self._is_timed = self._tokens.is_timed_by_default
        self._earlier = self._tokens.earlier(speech.earlier_text, loaded.context_length // 2 - 1)
        self._numbers = itertools.count()
        self._by_row: dict[str, _Window] = {}
        self._samples = audio.decode(speech.content, limits)
        cuts = audio.windows(self._samples, ear.window_samples)
        self._windows = on_a_passing_thread(list, map(self._window, cuts))
        self.rows = list(map(self._row, self._windows))
        self._unsent = 0  # the first window that has not been sent whole

    def take(self, output: Output) -> Sequence[Event | Row]:
        window = self._by_row[output.row_id]
        rows: list[Row] = []
        if isinstance(output, Aligned):
            window.words = list(self._words(window, output.weights))
            window.is_done = True
        elif isinstance(output, Update):
            window.updates.append(output)
            if output.finish:
                rows = [*self._rest_of(window), *self._alignment_of(window)]
        return [*self._in_order(), *rows]

    def _window(self, samples: slice) -> _Window:
        return _Window(samples, self._ear.features(self._samples[samples]))

    def _row(self, window: _Window) -> Row:
        task = Listen(partial(self._after_listening, window), self._options.num_beams or 1)
        row = self._part(window, task, [self._tokens.start])
        if self._language and not self._options.timestamps:  # so there is nothing to listen for
            self._begin_the_text(row, self._language)
        return row

    def _part(self, window: _Window, task: Listen | Align, opening: list[int]) -> Row:
        loaded = self._loaded
        seed = self._options.seed if self._options.do_sample else None
        places = [0] * self._ear.places
        tokens = len(places) * len(self._windows)
        start = Start(loaded.name, tokens, seed, version=loaded.version, is_encoder_decoder=True)
        row = new_row(self._spec, loaded, places, task, start)
        row.id = part_id(row.id, next(self._numbers))
        row.features = window.features
        row.opening = opening
        self._by_row[row.id] = window
        return row

    def _after_listening(self, window: _Window, row: Row, logprobs: Tensor) -> None:
        """The first window decides the language for all."""
        tokens = self._tokens
        if tokens.no_speech is not None:
            window.no_speech = float(logprobs[tokens.no_speech].exp())
        if self._language is None:
            likeliest = logprobs[list(tokens.languages.values())].argmax()
            self._language = list(tokens.languages)[likeliest]
        self._begin_the_text(row, self._language)

    def _begin_the_text(self, row: Row, language: str) -> None:
        opening = self._earlier + self._tokens.opening(language, self._is_timed)
        options = self._generation.options(self._spec, self._loaded, len(opening))
        options = replace(options, seed=self._options.seed)
        rules = [self._tokens.timestamp_rules(len(opening))] if self._is_timed else []
        prompt = EncodedPrompt(opening, text="", is_chat=True)
        row.task = self._generation.task(self._spec, self._loaded, prompt, options, opening, rules)
        row.opening = opening

    def _rest_of(self, window: _Window) -> Iterator[Row]:
        """With timestamps, Whisper may stop early and expect another window from there."""
        end, stopped_s = self._tokens.last_pair(window.answer) or (0, 0)
        has_a_rest = 0 < stopped_s < window.length_s - _LEAST_REST_S
        if has_a_rest and not self._tokens.is_closed(window.answer):
            del window.updates[end:]  # an unfinished segment, which the next window hears again
            cut = window.samples.start + round(stopped_s * SAMPLE_RATE)
            rest = self._window(slice(cut, window.samples.stop))
            window.samples = slice(window.samples.start, cut)
            self._windows.insert(self._windows.index(window) + 1, rest)
            yield self._row(rest)

    def _alignment_of(self, window: _Window) -> Iterator[Row]:
        text = self._text_tokens(window)
        if self._options.timestamps == "word" and text:
            opening = self._tokens.opening(self._language or "en", False)
            yield self._part(window, Align(len(text) + 1), opening + text)
        else:
            window.is_done = True

    def _text_tokens(self, window: _Window) -> list[int]:
        return list(filter(self._tokens.is_text, window.answer))

    def _words(self, window: _Window, weights: Tensor) -> Iterator[Word]:
        frames = max(1, round(window.length_s / SECONDS_PER_STEP))
        times = [round(window.start_s + time, 2) for time in token_times(weights[..., :frames])]
        tokenizer = self._loaded.text_config.vocabulary.tokenizer
        spoken = "en" if self._tokens.task == "translate" else self._language or "en"
        for word, places in whisper_words(
            tokenizer, self._text_tokens(window), language_name(spoken)
        ):
            yield Word(word, times[places[0]], times[places[-1] + 1])

    def _in_order(self) -> Iterator[Update]:
        """A window's last token waits until it is known whether anything follows."""
        for window in self._windows[self._unsent :]:
            for update in window.updates[window.sent : self._settled(window)]:
                if update.finish and not window.is_done:
                    return
                is_first = not (self._unsent or window.sent)
                sent = replace(
                    update, row_id=self._spec.id, start=update.start if is_first else None
                )
                window.sent += 1
                if update.finish and window is self._windows[-1]:
                    yield replace(sent, transcript=self._transcript())
                else:
                    yield replace(sent, finish=None)
            if not window.is_done:
                return
            self._unsent += 1

    def _settled(self, window: _Window) -> int | None:
        """What follows a pair of timestamps may yet be dropped."""
        pair = None if window.is_done else self._tokens.last_pair(window.answer)
        return pair[0] if pair else None

    def _transcript(self) -> Transcript:
        timed = self._windows if self._options.timestamps else []
        return Transcript(
            language=language_name(self._language or "en"),
            duration=len(self._samples) / SAMPLE_RATE,
            segments=[segment for window in timed for segment in self._segments(window)],
            words=[word for window in timed for word in window.words],
        )

    def _segments(self, window: _Window) -> Iterator[SpeechSegment]:
        decode = self._loaded.text_config.vocabulary.decode
        said = decode(self._text_tokens(window)).encode()
        for each in self._tokens.segments(window.answer):
            times = (each.start, window.length_s if each.end is None else each.end)
            start, end = (round(window.start_s + min(time, window.length_s), 2) for time in times)
            yield SpeechSegment(
                seek=round(100 * window.start_s),
                start=start,
                end=end,
                text=decode(each.tokens),
                tokens=each.tokens,
                temperature=(self._options.temperature or 1) if self._options.do_sample else 0,
                avg_logprob=statistics.fmean(
                    update.token.logprob or 0 for update in window.updates
                ),
                compression_ratio=len(said) / len(zlib.compress(said)),
                no_speech_prob=window.no_speech,
            )
