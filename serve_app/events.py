"""What becomes of a row: the events that an engine reports, and the result that they add up to."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, Self

from serve_app.errors import RequestError
from serve_app.messages import Activation, ToolCall


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    special: bool = False
    logprob: float | None = None
    alternatives: Sequence["Token"] = ()
    fragment: bytes | None = None
    """Its bytes, if they are not whole characters."""


@dataclass(frozen=True)
class Start:
    """What is known of a row once it is accepted. It travels with the first token."""

    model: str
    prompt_tokens: int
    seed: int | None
    echo: str = ""
    """The prompt, if the reply is to begin with it."""
    prompt_details: Sequence[Token] = ()
    version: str = ""
    """A hash of the content of `model`."""
    is_aliased: bool = False
    prompt_ids: Sequence[int] = ()
    """If the request asks for token ids."""
    cached_tokens: int = 0
    """Those of the prompt that the prefix cache had."""
    is_encoder_decoder: bool = False
    load_s: float = 0
    prompt_s: float = 0
    """For a trace: how long it waited for its adapter, and how long its prompt ran."""


@dataclass(frozen=True)
class Pooled:
    """The answer of a row that does not generate, and so its only event."""

    row_id: str
    start: Start


@dataclass(frozen=True)
class Embedded(Pooled):
    vector: bytes
    """In float32."""
    similarity: str
    """How the model's vectors are compared: cosine, dot, euclidean or manhattan."""

    @property
    def values(self) -> list[float]:
        return array("f", self.vector).tolist()


@dataclass(frozen=True)
class Tagged(Pooled):
    entities: Sequence[Mapping[str, Any]]
    """As transformers' token-classification pipeline gives them."""


@dataclass(frozen=True)
class Extracted(Pooled):
    answers: Sequence[Mapping[str, Any]]
    """The best first, each with `answer`, `score`, `start` and `end`."""


@dataclass(frozen=True)
class Classification(Pooled):
    labels: Sequence[str]
    logits: Sequence[float]
    activation: Activation
    """What turns the logits into scores."""

    @property
    def label(self) -> str:
        return self.labels[self.logits.index(max(self.logits))]


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True, kw_only=True)
class SpeechSegment:
    """Its fields are OpenAI's. Times are in seconds, but `seek` is its window's, in hundredths."""

    seek: int
    start: float
    end: float
    text: str
    tokens: Sequence[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Transcript:
    language: str
    """Its name in English."""
    duration: float
    segments: Sequence[SpeechSegment] = ()
    words: Sequence[Word] = ()


FinishReason = Literal["length", "eos_token", "stop_sequence"]


@dataclass  # a frozen one takes five times as long to make
class Update:
    """One generated token. A row's `text` pieces join to its whole answer."""

    row_id: str
    token: Token
    text: str
    start: Start | None = None
    finish: FinishReason | None = None
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    is_reasoning: bool = False
    stop: str | None = None
    """The stop string that ended the row."""
    score: float | None = None
    """With the last token of a beam, what the search ranked it by."""
    transcript: Transcript | None = None
    """With the last token, if the prompt is speech."""
    has_next: bool = False
    """Whether another answer of the same row follows this one, as the next best beam does."""


@dataclass(frozen=True)
class Failure:
    """The end of one row, as a value, so that it cannot take the others with it."""

    row_id: str
    error: RequestError
    start: Start | None = None
    """Set if the row had reached its adapter."""


@dataclass(frozen=True)
class Notice:
    """News of a row that is no part of its answer."""

    row_id: str


class Compiled(Notice):
    """A row's grammar is ready, so it is not what brings its replica down, if anything does."""


@dataclass(frozen=True)
class Held(Notice):
    """A hook is to see the answer first. What it has used so far counts, however it ends."""

    start: Start | None
    """With the first of them."""
    tokens: int


Output = Update | Pooled
Event = Output | Failure | Compiled | Held


def is_last(event: Event) -> bool:
    if isinstance(event, Update):
        return event.finish is not None and not event.has_next
    return not isinstance(event, Notice)


@dataclass
class Result:
    """A row's output so far."""

    start: Start
    updates: list[Update] = field(default_factory=list)
    pooled: Pooled | None = None

    @classmethod
    def of(cls, outputs: Sequence[Output]) -> Self:
        first = outputs[0]
        if isinstance(first, Pooled):
            return cls(first.start, pooled=first)
        if first.start is None:
            raise ValueError("a result must begin with its row's first update")
        return cls(first.start, [each for each in outputs if isinstance(each, Update)])

    @classmethod
    def of_rows(cls, rows: Iterable[Sequence[Output]]) -> list[Self]:
        """One for each answer. A row has several if it was asked for several beams."""
        answers: list[list[Output]] = []
        for output in chain.from_iterable(rows):
            if output.start:
                answers.append([])
            answers[-1].append(output)
        return list(map(cls.of, answers))

    @property
    def classification(self) -> Classification | None:
        return self.pooled if isinstance(self.pooled, Classification) else None

    @property
    def text(self) -> str:
        return "".join(update.text for update in self.updates)

    @property
    def finish(self) -> FinishReason | None:
        return self.updates[-1].finish if self.updates else None
