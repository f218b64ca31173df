"""How models write their reasoning and their tool calls, and how to tell which way one does."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

Call = dict[str, Any]
"""{"name": ..., "arguments": ...}, as far as the model got it right."""

_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CALLS_FIELD = "tool_calls"
_BETWEEN_VALUES = "; \t\r\n"
_MISTRAL_HEAD = re.compile(r"(?P<name>[\w.-]+)(\[CALL_ID\]\w*)?\[ARGS\]\s*")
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
    decode: Callable[[str], list[Call]] | None
    """Reads that region's text, and may raise ValueError. With None, `field` says how to."""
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

    @property
    def marks(self) -> tuple[str, ...]:
        """The text that opens or closes its reasoning and its calls."""
        return (*(self.reasoning_tags() or ()), *(self.tools.marks if self.tools else ()))

    def reasoning_tags(self) -> tuple[str, str] | None:
        tags = [(self.reasoning or {}).get(side) for side in ("open", "close")]
        return (tags[0], tags[1]) if isinstance(tags[0], str) and isinstance(tags[1], str) else None


def _json_values(text: str) -> list[Any]:
    """Every JSON value in the text, with lists spread out."""
    values = []
    while text := text.lstrip(_BETWEEN_VALUES):
        value, end = json.JSONDecoder().raw_decode(text)
        values += value if isinstance(value, list) else [value]
        text = text[end:]
    return values


def _mistral_calls(text: str) -> list[Call]:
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
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": _XML_PARAMETER.pattern},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        None,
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


def turn_format(
    response_template: Mapping[str, Any] | None,
    chat_template: str,
    added_tokens: Mapping[str, int],
    tool_setting: str | None,
    tags_setting: tuple[str, str] | None,
) -> TurnFormat:
    """The tokenizer's `response_template` comes first, then the chat template, then settings."""
    tools = TOOL_FORMATS.get(_recognise(chat_template) or tool_setting or "")
    # Qwen's templates may leave the tags to the model, and then only its vocabulary shows them.
    known = chat_template + (
        " ".join(added_tokens) if tools and tools.marks == _HERMES_MARKS else ""
    )
    tags = next((pair for pair in _REASONING_TAGS if any(t in known for t in pair)), tags_setting)
    reasoning = {"open": tags[0], "close": tags[1]} if tags else None
    if not response_template:
        return TurnFormat(reasoning, tools)
    fields = response_template.get("fields", {})
    saved_reasoning = next((fields[name] for name in REASONING_FIELDS if name in fields), reasoning)
    if CALLS_FIELD in fields:
        tools = _saved_tool_format(fields[CALLS_FIELD], tools)
    return TurnFormat(saved_reasoning, tools, response_template)


def _recognise(template: str) -> str | None:
    if "<tool_call>" in template and "<function=" in template:
        return "qwen_xml"
    if "<tool_call>" in template and "<arg_key>" not in template:
        return "hermes"
    if "[TOOL_CALLS]" in template:
        return "mistral_args" if "[ARGS]" in template else "mistral"
    is_llama = "<|python_tag|>" in template or "<|start_header_id|>" in template
    return "llama3" if is_llama and re.search(r'"parameters\\?"|python_tag', template) else None


def _saved_tool_format(field: Mapping[str, Any], recognised: ToolFormat | None) -> ToolFormat:
    """A template says how to read calls. How to write one is known only for the usual ways."""
    opening = field.get("open")
    closing = field.get("close")
    is_plain_json = field.get("content") == "json" and not (
        field.get("content_args", {}).keys() - {"allow_non_json"}
    )
    is_new = recognised is None or recognised.field.get("open") != opening
    if is_plain_json and is_new and isinstance(opening, str) and isinstance(closing, str):
        return ToolFormat(field, None, (opening, closing), opening + _JSON_CALL + closing)
    if recognised and recognised.marks[0] in str(field).replace("\\", ""):
        if recognised.has_xml_arguments and field.get("content") == "xml-inline":
            arguments = {**field.get("content_args", {}), "tag_pattern": _XML_PARAMETER.pattern}
            field = {**field, "content_args": arguments}
        return replace(recognised, field=field, decode=None)
    return ToolFormat(field, None, ())


def xml_properties(parameters: object) -> dict[str, dict[str, Any]]:
    """Each parameter's schema with its references followed. In XML, only that shows its type."""
    schema = parameters if isinstance(parameters, dict) else {}

    def followed(node: Any, depth: int = 0) -> dict[str, Any]:
        if not isinstance(node, dict) or depth > 2:
            return node if isinstance(node, dict) else {}
        section, _, name = str(node.get("$ref")).removeprefix("#/").partition("/")
        definitions = schema.get(section)
        if isinstance(definitions, dict) and name in definitions:
            return followed(definitions[name], depth + 1)
        choices = node.get("anyOf")
        if isinstance(choices, list):
            return node | {"anyOf": [followed(choice, depth + 1) for choice in choices[:32]]}
        return node

    properties = schema.get("properties")
    return {k: followed(v) for k, v in properties.items()} if isinstance(properties, dict) else {}
