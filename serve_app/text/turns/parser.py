"""Split a chat's answer, as it is generated, into reasoning, text and tool calls."""

import json
import re
import secrets
import string
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from serve_app.engine.tasks.detokenize import StopScanner
from serve_app.events import Update
from serve_app.messages import ToolCall, Tools
from serve_app.text.turns.formats import (
    CALLS_FIELD,
    REASONING_FIELDS,
    Call,
    ToolFormat,
    TurnFormat,
)
from serve_app.text.turns.values import parameter_schemas

_REASONING = REASONING_FIELDS[0]
_CONTENT = "content"
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)


class ChatTurnParser:
    def __init__(
        self,
        turns: TurnFormat,
        tools: Tools | None,
        prompt: str,
        stops: Sequence[str] = (),
        keep_stop_text: bool = False,
    ) -> None:
        self._tools = tools
        self._format = turns.tools if tools else None
        self._fields = _fields(turns, self._format)
        self.marks = json.dumps(self._fields, ensure_ascii=False).replace("\\", "")
        """Holds the text of every token that the parser must be shown."""
        self.marks += "".join(self._format.marks) if self._format else ""
        tags = turns.reasoning_tags()
        self.is_thinking = bool(tags and prompt.rstrip().endswith(tags[0].rstrip()))
        """Whether the chat template has already opened the reasoning."""
        self.raw_stops = [s for s in stops if any(mark.strip() in s for mark in turns.marks)]
        """The stops that spell a mark. The others act only on the answer's text, and here."""
        self._stops = StopScanner([s for s in stops if s not in self.raw_stops], keep_stop_text)
        self._parser = _parser(self._fields, prefix=tags[0] if tags and self.is_thinking else "")
        self._unsettled = ""  # all that the parser was fed since the last call
        self._call_so_far = ""  # up to a closing mark that stood inside a value
        self._reasoning = _Trimmed(trims_start=True)
        self._content = _Trimmed(trims_start=self.is_thinking)
        self._has_called = False
        self.is_in_reasoning = self.is_thinking

    def parse(self, update: Update) -> Update:
        finish = update.finish
        events = self._feed(update.text, is_last=bool(finish))
        calls: list[ToolCall] = []
        is_reasoning = self.is_in_reasoning
        while events:
            event = events.popleft()
            kind = event["type"]
            field = event["field"]
            if kind == "region_open" and field == _REASONING:
                self._content.trims_start = True
                is_reasoning = self.is_in_reasoning = True
            elif kind == "region_close" and field == _REASONING:
                self.is_in_reasoning = False
            elif kind == "region_chunk" and field != CALLS_FIELD:
                part = self._reasoning if field == _REASONING else self._content
                part.add(event["text"])
            elif kind == "region_close" and field == CALLS_FIELD:
                found = self._close_call(**event["value"])
                if found is None:
                    events = self._reopen(event["value"]["opening"], is_last=bool(finish))
                calls += found or ()
            if calls and self._tools and not self._tools.parallel:
                del calls[1:]
                finish = finish or "stop_sequence"
                break
        self._has_called |= bool(calls)
        text = self._content.take(with_the_end=bool(finish) and not self._has_called)
        text = self._stops.push(text, last=bool(finish))
        return replace(
            update,
            text=text,
            reasoning=self._reasoning.take(with_the_end=False),
            tool_calls=calls,
            is_reasoning=is_reasoning,
            stop=self._stops.matched or update.stop,
            finish="stop_sequence" if self._stops.matched else finish,
        )

    def _feed(self, text: str, is_last: bool) -> deque[dict[str, Any]]:
        self._unsettled += text
        events = deque(self._parser.feed(text))
        if is_last:
            events += self._parser.finalize()[1]
        return events

    def _reopen(self, opening: str, is_last: bool) -> deque[dict[str, Any]]:
        """ResponseParser cannot take back a close, so a new one reads the rest of the call."""
        text = opening + self._unsettled
        self._unsettled = ""
        self._parser = _parser(self._fields, prefix="")
        return self._feed(text, is_last)

    def _close_call(self, opening: str, body: str, closing: str) -> list[ToolCall] | None:
        """None if the call goes on. One that is malformed becomes text again, so none is lost."""
        self._unsettled = self._unsettled.partition(opening + body + closing or "\0")[2]
        body = self._call_so_far + body
        self._call_so_far = ""
        calls = self._calls_in(opening, body, closing)
        if calls:
            return calls
        if opening and closing and self._ends_inside_a_value(body):
            self._call_so_far = body + closing
            return None
        self._content.add(opening + body + closing)
        return []

    def _ends_inside_a_value(self, body: str) -> bool:
        if self._format and self._format.has_xml_arguments:
            return "<parameter=" in body and not body.rstrip().endswith("</parameter>")
        return '"' in _JSON_STRING.sub("", body)

    def _calls_in(self, opening: str, body: str, closing: str) -> list[ToolCall]:
        try:
            calls = [_tool_call(call) for call in self._decode(opening, body, closing)]
        except (ValueError, LookupError, RecursionError):
            return []
        # Without a mark, only the tool's name tells a call from an answer in JSON.
        if not opening and any(call.name not in self._parameters for call in calls):
            return []
        return calls

    @cached_property
    def _parameters(self) -> dict[str, dict[str, Any]]:
        """The schemas of each tool's parameters."""
        functions = self._tools.functions if self._tools else []
        return {each["name"]: parameter_schemas(each.get("parameters")) for each in functions}

    def _decode(self, opening: str, body: str, closing: str) -> list[Call]:
        assert self._format
        field = self._format.field
        is_xml = self._format.has_xml_arguments or field.get("content") == "xml-inline"
        if is_xml and not closing:
            return []  # half of such a call would still parse
        if self._format.decode:
            return self._format.decode(body, self._parameters)
        tools = [
            {"name": name, "parameters": {"properties": properties}}
            for name, properties in self._parameters.items()
        ]
        if closing:  # so that it ends only at the last closing mark
            field = {key: value for key, value in field.items() if not key.startswith("close")}
            field["close_pattern"] = rf"(?:{_pattern(self._format.field, 'close')})\Z"
        parser = _parser({CALLS_FIELD: field}, prefix="", tools=tools)
        parser.feed(opening + body + closing)
        value = parser.finalize()[0][CALLS_FIELD]
        return [call for item in _as_list(value) for call in _as_list(item)]


def opens_in(text: str, region: Mapping[str, Any]) -> bool:
    parser = _parser({_CONTENT: {}, CALLS_FIELD: _with_its_marks(region)}, prefix="")
    events = [*parser.feed(text), *parser.finalize()[1]]
    return any(event["field"] == CALLS_FIELD for event in events)


def _fields(turns: TurnFormat, tool_format: ToolFormat | None) -> dict[str, Any]:
    """The regions of a turn, as ResponseParser takes them."""
    saved = turns.template["fields"] if turns.template else {}
    fields: dict[str, Any] = {_CONTENT: {"close": list(turns.framing)} if turns.framing else {}}
    if turns.header and not turns.framing:  # a plain word, which later in an answer is text
        fields[_CONTENT] = {"close_pattern": rf"\A{re.escape(turns.header)}"}
    for name, field in saved.items():
        if name not in (*REASONING_FIELDS, CALLS_FIELD):
            fields[name] = _as_plain_text(field)
    if turns.reasoning:
        region = _as_plain_text(turns.reasoning)
        if not saved:  # later in an answer, the tag is only being talked about
            region["open_pattern"] = rf"\A\s*{re.escape(region.pop('open'))}"
        fields[_REASONING] = region
    if tool_format:
        fields[CALLS_FIELD] = _with_its_marks(tool_format.field)
    return fields


def _parser(fields: Mapping[str, Any], **arguments: Any) -> ResponseParser:
    """No anchor is looked for: of the prompt, it is only ever given an open reasoning tag."""
    return ResponseParser({"start_anchor": "\0", "fields": fields}, **arguments)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_plain_text(field: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in field.items() if key.startswith(("open", "close"))}


def _pattern(field: Mapping[str, Any], side: str) -> str:
    literals = field.get(side) or []
    escaped = map(re.escape, [literals] if isinstance(literals, str) else literals)
    return field.get(f"{side}_pattern") or "|".join(escaped)


def _with_its_marks(field: Mapping[str, Any]) -> dict[str, Any]:
    """The same region, unparsed, with the text that opened and closed it."""
    close = _pattern(field, "close")
    closing = {"close_pattern": f"(?P<closing>{close})"} if close else {}
    return closing | {
        # `closing` stays empty if the answer ends inside the region.
        "open_pattern": f"(?P<opening>{_pattern(field, 'open')})(?P<closing>)",
        "content_args": {"strip": False},
        "transform": {"opening": "{opening}", "body": "{content}", "closing": "{closing}"},
    }


class _Trimmed:
    """Text whose outer whitespace is held back, since around a mark it is only layout."""

    def __init__(self, trims_start: bool) -> None:
        self.trims_start = trims_start
        self._held = ""
        self._has_begun = False

    def add(self, text: str) -> None:
        self._held += text

    def take(self, with_the_end: bool) -> str:
        if self.trims_start and not self._has_begun:
            self._held = self._held.lstrip()
        text = self._held if with_the_end else self._held.rstrip()
        self._held = self._held[len(text) :]
        self._has_begun |= bool(text)
        return text


def _tool_call(call: Call) -> ToolCall:
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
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
