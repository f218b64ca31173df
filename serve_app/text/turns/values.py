"""Read an argument that a model has written in JSON, in Python, or bare."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_LITERALS = ("true", "false", "null", "True", "False", "None")  # as JSON and Python write them
_NUMBER_OR_WORD = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?|(?i:true|false|null|none)\b")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_BARE_KEY = re.compile(r"[\w.$-]+")
_SPACE = re.compile(r"\s*")
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_JSON_TYPES |= {list: "array", dict: "object", type(None): "null"}
_COMBINING = ("anyOf", "oneOf", "allOf")
_MOST_CHOICES = 32
_DEEPEST = 4


def read_value(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """The value that begins there, and its end. `quote` is the template's own mark for strings."""
    at = _after_space(text, at)
    if len(quote) > 1 and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    if text.startswith(("[", "{"), at):
        return _read_collection(text, at, quote)
    found = _STRING.match(text, at) or _NUMBER_OR_WORD.match(text, at)
    if not found:
        raise ValueError("there is no value")
    if found[0].lower() in _WORDS:
        return _WORDS[found[0].lower()], found.end()
    if not found[0].startswith("'"):
        return json.loads(found[0], strict=False), found.end()
    try:
        return ast.literal_eval(found[0].replace("\n", "\\n")), found.end()
    except SyntaxError:
        raise ValueError("a string has a wrong escape") from None


def _read_collection(text: str, at: int, quote: str) -> tuple[Any, int]:
    is_object = text[at] == "{"
    items = []
    at = _after_space(text, at + 1)
    while not text.startswith("}" if is_object else "]", at):
        key = None
        if is_object:
            bare = _BARE_KEY.match(text, at)
            key, at = (bare[0], bare.end()) if bare else read_value(text, at, quote)
            at = _after_space(text, at)
            if not text.startswith(":", at):
                raise ValueError("a key has no value")
            at += 1
        value, at = read_value(text, at, quote)
        items.append((str(key), value))
        at = _after_space(text, at)
        if text.startswith(",", at):
            at = _after_space(text, at + 1)
    return dict(items) if is_object else [value for _, value in items], at + 1


def _after_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def as_its_schema_says(text: str, schema: dict[str, Any]) -> Any:
    """Where strings are written bare, only the schema tells 10115 from "10115"."""
    kinds = set(schema.get("type") or ())
    if text in _choices(schema) or kinds == {"string"}:
        return text
    if "string" in kinds and text.strip().lower() in _WORDS and text.strip() not in _LITERALS:
        return text
    with suppress(ValueError, RecursionError):
        value, end = read_value(text, 0)
        kind = _JSON_TYPES[type(value)]
        fits = kind in kinds or (kind == "integer" and "number" in kinds)
        is_structured = kind in ("array", "object")
        if not text[end:].strip() and kind != "string" and (fits or (is_structured and not kinds)):
            return value
    return text


def parameter_schemas(parameters: object) -> dict[str, dict[str, Any]]:
    """Each parameter's schema with its references followed, and with a list of its types."""
    root = parameters if isinstance(parameters, dict) else {}
    found = {}
    for name, node in _properties(_followed(root, root)).items():
        schema = _followed(node, root)
        if _types(schema):
            schema = schema | {"type": sorted(_types(schema))}
        found[name] = schema
    return found


def required_parameters(parameters: dict[str, Any]) -> set[str]:
    schema = _followed(parameters, parameters)
    lists = (part.get("required") for part in (schema, *schema.get("allOf", ())))
    return {str(name) for names in lists if isinstance(names, list) for name in names}


def _followed(node: Any, root: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    if not isinstance(node, dict):
        return {}
    if depth > _DEEPEST:
        return {key: node[key] for key in ("type", "$ref") if key in node}
    section, _, name = str(node.get("$ref")).removeprefix("#/").partition("/")
    definitions = root.get(section)
    if isinstance(definitions, dict) and name in definitions:
        return _followed(definitions[name], root, depth + 1)
    followed = dict(node)
    for key in node.keys() & _COMBINING:
        choices = node[key][:_MOST_CHOICES] if isinstance(node[key], list) else []
        followed[key] = [_followed(each, root, depth + 2) for each in choices]
    if not isinstance(followed.get("enum", []), list):
        del followed["enum"]
    return followed


def _branches(schema: dict[str, Any]) -> list[dict[str, Any]]:
    return [branch for key in _COMBINING for branch in schema.get(key, ())]


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for part in (schema, *schema.get("allOf", ())):
        found |= _own_properties(part)
    # Each alternative may give a name another schema.
    alternatives: dict[str, list[Any]] = {}
    for part in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        for name, node in _own_properties(part).items():
            alternatives.setdefault(name, []).append(node)
    for name, nodes in alternatives.items():
        found.setdefault(name, {"anyOf": nodes})
    return found


def _own_properties(schema: dict[str, Any]) -> dict[str, Any]:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def _choices(schema: dict[str, Any]) -> list[Any]:
    own = [schema["const"]] if "const" in schema else schema.get("enum", [])
    return [*own, *(choice for branch in _branches(schema) for choice in _choices(branch))]


def _types(schema: dict[str, Any]) -> set[str]:
    stated = schema.get("type")
    if stated:
        return set(map(str, stated)) if isinstance(stated, list) else {str(stated)}
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    kinds = {_JSON_TYPES[type(value)] for value in values}
    kinds = kinds.union(*map(_types, _branches(schema)))
    return kinds or {
        kind for kind, key in (("object", "properties"), ("array", "items")) if key in schema
    }
