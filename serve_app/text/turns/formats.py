"""How models write their reasoning and their tool calls, and how to tell which way one does."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

Call = dict[str, Any]
"""{"name": ..., "arguments": ...}, as far as the model got it right."""

_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CALLS_FIELD = "tool_calls"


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

    def reasoning_tags(self) -> tuple[str, str] | None:
        tags = [(self.reasoning or {}).get(side) for side in ("open", "close")]
        return (tags[0], tags[1]) if isinstance(tags[0], str) and isinstance(tags[1], str) else None


def _json_values(text: str) -> list[Any]:
    """Every JSON value in the text, with lists spread out."""
    values, at = [], 0
    while (at := len(text) - len(text[at:].lstrip("; \t\r\n"))) < len(text):
        value, at = json.JSONDecoder().raw_decode(text, at)
        values += value if isinstance(value, list) else [value]
    return values


def _mistral_calls(text: str) -> list[Call]:
    calls = []
    for part in text.split("[TOOL_CALLS]"):
        named, separator, arguments = part.partition("[ARGS]")
        if separator and re.fullmatch(r"\s*[\w.-]+(\[CALL_ID\]\w*)?", named):
            calls.append({"name": named.split("[")[0].strip(), "arguments": json.loads(arguments)})
        else:
            calls += _json_values(part)
    return calls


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
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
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
    own_reasoning = next((fields[name] for name in REASONING_FIELDS if name in fields), reasoning)
    if CALLS_FIELD in fields:
        tools = _own_tool_format(fields[CALLS_FIELD], tools)
    return TurnFormat(own_reasoning, tools, response_template)


def _recognise(template: str) -> str | None:
    if "<tool_call>" in template and "<function=" in template:
        return "qwen_xml"
    if "<tool_call>" in template and "<arg_key>" not in template:
        return "hermes"
    if "[TOOL_CALLS]" in template:
        return "mistral_args" if "[ARGS]" in template else "mistral"
    is_llama = "<|python_tag|>" in template or "<|start_header_id|>" in template
    return "llama3" if is_llama and re.search(r'"parameters\\?"|python_tag', template) else None


def _own_tool_format(field: Mapping[str, Any], recognised: ToolFormat | None) -> ToolFormat:
    """A template says how to read calls. How to write one is known only for the usual ways."""
    opening, closing = field.get("open"), field.get("close")
    is_plain_json = field.get("content") == "json" and not (
        field.get("content_args", {}).keys() - {"allow_non_json"}
    )
    is_new = recognised is None or recognised.field.get("open") != opening
    if is_plain_json and is_new and isinstance(opening, str) and isinstance(closing, str):
        return ToolFormat(field, None, (opening, closing), opening + _JSON_CALL + closing)
    if recognised and recognised.marks[0] in str(field).replace("\\", ""):
        return replace(recognised, field=field, decode=None)
    return ToolFormat(field, None, ())


def xml_properties(parameters: object) -> dict[str, dict[str, Any]]:
    """Each parameter's schema with its references followed. In XML, only that shows its type."""
    schema = parameters if isinstance(parameters, dict) else {}

    def followed(own: Any, depth: int = 0) -> dict[str, Any]:
        if not isinstance(own, dict) or depth > 2:
            return own if isinstance(own, dict) else {}
        section, _, name = str(own.get("$ref")).removeprefix("#/").partition("/")
        if isinstance(definitions := schema.get(section), dict) and name in definitions:
            return followed(definitions[name], depth + 1)
        if isinstance(choices := own.get("anyOf"), list):
            return own | {"anyOf": [followed(choice, depth + 1) for choice in choices[:32]]}
        return own

    properties = schema.get("properties")
    return {k: followed(v) for k, v in properties.items()} if isinstance(properties, dict) else {}
