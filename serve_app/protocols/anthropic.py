"""Anthropic's `/v1/messages`."""

import json
import uuid
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from serve_app import constraints as c
from serve_app.errors import Fault, RequestError
from serve_app.protocols import as_chat
from serve_app.protocols.as_chat import ChatTranslation, Json
from serve_app.protocols.blocks import Block, Blocks, Change
from serve_app.protocols.dialect import Dialect
from serve_app.protocols.payload import Payload, Text, TextOr
from serve_app.protocols.unknown_keys import refuse_near_misses
from serve_app.settings import Settings

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class _Text(Payload):
    type: Literal["text"]
    text: str


class _InlineImage(Payload):
    type: Literal["base64"]
    data: Text


class _LinkedImage(Payload):
    type: Literal["url"]
    url: Text


class _Image(Payload):
    type: Literal["image"]
    source: Annotated[_InlineImage | _LinkedImage, Field(discriminator="type")]


class _Thinking(Payload):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Payload):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Payload):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextOr[Annotated[_Text | _Image, Field(discriminator="type")]] = ""
    is_error: bool = False


_Block = Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(Payload):
    role: Literal["user", "assistant", "system"]
    content: TextOr[_Block]


class _Tool(Payload):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class _ToolChoice(Payload):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(Payload):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _OutputOptions(Payload):
    format: dict[str, Any] | None = None
    effort: str | None = None


class _Metadata(Payload):
    user_id: str | None = None


class MessagesRequest(Payload):
    """It also takes the sampling parameters of a chat completion."""

    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    system: TextOr[_Text] = ""
    max_tokens: c.Positive | None = None
    tools: list[_Tool] = Field(default_factory=list, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions | None = None
    """Its `budget_tokens` is not applied: `max_tokens` bounds reasoning and answer together."""
    output_config: _OutputOptions = _OutputOptions()
    output_format: dict[str, Any] | None = None
    metadata: _Metadata = _Metadata()
    speed: str | None = None
    """It has no effect."""


class MessagesExchange(ChatTranslation):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        super().__init__(_as_chat(MessagesRequest.parse(payload)), settings)
        self._id = f"msg_{uuid.uuid4().hex}"

    def _whole(self, answer: Blocks) -> Json:
        cached = answer.start.cached_tokens
        return _ending(answer) | {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": answer.start.model,
            "content": list(map(_block, answer.blocks)),
            "usage": {
                "input_tokens": answer.start.prompt_tokens - cached,
                "cache_read_input_tokens": cached,
                "output_tokens": answer.tokens,
            },
        }

    def _opening(self, answer: Blocks) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._whole(answer)}

    def _changed(self, change: Change) -> Iterator[Json]:
        what, block, text = change
        if what == "open":
            yield {
                "type": "content_block_start",
                "index": block.index,
                "content_block": _block(block),
            }
        elif what == "delta":
            kind, key = _DELTAS[block.kind]
            delta = {"type": kind, key: text}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        else:
            yield {"type": "content_block_stop", "index": block.index}

    def _closing(self, answer: Blocks) -> Iterator[Json]:
        usage = {"output_tokens": answer.tokens}
        yield {"type": "message_delta", "delta": _ending(answer), "usage": usage}
        yield {"type": "message_stop"}


def _block(block: Block) -> Json:
    if block.call:
        call = {"id": block.call.id, "name": block.call.name}
        return {"type": "tool_use", **call, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _ending(answer: Blocks) -> Json:
    last = answer.last
    reason = None
    if last and last.finish == "length":
        reason = "max_tokens"
    elif last and last.stop:
        reason = "stop_sequence"
    elif last and last.finish:
        reason = "tool_use" if answer.has_calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": last.stop if last else None}


def _as_chat(body: MessagesRequest) -> Json:
    refuse_near_misses(body)
    messages = [{"role": "system", "content": _content(body.system)}] if body.system else []
    for message in body.messages:
        _add(messages, message)
    tools = [
        as_chat.function_tool(t.name, t.description, t.input_schema, t.strict) for t in body.tools
    ]
    choice = body.tool_choice
    others = body.model_extra or {}
    answer_format = body.output_config.format or body.output_format
    switches = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else None
    return others | {
        "messages": as_chat.with_named_results(messages),
        "continue_final_message": messages[-1]["role"] == "assistant",
        "max_tokens": body.max_tokens,
        "tools": tools or None,
        "tool_choice": {"function": {"name": choice.name}}
        if choice.type == "tool"
        else choice.type,
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "response_format": answer_format or others.get("response_format"),
        "reasoning_effort": body.output_config.effort or others.get("reasoning_effort"),
        "chat_template_kwargs": others.get("chat_template_kwargs") or switches,
        "user": body.metadata.user_id or others.get("user"),
    }


def _add(messages: list[Json], message: _Message) -> None:
    """A tool's result is a block of the user's here, and a message of its own in a template."""
    given: Any = message.content
    blocks = [_Text(type="text", text=given)] if isinstance(given, str) else given
    for block in blocks:
        if isinstance(block, _Thinking):
            as_chat.assistants_turn(messages)["reasoning"] = block.thinking
        elif isinstance(block, _ToolUse):
            as_chat.add_call(messages, block.id, block.name, block.input)
        elif isinstance(block, _ToolResult):
            as_chat.add_result(messages, block.tool_use_id, _result(block))
    said = _content([block for block in blocks if isinstance(block, _Text | _Image)])
    if message.role == "assistant":
        as_chat.assistants_turn(messages).setdefault("content", []).extend(said)
    elif said or not blocks:
        messages.append({"role": message.role, "content": said})


def _result(block: _ToolResult) -> str | list[Json]:
    """No chat template has a place for `is_error`, so the text says it."""
    content = _content(block.content)
    if not block.is_error:
        return content
    return (
        f"Error: {content}" if isinstance(content, str) else [as_chat.text_part("Error:"), *content]
    )


def _content(content: Any) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(_part, content))


def _part(block: _Text | _Image) -> Json:
    if isinstance(block, _Text):
        return as_chat.text_part(block.text)
    source = block.source
    return as_chat.image_part(source.url if source.type == "url" else f"data:;base64,{source.data}")


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail


def _describe(error: RequestError, status: int) -> AnthropicError:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 424 else "invalid_request_error")
    return AnthropicError(type="error", error={"type": kind, "message": error.message})


ANTHROPIC = Dialect(
    _describe, AnthropicError, {Fault.INVALID: 400, Fault.UNKNOWN_MODEL: 404}, names_events=True
)
