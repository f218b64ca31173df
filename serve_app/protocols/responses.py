"""OpenAI's `/v1/responses`, without stored state."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from serve_app.errors import RequestError
from serve_app.events import Start
from serve_app.messages import ToolCall, text_part
from serve_app.protocols import as_chat
from serve_app.protocols import responses_shapes as shapes
from serve_app.protocols.as_chat import ChatTranslation, Json
from serve_app.protocols.blocks import Block, Blocks, Change
from serve_app.protocols.openai import OPENAI
from serve_app.settings import Settings

_CUSTOM_INPUT = "input"


@dataclass(frozen=True)
class _FlatTool:
    """Templates know only functions, so each tool of any kind is shown as one."""

    tool: shapes.Function | shapes.CustomTool
    namespace: shapes.Namespace | None = None

    @property
    def name(self) -> str:
        return _flat_name(self.tool.name, self.namespace.name if self.namespace else None)

    def as_function(self) -> Json:
        tool = self.tool
        description = tool.description
        if self.namespace and self.namespace.description:
            description = f"{self.namespace.description}\n{description or ''}".strip()
        if isinstance(tool, shapes.Function):
            return as_chat.function_tool(self.name, description, tool.parameters, tool.strict)
        text = {"type": "string"}
        if tool.format.definition:
            text["description"] = f"In this {tool.format.syntax} grammar:\n{tool.format.definition}"
        schema = {
            "type": "object",
            "properties": {_CUSTOM_INPUT: text},
            "required": [_CUSTOM_INPUT],
        }
        return as_chat.function_tool(self.name, description, schema, None)


def _flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _flat_tools(tools: Sequence[shapes.Tool]) -> dict[str, _FlatTool]:
    flat = []
    for tool in tools:
        if isinstance(tool, shapes.Namespace):
            flat += [_FlatTool(inner, tool) for inner in tool.tools]
        else:
            flat.append(_FlatTool(tool))
    by_name = {each.name: each for each in flat}
    if len(by_name) < len(flat):
        raise RequestError("tools: two of them have the same name.", field="tools")
    return by_name


class ResponsesExchange(ChatTranslation):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = shapes.ResponsesRequest.parse(payload, settings)
        self._tools = _flat_tools(body.tools)
        others = {key: value for key, value in payload.items() if key != "truncation"}
        super().__init__(others, _as_chat(body, self._tools), settings)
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
        what, block, _ = change
        item = self._item(block, is_done=what == "close")
        place: Json = {"item_id": item["id"], "output_index": block.index}
        if what == "open":
            yield self._event("output_item.added", output_index=block.index, item=item)
        if block.call:
            yield from self._call_changed(what, item, place)
        else:
            yield from self._text_changed(change, place | {"content_index": 0})
        if what == "close":
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _call_changed(self, what: str, item: Json, place: Json) -> Iterator[Json]:
        """A call comes whole, in one delta."""
        key = "arguments" if "arguments" in item else "input"
        stream = f"{item['type']}_{key}"
        if what == "delta":
            yield self._event(f"{stream}.delta", **place, delta=item[key])
        elif what == "close":
            yield self._event(f"{stream}.done", **place, name=item["name"], **{key: item[key]})

    def _text_changed(self, change: Change, place: Json) -> Iterator[Json]:
        what, block, delta = change
        part = _part(block)
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if what == "open":
            yield self._event("content_part.added", **place, part=part)
        elif what == "delta":
            yield self._event(f"{part['type']}.delta", **place, **logprobs, delta=delta)
        else:
            yield self._event(f"{part['type']}.done", **place, **logprobs, text=block.text)
            yield self._event("content_part.done", **place, part=part)

    def failure_events(self, error: RequestError) -> Iterator[Json]:
        """Codex passes over an `error` event, and acts on this one."""
        response = self._whole(self._streamed or Blocks(Start("", 0, None)))
        cause = {"code": error.code or "server_error", "message": error.message}
        yield self._event("failed", response=response | {"status": "failed", "error": cause})

    def _closing(self, answer: Blocks) -> Iterator[Json]:
        response = self._whole(answer)
        yield self._event(response["status"], response=response)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block, is_done: bool) -> Json:
        item: Json = {"status": "completed" if is_done else "in_progress"}
        number = f"{self._id}{block.index}"
        if block.call:
            return item | self._call(block.call, block.text) | {"id": f"fc_{number}"}
        item["content"] = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return item | {"id": f"rs_{number}", "type": "reasoning", "summary": []}
        return item | {"id": f"msg_{number}", "type": "message", "role": "assistant"}

    def _call(self, call: ToolCall, arguments: str) -> Json:
        """Under the name, and of the kind, that the client gave its tool."""
        item = {"type": "function_call", "call_id": call.id, "name": call.name}
        flat = self._tools.get(call.name)
        if flat and flat.namespace:
            item |= {"name": flat.tool.name, "namespace": flat.namespace.name}
        if flat and isinstance(flat.tool, shapes.CustomTool):
            return item | {"type": "custom_tool_call", "input": _custom_input(arguments)}
        return item | {"arguments": arguments}


def _custom_input(arguments: str) -> str:
    """Arguments of another form than the one text are passed on whole, for the tool to refuse."""
    match list(json.loads(arguments or "{}").values()):
        case [str(text)]:
            return text
    return arguments


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _as_chat(body: shapes.ResponsesRequest, tools: Mapping[str, _FlatTool]) -> Json:
    if body.input == [] and not body.instructions:
        raise RequestError("input: it has no items.", field="input")
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include: for logprobs, use /v1/chat/completions.", field="include")
    return {
        "messages": _messages(body),
        "max_completion_tokens": body.max_output_tokens,
        "tools": [each.as_function() for each in tools.values()] or None,
        "tool_choice": _tool_choice(body.tool_choice),
        "response_format": body.text.format,
        "verbosity": body.text.verbosity,
        "reasoning_effort": body.reasoning.effort,
    }


def _messages(body: shapes.ResponsesRequest) -> list[Json]:
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    items: Any = body.input
    if isinstance(items, str):
        items = [shapes.Message(role="user", content=items)]
    for item in items:
        if isinstance(item, shapes.Reasoning):
            parts = item.content or item.summary or ()
            as_chat.add_thought(messages, "".join(part.text for part in parts))
        elif isinstance(item, shapes.Call):
            arguments: object = item.arguments
            if item.type == "custom_tool_call":
                arguments = {_CUSTOM_INPUT: arguments}
            name = _flat_name(item.name, item.namespace)
            as_chat.add_call(messages, item.call_id, name, arguments)
        elif isinstance(item, shapes.CallOutput):
            as_chat.add_result(messages, item.call_id, _content(item.output))
        elif item.role == "assistant" and messages and "content" not in messages[-1]:
            messages[-1]["content"] = _content(item.content)
        else:
            messages.append({"role": item.role, "content": _content(item.content)})
    return as_chat.with_named_results(messages)


def _content(content: Any) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(_as_chat_part, content))


def _as_chat_part(part: shapes.TextPart | shapes.ImagePart) -> Json:
    if isinstance(part, shapes.TextPart):
        return text_part(part.text)
    return as_chat.image_part(part.image_url, part.detail)


def _tool_choice(choice: str | shapes.ToolChoice | None) -> object:
    if not isinstance(choice, shapes.ToolChoice):
        return choice
    if choice.type != "allowed_tools":
        return {"function": {"name": choice.name}}
    tools = [{"function": {"name": name}} for name in _flat_tools(choice.tools)]
    return {"allowed_tools": {"mode": choice.mode, "tools": tools}}


def _describe(error: RequestError, status: int) -> Json:
    """It is a body for `error`'s sake, and an event for the sake of the keys beside that."""
    body: Any = OPENAI.describe(error, status)
    return {**body["error"], **body, "type": "error"}


RESPONSES = replace(OPENAI, describe=_describe, names_events=True)
