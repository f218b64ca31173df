"""Classifiers: vLLM's `POST /classify`, and the scores that Hugging Face's clients expect."""

import math
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from serve_app.errors import RequestError
from serve_app.messages import Activation, Chat, Classification, Prompt, Result, RowSpec, Update
from serve_app.protocols.openai_shapes import Prompts, Usage, as_prompts
from serve_app.protocols.parameters import Addressed
from serve_app.protocols.payload import Messages, check_row_count
from serve_app.settings import Settings


class ClassifyRequest(Addressed):
    input: Prompts | None = None
    """Text, token ids, or a list of either."""
    messages: Messages | None = None
    """A chat to judge, in place of `input`."""
    add_generation_prompt: bool | None = None
    use_activation: bool | None = None
    """False gives the logits, as a reward model's score usually is."""


class Classified(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int
    labels: list[str]
    """The name of each of `probs`."""


class ClassifyReply(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Classified]
    usage: Usage


class LabelScore(TypedDict):
    label: str
    score: float


class ClassifyExchange:
    stream = False

    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = ClassifyRequest.parse(payload)
        prompts: list[Prompt]
        if body.messages and body.input is None:
            messages = [message.plain() for message in body.messages]
            prompts = [Chat(messages, bool(body.add_generation_prompt))]
        elif body.input is not None and not body.messages:
            prompts = as_prompts(body.input)
        else:
            raise RequestError("Give either input or messages.", field="input")
        check_row_count(len(prompts), "input", settings)
        options = body.options()
        self.requests = [
            RowSpec(prompt, options, body.adapter_name, task="classify", caller=body.caller)
            for prompt in prompts
        ]
        self._activation: Activation | None = "none" if body.use_activation is False else None

    def reply(self, results: Sequence[Result]) -> ClassifyReply:
        tokens = sum(result.start.prompt_tokens for result in results)
        data = [
            Classified(
                index=index,
                label=found.label,
                probs=_scores(found, self._activation),
                num_classes=len(found.labels),
                labels=list(found.labels),
            )
            for index, found in enumerate(result.classification for result in results)
            if found
        ]
        return ClassifyReply(
            id=f"classify-{uuid.uuid4().hex}",
            object="list",
            created=int(time.time()),
            model=results[0].start.model,
            data=data,
            usage=Usage(prompt_tokens=tokens, completion_tokens=0, total_tokens=tokens),
        )

    def events(self, index: int, update: Update) -> Iterator[object]:
        return iter(())

    def closing_events(self) -> Iterator[object]:
        return iter(())


def ranked_labels(
    found: Classification, activation: Activation | None, top_k: int | None
) -> list[LabelScore]:
    pairs = sorted(zip(found.labels, _scores(found, activation), strict=True), key=lambda p: -p[1])
    count = top_k if top_k and top_k > 0 else None
    return [LabelScore(label=label, score=score) for label, score in pairs[:count]]


def _scores(found: Classification, activation: Activation | None) -> list[float]:
    match activation or found.activation:
        case "sigmoid":
            return [1 / (1 + math.exp(min(-logit, 700))) for logit in found.logits]
        case "softmax":
            highest = max(found.logits)
            powers = [math.exp(logit - highest) for logit in found.logits]
            total = sum(powers)
            return [power / total for power in powers]
    return list(found.logits)
