"""The grammar of a chat's turn: optional reasoning, then tool calls or a formatted answer."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from serve_app.errors import RequestError
from serve_app.messages import Grammar, Tools
from serve_app.text.grammar import JSON_DEFAULTS, refusal
from serve_app.text.grammar_limits import check_size
from serve_app.text.turns.formats import ToolFormat, TurnFormat, xml_properties

_MOST_CHARACTERS = 500_000
_ANY_TEXT = r"/(.|\n)*/"


def turn_grammar(
    turns: TurnFormat,
    tools: Tools | None,
    answer: Grammar | None,
    control_ids: Mapping[str, int],
    prompt: str,
    is_thinking: bool,
) -> Grammar | None:
    """None if the turn is free. `answer` is the format that the request asks its text to have."""
    tags = turns.reasoning_tags()
    if tags and prompt.rstrip().endswith(tags[1].rstrip()):
        tags = None  # the template has switched thinking off
    must_call = bool(tools and tools.required)
    if not must_call and not (answer and (tags or tools)):
        return answer
    writer = _Writer(control_ids)
    options = []
    if tools and turns.tools and turns.tools.call:
        options.append(writer.calls(turns.tools, tools))
    elif must_call:
        raise RequestError(
            "tool_choice: this model's calls can be read, but not enforced. Use auto.",
            field="tool_choice",
        )
    if answer and not must_call:
        options.append(writer.answer(answer))
    thought = writer.thought(*tags, is_thinking) if tags else ""
    source = "\n".join([f"start: {thought} ({' | '.join(options)})", *writer.rules])
    return Grammar("lark", source, answer.field if answer and not must_call else "tools")


class _Writer:
    """Writes the parts of a Lark grammar. Each method returns an expression."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._control_ids = control_ids
        self._characters = self._operators = 0

    def thought(self, opening: str, closing: str, is_open: bool) -> str:
        rest = f"{self._text_up_to(closing)} /\\n{{0,2}}/"
        return rest if is_open else f"({self._literal(opening, opening.strip())} {rest})?"

    def answer(self, grammar: Grammar) -> str:
        check_size(grammar)
        if grammar.kind == "regex":
            return self._rule(f"/{regex_to_lark(grammar.source)}/" if grammar.source else '""')
        try:
            return self._json(json.loads(grammar.source))
        except ValueError as error:
            raise refusal(grammar, str(error)) from None

    def calls(self, form: ToolFormat, tools: Tools) -> str:
        functions = [tool["function"] for tool in tools.definitions]
        allowed = [f for f in functions if not tools.required or f["name"] in tools.required]
        call = self._rule(" | ".join(self._call(form, function) for function in allowed))
        many = tools.parallel and form.between is not None
        more = f"({self._literal(form.between or '', *form.marks)} {call})*" if many else ""
        before, after = (self._literal(text, *form.marks) for text in (form.before, form.after))
        return self._rule(f"{before} {call} {more} {after}")

    def _call(self, form: ToolFormat, function: Mapping[str, Any]) -> str:
        schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        schema = {"type": "object", **schema}
        if schema.get("properties") is not None:  # or a small model may invent arguments for ever
            schema.setdefault("additionalProperties", False)
        self._operators = check_size(Grammar("json", json.dumps(schema), "tools"), self._operators)
        arguments = self._xml(schema) if form.has_xml_arguments else self._json(schema)
        opening, _, closing = form.call.partition("ARGUMENTS")
        opening = self._literal(opening.replace("NAME", function["name"]), *form.marks)
        return f"{opening} {arguments} {self._literal(closing, *form.marks)}"

    def _xml(self, schema: Mapping[str, Any]) -> str:
        """Qwen's parameters: strings are written bare, and all else as JSON."""
        parts = []
        closing = "\n</parameter>\n"
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        for name, parameter in xml_properties(schema).items():
            options = (
                parameter["anyOf"] if isinstance(parameter.get("anyOf"), list) else [parameter]
            )
            values = [self._xml_value(shared, option, closing) for option in options]
            value = f"({' | '.join(values)})"
            opening = self._literal(f"<parameter={name}>\n")
            parts.append(
                f"({opening} {value}){'' if name in (schema.get('required') or ()) else '?'}"
            )
        return " ".join(parts)

    def _xml_value(self, shared: dict[str, Any], schema: dict[str, Any], closing: str) -> str:
        choices = schema.get("enum") or [schema.get("const")]
        kinds = schema.get("type")
        if isinstance(choices, list) and all(isinstance(choice, str) for choice in choices):
            return " | ".join(self._literal(choice + closing) for choice in choices)
        if kinds == "string" or (isinstance(kinds, list) and "string" in kinds):
            return self._text_up_to(closing)
        needed = shared if "$ref" in str(schema) else {}
        return f"{self._json(needed | schema)} {self._literal(closing)}"

    def _json(self, schema: object) -> str:
        """A rule of its own for each schema, since its references count from its own root."""
        if isinstance(schema, dict):
            schema = {"x-guidance": JSON_DEFAULTS, **schema}
        return self._rule(f"%json {json.dumps(schema)}")

    def _text_up_to(self, end: str) -> str:
        if end.strip() in self._control_ids:
            return f"{_ANY_TEXT} {self._literal(end.strip(), end.strip())}"
        return self._rule(f"{_ANY_TEXT} {self._literal(end)}", "[lazy]")

    def _literal(self, text: str, *marks: str) -> str:
        """No text matches a control token, so those among `marks` are given by their ids."""
        tokens = [mark for mark in marks if mark in self._control_ids]
        pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(
            f"<[{self._control_ids[piece]}]>"
            if piece in tokens
            else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        )

    def _rule(self, expression: str, attributes: str = "") -> str:
        self._characters += len(expression)
        if self._characters > _MOST_CHARACTERS:
            message = f"tools: their grammar would have over {_MOST_CHARACTERS} characters."
            raise RequestError(message, field="tools")
        self.rules.append(f"rule_{len(self.rules)}{attributes}: {expression}")
        return f"rule_{len(self.rules) - 1}"
