"""How models write their reasoning and their tool calls."""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from serve_app.text.turns.values import as_its_schema_says, read_value

Call = dict[str, Any]
"""{"name": ..., "arguments": ...}, as far as the model got it right."""
Parameters = Mapping[str, Mapping[str, dict[str, Any]]]
"""For each tool, the schemas of its parameters."""

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CALLS_FIELD = "tool_calls"
_BETWEEN_VALUES = "; \t\r\n"
_MISTRAL_HEAD = re.compile(r"(?P<name>[\w./:-]+)(\[CALL_ID\]\w*)?\[ARGS\]\s*")
_TOOL_TAG = re.compile(r"<\|?/?tool_call\w*\|?>")
_XML_OPENING = re.compile(r"<parameter=([^>\n]+)>")
# A value may spell the closing tag, so it ends only where another parameter or nothing follows.
_XML_PARAMETER = re.compile(
    r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
    re.DOTALL,
)


@dataclass(frozen=True)
class ToolFormat:
    field: Mapping[str, Any]
    """The region that holds calls, as transformers' ResponseParser takes it."""
    decode: Callable[[str, Parameters], list[Call]] | None
    """Reads that region's body, and may raise ValueError. With None, `field` says how to."""
    marks: tuple[str, ...]
    """Text that may be a single added token, and then is written as that token."""
    call: str = ""
    """One call, with NAME and ARGUMENTS in it. It is empty if a grammar cannot be made."""
    before: str = ""
    between: str | None = ""
    """What lies between two calls, or None if there can only be one."""
    after: str = ""
    has_xml_arguments: bool = False


@dataclass(frozen=True)
class TurnFormat:
    reasoning: Mapping[str, Any] | None
    """The region that holds reasoning, as transformers' ResponseParser takes it."""
    tools: ToolFormat | None
    template: Mapping[str, Any] | None = None
    """The tokenizer's own `response_template`, from which the two above were taken."""
    framing: tuple[str, ...] = ()
    """Marks outside both regions that are no part of the answer."""
    header: str = ""
    """What opens the answer, in a format that gives each part of a turn a header."""
    written_tags: tuple[str, str] | None = None
    """How the chat template opens and closes reasoning. `reasoning` may only have patterns."""

    @property
    def marks(self) -> tuple[str, ...]:
        """The text that opens or closes its reasoning and its calls."""
        return (*(self.reasoning_tags() or ()), *(self.tools.marks if self.tools else ()))

    def reasoning_tags(self) -> tuple[str, str] | None:
        region = self.reasoning or {}
        written = self.written_tags or (None, None)
        opening = region["open"] if isinstance(region.get("open"), str) else written[0]
        closing = region["close"] if isinstance(region.get("close"), str) else written[1]
        return (opening, closing) if opening and closing else None


def _json_values(text: str, _: Parameters) -> list[Any]:
    """Every JSON value in the text, with lists spread out."""
    values = []
    while text := text.lstrip(_BETWEEN_VALUES):
        value, end = json.JSONDecoder().raw_decode(text)
        values += value if isinstance(value, list) else [value]
        text = text[end:]
    return values


def _mistral_calls(text: str, _: Parameters) -> list[Call]:
    """Read from left to right, since a string may spell a mark."""
    calls = []
    while text := text.lstrip(_BETWEEN_VALUES):
        text = text.removeprefix("[TOOL_CALLS]").lstrip()
        head = _MISTRAL_HEAD.match(text)
        value, end = json.JSONDecoder().raw_decode(text, head.end() if head else 0)
        if head:
            calls.append({"name": head["name"], "arguments": value})
        else:
            calls += value if isinstance(value, list) else [value]
        text = text[end:]
    return calls


def _xml_call(text: str, parameters: Parameters) -> list[Call]:
    name, _, body = text.partition(">")
    schemas = parameters.get(name, {})
    if not has_whole_xml_parameters(body, schemas):
        raise ValueError("its parameters are unclear")
    arguments = {
        found["key"]: as_its_schema_says(found["value"], schemas.get(found["key"], {}))
        for found in _XML_PARAMETER.finditer(body)
    }
    return [{"name": name, "arguments": arguments}]


def _json_or_python(text: str, parameters: Parameters) -> list[Call]:
    text = _TOOL_TAG.sub("", text).strip()
    if text.startswith("{"):
        return _json_values(text, parameters)
    try:
        listed: Any = ast.parse(text, mode="eval").body
        if any(call.args for call in listed.elts):
            raise ValueError("an argument has no name")
        return [
            {"name": ast.unparse(call.func), "arguments": dict(map(_keyword, call.keywords))}
            for call in listed.elts
        ]
    except (SyntaxError, AttributeError, MemoryError):
        raise ValueError("it is no list of calls") from None


def _keyword(keyword: ast.keyword) -> tuple[str, Any]:
    written = ast.unparse(keyword.value)
    value, end = read_value(written, 0)
    if end < len(written):
        raise ValueError("an argument is an expression")
    return str(keyword.arg), value


def has_whole_xml_parameters(body: str, names: Collection[str]) -> bool:
    """False if text lies between the parameters, or one that was left open holds the next."""
    found = list(_XML_PARAMETER.finditer(body))
    keys = [parameter["key"] for parameter in found]
    inner = {key for each in found for key in _XML_OPENING.findall(each["value"])}
    holds_a_parameter = bool(inner & ({*names} - {*keys})) or bool(inner and not names)
    has_stray_text = bool(_XML_PARAMETER.sub("", body).strip())
    return len(keys) == len(set(keys)) and not holds_a_parameter and not has_stray_text


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_HERMES_MARKS = ("<tool_call>", "</tool_call>")
_MISTRAL_FIELD = {"open": "[TOOL_CALLS]"}
_MISTRAL_MARKS = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")
TOOL_FORMATS = {
    "hermes": ToolFormat(
        {"open": "<tool_call>", "close": "</tool_call>"},
        _json_values,
        _HERMES_MARKS,
        f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
        between="\n",
    ),
    "qwen_xml": ToolFormat(
        {
            "open_pattern": r"<tool_call>\s*<function=",
            "close_pattern": r"</function>\s*</tool_call>",
        },
        _xml_call,
        _HERMES_MARKS,
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        between="\n",
        has_xml_arguments=True,
    ),
    "llama3": ToolFormat(
        {"open_pattern": r'<\|python_tag\|>|(?=\{\s*"(?:name|type)")'},
        _json_values,
        ("<|python_tag|>",),
        _JSON_CALL.replace("arguments", "parameters"),
        between=None,
    ),
    "mistral": ToolFormat(
        _MISTRAL_FIELD, _mistral_calls, _MISTRAL_MARKS, _JSON_CALL, "[TOOL_CALLS][", ", ", "]"
    ),
    "mistral_args": ToolFormat(
        _MISTRAL_FIELD, _mistral_calls, _MISTRAL_MARKS, "[TOOL_CALLS]NAME[ARGS]ARGUMENTS"
    ),
}


UNMARKED = ToolFormat(
    {"open_pattern": r'(?=\{\s*"(?:name|type)"|\[[\w.]+\()'}, _json_or_python, marks=()
)
"""For a template that lists tools and never writes a call. Only a tool's name shows one."""


def tool_tags(added_tokens: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(_TOOL_TAG.fullmatch, added_tokens))


def saved_tool_format(field: Mapping[str, Any], recognised: ToolFormat | None) -> ToolFormat:
    """A template says how to read calls. How to write one is known only for the usual ways."""
    opening = field.get("open")
    closing = field.get("close")
    is_plain_json = field.get("content") == "json" and not (
        field.get("content_args", {}).keys() - {"allow_non_json"}
    )
    is_new = recognised is None or recognised.field.get("open") != opening
    if is_plain_json and is_new and isinstance(opening, str) and isinstance(closing, str):
        return ToolFormat(field, None, (opening, closing), opening + _JSON_CALL + closing)
    if recognised and recognised.marks and recognised.marks[0] in str(field).replace("\\", ""):
        if recognised.has_xml_arguments:  # ours types the values by all of their schemas
            return recognised
        return replace(recognised, field=field, decode=None)
    return ToolFormat(field, None, ())
