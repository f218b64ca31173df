"""Answer the rows of a data file, and tell whether earlier answers came from the same model."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from serve_app.errors import Fault, RequestError
from serve_app.events import Result
from serve_app.files.preflight import read_chat_template
from serve_app.messages import Blend, RowSpec, plain_adapter_name
from serve_app.offline.batch_output import OutputRow, input_hash, short_hash
from serve_app.offline.bulk import complete_in_order
from serve_app.offline.columns import AUDIO_KEYS, NOTES, TRANSCRIPT_KEYS, Columns
from serve_app.offline.data_files import Record
from serve_app.protocols.dialect import Exchange
from serve_app.protocols.exchanges import open_exchange
from serve_app.protocols.native import NativeExchange
from serve_app.protocols.parameters import Addressed
from serve_app.protocols.payload import flattened
from serve_app.protocols.speech import RecognitionExchange
from serve_app.runtime.catalog.row_adapters import blend_version
from serve_app.runtime.host import ModelHost
from serve_app.settings import Settings
from serve_app.settings.text import TextSettings

_CHANGE_ANSWERS = {*TextSettings.model_fields, "dtype", "quantization", "max_total_tokens"}
_PROMPT_KEYS = ("inputs", "messages", "prompt", "text")
_ANSWERS = "answer completion expected label output reference response target".split()
_PARAMETER = "parameters."
_NEVER_DATA = """max_new_tokens max_tokens min_new_tokens do_sample top_k top_p
    repetition_penalty""".split()
"""Parameters that no column of data is named like, unlike `temperature` or `stop`."""
BATCH_COLUMNS = Columns(
    prompts=(*_PROMPT_KEYS, *AUDIO_KEYS),
    others=(
        "id",
        "custom_id",
        "adapter_id",
        "adapter",
        "model",
        "language",
        *_NEVER_DATA,
        _PARAMETER,
    ),
    harmless={*NOTES, *_ANSWERS, *TRANSCRIPT_KEYS} - {"text"},
    advice=f" If it is a parameter, put `{_PARAMETER}` before its name.",
)


@dataclass(frozen=True)
class Origin:
    """What an earlier answer says that it came from."""

    asked: str | None
    """The adapter that its input names."""
    version: str
    base_version: str | None
    settings_hash: str | None
    blend: Blend = ()


def origin_of(row: OutputRow, record: Record) -> Origin:
    """The input is read by hand, since today's checks may refuse one that was once answered."""
    payload = json.loads(record.text) | _payload(record)
    body = payload.get("body")
    named = flattened(body if isinstance(body, dict) else {}) | flattened(payload)
    asked = named.get("adapter_id") or named.get("adapter") or named.get("model")
    blend: Blend = ()
    if named.get("adapters"):
        addressed = Addressed.model_validate({"adapters": named["adapters"]})
        asked = addressed.adapter_name
        blend = addressed.blend
    return Origin(asked, row["version"], row.get("base_version"), row.get("settings_hash"), blend)


def has_other_audio(row: OutputRow, record: Record, settings: Settings) -> bool:
    """Whether its recording has changed since it was answered. One that is gone has not."""
    if "audio_hash" not in row:
        return False
    try:
        content = _with_its_audio(_payload(record), record, settings)["inputs"]
    except RequestError:
        return False
    return bool(short_hash(content) != row["audio_hash"])


class BatchAnswers:
    def __init__(self, host: ModelHost, settings: Settings) -> None:
        self._host = host
        self._settings = settings
        self._base_version = host.model.base.version
        self._settings_hash = _settings_hash(settings)
        self._generates = host.info().task == "generate"

    def difference(self, origin: Origin) -> str | None:
        """Why such an answer would not be given now. Format 1 recorded only the version."""
        if origin.base_version not in (None, self._base_version):
            return "Its answers are from another base model"
        if origin.settings_hash not in (None, self._settings_hash):
            return "Its answers were made with other settings"
        versions = list(self._versions(origin.asked))
        if origin.blend:
            sides = ([(v, weight) for v in self._versions(name)] for name, weight in origin.blend)
            versions = list(map(blend_version, product(*sides)))
        if origin.settings_hash is None:  # nor did that cover subfolders
            versions = [version.partition("-")[0] for version in versions]
        if origin.version not in versions:
            now = " or ".join(versions) or "none"
            return f"It has answers of version {origin.version}, where this run has {now}"
        return None

    def answer(self, records: Iterable[Record]) -> Iterator[OutputRow]:
        jobs = map(self._job, records)
        batch_rows = self._settings.batching.max_running_rows
        for (row, exchange), results in complete_in_order(self._host, jobs, batch_rows):
            if isinstance(results, RequestError):
                if results.fault is Fault.UNAVAILABLE and self._host.failure():
                    raise results  # every later row would fail too
                yield row | {"error": results.message}
            elif exchange:
                yield row | self._answer(exchange, results)

    def _versions(self, asked: str | None) -> Iterator[str]:
        catalog = self._host.catalog
        name = plain_adapter_name(asked)
        versions = map(catalog.content_version, catalog.names.aliases.get(name, [name]))
        return filter(None, versions)

    def _job(
        self, record: Record
    ) -> tuple[tuple[OutputRow, Exchange | None], list[RowSpec] | RequestError]:
        row: OutputRow = {"line": record.number, "input_hash": input_hash(record)}
        try:
            payload = _payload(record)
            row |= {key: payload.pop(key) for key in ("id", "custom_id") if key in payload}
            payload = _with_its_audio(payload, record, self._settings)
            if isinstance(payload.get("inputs"), bytes):
                row["audio_hash"] = short_hash(payload["inputs"])
            exchange = self._exchange(payload)
        except RequestError as error:
            return (row, None), error
        return (row, exchange), exchange.requests

    def _exchange(self, payload: dict[str, Any]) -> Exchange:
        if "inputs" not in payload and isinstance(payload.get("body"), dict):  # OpenAI's batch file
            body = payload["body"] | {"stream": None}
            return open_exchange(str(payload.get("url")), body, self._settings)
        notes = {*BATCH_COLUMNS.harmless}
        if isinstance(payload.get("inputs"), bytes):
            notes.remove("language")
        payload = {key: each for key, each in payload.items() if key not in notes}
        for key in _PROMPT_KEYS:
            if "inputs" not in payload and key in payload:
                payload["inputs"] = payload.pop(key)
                _check_question(payload["inputs"], key, self._generates)
        payload.pop("stream", None)
        return open_exchange("/", payload, self._settings)

    def _answer(self, exchange: Exchange, results: list[Result]) -> OutputRow:
        origin = {
            "adapter": results[0].start.model,
            "version": results[0].start.version,
            "base_version": self._base_version,
            "settings_hash": self._settings_hash,
        }
        if isinstance(exchange, RecognitionExchange):
            return origin | exchange.reply(results)
        if not isinstance(exchange, NativeExchange):
            return origin | {"response": {"status_code": 200, "body": exchange.reply(results)}}
        answers = [_native_answer(exchange, result) for result in results]
        return origin | (answers[0] if len(answers) == 1 else {"outputs": answers})


def _payload(record: Record) -> dict[str, Any]:
    """A table's column such as `parameters.temperature` becomes that parameter."""
    return {key.removeprefix(_PARAMETER): value for key, value in record.parse().items()}


def _with_its_audio(payload: dict[str, Any], record: Record, settings: Settings) -> dict[str, Any]:
    """Beside a recording, a text is the right answer and no prompt."""
    key = next((key for key in AUDIO_KEYS if key in payload), None)
    if key is None:
        return payload
    rest = {name: each for name, each in payload.items() if name not in (key, *TRANSCRIPT_KEYS)}
    return rest | {"inputs": record.read_audio(payload[key], settings.limits)}


def _native_answer(exchange: NativeExchange, result: Result) -> OutputRow:
    if result.pooled:
        return dict([exchange.pooled(result)])
    return {**exchange.generated(result), "finish_reason": result.finish}


def _check_question(given: object, key: str, generates: bool) -> None:
    if key == "messages" and not isinstance(given, list):
        raise RequestError("messages: this should be a list of messages, in JSON.")
    last = given[-1] if isinstance(given, list) and given else None
    if generates and isinstance(last, dict) and last.get("role") == "assistant":
        raise RequestError(
            f"{key}: this chat has its answer already. Remove that, or give the chat as `inputs` "
            "to have it continued."
        )


def _settings_hash(settings: Settings) -> str:
    """Of the values that differ from their defaults, so that a new setting leaves it as it is."""
    values = settings.model_dump(mode="json", include=_CHANGE_ANSWERS, exclude_defaults=True)
    if settings.chat_template:
        values["chat_template"] = read_chat_template(settings.chat_template)
    if settings.tokenizer:
        values["tokenizer"] = Path(settings.tokenizer).name
    if settings.hooks:
        values["hooks"] = Path(settings.hooks).expanduser().read_bytes().hex()
    if settings.original_base:
        values["original_base"] = Path(settings.original_base).name
    return short_hash(json.dumps(values, sort_keys=True).encode())
