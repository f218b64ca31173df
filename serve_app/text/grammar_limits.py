"""Refuse grammars that would overflow llguidance's stack or fill memory as it compiles them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

from serve_app.errors import RequestError
from serve_app.messages import Grammar

MAX_DEPTH = 600
"""Levels of JSON objects and arrays, with references followed."""
MAX_OPERATORS = 2000
"""Quantifiers and groups in a regex, or in all of a schema's patterns. Their cost is quadratic."""
MAX_VALIDATED_NODES = 1_000_000
_NO_OPERATOR = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\\[])*\]", re.DOTALL)


def check_size(grammar: Grammar, operators: int = 0) -> int:
    """Returns `operators`, the count for the schemas before this one, with its own added."""
    patterns = [grammar.source]
    depth = 0
    if grammar.kind == "json":
        try:
            schema = from_json(grammar.source)  # which bounds the nesting of the text itself
        except ValueError as error:
            raise _too_large(grammar, f"it is not valid JSON: {error}") from None
        patterns = list(_patterns(schema))
        depth = _depth(schema)
    operators += sum(_NO_OPERATOR.sub("", each).count(c) for each in patterns for c in "?*+{(")
    if depth > MAX_DEPTH:
        cause = f"with references followed, it is {depth} levels deep, and may be {MAX_DEPTH}"
        raise _too_large(grammar, cause)
    if operators > MAX_OPERATORS:
        cause = f"it has {operators} quantifiers and groups, and may have {MAX_OPERATORS}"
        raise _too_large(grammar, cause)
    return operators


def check_validation_cost(grammar: Grammar, schema: Any) -> None:
    """References that each name the next one twice would make a validator work without end."""
    costs: dict[str, int] = {}

    def cost(reference: str) -> int:
        if reference not in costs:
            costs[reference] = 1  # for a circle, which ends where the answer does
            target = resolve(schema, reference)
            own = sum(1 for _ in _walk(target, definitions=False))
            costs[reference] = own + sum(cost(node["$ref"]) for node in referring_nodes(target))
        return costs[reference]

    with suppress(RecursionError):
        if cost("#") <= MAX_VALIDATED_NODES:
            return
    raise _too_large(grammar, f"with references followed, it has over {MAX_VALIDATED_NODES} parts")


def _too_large(grammar: Grammar, cause: str) -> RequestError:
    what = "regex" if grammar.kind == "regex" else "JSON schema"
    return RequestError(
        f"{grammar.field}: the {what} cannot be used, because {cause}.", field=grammar.field
    )


def _walk(value: Any, definitions: bool, level: int = 1) -> Iterator[tuple[Any, int]]:
    """Each object and array, with its level."""
    if isinstance(value, dict | list):
        yield value, level
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, child in children:
            if definitions or level > 1 or key not in ("$defs", "definitions"):
                yield from _walk(child, definitions, level + 1)


def referring_nodes(schema: Any) -> list[dict[str, Any]]:
    """The objects that have a `$ref`, outside the schema's definitions."""
    nodes = (node for node, _ in _walk(schema, definitions=False))
    return [node for node in nodes if isinstance(node, dict) and isinstance(node.get("$ref"), str)]


def _patterns(schema: Any) -> Iterator[str]:
    for node, _ in _walk(schema, definitions=True):
        if isinstance(node, dict):
            if isinstance(node.get("pattern"), str):
                yield node["pattern"]
            if isinstance(node.get("patternProperties"), dict):
                yield from node["patternProperties"]


def _depth(schema: Any) -> int:
    """An upper bound on how deep a walk can get that enters each referenced schema once."""
    heights: dict[str, int] = {}
    references: dict[str, set[str]] = {}
    pending = ["#"]
    while pending:
        name = pending.pop()
        if name in heights:
            continue
        target = resolve(schema, name)
        if target is None:
            # A reference by `$id` or `$anchor` could lead anywhere, so every node is counted.
            return sum(1 for _ in _walk(schema, definitions=True))
        heights[name] = max((level for _, level in _walk(target, definitions=False)), default=0)
        references[name] = {node["$ref"] for node in referring_nodes(target)}
        pending += references[name]

    order = TopologicalSorter(references)
    depths = dict[str, int]()
    with suppress(CycleError):  # what leads to no cycle can still be sorted
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            depths[name] = heights[name] + max((depths[r] for r in references[name]), default=0)
        order.done(*ready)
    recursive = sum(height for name, height in heights.items() if name not in depths)
    return recursive + max(depths.values(), default=0)


def resolve(schema: Any, reference: str) -> Any:
    first, *steps = unquote(reference).split("/")
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            schema = schema[int(key) if isinstance(schema, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return schema if first == "#" else None
