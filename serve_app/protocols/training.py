"""What RL trainers send to vLLM: token ids in and out, loading adapters, and `/server_info`."""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from serve_app import constraints as c
from serve_app.errors import RequestError
from serve_app.events import Result, Token
from serve_app.info import ModelInfo
from serve_app.known_keys import OFF, always, when
from serve_app.protocols.dialect import Exchange
from serve_app.protocols.openai import TO_THE_END, CompletionExchange
from serve_app.protocols.openai_shapes import OpenAiRequest, PromptLogprobs, prompt_logprobs
from serve_app.protocols.payload import Payload, Some, without_nulls
from serve_app.settings import Settings
from serve_app.settings.model import check_alias
from serve_app.settings.values import Weights

_ANY_RANK = 2**16
_MOST_SIDES = 64
_NAME = r"^[^\x00-\x1f\x7f]{1,200}$"
# Among vLLM's sampling parameters, these only steer its own work.
_ONLY_OF_VLLM = ("output_kind", "detokenize", "skip_reading_prefix_cache", "flat_logprobs")


class AliasRequest(Payload):
    adapters: Annotated[Weights, Field(max_length=_MOST_SIDES)]
    """An adapter's name, or names with weights."""

    def weights_for(self, alias: str) -> dict[str, float]:
        if not re.fullmatch(_NAME, alias):
            raise RequestError("An alias's name has 1 to 200 characters, all printable.")
        try:
            check_alias(alias, self.adapters)
        except ValueError as error:
            raise RequestError(f"The alias cannot be set: {error}.", field="adapters") from None
        return self.adapters


class UnloadRequest(Payload):
    harmless = always("lora_int_id")

    lora_name: Annotated[str, Field(pattern=_NAME)]


class LoadRequest(UnloadRequest):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    """A folder or a bucket's URL, under one of `load_roots`."""
    load_inplace: bool | None = None
    """Replace an adapter of that name. Unset, only the route without `/v1` does."""


class TokensRequest(OpenAiRequest):
    harmless = when(OFF, "features")

    token_ids: Some[c.Count]
    sampling_params: dict[str, Any] = Field(default_factory=dict)
    """The parameters of `/v1/completions`. They may also go beside it."""
    request_id: str | None = None


class TokenLogprob(TypedDict):
    token: str
    token_id: int
    logprob: float | None


class ChosenToken(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class TokenLogprobs(TypedDict):
    content: list[ChosenToken]


class TokensChoice(TypedDict):
    index: int
    token_ids: list[int]
    finish_reason: Literal["length", "stop"]
    logprobs: TokenLogprobs | None


class TokensReply(TypedDict):
    request_id: str
    choices: list[TokensChoice]
    prompt_logprobs: NotRequired[PromptLogprobs]


class TokensExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = TokensRequest.parse(payload, settings)
        beside = {key: payload[key] for key in payload.keys() & OpenAiRequest.parameter_names()}
        asked = beside | without_nulls(body.sampling_params)
        if asked.get("stream"):
            raise RequestError("stream is not supported here. Use /v1/completions.", field="stream")
        completion = {key: value for key, value in asked.items() if key not in _ONLY_OF_VLLM}
        completion["prompt"] = body.token_ids
        # Trainers often name no length, and a rollout that is cut short teaches the wrong thing.
        inner = CompletionExchange(completion, settings, TO_THE_END)
        self.requests = inner.requests
        self.rows_per_prompt = inner.rows_per_prompt
        self._id = body.request_id or uuid.uuid4().hex

    def reply(self, results: Sequence[Result]) -> TokensReply:
        choices = [self._choice(index, result) for index, result in enumerate(results)]
        reply = TokensReply(request_id=self._id, choices=choices)
        if self.requests[0].options.prompt_logprobs is not None:
            reply["prompt_logprobs"] = prompt_logprobs(results[0].start.prompt_details)
        return reply

    def _choice(self, index: int, result: Result) -> TokensChoice:
        tokens = [update.token for update in result.updates]
        has_logprobs = self.requests[index].options.top_logprobs is not None
        return TokensChoice(
            index=index,
            token_ids=[token.id for token in tokens],
            finish_reason="length" if result.finish == "length" else "stop",
            logprobs=TokenLogprobs(content=list(map(_chosen, tokens))) if has_logprobs else None,
        )


def _logprob(token: Token) -> TokenLogprob:
    return TokenLogprob(token=f"token_id:{token.id}", token_id=token.id, logprob=token.logprob)


def _chosen(token: Token) -> ChosenToken:
    return {**_logprob(token), "top_logprobs": list(map(_logprob, token.alternatives))}


def vllm_config(info: ModelInfo, settings: Settings) -> dict[str, Any]:
    """Trainers read it to learn whether they may send adapters."""
    lora_config = {
        "max_lora_rank": _ANY_RANK,
        "max_loras": settings.batching.max_running_adapters,
        "max_cpu_loras": settings.max_cached_adapters,
    }
    return {
        "model_config": {
            "model": info.base_model,
            "dtype": f"torch.{info.dtype}",
            "max_model_len": info.max_total_tokens,
            "logprobs_mode": f"{settings.logprobs_mode}_logprobs",
        },
        "lora_config": lora_config if settings.load_roots else None,
        # To a trainer all replicas are one, since a load reaches them all.
        "parallel_config": {"data_parallel_size": 1},
    }
