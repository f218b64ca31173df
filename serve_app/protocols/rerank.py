"""Score documents against a query: `/rerank` in Cohere's shape and in TEI's, and `/score`."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BeforeValidator
from typing_extensions import TypedDict

from serve_app import constraints as c
from serve_app.errors import RequestError
from serve_app.events import Classification, Result
from serve_app.known_keys import always, when
from serve_app.messages import Pair, RowSpec
from serve_app.protocols.classify import Listing, Scoring, listing, rows_for, scores, usage_of
from serve_app.protocols.dialect import Exchange
from serve_app.protocols.openai_shapes import Usage
from serve_app.protocols.payload import Payload, Some, Text, aliases
from serve_app.settings import Settings


class _Ranking(Scoring):
    harmless = when([["text"]], "rank_fields")

    instruction: str | None = aliases("instruction", "instruct", "prompt")
    """What the documents are to be judged by. It is the `prompt` of `CrossEncoder.predict`."""
    max_tokens_per_doc: c.Positive | None = None
    """Cut each document to so many tokens."""

    def rows(self, pairs: Sequence[Pair], settings: Settings) -> list[RowSpec]:
        limit = settings.limits.text_bytes
        if sum(len(pair.first) for pair in pairs) > limit:
            message = f"The query, once for each document, may have {limit} characters."
            raise RequestError(message, field="query")
        return rows_for(pairs, self, "rerank", "documents", settings)


class _Document(Payload):
    harmless = always("id")

    text: str


def _as_document(value: object) -> object:
    return {"text": value} if isinstance(value, str) else value


_AnyDocument = Annotated[
    _Document, BeforeValidator(_as_document, json_schema_input_type=str | _Document)
]


class RerankRequest(_Ranking):
    query: Text
    documents: Some[_AnyDocument] | None = None
    texts: Some[str] | None = None
    """In place of `documents`. It asks for TEI's reply, a bare list."""
    top_n: c.Count | None = aliases("top_n", "top_k")
    """0 is all."""
    return_text: bool | None = None
    return_documents: bool | None = None


class Document(TypedDict):
    text: str


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class RerankReply(TypedDict):
    id: str
    model: str
    usage: Usage
    results: list[Ranked]


class RankedText(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


class RerankExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        self._body = body = RerankRequest.parse(payload, settings)
        if bool(body.documents) == bool(body.texts):
            raise RequestError("Give either documents or texts.", field="documents")
        self._texts = body.texts or [document.text for document in body.documents or ()]
        self.requests = body.rows([Pair(body.query, text) for text in self._texts], settings)

    def reply(self, results: Sequence[Result]) -> RerankReply | list[RankedText]:
        body = self._body
        # By the logits, since large ones all have a sigmoid of 1.
        logits = [each.logits[0] for each in _classifications(results)]
        order = sorted(range(len(results)), key=lambda index: -logits[index])[: body.top_n or None]
        found = _scores(results)
        if body.texts:
            texts = [RankedText(index=index, score=found[index]) for index in order]
            if body.return_text or body.return_documents:
                for each in texts:
                    each["text"] = self._texts[each["index"]]
            return texts
        ranked = [Ranked(index=index, relevance_score=found[index]) for index in order]
        if body.return_documents is not False:
            for result in ranked:
                result["document"] = Document(text=self._texts[result["index"]])
        return RerankReply(
            id=f"rerank-{uuid.uuid4().hex}",
            model=results[0].start.model,
            usage=usage_of(results),
            results=ranked,
        )


class ScoreRequest(_Ranking):
    queries: Text | Some[Text] = aliases("queries", "text_1", default=...)
    """One for all documents, or one for each."""
    documents: str | Some[str] = aliases("documents", "text_2", default=...)


class Scored(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class ScoreReply(Listing):
    data: list[Scored]


class ScoreExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = ScoreRequest.parse(payload, settings)
        queries = [body.queries] if isinstance(body.queries, str) else body.queries
        documents = [body.documents] if isinstance(body.documents, str) else body.documents
        if len(queries) == 1:
            queries = queries * len(documents)
        if len(queries) != len(documents):
            message = "queries: give one, or as many as there are documents."
            raise RequestError(message, field="queries")
        self.requests = body.rows(list(map(Pair, queries, documents)), settings)

    def reply(self, results: Sequence[Result]) -> ScoreReply:
        found = enumerate(_scores(results))
        data = [Scored(index=index, object="score", score=score) for index, score in found]
        return {**listing("score", results), "data": data}


def _classifications(results: Sequence[Result]) -> list[Classification]:
    return [result.classification for result in results if result.classification]


def _scores(results: Sequence[Result]) -> list[float]:
    return [scores(each)[0] for each in _classifications(results)]
