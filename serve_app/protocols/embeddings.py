"""Vectors: OpenAI's `/v1/embeddings`, TEI's `/embed`, and Hugging Face's sentence similarity."""

import base64
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field
from typing_extensions import TypedDict

from serve_app.messages import Embedded, Result
from serve_app.protocols.classify import rows_for, usage_of
from serve_app.protocols.dialect import Exchange
from serve_app.protocols.openai_shapes import Prompts, Usage, as_prompts
from serve_app.protocols.parameters import Pooling
from serve_app.protocols.payload import Payload, Text, flattened
from serve_app.settings import Settings

_Body = TypeVar("_Body", bound=Pooling)


class EmbeddingsRequest(Pooling):
    input: Prompts
    """Text, token ids, or a list of either."""
    encoding_format: Literal["float", "base64"] | None = None


class Vector(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingsReply(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Vector]
    usage: Usage


def _normalizing(body: _Body) -> _Body:
    """OpenAI's and TEI's clients count on vectors of length 1."""
    return body.model_copy(update={"normalize": body.normalize is not False})


class EmbeddingsExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = _normalizing(EmbeddingsRequest.parse(payload, settings))
        self.requests = rows_for(as_prompts(body.input), body, "embed", "input", settings)
        self._in_base64 = body.encoding_format == "base64"

    def reply(self, results: Sequence[Result]) -> EmbeddingsReply:
        data = []
        for index, found in enumerate(map(embedded, results)):
            vector = base64.b64encode(found.vector).decode() if self._in_base64 else found.values
            data.append(Vector(object="embedding", index=index, embedding=vector))
        model = results[0].start.model
        return EmbeddingsReply(object="list", model=model, data=data, usage=usage_of(results))


class EmbedRequest(Pooling):
    inputs: Prompts


class EmbedExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = _normalizing(EmbedRequest.parse(payload, settings))
        self.requests = rows_for(as_prompts(body.inputs), body, "embed", "inputs", settings)

    def reply(self, results: Sequence[Result]) -> list[list[float]]:
        return [embedded(result).values for result in results]


class _Sentences(Payload):
    source_sentence: Text
    sentences: Annotated[list[Text], Field(min_length=1, fail_fast=True)]


class SimilarityRequest(Pooling):
    inputs: _Sentences


class SimilarityExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = SimilarityRequest.parse(flattened(payload), settings)
        texts = [body.inputs.source_sentence, *body.inputs.sentences]
        self.requests = rows_for(texts, body, "embed", "inputs", settings)

    def reply(self, results: Sequence[Result]) -> list[float]:
        source, *others = map(embedded, results)
        return [_similarity(source, other) for other in others]


def embedded(result: Result) -> Embedded:
    if not isinstance(result.pooled, Embedded):
        raise TypeError("the row gave no vector")
    return result.pooled


def _similarity(first: Embedded, second: Embedded) -> float:
    """A similarity as sentence-transformers gives it: a distance is negated."""
    a = first.values
    b = second.values
    product: float = sum(map(operator.mul, a, b))
    match first.similarity:
        case "dot" | "dot_product":
            return product
        case "euclidean":
            return -math.dist(a, b)
        case "manhattan":
            return -math.fsum(map(abs, map(operator.sub, a, b)))
    return product / (math.hypot(*a) * math.hypot(*b) or 1)
