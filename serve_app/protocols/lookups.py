"""The routes that generate nothing: the tokenizer's, `/v1/models` and `/info`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from serve_app import __version__
from serve_app.constraints import MAX_STOP_STRINGS, Count
from serve_app.errors import Fault, RequestError
from serve_app.known_keys import always
from serve_app.messages import BASE_NAME, DEFAULT_NAME, ModelInfo, RowSpec, Tokenized
from serve_app.protocols.chats import Messages
from serve_app.protocols.native import Item, as_prompt
from serve_app.protocols.openai import ChatExchange
from serve_app.protocols.parameters import Sampling
from serve_app.protocols.payload import Payload, aliases, flattened
from serve_app.settings import Settings


class TokenizeRequest(Payload):
    """With `messages`, it also takes the parameters of a chat completion, such as `tools`."""

    # TGI's clients send the body that they would generate with.
    harmless = Sampling.harmless_keys() | always(
        " ".join(Sampling.parameter_names() - {"truncate", "truncate_prompt_tokens", "truncation"})
        + " details decoder_input_details return_full_text top_n_tokens stream"
    )

    inputs: Item | None = None
    """Asks for TGI's reply, a list of tokens."""
    prompt: str | None = None
    """Asks for vLLM's reply, as `messages` does."""
    messages: Messages | None = None
    model: str | None = aliases("adapter_id", "adapter", "model")
    add_special_tokens: bool | None = None


class TokenSpan(TypedDict):
    id: int
    text: str
    start: int
    stop: int


class TokenCount(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]


class TokenizeExchange:
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        given = flattened(payload)
        self.add_special_tokens = given.get("add_special_tokens") is not False
        self._is_for_tgi = "inputs" in given
        if "messages" in given and not self._is_for_tgi:
            given.pop("add_special_tokens", None)  # the chat template writes them
            [self.row, *_] = ChatExchange(given, settings).requests
            return
        body = TokenizeRequest.parse(given, settings)
        prompt = body.inputs or body.prompt
        if prompt is None:
            raise RequestError("Give inputs, prompt or messages.", field="inputs")
        self.row = RowSpec(as_prompt(prompt), adapter=body.model)

    def reply(self, result: Tokenized) -> list[TokenSpan] | TokenCount:
        if not self._is_for_tgi:
            ids = [token.id for token in result.tokens]
            return TokenCount(count=len(ids), max_model_len=result.context_length, tokens=ids)
        return [
            TokenSpan(id=token.id, text=token.text, start=start, stop=stop)
            for token, (start, stop) in zip(result.tokens, result.spans, strict=True)
        ]


class DetokenizeRequest(Payload):
    tokens: Annotated[list[Count], Field(fail_fast=True)]
    model: str | None = aliases("model", "adapter_id")


class Detokenized(TypedDict):
    prompt: str


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    max_model_len: int
    version: str | None
    """A hash of its content. Null for an alias with several sides, and in the list for a folder
    that is not loaded."""
    alias_of: dict[str, float] | None
    """For an alias, each adapter's share of its requests."""


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


def model_list(info: ModelInfo, created: int) -> ModelList:
    """The default comes first, since tools that are given no model take the first."""
    names = dict.fromkeys([info.model_id, info.base_model, *info.adapter_names, *info.aliases])
    versions = dict.fromkeys((BASE_NAME, info.base_model), info.base_version)
    versions |= {adapter.name: adapter.version for adapter in info.adapters}
    versions[DEFAULT_NAME] = versions[info.model_id]

    def version(name: str) -> str | None:
        sides = [side for side, share in info.aliases.get(name, {name: 1}).items() if share]
        return versions.get(sides[0]) if len(sides) == 1 else None

    cards = [
        ModelCard(
            id=name,
            object="model",
            created=created,
            owned_by="peft-serve",
            parent=None if name == info.base_model else info.base_model,
            max_model_len=info.max_total_tokens,
            version=version(name),
            alias_of=dict(info.aliases[name]) if name in info.aliases else None,
        )
        for name in names
    ]
    return ModelList(object="list", data=cards)


def model_card(info: ModelInfo, created: int, name: str) -> ModelCard:
    for card in model_list(info, created)["data"]:
        if card["id"] == (info.base_model if name == BASE_NAME else name):
            return card
    message = f"There is no model named {name[:100]!r}. /v1/models lists them."
    raise RequestError(message, Fault.UNKNOWN_MODEL, field="model")


@dataclass(frozen=True)
class Info(ModelInfo):
    version: str
    max_concurrent_requests: int
    max_client_batch_size: int
    max_stop_sequences: int
    pending_rows: int
    """In the ingress replica that answered."""
    paused: bool


def server_info(info: ModelInfo, settings: Settings, pending_rows: int, paused: bool) -> Info:
    return Info(
        **vars(info),
        version=__version__,
        max_concurrent_requests=settings.limits.max_pending_rows,
        max_client_batch_size=settings.limits.max_rows_per_request,
        max_stop_sequences=MAX_STOP_STRINGS,
        pending_rows=pending_rows,
        paused=paused,
    )
