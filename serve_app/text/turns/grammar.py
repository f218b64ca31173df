"""The grammar of a chat's turn: optional reasoning, then tool calls or a formatted answer."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from serve_app.errors import RequestError
from serve_app.messages import Grammar, Tools
from serve_app.text.grammar import JSON_DEFAULTS
from serve_app.text.grammar_limits import check_size
from serve_app.text.turns.formats import ToolFormat, TurnFormat
from serve_app.text.turns.samples import TAG
from serve_app.text.turns.values import parameter_schemas, required_parameters

_MOST_CHARACTERS = 500_000
_COMBINING = ("allOf", "anyOf", "oneOf", "$ref")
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
    if tags and not turns.header and prompt.rstrip().endswith(tags[1].rstrip()):
        tags = None  # the template has switched thinking off
    must_call = bool(tools and tools.required)
    form = turns.tools if tools and turns.tools and turns.tools.call else None
    if must_call and not form:
        raise RequestError(
            "tool_choice: this model's calls can be read, but not enforced. Use auto.",
            field="tool_choice",
        )
    if tools and answer and not form:
        raise RequestError(
            f"{answer.field}: it would keep this model from calling tools. Send one or the other.",
            field=answer.field,
        )
    guards_calls = bool(tools and tools.must_fit and form and _opening(form))
    if not must_call and not guards_calls and not (answer and (tags or tools)):
        return answer
    writer = _Writer(control_ids)
    header = writer.literal(turns.header)
    options = []
    if tools and form:
        is_free = not must_call and not answer
        options.append(writer.calls(form, tools, after_text=is_free))
        if is_free:
            options.append(f"{header} TEXT")
    if answer and not must_call:
        options.append(f"{header} {writer.answer(answer)}")
    thought = writer.thought(*tags, is_thinking) if tags else ""
    source = "\n".join([f"start: {thought} ({' | '.join(options)})", *writer.rules])
    return Grammar("lark", source, answer.field if answer and not must_call else "tools")


def _opening(form: ToolFormat) -> str:
    """The mark with which its calls begin, if they all have one."""
    start = (form.before + form.call).lstrip()
    return form.marks[0] if start.startswith(form.marks[0]) else ""


class _Writer:
    """Writes the parts of a Lark grammar. Each method returns an expression."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._control_ids = control_ids
        self._characters = self._operators = 0

    def thought(self, opening: str, closing: str, is_open: bool) -> str:
        rest = f"{self._text_up_to(closing)} /\\n{{0,2}}/"
        return rest if is_open else f"({self.literal(opening)} {rest})?"

    def answer(self, grammar: Grammar) -> str:
        check_size(grammar)  # which also refuses a schema that is not JSON
        if grammar.kind == "regex":
            return self._rule(f"/{regex_to_lark(grammar.source)}/" if grammar.source else '""')
        return self._json(json.loads(grammar.source))

    def calls(self, form: ToolFormat, tools: Tools, after_text: bool) -> str:
        """With `after_text`, the model is free until it opens a call. TEXT is what opens none."""
        arguments = {each["name"]: self._arguments(form, each) for each in tools.callable_functions}
        opening, _, closing = form.call.partition("ARGUMENTS")

        def call(start: str) -> str:
            each = (f"{self.literal(start.replace('NAME', n))} {a}" for n, a in arguments.items())
            return f"{self._rule(' | '.join(each))} {self.literal(closing)}"

        more = ""
        if tools.parallel and form.between is not None:
            more = f"({call(form.between + opening)})*"
        first = form.before + opening
        if not after_text:
            return self._rule(f"{call(first)} {more} {self.literal(form.after)}")
        mark = _opening(form)
        self.rules.append(
            f"TEXT: {_ANY_TEXT} & ~/(.|\\n)*{regex_to_lark(re.escape(mark))}(.|\\n)*/"
        )
        text = f"TEXT {self.literal(mark)}" if mark in self._control_ids else self._text_up_to(mark)
        rest = f"{call(first.partition(mark)[2])} {more} {self.literal(form.after)}"
        return f"{text} {rest}"

    def _arguments(self, form: ToolFormat, function: Mapping[str, Any]) -> str:
        schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        schema = {"type": "object", **schema}
        # A small model may invent arguments for ever. But a combined schema has more of its own.
        if schema.get("properties") is not None and schema.keys().isdisjoint(_COMBINING):
            schema.setdefault("additionalProperties", False)
        self._operators = check_size(Grammar("json", json.dumps(schema), "tools"), self._operators)
        if form.has_xml_arguments:
            return self._rule(self._xml(schema) or '""')
        return self._json(schema)

    def _xml(self, schema: dict[str, Any]) -> str:
        """Qwen's parameters: strings are written bare, and all else as JSON."""
        parts = []
        closing = "\n</parameter>\n"
        shared: dict[str, Any] = {
            key: schema[key] for key in ("$defs", "definitions") if key in schema
        }
        leniency = {key: schema[key] for key in ("x-guidance",) if key in schema}
        required = required_parameters(schema)
        parameters = parameter_schemas(schema)
        for name, parameter in parameters.items():
            options = [parameter]
            if isinstance(parameter.get("anyOf"), list):
                options = parameter["anyOf"]
            values = [self._xml_value(shared, option | leniency, closing) for option in options]
            if not parameter.get("type"):  # what has no type is read as bare text
                values = [self._text_up_to(closing)]
            value = f"({' | '.join(values)})"
            opening = self.literal(f"<parameter={name}>\n")
            parts.append(f"({opening} {value}){'' if name in required else '?'}")
        is_closed = schema.get("additionalProperties", not parameters) is False
        if schema.get("patternProperties") or not is_closed:  # validation holds these to the schema
            opening = self.literal("<parameter=") + r" /[^>\n]{1,200}>\n/"
            parts.append(f"({opening} {self._text_up_to(closing)})*")
        return " ".join(parts)

    def _xml_value(self, shared: dict[str, Any], schema: dict[str, Any], closing: str) -> str:
        choices = schema.get("enum") or [schema.get("const")]
        kinds = schema.get("type")
        if isinstance(choices, list) and all(isinstance(choice, str) for choice in choices):
            return " | ".join(self.literal(choice + closing, are_marks=False) for choice in choices)
        if kinds == "string" or (isinstance(kinds, list) and "string" in kinds):
            return self._text_up_to(closing)
        needed = shared if "$ref" in str(schema) else {}
        return f"{self._json(needed | schema)} {self.literal(closing)}"

    def _json(self, schema: object) -> str:
        """A rule of its own for each schema, since its references count from its own root."""
        if isinstance(schema, dict):
            schema = {"x-guidance": JSON_DEFAULTS, **schema}
        return self._rule(f"%json {json.dumps(schema)}")

    def _text_up_to(self, end: str) -> str:
        first_tag = TAG.match(end.strip())
        if (first_tag[0] if first_tag else end.strip()) in self._control_ids:
            return f"{_ANY_TEXT} {self.literal(end.strip())}"
        return self._rule(f"{_ANY_TEXT} {self.literal(end)}", "[lazy]")

    def literal(self, text: str, are_marks: bool = True) -> str:
        """No text matches a control token, so a format's own are given by their ids."""
        tokens = [tag for tag in TAG.findall(text) if are_marks and tag in self._control_ids]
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
