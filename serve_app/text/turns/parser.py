"""Split a chat's answer, as it is generated, into reasoning, text and tool calls."""

import json
import re
import secrets
import string
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from serve_app.messages import ToolCall, Tools, Update
from serve_app.text.turns.formats import (
    CALLS_FIELD,
    REASONING_FIELDS,
    Call,
    TurnFormat,
    xml_properties,
)

_REASONING, _CONTENT = REASONING_FIELDS[0], "content"


class ChatTurnParser:
    def __init__(self, turns: TurnFormat, tools: Tools | None, prompt: str) -> None:
        self._format, self._tools = turns.tools if tools else None, tools
        own = turns.template["fields"] if turns.template else {}
        fields: dict[str, Any] = {_CONTENT: {}} | {
            name: _as_plain_text(field)
            for name, field in own.items()
            if name not in (*REASONING_FIELDS, CALLS_FIELD)
        }
        if turns.reasoning:
            fields[_REASONING] = region = _as_plain_text(turns.reasoning)
            if not own:  # later in an answer, the tag is only being talked about
                region["open_pattern"] = rf"\A\s*{re.escape(region.pop('open'))}"
        if self._format:
            fields[CALLS_FIELD] = _with_its_marks(self._format.field)
        self.marks = json.dumps(fields, ensure_ascii=False).replace("\\", "")
        """Holds the text of every token that the parser must be shown."""
        self.marks += "".join(self._format.marks) if self._format else ""
        tags = turns.reasoning_tags()
        self.is_thinking = bool(tags and prompt.rstrip().endswith(tags[0].rstrip()))
        """Whether the chat template has already opened the reasoning."""
        self._parser = _parser(fields, prefix=tags[0] if tags and self.is_thinking else "")
        self._reasoning, self._content = _Trimmed(True), _Trimmed(self.is_thinking)
        self._has_called = False

    def parse(self, update: Update) -> Update:
        events, finish = self._parser.feed(update.text), update.finish
        if finish:
            events += self._parser.finalize()[1]
        calls: list[ToolCall] = []
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_open" and field == _REASONING:
                self._content.trims_start = True
            elif kind == "region_chunk" and field != CALLS_FIELD:
                (self._reasoning if field == _REASONING else self._content).add(event["text"])
            elif kind == "region_close" and field == CALLS_FIELD:
                calls += self._calls_in(**event["value"])
            if calls and self._tools and not self._tools.parallel:
                calls, finish = calls[:1], finish or "stop_sequence"
                break
        self._has_called |= bool(calls)
        return replace(
            update,
            text=self._content.take(with_the_end=bool(finish) and not self._has_called),
            reasoning=self._reasoning.take(with_the_end=False),
            tool_calls=calls,
            finish=finish,
        )

    def _calls_in(self, opening: str, body: str, closing: str) -> list[ToolCall]:
        """A region that holds no well-formed call becomes text again, so nothing is lost."""
        try:
            calls = [_tool_call(call) for call in self._decode(opening, body, closing)]
        except (ValueError, LookupError, RecursionError):
            calls = []
        # Without a mark, only the tool's name tells a call from an answer in JSON.
        names = (
            [tool["function"]["name"] for tool in self._tools.definitions] if self._tools else []
        )
        if not calls or not (opening or all(call.name in names for call in calls)):
            self._content.add(opening + body + closing)
            return []
        return calls

    def _decode(self, opening: str, body: str, closing: str) -> list[Call]:
        assert self._format
        assert self._tools
        if self._format.decode:
            return self._format.decode(body)
        field = self._format.field
        if not closing and field.get("content") == "xml-inline":
            return []  # half of such a call would still parse
        tools = [
            {
                "name": each["name"],
                "parameters": {"properties": xml_properties(each.get("parameters"))},
            }
            for each in (tool["function"] for tool in self._tools.definitions)
        ]
        parser = _parser({CALLS_FIELD: field}, prefix="", tools=tools)
        parser.feed(opening + body + closing)
        value = parser.finalize()[0][CALLS_FIELD]
        items = value if isinstance(value, list) else [value]
        return [call for item in items for call in (item if isinstance(item, list) else [item])]


def _parser(fields: Mapping[str, Any], **arguments: Any) -> ResponseParser:
    """No anchor is looked for: of the prompt, it is only ever given an open reasoning tag."""
    return ResponseParser({"start_anchor": "\0", "fields": fields}, **arguments)


def _as_plain_text(field: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in field.items() if key.startswith(("open", "close"))}


def _with_its_marks(field: Mapping[str, Any]) -> dict[str, Any]:
    """The same region, unparsed, with the text that opened and closed it."""

    def pattern(side: str) -> str:
        literals = field.get(side) or []
        escaped = map(re.escape, [literals] if isinstance(literals, str) else literals)
        return field.get(f"{side}_pattern") or "|".join(escaped)

    closing = {"close_pattern": f"(?P<closing>{pattern('close')})"} if pattern("close") else {}
    return closing | {
        # `closing` stays empty if the answer ends inside the region.
        "open_pattern": f"(?P<opening>{pattern('open')})(?P<closing>)",
        "content_args": {"strip": False},
        "transform": {"opening": "{opening}", "body": "{content}", "closing": "{closing}"},
    }


class _Trimmed:
    """Text whose outer whitespace is held back, since around a mark it is only layout."""

    def __init__(self, trims_start: bool) -> None:
        self.trims_start = trims_start
        self._held, self._has_begun = "", False

    def add(self, text: str) -> None:
        self._held += text

    def take(self, with_the_end: bool) -> str:
        if self.trims_start and not self._has_begun:
            self._held = self._held.lstrip()
        text = self._held if with_the_end else self._held.rstrip()
        self._held, self._has_begun = self._held[len(text) :], self._has_begun or bool(text)
        return text


def _tool_call(call: Call) -> ToolCall:
    call = (
        call["function"]
        if isinstance(call, dict) and isinstance(call.get("function"), dict)
        else call
    )
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("a call has no name")
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are not an object")
    # Mistral's templates take back only ids of nine letters and digits.
    name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return ToolCall(name, call["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
