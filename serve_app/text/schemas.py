"""Where a grammar cannot enforce all of a JSON schema, the finished answer is validated."""

import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jsonschema_rs

from serve_app.engine.tasks.generate import TurnParser
from serve_app.errors import Fault, RequestError
from serve_app.events import Update
from serve_app.messages import Grammar, Tools
from serve_app.text.grammar import GrammarConstraint, UnenforceableError, refusal
from serve_app.text.grammar_limits import check_size, check_validation_cost
from serve_app.text.schema_rewrites import lenient, tidied, without_circles, without_patterns

_DRAFT = re.compile(r"https?://json-schema\.org/(draft-0[467]|draft/20[\d-]+)/schema#?")
_OLDER_DRAFTS = [f"http://json-schema.org/draft-0{number}/schema#" for number in (7, 4)]
_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)


def strictest(
    constrain: Callable[[Grammar | None, Tools | None], GrammarConstraint | None],
    grammar: Grammar | None,
    tools: Tools | None,
) -> tuple[GrammarConstraint | None, bool]:
    """The constraint, and whether it is so exact that nothing needs validating."""
    try:
        constraint = constrain(grammar, tools)
    except UnenforceableError:
        *attempts, loosest = _loosened(grammar, tools)
        for looser in attempts:
            with suppress(UnenforceableError):
                return constrain(*looser), False
        return constrain(*loosest), False
    has_own_options = grammar and grammar.kind == "json" and "x-guidance" in grammar.source
    # Bare strings in calls escape their schemas, and some formats are not enforced at all.
    return constraint, not (has_own_options or (tools and tools.must_fit))


def _loosened(
    grammar: Grammar | None, tools: Tools | None
) -> Iterator[tuple[Grammar | None, Tools | None]]:
    """Both, in ever looser forms."""
    for loosen in (lenient, without_patterns, without_circles):
        if grammar and grammar.kind == "json":
            grammar = replace(grammar, source=json.dumps(loosen(_parsed(grammar))))
        if tools:
            tools = copy.deepcopy(tools)
            for function in tools.functions:
                if function.get("parameters"):
                    function["parameters"] = loosen(_parsed(_as_grammar(function)))
        yield grammar, tools


def _parsed(grammar: Grammar) -> Any:
    check_size(grammar)
    schema = json.loads(grammar.source)
    if isinstance(schema, dict) and not _DRAFT.fullmatch(str(schema.get("$schema"))):
        schema.pop("$schema", None)  # the libraries would try to fetch it
    return schema


class Validated:
    """A TurnParser. It fails a row whose finished answer, or one of whose calls, does not fit."""

    def __init__(
        self, parser: TurnParser | None, grammar: Grammar | None, tools: Tools | None
    ) -> None:
        self._parser = parser
        self._answer = _validator(grammar) if grammar and grammar.kind == "json" else None
        self._calls: dict[str, jsonschema_rs.Validator] | None = None
        self._text = ""
        self._has_called = False
        if tools and tools.must_fit:
            functions = tools.callable_functions
            self._calls = {each["name"]: _validator(_as_grammar(each)) for each in functions}

    def parse(self, update: Update) -> Update:
        update = self._parser.parse(update) if self._parser else update
        self._text += update.text
        self._has_called |= bool(update.tool_calls)
        if self._calls is not None:
            for call in update.tool_calls:
                validator = self._calls.get(call.name)
                if validator is None:
                    message = f"The model called {call.name[:64]!r}, which it may not call."
                    raise RequestError(message, Fault.GENERATION)
                _validate(validator, call.arguments, f"The call of {call.name}")
        if self._answer and update.finish == "eos_token" and not self._has_called:
            _validate(self._answer, self._text, "The answer")
        return update


def _as_grammar(function: Mapping[str, Any]) -> Grammar:
    return Grammar("json", json.dumps(function.get("parameters") or {}), "tools")


def _validator(grammar: Grammar) -> jsonschema_rs.Validator:
    schema = _parsed(grammar)
    check_validation_cost(grammar, schema)
    schema = _with_its_draft(tidied(schema))
    try:
        return jsonschema_rs.validator_for(
            schema, validate_formats=True, pattern_options=_PATTERNS, offline=True
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise refusal(grammar, str(error).partition("\n")[0]) from None


def _with_its_draft(schema: Any) -> Any:
    """Many schemas name none, and use an older one's forms, as pydantic 1 does for tuples."""
    if not isinstance(schema, dict) or "$schema" in schema:
        return schema
    readings = [schema, *(schema | {"$schema": draft} for draft in _OLDER_DRAFTS)]
    return next(filter(jsonschema_rs.meta.is_valid, readings), schema)


def _validate(validator: jsonschema_rs.Validator, text: str, what: str) -> None:
    try:
        validator.validate(json.loads(text))
    except ValueError as error:
        cause = str(error).partition("\n")[0][-300:]
        raise RequestError(
            f"{what} does not fit its schema: {cause}. That part of the schema cannot be enforced "
            "while the model writes. Try again, or simplify it.",
            Fault.GENERATION,
        ) from None
