"""Vectors: OpenAI's `/v1/embeddings`, TEI's `/embed`, and Hugging Face's sentence similarity."""

import base64
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from serve_app.events import Embedded, Result
from serve_app.messages import Options
from serve_app.protocols.classify import rows_for, usage_of
from serve_app.protocols.dialect import Exchange
from serve_app.protocols.openai_shapes import Prompts, Usage, as_prompts
from serve_app.protocols.parameters import Pooling
from serve_app.protocols.payload import Payload, Some, Text, flattened
from serve_app.settings import Settings


class _Normalizing(Pooling):
    def options(self, **added: Any) -> Options:
        """OpenAI's and TEI's clients count on vectors of length 1."""
        return super().options(normalize=self.normalize is not False, **added)


class EmbeddingsRequest(_Normalizing):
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


class EmbeddingsExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = EmbeddingsRequest.parse(payload, settings)
        self.requests = rows_for(as_prompts(body.input), body, "embed", "input", settings)
        self._in_base64 = body.encoding_format == "base64"

    def reply(self, results: Sequence[Result]) -> EmbeddingsReply:
        data = []
        for index, found in enumerate(map(embedded, results)):
            vector = base64.b64encode(found.vector).decode() if self._in_base64 else found.values
            data.append(Vector(object="embedding", index=index, embedding=vector))
        model = results[0].start.model
        return EmbeddingsReply(object="list", model=model, data=data, usage=usage_of(results))


class EmbedRequest(_Normalizing):
    inputs: Prompts


class EmbedExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = EmbedRequest.parse(payload, settings)
        self.requests = rows_for(as_prompts(body.inputs), body, "embed", "inputs", settings)

    def reply(self, results: Sequence[Result]) -> list[list[float]]:
        return [embedded(result).values for result in results]


class _Sentences(Payload):
    source_sentence: Text
    sentences: Some[Text]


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
