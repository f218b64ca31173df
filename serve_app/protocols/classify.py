"""Classifiers: vLLM's `/classify`, TEI's `/predict`, and the scores that their clients expect."""

import math
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired, cast

from pydantic import Field
from typing_extensions import TypedDict

from serve_app.errors import RequestError
from serve_app.events import Classification, Result, Tagged
from serve_app.messages import Chat, Options, Pair, Prompt, RowSpec, Task
from serve_app.protocols.chats import Messages, check_template_arguments
from serve_app.protocols.dialect import Exchange
from serve_app.protocols.limits import check_prompts
from serve_app.protocols.openai_shapes import Prompts, Usage, as_prompts
from serve_app.protocols.parameters import Pooling
from serve_app.protocols.payload import Some, Text, aliases
from serve_app.settings import Settings


class Scoring(Pooling):
    raw_scores: bool | None = None
    """Give the logits, as a reward model's score usually is."""
    use_activation: bool | None = aliases("use_activation", "activation")
    """False does the same."""

    def options(self, **added: Any) -> Options:
        is_raw = self.raw_scores or self.use_activation is False
        return super().options(function_to_apply="none" if is_raw else None, **added)


class ClassifyRequest(Scoring):
    input: Prompts | None = None
    """Text, token ids, or a list of either."""
    messages: Messages | None = None
    """A chat to judge, in place of `input`."""
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class Classified(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int
    labels: list[str]
    """The name of each of `probs`."""


class Entity(TypedDict):
    entity_group: NotRequired[str]
    entity: NotRequired[str]
    """In place of `entity_group` if the strategy is `none`, and then with the token's `index`."""
    index: NotRequired[int]
    score: float
    word: str
    start: int | None
    end: int | None


class TaggedText(TypedDict):
    index: int
    entities: list[Entity]


class Listing(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: Usage


class ClassifyReply(Listing):
    data: list[Classified | TaggedText]


class LabelScore(TypedDict):
    label: str
    score: float


class ClassifyExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = ClassifyRequest.parse(payload, settings)
        prompts: list[Prompt]
        if body.messages and body.input is None:
            messages = [message.plain() for message in body.messages]
            arguments = body.chat_template_kwargs or {}
            check_template_arguments(arguments)
            prompts = [Chat(messages, bool(body.add_generation_prompt), False, arguments)]
        elif body.input is not None and not body.messages:
            prompts = as_prompts(body.input)
        else:
            raise RequestError("Give either input or messages.", field="input")
        self.requests = rows_for(prompts, body, "classify", "input", settings)

    def reply(self, results: Sequence[Result]) -> ClassifyReply:
        data = [self._item(index, result) for index, result in enumerate(results)]
        return {**listing("classify", results), "data": data}

    def _item(self, index: int, result: Result) -> Classified | TaggedText:
        found = result.classification
        if found is None:
            return TaggedText(index=index, entities=entities_of(result))
        return Classified(
            index=index,
            label=found.label,
            probs=scores(found),
            num_classes=len(found.labels),
            labels=list(found.labels),
        )


_OneOrTwo = Annotated[list[Text], Field(min_length=1, max_length=2)]


class PredictRequest(Scoring):
    inputs: Text | _OneOrTwo | Some[_OneOrTwo]
    """A text, a list of two that is one pair, or for a batch a list of such lists."""


class PredictExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = PredictRequest.parse(payload, settings)
        inputs: Any = [body.inputs] if isinstance(body.inputs, str) else body.inputs
        self._is_batch = isinstance(inputs[0], list)
        items = inputs if self._is_batch else [inputs]
        prompts = [Pair(*texts) if len(texts) == 2 else texts[0] for texts in items]
        self.requests = rows_for(prompts, body, "classify", "inputs", settings)

    def reply(self, results: Sequence[Result]) -> object:
        answers = [
            ranked_labels(each.classification) if each.classification else entities_of(each)
            for each in results
        ]
        return answers if self._is_batch else answers[0]


def rows_for(
    prompts: Sequence[Prompt], body: Pooling, task: Task, field: str, settings: Settings
) -> list[RowSpec]:
    check_prompts(prompts, field, settings, settings.limits.texts)
    options = body.options()
    return [body.row(prompt, options, task=task) for prompt in prompts]


def listing(id_prefix: str, results: Sequence[Result]) -> Listing:
    return Listing(
        id=f"{id_prefix}-{uuid.uuid4().hex}",
        object="list",
        created=int(time.time()),
        model=results[0].start.model,
        usage=usage_of(results),
    )


def usage_of(results: Sequence[Result]) -> Usage:
    tokens = sum(result.start.prompt_tokens for result in results)
    return Usage(prompt_tokens=tokens, completion_tokens=0, total_tokens=tokens)


def entities_of(result: Result) -> list[Entity]:
    entities = result.pooled.entities if isinstance(result.pooled, Tagged) else ()
    return cast(list[Entity], list(entities))


def ranked_labels(found: Classification, top_k: int | None = None) -> list[LabelScore]:
    pairs = sorted(zip(found.labels, scores(found), strict=True), key=lambda pair: -pair[1])
    count = top_k if top_k and top_k > 0 else None
    return [LabelScore(label=label, score=score) for label, score in pairs[:count]]


def scores(found: Classification) -> list[float]:
    match found.activation:
        case "sigmoid":
            return [1 / (1 + math.exp(min(-logit, 700))) for logit in found.logits]
        case "softmax":
            highest = max(found.logits)
            powers = [math.exp(logit - highest) for logit in found.logits]
            total = sum(powers)
            return [power / total for power in powers]
    return list(found.logits)
