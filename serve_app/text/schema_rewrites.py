"""Rewrite JSON schemas as people write them into ones that llguidance and the validator take."""

import copy
import re
from collections.abc import Callable
from typing import Any

from serve_app.text.grammar import JSON_DEFAULTS
from serve_app.text.grammar_limits import referring_nodes, resolve

_LENIENT = JSON_DEFAULTS | {"lenient": True, "coerce_one_of": True}
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_HOLD_DATA = ("const", "enum", "default", "examples")
_HOLD_NAMES = (
    "properties", "patternProperties", "$defs", "definitions",
    "dependencies", "dependentRequired", "dependentSchemas",
)  # fmt: skip
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST_BOUND = 2**53
_CLASS_AND_HYPHEN = re.compile(r"(\\[dsw])-|\\.", re.IGNORECASE)


def tidied(root: Any) -> Any:
    """The same schema, without the harmless slips that the validator refuses."""

    def tidy(node: dict[str, Any]) -> dict[str, Any]:
        node.pop("examples", None)
        for key in ("title", "description", "required"):
            if node.get(key) in (None, []):
                node.pop(key, None)
        if isinstance(node.get("pattern"), str):
            node["pattern"] = _with_plain_hyphens(node["pattern"])
        return node

    return _changed(root, tidy)


def lenient(root: Any) -> Any:
    """llguidance then ignores the keywords that it cannot enforce."""
    if not isinstance(root, dict):
        return root
    changed = _changed(root, lambda node: _with_named_keys(_with_plain_numbers(node), root))
    return changed | {"x-guidance": _LENIENT}


def without_patterns(root: Any) -> Any:
    def drop(node: dict[str, Any]) -> dict[str, Any]:
        dropped = ["pattern", "format"]
        if "patternProperties" in node:  # the keys that matched must stay possible
            dropped += ["patternProperties", "additionalProperties"]
        return {key: value for key, value in node.items() if key not in dropped}

    return _changed(root, drop)


def without_circles(root: Any) -> Any:
    """Where a schema refers back to itself, anything goes: llguidance cannot combine that."""
    root = copy.deepcopy(root)
    followed = set()

    def follow(path: list[str]) -> None:
        followed.add(path[-1])
        for node in referring_nodes(resolve(root, path[-1])):
            reference = node.get("$ref")
            if reference in path:
                del node["$ref"]
            elif reference and reference not in followed:
                follow([*path, reference])

    follow(["#"])
    return root


def _changed(node: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy, with `change` applied to each schema in it."""
    if isinstance(node, list):
        return [_changed(each, change) for each in node]
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, value in node.items():
        if key in _HOLD_NAMES and isinstance(value, dict):
            kept[key] = {name: _changed(each, change) for name, each in value.items()}
        else:
            kept[key] = value if key in _HOLD_DATA else _changed(value, change)
    return change(kept)


def _with_plain_hyphens(pattern: str) -> str:
    r"""In `[\w-.]`, the hyphen stands for itself."""
    return _CLASS_AND_HYPHEN.sub(lambda found: found[1] + r"\-" if found[1] else found[0], pattern)


def _with_plain_numbers(node: dict[str, Any]) -> dict[str, Any]:
    """llguidance refuses a count such as 2.0, and bounds such as those of a 64-bit number."""
    plain = dict(node)
    for key, value in node.items():
        if key in _COUNTS and isinstance(value, float) and value.is_integer():
            plain[key] = int(value)
        if key in _BOUNDS and isinstance(value, int | float) and abs(value) > _LARGEST_BOUND:
            del plain[key]
    return plain


def _with_named_keys(node: dict[str, Any], root: Any) -> dict[str, Any]:
    """An object whose keys come from a list, as pydantic's dict[SomeEnum, int], has properties."""
    names = node.get("propertyNames")
    if isinstance(names, dict) and isinstance(names.get("$ref"), str):
        names = resolve(root, names["$ref"])
    choices = names.get("enum") if isinstance(names, dict) else None
    if not isinstance(choices, list) or "properties" in node:
        return node
    properties = dict.fromkeys(map(str, choices), node.get("additionalProperties", {}))
    return node | {"properties": properties, "additionalProperties": False}
