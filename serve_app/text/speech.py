"""Whisper's special tokens: the prompt that they make up, and the segments that they mark."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import LogitsProcessor, WhisperTimeStampLogitsProcessor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from serve_app.errors import RequestError, did_you_mean
from serve_app.text.config import TextConfig

SECONDS_PER_STEP = 0.02
"""Between two timestamps, and between two of the encoder's states."""
_SMOOTHING = 7  # frames


@dataclass(frozen=True)
class TimedTokens:
    start: float
    end: float | None
    """None if no timestamp closes it."""
    tokens: list[int]


class SpeechTokens:
    def __init__(self, config: TextConfig, language: str | None, task: str | None) -> None:
        """Those two are the request's."""
        self._saved = saved = config.generation_config
        self._tokenizer = config.vocabulary.tokenizer
        added = config.vocabulary.added_ids
        self.start = config.decoder_start or 0
        self._no_timestamps: int = added["<|notimestamps|>"]
        self.no_speech = added.get("<|nospeech|>", added.get("<|nocaptions|>"))
        self._previous = added.get("<|startofprev|>")
        self._end = min(config.eos_ids)
        self._tasks = {task: added.get(f"<|{task}|>") for task in ("transcribe", "translate")}
        self.languages: Mapping[str, int] = {}
        """By their codes. It is empty for a model of English alone."""
        if saved.get("is_multilingual") is not False:
            marks = {code: f"<|{code}|>" for code in LANGUAGES}
            self.languages = {code: added[mark] for code, mark in marks.items() if mark in added}
        language = language or saved.get("language")
        task = task or saved.get("task")
        # As in transformers, naming either one sets the older `forced_decoder_ids` aside.
        forced = [] if language or task else [id for _, id in saved.get("forced_decoder_ids") or ()]
        forced_language = next((code for code, id in self.languages.items() if id in forced), None)
        forced_task = next((name for name, id in self._tasks.items() if id in forced), None)
        self.language = self._code_of(language or forced_language)
        """None if it is to be detected."""
        self.task: str | None = task or ("transcribe" if language else forced_task)
        """With none, transformers leaves its token out."""
        if task and (task not in self._tasks or (task == "translate" and not self.languages)):
            raise RequestError(f"task: this model cannot {task[:40]}.", field="task")
        self.is_timed_by_default = bool(saved.get("return_timestamps"))

    def _code_of(self, named: str | None) -> str | None:
        if named is None:
            return None if self.languages else "en"
        plain = str(named).strip("<|>").lower()
        code: str = TO_LANGUAGE_CODE.get(plain, plain.replace("_", "-").partition("-")[0])
        known = self.languages or ["en"]
        if code not in known:
            message = f"language: this model has no {plain[:40]!r}.{did_you_mean(code, known)}"
            raise RequestError(f"{message} Give a code of ISO 639-1, such as en.", field="language")
        return code

    def opening(self, language: str, with_timestamps: bool) -> list[int]:
        tokens = [self.start]
        if self.languages:
            tokens.append(self.languages[language])
        if self.languages and self.task:
            tokens.append(self._tasks[self.task] or 0)
        return tokens if with_timestamps else [*tokens, self._no_timestamps]

    def earlier(self, text: str, most_tokens: int) -> list[int]:
        """What goes before the opening. A long text keeps its end."""
        if not text.strip() or self._previous is None:
            return []
        end = " " + text.strip()[-20 * most_tokens :]
        ids = self._tokenizer.encode(end, add_special_tokens=False, split_special_tokens=True)
        return [self._previous, *filter(self.is_text, ids[-most_tokens:])]

    def timestamp_rules(self, opening_length: int) -> LogitsProcessor:
        config: Any = SimpleNamespace(
            no_timestamps_token_id=self._no_timestamps,
            eos_token_id=self._end,
            max_initial_timestamp_index=self._saved.get("max_initial_timestamp_index"),
        )
        return WhisperTimeStampLogitsProcessor(config, opening_length)

    def is_text(self, token: int) -> bool:
        return token < self._end

    def seconds(self, token: int) -> float | None:
        """None unless it is a timestamp."""
        steps = token - self._no_timestamps - 1
        return steps * SECONDS_PER_STEP if steps >= 0 else None

    def segments(self, answer: Sequence[int]) -> Iterator[TimedTokens]:
        """A model that has lost its timestamps gives one, which is not closed."""
        start = 0.0
        tokens: list[int] = []
        for token in answer:
            time = self.seconds(token)
            if time is not None:
                if tokens:
                    yield TimedTokens(start, time, tokens)
                start = time
                tokens = []
            elif self.is_text(token):
                tokens.append(token)
        if tokens:
            yield TimedTokens(start, None, tokens)

    def last_pair(self, answer: Sequence[int]) -> tuple[int, float] | None:
        """Where the last two timestamps in a row end, and the first one's time."""
        for end in range(len(answer), 1, -1):
            first, second = map(self.seconds, answer[end - 2 : end])
            if first is not None and second is not None:
                return end, first
        return None

    def is_closed(self, answer: Sequence[int]) -> bool:
        """A single timestamp at its end says that no more is spoken."""
        tokens = [token for token in answer if token != self._end][-2:]
        return [self.seconds(token) is not None for token in tokens] == [False, True]


def language_name(code: str) -> str:
    return str(LANGUAGES[code])


def token_times(weights: Tensor) -> list[float]:
    """When each token begins, from cross-attention's [tokens, heads, frames].

    It is the cheapest path through the frames that never goes back: dynamic time warping.
    """
    spread, mean = torch.std_mean(weights, dim=0, correction=0)
    standard = (weights - mean) / spread.clamp(min=1e-9)
    if standard.shape[-1] > _SMOOTHING // 2:
        padded = pad(standard, (_SMOOTHING // 2, _SMOOTHING // 2), mode="reflect")
        standard = padded.unfold(-1, _SMOOTHING, 1).median(-1).values
    costs = -standard.mean(1).double().numpy()

    # For each token and frame, the frame at which the best path to there entered that token.
    frames = np.arange(costs.shape[1])
    totals = costs[0].cumsum()
    entries = []
    for line in costs[1:]:
        shifted = np.concatenate([[np.inf], totals[:-1]])
        sums = line.cumsum()
        entering = np.minimum(totals, shifted) - (sums - line)
        least = np.minimum.accumulate(entering)
        entered = np.maximum.accumulate(np.where(entering == least, frames, 0))
        entries.append((entered, shifted < totals))
        totals = least + sums
    frame = frames[-1]
    starts = []
    for entered, is_diagonal in reversed(entries):
        starts.append(entered[frame])
        frame = starts[-1] - is_diagonal[starts[-1]]
    return [float(start) * SECONDS_PER_STEP for start in [0, *reversed(starts)]]
