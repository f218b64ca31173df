"""Score models of speech on held-out recordings, by their word error rates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from serve_app.errors import RequestError, SettingsError, listed
from serve_app.events import Result
from serve_app.messages import Audio, Options, RowSpec
from serve_app.offline.bulk import complete_in_order
from serve_app.offline.columns import AUDIO_KEYS, NOTES, TRANSCRIPT_KEYS
from serve_app.offline.data_files import Record
from serve_app.offline.evaluation import Mean
from serve_app.runtime.host import ModelHost
from serve_app.settings import Settings

_plain = BasicTextNormalizer()  # lower case, without punctuation


@dataclass(frozen=True)
class Recording:
    record: Record
    path: object
    words: str
    language: str | None


@dataclass(frozen=True)
class WordScore:
    name: str
    word_error_rate: float
    words: int
    is_best: bool
    margin: float | None
    """Half the 95% interval of its difference from the best."""


def has_audio(record: Record) -> bool:
    return any(record.parse().get(key) for key in AUDIO_KEYS)


def read_recording(record: Record, settings: Settings) -> Recording:
    values = record.parse()
    path = next((values[key] for key in AUDIO_KEYS if values.get(key)), None)
    words = next((values[key] for key in TRANSCRIPT_KEYS if key in values), None)
    if path is None or not isinstance(words, str | int):
        raise RequestError("A row needs `audio`, the path of a file, and `text`, its words.")
    unknown = values.keys() - {*AUDIO_KEYS, *TRANSCRIPT_KEYS, *NOTES, "duration"}
    if unknown and not settings.ignores_unknown_keys:
        raise RequestError(f"{listed(unknown)} would not be used. Add `--set unknown_keys=ignore`.")
    record.read_audio(path, settings.limits)  # so that a missing file is found before any work
    return Recording(record, path, str(words), values.get("language"))


def word_error_rates(
    host: ModelHost,
    settings: Settings,
    models: dict[str, str | None],
    recordings: Sequence[Recording],
    track: Callable[[Iterable[Any]], Iterable[Any]],
) -> list[WordScore]:
    """`models` gives each name's adapter. `track` sees one item for each model and recording."""
    try:
        from jiwer import process_words
    except ImportError:
        raise SettingsError("Scoring speech needs `peft-serve[audio]`.") from None

    def row(recording: Recording, adapter: str | None) -> RowSpec:
        speech = Audio(recording.record.read_audio(recording.path, settings.limits))
        return RowSpec(speech, Options(language=recording.language), adapter, task="transcribe")

    rates = {name: Mean() for name in models}
    jobs = (((name, each), [row(each, models[name])]) for name in models for each in recordings)
    results: list[Result] | RequestError
    batch_rows = settings.batching.max_running_rows
    for (name, recording), results in track(complete_in_order(host, jobs, batch_rows)):
        if isinstance(results, RequestError):
            raise RequestError(f"{recording.record.place.capitalize()}, on {name}: {results}")
        counts = process_words(_plain(recording.words).strip(), _plain(results[0].text).strip())
        missed = counts.substitutions + counts.deletions
        rates[name].add(missed + counts.insertions, missed + counts.hits)
    if not all(sum(rate.counts) for rate in rates.values()):
        raise RequestError("No recording has a word to score.")
    best = min(rates.values(), key=lambda rate: rate.value)
    return [
        WordScore(name, rate.value, sum(rate.counts), rate is best, rate.margin(best))
        for name, rate in rates.items()
    ]
