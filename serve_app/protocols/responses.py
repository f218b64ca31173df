"""OpenAI's `/v1/responses`, without stored state."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from serve_app import constraints as c
from serve_app.errors import RequestError
from serve_app.protocols import as_chat
from serve_app.protocols.as_chat import ChatTranslation, Json
from serve_app.protocols.blocks import Block, Blocks, Change
from serve_app.protocols.openai import OPENAI
from serve_app.protocols.payload import Payload, Text, TextOr
from serve_app.protocols.unknown_keys import refuse_near_misses
from serve_app.settings import Settings

_NEED_STATE = ("previous_response_id", "conversation", "prompt", "background")
_CHANGE_NOTHING = (
    "store",
    "metadata",
    "max_tool_calls",
    "top_logprobs",
    "stream_options",
)


class _TextPart(Payload):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _ImagePart(Payload):
    type: Literal["input_image"]
    image_url: Text


_Content = TextOr[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]]


class _Message(Payload):
    role: str
    content: _Content


class _Reasoning(Payload):
    content: list[_TextPart] | None = None
    summary: list[_TextPart] | None = None


class _Call(Payload):
    call_id: str
    name: str
    arguments: str


class _CallOutput(Payload):
    call_id: str
    output: _Content


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CallOutput, Tag("function_call_output")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item_type",
        custom_error_message="An item should be a message, reasoning, a function_call or its "
        "output, given whole: this server stores nothing",
    ),
]


class _Function(Payload):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChoice(Payload):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: str | None = None
    tools: list[_Function] = Field(default_factory=list)


class _TextOptions(Payload):
    format: dict[str, Any] | None = None


class _ReasoningOptions(Payload):
    effort: str | None = None


class ResponsesRequest(Payload):
    """It also takes the sampling parameters of a chat completion."""

    input: TextOr[_Item]
    instructions: str | None = None
    max_output_tokens: c.Positive | None = None
    tools: list[_Function] = Field(default_factory=list, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: list[str] = Field(default_factory=list, fail_fast=True)
    truncation: Literal["auto", "disabled"] | None = None
    """With either, an input that is too long is refused."""


class ResponsesExchange(ChatTranslation):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = ResponsesRequest.parse(payload)
        super().__init__(_as_chat(body), settings)
        self._id = uuid.uuid4().hex
        self._numbers = count()
        self._echoed = {
            "created_at": int(time.time()),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            **{key: payload.get(key) for key in ("metadata", "temperature", "top_p", "text")},
            "tools": payload.get("tools") or [],
            "tool_choice": payload.get("tool_choice") or "auto",
            "parallel_tool_calls": payload.get("parallel_tool_calls") is not False,
        }
        try:
            json.dumps(self._echoed, allow_nan=False)
        except ValueError:
            raise RequestError("A number in the request is not finite.") from None

    def _whole(self, answer: Blocks) -> Json:
        finish = answer.last.finish if answer.last else None
        status = {None: "in_progress", "length": "incomplete"}.get(finish, "completed")
        usage = {
            "input_tokens": answer.start.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": answer.start.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": answer.tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.start.prompt_tokens + answer.tokens,
        }
        return self._echoed | {
            "id": f"resp_{self._id}",
            "object": "response",
            "model": answer.start.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if finish == "length" else None,
            "output": [self._item(block, is_done=True) for block in answer.blocks],
            "usage": usage if finish else None,
        }

    def _opening(self, answer: Blocks) -> Iterator[Json]:
        yield self._event("created", response=self._whole(answer))
        yield self._event("in_progress", response=self._whole(answer))

    def _changed(self, change: Change) -> Iterator[Json]:
        what, block, delta = change
        item = self._item(block, is_done=what == "close")
        place: Json = {"item_id": item["id"], "output_index": block.index}
        stream = "function_call_arguments" if block.call else _part(block)["type"]
        if not block.call:
            place["content_index"] = 0
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if what == "open":
            yield self._event("output_item.added", output_index=block.index, item=item)
            if not block.call:
                yield self._event("content_part.added", **place, part=_part(block))
        elif what == "delta":
            yield self._event(f"{stream}.delta", **place, **logprobs, delta=delta)
        else:
            if block.call:
                yield self._event(
                    f"{stream}.done", **place, name=item["name"], arguments=block.text
                )
            else:
                yield self._event(f"{stream}.done", **place, **logprobs, text=block.text)
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _closing(self, answer: Blocks) -> Iterator[Json]:
        response = self._whole(answer)
        yield self._event(response["status"], response=response)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block, is_done: bool) -> Json:
        item: Json = {"status": "completed" if is_done else "in_progress"}
        number = f"{self._id}{block.index}"
        if block.call:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return item | call | {"id": f"fc_{number}", "type": "function_call"}
        item["content"] = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return item | {"id": f"rs_{number}", "type": "reasoning", "summary": []}
        return item | {"id": f"msg_{number}", "type": "message", "role": "assistant"}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _as_chat(body: ResponsesRequest) -> Json:
    refuse_near_misses(body)
    if body.input == [] and not body.instructions:
        raise RequestError("input: it has no items.", field="input")
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include: for logprobs, use /v1/chat/completions.", field="include")
    others = {k: v for k, v in (body.model_extra or {}).items() if k not in _CHANGE_NOTHING}
    for key in _NEED_STATE:
        if others.pop(key, None):
            message = f"{key}: this server stores nothing. Send the whole conversation as input."
            raise RequestError(message, field=key)
    tools = [
        as_chat.function_tool(t.name, t.description, t.parameters, t.strict) for t in body.tools
    ]
    return others | {
        "messages": _messages(body),
        "max_tokens": body.max_output_tokens or others.get("max_tokens"),
        "tools": tools or None,
        "tool_choice": _tool_choice(body.tool_choice),
        "response_format": body.text.format or others.get("response_format"),
        "reasoning_effort": body.reasoning.effort or others.get("reasoning_effort"),
    }


def _messages(body: ResponsesRequest) -> list[Json]:
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    items: Any = body.input
    for item in [_Message(role="user", content=items)] if isinstance(items, str) else items:
        if isinstance(item, _Reasoning):
            thought = "".join(part.text for part in item.content or item.summary or ())
            as_chat.assistants_turn(messages)["reasoning"] = thought
        elif isinstance(item, _Call):
            as_chat.add_call(messages, item.call_id, item.name, item.arguments)
        elif isinstance(item, _CallOutput):
            as_chat.add_result(messages, item.call_id, _content(item.output))
        elif item.role == "assistant" and messages and "content" not in messages[-1]:
            messages[-1]["content"] = _content(item.content)
        else:
            messages.append({"role": item.role, "content": _content(item.content)})
    return as_chat.with_named_results(messages)


def _content(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [
        as_chat.text_part(part.text)
        if isinstance(part, _TextPart)
        else as_chat.image_part(part.image_url)
        for part in content
    ]


def _tool_choice(choice: str | _ToolChoice | None) -> object:
    if not isinstance(choice, _ToolChoice):
        return choice
    if choice.type == "function":
        return {"function": {"name": choice.name}}
    tools = [{"function": {"name": tool.name}} for tool in choice.tools]
    return {"allowed_tools": {"mode": choice.mode, "tools": tools}}


def _describe(error: RequestError, status: int) -> Json:
    """It is a body for `error`'s sake, and an event for the sake of the keys beside that."""
    body: Any = OPENAI.describe(error, status)
    return {**body["error"], **body, "type": "error"}


RESPONSES = replace(OPENAI, describe=_describe, names_events=True)
