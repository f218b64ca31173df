"""The parts of a payload that both dialects share: validation, chats and prompts."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)

from serve_app import constraints as c
from serve_app.errors import RequestError
from serve_app.settings import Settings

_PROBLEMS_SHOWN = 3

Text = Annotated[str, Field(min_length=1)]


class Payload(BaseModel):
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, values: object) -> object:
        return without_nulls(values) if isinstance(values, Mapping) else values

    @classmethod
    def parse(cls, values: object) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)[:_PROBLEMS_SHOWN]
        lines = (f"{c.location(problem) or 'body'}: {c.cause(problem)}." for problem in problems)
        raise RequestError(" ".join(lines), field=c.location(problems[0]) or None)


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


class TextPart(Payload):
    type: Literal["text"]
    text: str


Content = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[list[TextPart], Field(fail_fast=True), Tag("<parts>")],
    Discriminator(lambda value: "<parts>" if isinstance(value, list) else "<text>"),
]


class Message(Payload):
    role: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,63}$")]
    content: Content
    name: str | None = None

    @model_validator(mode="after")
    def _has_no_tool_calls(self) -> Self:
        if any((self.model_extra or {}).get(key) for key in ("tool_calls", "function_call")):
            raise ValueError("tool_calls is not supported")
        return self

    def plain(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        return without_nulls({"role": role, "content": text, "name": self.name})


Messages = Annotated[list[Message], Field(min_length=1, max_length=10_000, fail_fast=True)]


def check_row_count(count: int, field: str, settings: Settings) -> None:
    limit = min(settings.limits.max_rows_per_request, settings.limits.max_pending_rows)
    if count > limit:
        raise RequestError(
            f"{field}: this asks for {count} answers, and one request may ask for {limit}.",
            field=field,
        )
