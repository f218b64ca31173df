"""The routes that generate nothing: the tokenizer's, and `/info`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

from serve_app import __version__
from serve_app.constraints import MAX_STOP_STRINGS, Count
from serve_app.errors import RequestError
from serve_app.info import ModelInfo, Tokenized
from serve_app.known_keys import always
from serve_app.messages import RowSpec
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


@dataclass(frozen=True)
class Info(ModelInfo):
    base: str | None
    """Its name under `models`, where there are several."""
    text_as_chat: bool
    version: str
    max_concurrent_requests: int
    max_client_batch_size: int
    max_stop_sequences: int
    pending_rows: int
    """In the ingress replica that answered."""
    paused: bool


def server_info(
    info: ModelInfo, settings: Settings, base: str | None, pending_rows: int, paused: bool
) -> Info:
    return Info(
        **vars(info),
        base=base,
        text_as_chat=settings.text_as_chat,
        version=__version__,
        max_concurrent_requests=settings.limits.max_pending_rows,
        max_client_batch_size=settings.limits.max_rows_per_request,
        max_stop_sequences=MAX_STOP_STRINGS,
        pending_rows=pending_rows,
        paused=paused,
    )
