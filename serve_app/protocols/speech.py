"""Speech to text: OpenAI's two audio routes, and Hugging Face's shape on `POST /`."""

import base64
import html
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, Any, ClassVar, Literal, NotRequired, cast

from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from serve_app import constraints as c
from serve_app.errors import RequestError
from serve_app.events import Result, SpeechSegment, Transcript, Update
from serve_app.files import audio
from serve_app.known_keys import Harmless, always, when
from serve_app.messages import Audio
from serve_app.protocols.dialect import Exchange
from serve_app.protocols.parameters import Sampling
from serve_app.protocols.payload import aliases, flattened
from serve_app.settings import Settings

_SIGNATURE_CHARACTERS = 64  # no word of a text is as long
_Several = BeforeValidator(c.as_list)
_File = Annotated[bytes, Field(strict=True)]


class _SpeechParameters(Sampling):
    language: Annotated[str, Field(max_length=40)] | None = None
    """A code of ISO 639-1. Unset, it is the adapter's default, or is detected."""
    prompt: str | None = None
    """Text to take as said before, such as names in their right spelling."""


class TranscriptionRequest(_SpeechParameters):
    harmless: ClassVar[Harmless] = when(["auto"], "chunking_strategy")

    file: _File
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"  # type: ignore[assignment]
    timestamp_granularities: Annotated[list[Literal["segment", "word"]], _Several] = Field([])
    include: Annotated[list[Literal["logprobs"]], _Several] = Field([])
    stream: bool = False


class TranscriptionReply(TypedDict):
    text: str
    usage: NotRequired[dict[str, Any]]
    logprobs: NotRequired[list[dict[str, Any]]]
    task: NotRequired[str]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[dict[str, Any]]]
    words: NotRequired[list[dict[str, Any]]]


class TranscriptionExchange(Exchange):
    def __init__(
        self, payload: Mapping[str, Any], settings: Settings, translates: bool = False
    ) -> None:
        body = self._body = TranscriptionRequest.parse(payload, settings)
        audio.check_size(body.file, settings.limits)
        form = body.response_format
        if body.timestamp_granularities and form != "verbose_json":
            message = "timestamp_granularities: it needs the response_format verbose_json."
            raise RequestError(message, field="timestamp_granularities")
        if (body.stream or body.include) and form not in ("json", "text"):
            field = "stream" if body.stream else "include"
            raise RequestError(f"{field}: it needs the response_format json.", field=field)
        timestamps = None
        if form not in ("json", "text"):
            timestamps = "word" if "word" in body.timestamp_granularities else "segment"
        options = body.model_copy(update={"response_format": None}).options(
            speech_task="translate" if translates else None,
            timestamps=timestamps,
            top_logprobs=0 if body.include else None,
        )
        self.requests = [body.row(Audio(body.file, body.prompt or ""), options, task="transcribe")]
        self.stream = body.stream
        self.replies_in_text = form in ("text", "srt", "vtt")
        self._translates = translates
        self._said = ""

    def reply(self, results: Sequence[Result]) -> TranscriptionReply | str:
        [result] = results
        transcript = _transcript(result.updates[-1])
        text = result.text.strip()
        form = self._body.response_format
        if form == "text":
            return f"{text}\n"
        if form in ("srt", "vtt"):
            return _subtitles(transcript.segments, is_vtt=form == "vtt")
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
        reply = TranscriptionReply(text=text, usage=usage)
        if self._body.include:
            reply["logprobs"] = _logprobs(result.updates)
        if form == "verbose_json":
            reply["task"] = "translate" if self._translates else "transcribe"
            reply["language"] = "english" if self._translates else transcript.language
            reply["duration"] = transcript.duration
            reply["segments"] = [{"id": n, **asdict(s)} for n, s in enumerate(transcript.segments)]
        if "word" in self._body.timestamp_granularities:
            reply["words"] = [
                asdict(each) | {"word": each.word.strip()} for each in transcript.words
            ]
        return reply

    def events(self, index: int, update: Update) -> Iterator[object]:
        delta = update.text if self._said else update.text.lstrip()
        self._said += delta
        scored = {"logprobs": _logprobs([update])} if self._body.include else {}
        if delta:
            yield {"type": "transcript.text.delta", "delta": delta, **scored}
        if update.finish:
            yield {"type": "transcript.text.done", "text": self._said.rstrip()}


class RecognitionRequest(_SpeechParameters):
    harmless: ClassVar[Harmless] = always("options batch_size") | when([30], "chunk_length_s")

    inputs: _File
    return_timestamps: bool | Literal["word"] | None = None
    speech_task: Literal["transcribe", "translate"] | None = aliases("task")
    stream: Literal[False] = False


class RecognitionExchange(Exchange):
    """`inputs` holds a file's bytes, or in JSON their base64."""

    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        given = flattened(payload)
        if isinstance(given["inputs"], str):
            try:
                given["inputs"] = base64.b64decode(given["inputs"])
            except ValueError:
                raise RequestError(
                    "inputs: the audio's base64 is damaged.", field="inputs"
                ) from None
        body = RecognitionRequest.parse(given, settings)
        audio.check_size(body.inputs, settings.limits)
        self._timestamps = "segment" if body.return_timestamps is True else body.return_timestamps
        options = body.options(timestamps=self._timestamps)
        speech = Audio(body.inputs, body.prompt or "")
        self.requests = [body.row(speech, options, task="transcribe")]

    def reply(self, results: Sequence[Result]) -> dict[str, Any]:
        [result] = results
        transcript = _transcript(result.updates[-1])
        if self._timestamps == "word":
            pieces = [(each.word, each.start, each.end) for each in transcript.words]
        elif self._timestamps:
            pieces = [(each.text, each.start, each.end) for each in transcript.segments]
        else:
            return {"text": result.text}
        chunks = [{"text": text, "timestamp": [start, end]} for text, start, end in pieces]
        return {"text": result.text, "chunks": chunks}


def holds_audio(inputs: object) -> bool:
    if not isinstance(inputs, str):
        return isinstance(inputs, bytes)
    try:
        opening = base64.b64decode(inputs[:_SIGNATURE_CHARACTERS], validate=True)
        return len(opening) == _SIGNATURE_CHARACTERS * 3 // 4 and audio.is_audio(opening)
    except ValueError:
        return False


def _transcript(last: Update) -> Transcript:
    return cast(Transcript, last.transcript)


def _logprobs(updates: Sequence[Update]) -> list[dict[str, Any]]:
    tokens = (update.token for update in updates if not update.token.special)
    return [
        {
            "token": each.text,
            "logprob": each.logprob,
            "bytes": list(each.fragment or each.text.encode()),
        }
        for each in tokens
    ]


def _subtitles(segments: Sequence[SpeechSegment], is_vtt: bool) -> str:
    """A cue's text stays text: a blank line or an arrow in it would begin another cue."""
    cues = ["WEBVTT\n"] if is_vtt else []
    for number, segment in enumerate(segments, 1):
        times = " --> ".join(_clock(time, is_vtt) for time in (segment.start, segment.end))
        text = " ".join(segment.text.split()).replace("-->", "->")
        cues.append(
            f"{times}\n{html.escape(text, False)}\n" if is_vtt else f"{number}\n{times}\n{text}\n"
        )
    return "\n".join(cues) + "\n"


def _clock(seconds: float, is_vtt: bool) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    mark = "." if is_vtt else ","
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
