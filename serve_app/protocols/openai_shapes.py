"""The payloads and replies of OpenAI's completions and chat completions."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import Discriminator, Field, Tag, model_validator
from typing_extensions import TypedDict

from serve_app import constraints as c
from serve_app.events import Token
from serve_app.known_keys import Harmless, always, when
from serve_app.messages import Prompt
from serve_app.protocols.chats import CACHING_HINTS, Messages
from serve_app.protocols.parameters import ProcessorArguments, Sampling, TopCount
from serve_app.protocols.payload import Payload, Some, Text, aliases

_MAX_TOKENS = ("max_completion_tokens", "max_tokens", "max_new_tokens")
_Word = Annotated[str, Field(pattern=r"^[a-z]{1,16}$")]


def _shape(value: object) -> str:
    if not isinstance(value, list):
        return "<text>"
    return "<ids>" if value and isinstance(value[0], int) else "<list>"


_Text = Annotated[Text, Tag("<text>")]
_Ids = Annotated[Some[c.Count], Tag("<ids>")]
_Item = Annotated[_Text | _Ids, Discriminator(lambda value: _shape(value).replace("list", "ids"))]
_List = Annotated[Some[_Item], Tag("<list>")]
Prompts = Annotated[_Text | _Ids | _List, Discriminator(_shape)]


def as_prompts(given: Any) -> list[Prompt]:
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


class StreamOptions(Payload):
    harmless = always("include_obfuscation")

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAiSampling(Sampling):
    # `prediction` is a guess at the answer, which only makes it come sooner.
    harmless: ClassVar[Harmless] = always(
        "store prediction prompt_cache_retention prompt_cache_options"
    )

    max_new_tokens: c.Positive | None = aliases(*_MAX_TOKENS)
    stream: bool | None = None
    include_stop_str_in_output: bool | None = None


class ChatParameters(OpenAiSampling):
    """Those of a chat completion that `/v1/responses` and `/v1/messages` take too."""

    harmless: ClassVar[Harmless] = when([["text"]], "modalities")

    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: _Word | None = None
    """Given to the chat template. `none` also switches `enable_thinking` off, and others on."""
    verbosity: _Word | None = None
    """Given to the chat template."""
    thinking_token_budget: c.Count | None = None
    """Reasoning is closed after so many tokens."""
    mm_processor_kwargs: ProcessorArguments | None = None
    add_special_tokens: Literal[False] | None = None
    """The chat template writes them."""


class OpenAiRequest(OpenAiSampling):
    n: c.Positive | None = None
    """Answers for each prompt."""
    stream_options: StreamOptions | None = None
    prompt_logprobs: TopCount | None = None
    """Score each token of the prompt, with so many alternatives."""
    return_token_ids: bool | None = None
    """Add the ids of the prompt's tokens and of the answer's."""
    return_tokens_as_token_ids: bool | None = None
    """Among log probabilities, write each token as `token_id:N`."""


class CompletionRequest(OpenAiRequest):
    prompt: Prompts
    """Text, token ids, or a list of either."""
    max_new_tokens: c.Count | None = aliases(*_MAX_TOKENS)
    """0 gives the prompt alone, and needs `echo`."""
    echo: bool | None = None
    logprobs: TopCount | None = None


class Function(Payload):
    goes_to_the_template = True  # which prints it whole

    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    """Hold its calls to `parameters`, even when the model need not call."""


class NamedTool(Payload):
    type: Literal["function"] = "function"
    function: Function


class Tool(NamedTool):
    harmless = CACHING_HINTS

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, values: Any) -> Any:
        kind = values.get("type") if isinstance(values, dict) else None
        if kind not in (None, "function"):
            raise ValueError(f"{str(kind)[:40]!r} tools are not supported, only functions")
        return values


class _Allowed(Payload):
    mode: Literal["auto", "required"] = "auto"
    tools: Some[NamedTool]


class AllowedTools(Payload):
    type: Literal["allowed_tools"] = "allowed_tools"
    allowed_tools: _Allowed


def _choice_shape(value: object) -> str:
    if isinstance(value, str):
        return "<word>"
    return "<allowed>" if isinstance(value, dict) and "allowed_tools" in value else "<tool>"


_ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required", "any"], Tag("<word>")]
    | Annotated[NamedTool, Tag("<tool>")]
    | Annotated[AllowedTools, Tag("<allowed>")],
    Discriminator(_choice_shape),
]


class ChatRequest(ChatParameters, OpenAiRequest):
    messages: Messages
    tools: Annotated[list[Tool], Field(max_length=128, fail_fast=True)] | None = None
    tool_choice: _ToolChoice | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class RankedToken(TypedDict):
    logprob: float | None
    rank: int | None
    """Null if it is not among the alternatives that were asked for."""
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]
"""vLLM's shape. For each token of the prompt but the first: itself, then its alternatives."""


def prompt_logprobs(prompt: Sequence[Token]) -> PromptLogprobs:
    return [None if token.logprob is None else _ranked(token) for token in prompt]


def _ranked(token: Token) -> dict[str, RankedToken]:
    ranks = {each.id: rank for rank, each in enumerate(token.alternatives, 1)}
    return {
        str(each.id): RankedToken(
            logprob=each.logprob, rank=ranks.get(each.id), decoded_token=each.text
        )
        for each in (token, *token.alternatives)
    }


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[dict[Literal["cached_tokens"], int]]
    completion_tokens_details: NotRequired[dict[Literal["reasoning_tokens"], int]]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class ChatToken(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int] | None


class ChosenChatToken(ChatToken):
    top_logprobs: list[ChatToken]


class ChatLogprobs(TypedDict):
    content: list[ChosenChatToken]


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ToolCallEntry(TypedDict):
    index: NotRequired[int]
    id: str
    type: Literal["function"]
    function: CalledFunction


class Turn(TypedDict):
    role: NotRequired[Literal["assistant"]]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCallEntry]]


class ReplyChoice(TypedDict):
    """`text` in a completion; in a chat `message`, or `delta` when it is streamed."""

    index: int
    text: NotRequired[str]
    message: NotRequired[Turn]
    delta: NotRequired[Turn]
    logprobs: CompletionLogprobs | ChatLogprobs | None
    finish_reason: Literal["length", "stop", "tool_calls"] | None
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class Completion(TypedDict):
    id: str
    object: Literal["text_completion", "chat.completion", "chat.completion.chunk"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[ReplyChoice]
    usage: NotRequired[Usage]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]
    """A chat has these two here, and a completion has them in each choice."""


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAiError(TypedDict):
    error: ErrorDetail
    error_type: str
    """Hugging Face's client chooses a stream's exception by it."""
