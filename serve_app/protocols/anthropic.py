"""Anthropic's `/v1/messages`."""

import json
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator
from typing_extensions import TypedDict

from serve_app import constraints as c
from serve_app.errors import RequestError
from serve_app.known_keys import OFF, Harmless, always, when
from serve_app.messages import text_part
from serve_app.protocols import as_chat
from serve_app.protocols.as_chat import ChatTranslation, Json
from serve_app.protocols.blocks import Block, Blocks, Change
from serve_app.protocols.chats import CACHING_HINTS
from serve_app.protocols.dialect import Dialect
from serve_app.protocols.openai import STATUSES, kind_of_error
from serve_app.protocols.openai_shapes import ChatParameters
from serve_app.protocols.payload import ByType, Payload, Some, Text, TextOr, aliases, without_nulls
from serve_app.settings import Settings

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


# Claude Code's first system block. It differs in each request, and Anthropic's API strips it too.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class _AnyBlock(Payload):
    harmless = CACHING_HINTS


class _Text(_AnyBlock):
    harmless = always("citations parsed_output")  # of an earlier reply

    type: Literal["text"]
    text: str


class _InlineImage(Payload):
    harmless = always("media_type")

    type: Literal["base64"]
    data: Text


class _LinkedImage(Payload):
    type: Literal["url"]
    url: Text


class _Image(_AnyBlock):
    type: Literal["image"]
    source: ByType[_InlineImage | _LinkedImage]


class _DocumentSource(Payload):
    harmless = always("media_type")

    type: str
    content: TextOr[ByType[_Text | _Image]] = aliases("data", "content", default="")

    @field_validator("type")
    @classmethod
    def _is_no_file(cls, kind: str) -> str:
        if kind not in ("text", "content"):
            raise ValueError("a document should be plain text. Send a PDF's text, or its images")
        return kind


class _Document(_AnyBlock):
    harmless = when([{"enabled": False}], "citations")

    type: Literal["document"]
    source: _DocumentSource
    title: str | None = None
    context: str | None = None


class _ToolReference(_AnyBlock):
    type: Literal["tool_reference"]
    tool_name: str


class _Thinking(_AnyBlock):
    harmless = always("signature data")  # which only Anthropic's own models can read

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(_AnyBlock):
    harmless = when([{"type": "direct"}], "caller")

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


_Said = _Text | _Image | _Document | _ToolReference


class _ToolResult(_AnyBlock):
    harmless = when(["completed"], "status")

    type: Literal["tool_result"]
    tool_use_id: str
    content: TextOr[ByType[_Said]] = ""
    is_error: bool = False


class _Message(Payload):
    role: Literal["user", "assistant", "system"]
    content: TextOr[ByType[_Said | _Thinking | _ToolUse | _ToolResult]]


class _Tool(_AnyBlock):
    # Every tool is shown from the start, and each call is sent whole.
    harmless = always("defer_loading eager_input_streaming") | when([["direct"]], "allowed_callers")

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] | None = None
    strict: bool | None = None


class _ToolChoice(Payload):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(Payload):
    harmless = always("display block_binding")

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: c.Count | None = None


class _KeptTurns(Payload):
    type: Literal["thinking_turns", "all"]
    value: c.Positive | None = None


class _ClearThinking(Payload):
    type: Annotated[str, Field(pattern=r"^clear_thinking_")]
    keep: Literal["all"] | _KeptTurns = _KeptTurns(type="thinking_turns", value=1)


class _ContextManagement(Payload):
    edits: list[_ClearThinking] = Field(default_factory=list, fail_fast=True)


class _OutputOptions(Payload):
    format: dict[str, Any] | None = None
    effort: str | None = None


class _Metadata(Payload):
    user_id: str | None = None


class MessagesRequest(ChatParameters):
    harmless: ClassVar[Harmless] = {
        **always(
            """cache_control betas speed inference_geo diagnostics billing_policy user_profile_id
            workspace_id fallbacks fallback_credit_token server_timeout_minutes"""
        ),
        **when(OFF, "mcp_servers"),
    }

    messages: Some[_Message]
    system: TextOr[_Text] = ""
    tools: list[_Tool] = Field(default_factory=list, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions | None = None
    context_management: _ContextManagement = _ContextManagement()
    output_config: _OutputOptions = _OutputOptions()
    output_format: dict[str, Any] | None = None
    metadata: _Metadata = _Metadata()


class MessagesExchange(ChatTranslation):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        super().__init__(payload, _as_chat(MessagesRequest.parse(payload, settings)), settings)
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
    has_calls = any(block.call for block in answer.blocks)
    reason = None
    if last and last.finish == "length":
        reason = "max_tokens"
    elif last and last.stop:
        reason = "stop_sequence"
    elif last and last.finish:
        reason = "tool_use" if has_calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": last.stop if last else None}


def _as_chat(body: MessagesRequest) -> Json:
    system = _without_billing_line(body.system)
    messages = [{"role": "system", "content": system}] if system else []
    for message in body.messages:
        _add(messages, message)
    for edit in body.context_management.edits:
        _clear_thinking(messages, edit)
    choice = body.tool_choice
    chat: Json = {
        "messages": as_chat.with_named_results(messages),
        "continue_final_message": messages[-1]["role"] == "assistant",
        "tools": list(map(_function, body.tools)) or None,
        "tool_choice": choice.type,
        "response_format": body.output_config.format or body.output_format,
        "reasoning_effort": body.output_config.effort,
        "user": body.metadata.user_id,
    }
    if choice.type == "tool":
        chat["tool_choice"] = {"function": {"name": choice.name}}
    if choice.disable_parallel_tool_use:
        chat["parallel_tool_calls"] = False
    if body.thinking:
        switch = {"enable_thinking": body.thinking.type != "disabled"}
        chat["chat_template_kwargs"] = switch | (body.chat_template_kwargs or {})
        chat["thinking_token_budget"] = body.thinking.budget_tokens
    return chat


def _without_billing_line(system: str | list[_Text]) -> str | list[Json]:
    if isinstance(system, str):
        return _BILLING_LINE.sub("", system)
    texts = (_BILLING_LINE.sub("", block.text) for block in system)
    return [text_part(text) for text in texts if text]


def _clear_thinking(messages: list[Json], edit: _ClearThinking) -> None:
    if isinstance(edit.keep, _KeptTurns) and edit.keep.value:
        thoughtful = [message for message in messages if "reasoning" in message]
        for message in thoughtful[: -edit.keep.value]:
            del message["reasoning"]


def _function(tool: _Tool) -> Json:
    schema = tool.input_schema | without_nulls({"examples": tool.input_examples})
    return as_chat.function_tool(tool.name, tool.description, schema, tool.strict)


def _add(messages: list[Json], message: _Message) -> None:
    """A tool's result is a block of the user's here, and a message of its own in a template."""
    given: Any = message.content
    blocks = [_Text(type="text", text=given)] if isinstance(given, str) else given
    for block in blocks:
        if isinstance(block, _Thinking):
            as_chat.add_thought(messages, block.thinking)
        elif isinstance(block, _ToolUse):
            as_chat.add_call(messages, block.id, block.name, block.input)
        elif isinstance(block, _ToolResult):
            as_chat.add_result(messages, block.tool_use_id, _result(block))
    said = _content([block for block in blocks if isinstance(block, _Said)])
    if message.role == "assistant":
        as_chat.assistants_turn(messages).setdefault("content", []).extend(said)
    elif said or not blocks:
        messages.append({"role": message.role, "content": said})


def _result(block: _ToolResult) -> str | list[Json]:
    """No chat template has a place for `is_error`, so the text says it."""
    content = _content(block.content)
    if not block.is_error:
        return content
    if isinstance(content, str):
        return f"Error: {content}"
    return [text_part("Error: "), *content]


def _content(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [part for block in content for part in _parts(block)]


def _parts(block: _Said) -> list[Json]:
    if isinstance(block, _Text):
        return [text_part(block.text)]
    if isinstance(block, _ToolReference):
        return [text_part(f"The tool {block.tool_name} is available.\n")]
    if isinstance(block, _Document):
        heading = "".join(f"{line}\n" for line in (block.title, block.context) if line)
        content = _content(block.source.content)
        if isinstance(content, str):
            return [text_part(f"{heading}{content}\n")]
        return [text_part(heading), *content]
    if block.source.type == "url":
        return [as_chat.image_part(block.source.url)]
    return [as_chat.image_part(f"data:;base64,{block.source.data}")]


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail


def _describe(error: RequestError, status: int) -> AnthropicError:
    kind = "request_too_large" if status == 413 else kind_of_error(status, "api_error")
    return AnthropicError(type="error", error={"type": kind, "message": error.message})


ANTHROPIC = Dialect(_describe, AnthropicError, STATUSES, names_events=True)
