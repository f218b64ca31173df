"""Render a chat with a model's template, whichever shape of message that template takes."""

import copy
import hashlib
import json
import re
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from serve_app.errors import RequestError, summary
from serve_app.messages import Chat, Part, Tools, images_in, parts_of, text_part
from serve_app.text.system_messages import fold_into_user_turns, merge_leading

_PROBE = "a probe of the template"
_SECOND_PROBE = "another probe of it"
_ASKED = [{"role": "user", "content": _PROBE}]
_QUESTION = {"role": "user", "content": "A question."}
_ANSWER = {"role": "assistant", "content": "An answer."}
_CALL = {"id": "0" * 9, "type": "function", "function": {"name": "a", "arguments": {"b": 1}}}
_JINJA = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_WORD = re.compile(r"\w+")
_USUAL_ROLES = ("system", "user", "assistant", "tool")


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
        self._probes: dict[Hashable, bool] = {}

    def render(self, chat: Chat) -> str:
        try:
            chat = self._with_every_system_message(chat)
            if any("tool_calls" in message for message in chat.messages) and self._takes_json_text:
                chat = _with_arguments_as_text(chat)
            if chat.tools and self._needs_descriptions:
                chat = _with_descriptions(chat)
            return self._render(chat, self._needs_parts)
        except Exception as error:  # a template may raise anything
            raise RequestError(
                f"messages: the chat template refused them. {summary(error, 200)}", field="messages"
            ) from None

    @property
    def reads_tools(self) -> bool:
        return re.search(r"\{[{%][^}]*\btools\b", self.for_tools) is not None

    def mentions(self, key: str) -> bool:
        """Whether it can read this key of a message or of a part."""
        return key in self._names

    @cached_property
    def _names(self) -> frozenset[str]:
        source = " ".join([self.default, self.for_tools, self.for_images or ""])
        return frozenset(word for code in _JINJA.findall(source) for word in _WORD.findall(code))

    def _with_every_system_message(self, chat: Chat) -> Chat:
        """Agents send several, and many templates refuse or drop all but the first."""
        if all(message["role"] != "system" for message in chat.messages[1:]):
            return chat
        first, second = ({"role": "system", "content": text} for text in (_PROBE, _SECOND_PROBE))
        messages = list(chat.messages)
        if not self._shows("two system messages", chat, [first, second, _QUESTION]):
            messages = merge_leading(messages)
        late = {
            "a system message after a question": [first, _QUESTION, second],
            "one between two turns": [first, _QUESTION, _ANSWER, second, _QUESTION],
        }
        if not all(self._shows(name, chat, probe) for name, probe in late.items()):
            messages = fold_into_user_turns(messages)
        return replace(chat, messages=messages)

    def _reads_parts(self, role: str, chat: Chat) -> bool:
        """Whether it shows each text part of such a message, and not Python's view of the list."""
        role = role if role in _USUAL_ROLES else "user"
        message = {"role": role, "content": [text_part(_PROBE), text_part(_SECOND_PROBE)]}
        chats: dict[str, list[Any]] = {
            "system": [message, _QUESTION],
            "user": [message],
            "assistant": [_QUESTION, message, _QUESTION],
            "tool": [
                _QUESTION,
                _ANSWER | {"tool_calls": [_CALL]},
                message | {"tool_call_id": _CALL["id"], "name": "a"},
            ],
        }
        return self._shows(role, chat, chats[role], as_parts=True)

    def _shows(
        self, name: str, like: Chat, messages: Sequence[Mapping[str, Any]], as_parts: bool = False
    ) -> bool:
        """Whether both probes reach the prompt, with the template that `like` would get."""
        source = self._source_for(like)
        if (name, source) not in self._probes:
            if self._needs_parts:
                messages = list(map(_with_parts, messages))
            try:
                text = self._apply(source, messages, Chat(messages))
            except Exception:
                text = ""
            is_printed = as_parts and re.search(r"""['"]type['"]: ['"]text['"]""", text)
            self._probes[name, source] = _PROBE in text and _SECOND_PROBE in text and not is_printed
        return self._probes[name, source]

    @cached_property
    def _needs_parts(self) -> bool:
        """Some processors' templates loop over a message's parts, and drop a plain string."""
        if _PROBE in self._attempt(Chat(_ASKED), as_parts=False):
            return False
        return _PROBE in self._attempt(Chat(_ASKED), as_parts=True)

    @cached_property
    def _takes_json_text(self) -> bool:
        """DeepSeek's adds a call's arguments to a string, and so fails on an object."""
        turn = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        return self._needs(_with_arguments_as_text, Chat([*_ASKED, turn], False))

    @cached_property
    def _needs_descriptions(self) -> bool:
        """gpt-oss's fails on a tool that has none."""
        function = {"name": "a", "parameters": {"type": "object", "properties": {}}}
        tools = Tools([{"type": "function", "function": function}])
        return self._needs(_with_descriptions, Chat(_ASKED, tools=tools))

    def _needs(self, change: Callable[[Chat], Chat], chat: Chat) -> bool:
        """Whether it takes the chat only after that change."""
        if self._attempt(chat, self._needs_parts):
            return False
        return bool(self._attempt(change(chat), self._needs_parts))

    def _attempt(self, chat: Chat, as_parts: bool) -> str:
        try:
            return self._render(chat, as_parts)
        except Exception:
            return ""

    def _source_for(self, chat: Chat) -> str:
        if self.for_images and images_in(chat):
            return self.for_images
        return self.for_tools if chat.tools else self.default

    def _render(self, chat: Chat, as_parts: bool) -> str:
        source = self._source_for(chat)
        if self.for_images and images_in(chat):
            as_parts = True
        messages = [self._message(message, chat, as_parts) for message in chat.messages]
        if "[TOOL_CALLS]" in source:
            messages = list(map(_with_short_ids, messages))
        if "single tool-call" in source:
            messages = _one_call_in_each_turn(messages)
        return self._apply(source, messages, chat)

    def _message(self, message: Mapping[str, Any], chat: Chat, as_parts: bool) -> dict[str, Any]:
        """Its parts stay parts where the template reads those. Otherwise each gets a line."""
        parts = parts_of(message["content"])
        is_plain_text = all(part.keys() == {"type", "text"} for part in parts)
        if as_parts or not is_plain_text:
            return _with_parts(message)
        if len(parts) > 1 and self._reads_parts(message["role"], chat):
            return _with_parts(message)
        return {**message, "content": "\n".join(part["text"] for part in parts)}

    def _apply(self, source: str, messages: Sequence[Mapping[str, Any]], chat: Chat) -> str:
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


def _with_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    return {**message, "content": list(map(_without_pixels, parts_of(message["content"])))}


def _without_pixels(part: Part) -> Part:
    return {key: value for key, value in part.items() if key != "image"}


def _with_short_ids(given: Mapping[str, Any]) -> dict[str, Any]:
    message = dict(given)
    if "tool_call_id" in message:
        message["tool_call_id"] = _short(message["tool_call_id"])
    if "tool_calls" in message:
        message["tool_calls"] = [c | {"id": _short(c.get("id", ""))} for c in message["tool_calls"]]
    return message


def _with_arguments_as_text(chat: Chat) -> Chat:
    chat = copy.deepcopy(chat)
    for message in chat.messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return chat


def _with_descriptions(chat: Chat) -> Chat:
    tools = copy.deepcopy(chat.tools)
    for function in tools.functions if tools else ():
        function.setdefault("description", "")  # last, since templates print keys in their order
    return replace(chat, tools=tools)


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
