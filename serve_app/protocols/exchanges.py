"""The routes that run rows: the exchange that reads each one's body, and its shapes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from serve_app.errors import Fault, RequestError, listed
from serve_app.protocols import (
    anthropic,
    classify,
    embeddings,
    native,
    openai,
    openai_shapes,
    rerank,
    responses,
    responses_shapes,
    speech,
    training,
    zero_shot,
)
from serve_app.protocols.dialect import Dialect, Exchange
from serve_app.protocols.native import NATIVE
from serve_app.protocols.openai import OPENAI
from serve_app.protocols.payload import flattened
from serve_app.settings import Settings


@dataclass(frozen=True, kw_only=True)
class RowRoute:
    summary: str
    exchange: Callable[[Mapping[str, Any], Settings], Exchange]
    dialect: Dialect
    body: object
    reply: object = None
    event: object = None
    """These three are types, for the OpenAPI document."""
    takes_a_form: bool = False
    """Whether its body is multipart, and not JSON."""


def _at_the_root(payload: Mapping[str, Any], settings: Settings) -> Exchange:
    """Some tasks have payloads of their own. For the others, the model's task decides."""
    inputs = payload.get("inputs") if isinstance(payload, Mapping) else ""
    if inputs is None and "query" in payload:
        return rerank.RerankExchange(payload, settings)
    if isinstance(inputs, Mapping) and isinstance(inputs.get("sentences"), list):
        return embeddings.SimilarityExchange(payload, settings)
    if speech.holds_audio(inputs):
        return speech.RecognitionExchange(payload, settings)
    if inputs and "candidate_labels" in flattened(payload):
        return zero_shot.ZeroShotExchange(payload, settings)
    return native.NativeExchange(payload, settings)


_Labels = list[classify.LabelScore] | list[classify.Entity]
_RERANK = RowRoute(
    summary="Rank documents by how well they answer a query",
    exchange=rerank.RerankExchange,
    dialect=OPENAI,
    body=rerank.RerankRequest,
    reply=rerank.RerankReply | list[rerank.RankedText],
)
_SCORE = RowRoute(
    summary="Score pairs of a query and a document",
    exchange=rerank.ScoreExchange,
    dialect=OPENAI,
    body=rerank.ScoreRequest,
    reply=rerank.ScoreReply,
)
_TRANSCRIPTION = RowRoute(
    summary="Write down what is said",
    exchange=speech.TranscriptionExchange,
    dialect=OPENAI,
    body=speech.TranscriptionRequest,
    reply=speech.TranscriptionReply,
    event=dict[str, Any],
    takes_a_form=True,
)

ROW_ROUTES = {
    "/": RowRoute(
        summary="Answer each input as the task of `model` does",
        exchange=_at_the_root,
        dialect=NATIVE,
        body=native.GenerateRequest,
        reply=list[native.Generated | str | _Labels | classify.Entity | list[float] | float]
        | dict[str, Any],
        event=native.StreamEvent,
    ),
    "/generate": RowRoute(
        summary="Generate one answer",
        exchange=partial(native.NativeExchange, route="/generate"),
        dialect=NATIVE,
        body=native.GenerateRequest,
        reply=native.Generated,
    ),
    "/generate_stream": RowRoute(
        summary="Stream one answer",
        exchange=partial(native.NativeExchange, route="/generate_stream"),
        dialect=NATIVE,
        body=native.GenerateRequest,
        event=native.StreamEvent,
    ),
    "/v1/completions": RowRoute(
        summary="Complete prompts",
        exchange=openai.CompletionExchange,
        dialect=OPENAI,
        body=openai_shapes.CompletionRequest,
        reply=openai_shapes.Completion,
        event=openai_shapes.Completion,
    ),
    "/v1/chat/completions": RowRoute(
        summary="Answer a chat",
        exchange=openai.ChatExchange,
        dialect=OPENAI,
        body=openai_shapes.ChatRequest,
        reply=openai_shapes.Completion,
        event=openai_shapes.Completion,
    ),
    "/v1/responses": RowRoute(
        summary="Answer a chat, in the shape of OpenAI's Responses API",
        exchange=responses.ResponsesExchange,
        dialect=responses.RESPONSES,
        body=responses_shapes.ResponsesRequest,
        reply=dict[str, Any],
        event=dict[str, Any],
    ),
    "/v1/messages": RowRoute(
        summary="Answer a chat, in the shape of Anthropic's Messages API",
        exchange=anthropic.MessagesExchange,
        dialect=anthropic.ANTHROPIC,
        body=anthropic.MessagesRequest,
        reply=dict[str, Any],
        event=dict[str, Any],
    ),
    "/inference/v1/generate": RowRoute(
        summary="Generate token ids from token ids",
        exchange=training.TokensExchange,
        dialect=OPENAI,
        body=training.TokensRequest,
        reply=training.TokensReply,
    ),
    "/classify": RowRoute(
        summary="Classify texts, or their tokens",
        exchange=classify.ClassifyExchange,
        dialect=OPENAI,
        body=classify.ClassifyRequest,
        reply=classify.ClassifyReply,
    ),
    "/predict": RowRoute(
        summary="Classify texts or pairs, as TEI does",
        exchange=classify.PredictExchange,
        dialect=NATIVE,
        body=classify.PredictRequest,
        reply=_Labels | list[_Labels],
    ),
    "/v1/embeddings": RowRoute(
        summary="Embed texts",
        exchange=embeddings.EmbeddingsExchange,
        dialect=OPENAI,
        body=embeddings.EmbeddingsRequest,
        reply=embeddings.EmbeddingsReply,
    ),
    "/embed": RowRoute(
        summary="Embed texts, as TEI does",
        exchange=embeddings.EmbedExchange,
        dialect=NATIVE,
        body=embeddings.EmbedRequest,
        reply=list[list[float]],
    ),
    "/v1/audio/transcriptions": _TRANSCRIPTION,
    "/v1/audio/translations": replace(
        _TRANSCRIPTION,
        summary="Translate speech into English text",
        exchange=partial(speech.TranscriptionExchange, translates=True),
    ),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _RERANK),
    **dict.fromkeys(("/score", "/v1/score"), _SCORE),
}


def open_exchange(route: str, payload: Mapping[str, Any], settings: Settings) -> Exchange:
    if route not in ROW_ROUTES:
        message = f"The route {route!r} is not one of {listed(ROW_ROUTES, 20)}."
        raise RequestError(message, Fault.NO_ROUTE)
    return ROW_ROUTES[route].exchange(payload, settings)
