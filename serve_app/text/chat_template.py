"""Render a chat with a model's template, whichever shape of message that template takes."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from serve_app.errors import RequestError, summary
from serve_app.messages import Chat, Image, Tools, images_in, images_of

_PROBE = "a probe of the template"
_ASKED = [{"role": "user", "content": _PROBE}]


class ChatTemplate:
    def __init__(
        self,
        source: str | Mapping[str, str],
        tokenizer: PreTrainedTokenizerBase,
        for_images: str | None = None,
    ) -> None:
        named = {"default": source} if isinstance(source, str) else source
        self.default = named.get("default") or next(iter(named.values()))
        self.for_tools = named.get("tool_use", self.default)
        self.for_images = for_images
        self._tokenizer = tokenizer

    def render(self, chat: Chat) -> str:
        try:
            if any("tool_calls" in message for message in chat.messages) and self._takes_json_text:
                chat = replace(chat, messages=list(map(_with_arguments_as_text, chat.messages)))
            if chat.tools and self._needs_descriptions:
                chat = replace(chat, tools=_with_descriptions(chat.tools))
            return self._render(chat, self._takes_parts)
        except Exception as error:  # a template may raise anything
            raise RequestError(
                f"messages: the chat template refused them. {summary(error, 200)}", field="messages"
            ) from None

    @property
    def reads_tools(self) -> bool:
        return re.search(r"\{[{%][^}]*\btools\b", self.for_tools) is not None

    @cached_property
    def _takes_parts(self) -> bool:
        """Some processors' templates loop over a message's parts, and drop a plain string."""

        def shows_the_text(as_parts: bool) -> bool:
            try:
                return _PROBE in self._render(Chat(_ASKED), as_parts)
            except Exception:
                return False

        return not shows_the_text(False) and shows_the_text(True)

    @cached_property
    def _takes_json_text(self) -> bool:
        """DeepSeek's adds a call's arguments to a string, and so fails on an object."""
        call = {"id": "0" * 9, "type": "function", "function": {"name": "a", "arguments": {"b": 1}}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        plain, as_text = (
            Chat([*_ASKED, each], False) for each in (turn, _with_arguments_as_text(turn))
        )
        return not self._accepts(plain) and self._accepts(as_text)

    @cached_property
    def _needs_descriptions(self) -> bool:
        """gpt-oss's fails on a tool that has none."""
        function = {"name": "a", "parameters": {"type": "object", "properties": {}}}
        tools = Tools([{"type": "function", "function": function}])
        plain, described = (Chat(_ASKED, tools=each) for each in (tools, _with_descriptions(tools)))
        return not self._accepts(plain) and self._accepts(described)

    def _accepts(self, chat: Chat) -> bool:
        try:
            return bool(self._render(chat, self._takes_parts))
        except Exception:
            return False

    def _render(self, chat: Chat, as_parts: bool) -> str:
        source = self.for_tools if chat.tools else self.default
        if self.for_images and images_in(chat):
            source = self.for_images
            as_parts = True
        messages = [_message(each, as_parts, "[TOOL_CALLS]" in source) for each in chat.messages]
        if "single tool-call" in source:
            messages = _one_call_in_each_turn(messages)
        text: str = self._tokenizer.apply_chat_template(
            messages,
            tools=list(chat.tools.definitions) if chat.tools else None,
            chat_template=source,
            tokenize=False,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            continue_final_message=chat.continue_final_message,
            **chat.template_arguments,
        )
        return text


def _message(given: Mapping[str, Any], as_parts: bool, short_ids: bool) -> dict[str, Any]:
    message = dict(given)
    content = given["content"]
    pieces = [content] if isinstance(content, str) else content
    if as_parts or images_of(content):
        message["content"] = list(map(_part, pieces))
    else:
        message["content"] = "\n".join(pieces)
    if short_ids and "tool_call_id" in message:
        message["tool_call_id"] = _short(message["tool_call_id"])
    if short_ids and "tool_calls" in message:
        message["tool_calls"] = [c | {"id": _short(c.get("id", ""))} for c in message["tool_calls"]]
    return message


def _with_arguments_as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return {**message, "tool_calls": calls} if calls else message


def _with_descriptions(tools: Tools) -> Tools:
    described = [
        {**each, "function": {"description": "", **each["function"]}} for each in tools.definitions
    ]
    return replace(tools, definitions=described)


def _part(piece: str | Image) -> dict[str, str]:
    return {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image"}


def _one_call_in_each_turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Llama 3's template refuses several calls in a turn, so each gets its own, then its result."""
    rest = deque(messages)
    turns = []
    while rest:
        message = rest.popleft()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            turns.append(message)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        for call in calls:
            turns.append(message | {"tool_calls": [call]})
            answers = [each for each in results if each.get("tool_call_id") == call.get("id")][:1]
            turns += answers
            results = [each for each in results if not any(each is found for found in answers)]
        turns += results
    return turns


def _short(call_id: str) -> str:
    """Mistral's templates refuse any id but nine letters and digits, and clients make their own."""
    fits = re.fullmatch(r"[A-Za-z0-9]{9}", call_id)
    return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]
