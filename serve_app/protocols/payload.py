"""The base of every payload: it validates, and refuses each key that it does not know."""

from collections.abc import Container, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from serve_app import constraints as c
from serve_app.errors import RequestError
from serve_app.known_keys import OFF, Harmless, unapplied
from serve_app.protocols.unknown_keys import why_refused
from serve_app.settings import Settings

_PROBLEMS_SHOWN = 3
_LONGEST_KEY = 80
_REFUSED_KEY = "refused_key"
_CHANGE_ONLY_THE_WAIT = ("service_tier",)
_SUPERSEDES_OTHERS = "max_completion_tokens"  # OpenAI's rule

_T = TypeVar("_T")
Text = Annotated[str, Field(min_length=1)]
Some = Annotated[list[_T], Field(min_length=1, fail_fast=True)]
ByType = Annotated[_T, Field(discriminator="type")]


def aliases(*names: str, default: object = None) -> Any:
    """A default of `...` makes the field required."""
    return Field(default, validation_alias=AliasChoices(*names))


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def flattened(payload: Mapping[str, Any]) -> dict[str, Any]:
    """Hugging Face's clients nest parameters, as its pipelines take them."""
    flat = without_nulls(payload)
    for key in ("generate_kwargs", "generation_parameters", "generate_parameters"):
        if isinstance(flat.get(key), Mapping):
            flat = without_nulls(flat.pop(key)) | flat
    if isinstance(flat.get("parameters"), Mapping):
        parameters = flattened(flat.pop("parameters"))
        flat |= parameters
    return flat


class Payload(BaseModel):
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    harmless: ClassVar[Harmless] = {}
    """The keys that its clients send, and that change nothing. A subclass adds to its parents'."""
    goes_to_the_template: ClassVar[bool] = False
    """Whether its other keys are the chat template's to read, and so are not judged here."""

    @classmethod
    def parse(cls, values: object, settings: Settings) -> Self:
        try:
            return cls.model_validate(values, context=settings)
        except ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)[:_PROBLEMS_SHOWN]
        fields, sentences = zip(*map(_describe, problems), strict=True)
        raise RequestError(" ".join(sentences), field=fields[0] or None)

    @classmethod
    @cache
    def parameter_names(cls) -> frozenset[str]:
        """The keys that it applies, in each of their spellings."""
        return frozenset(name for spellings in cls._spellings() for name in spellings)

    @classmethod
    @cache
    def harmless_keys(cls) -> dict[str, Container[object]]:
        tables = (vars(parent).get("harmless", {}) for parent in reversed(cls.__mro__))
        return {key: values for table in tables for key, values in table.items()}

    @property
    def other_keys(self) -> dict[str, Any]:
        """The keys that it neither applies nor knows to be harmless."""
        extra = self.model_extra or {}
        keys = unapplied(extra, self.parameter_names(), self.harmless_keys())
        return {key: extra[key] for key in keys}

    @classmethod
    @cache
    def _spellings(cls) -> list[list[str]]:
        found = []
        for name, field in cls.model_fields.items():
            if isinstance(field.validation_alias, AliasChoices):
                found.append(list(map(str, field.validation_alias.choices)))
            else:
                found.append([name])
        return found

    @model_validator(mode="before")
    @classmethod
    def _given_once(cls, values: object) -> object:
        """A null is no value. Of two spellings that disagree, one would be dropped."""
        if not isinstance(values, Mapping):
            return values
        given = without_nulls(values)
        for spellings in cls._spellings():
            used = [name for name in spellings if name in given]
            for other in used[1:]:
                if given[other] not in (given[used[0]], *OFF) and used[0] != _SUPERSEDES_OTHERS:
                    raise _refusal(other, f"is the same as {used[0]}, and differs. Send only one")
        return given

    @model_validator(mode="after")
    def _knows_every_key(self, info: ValidationInfo) -> Self:
        if not self.model_extra:
            return self
        ignores = info.context and info.context.ignores_unknown_keys
        for key in self.other_keys:
            is_known = key in self.harmless_keys()
            changes_the_answer = is_known and key not in _CHANGE_ONLY_THE_WAIT
            if changes_the_answer or not (ignores or self.goes_to_the_template):
                name = key[:_LONGEST_KEY]
                raise _refusal(name, why_refused(name, self.parameter_names(), is_known))
        return self


def _refusal(key: str, cause: str) -> PydanticCustomError:
    return PydanticCustomError(_REFUSED_KEY, "{cause}", {"key": key, "cause": cause})


def _describe(problem: Mapping[str, Any]) -> tuple[str, str]:
    """The field at fault, and a sentence about it."""
    place = c.location(problem)
    if problem["type"] != _REFUSED_KEY:
        return place, f"{place or 'body'}: {c.cause(problem)}."
    field = ".".join(filter(None, (place, problem["ctx"]["key"])))
    return field, f"{field} {problem['ctx']['cause']}.".replace("?.", "?")


def _text_or_parts(value: object) -> str:
    return "<parts>" if isinstance(value, list) else "<text>"


TextOr = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[list[_T], Field(fail_fast=True), Tag("<parts>")],
    Discriminator(_text_or_parts),
]
