"""The parts of a payload that both dialects share: validation, chats and prompts."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from serve_app import constraints as c
from serve_app.errors import RequestError
from serve_app.files.images import check_images
from serve_app.messages import Image, Prompt, images_in
from serve_app.settings import Settings

_PROBLEMS_SHOWN = 3
# These are arguments of transformers' own, and would never reach the template.
_NOT_FOR_THE_TEMPLATE = frozenset(
    """conversation messages chat_template tools tokenize sanitize_control_tokens
    return_assistant_tokens_mask add_generation_prompt continue_final_message""".split()
)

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


class ImageUrl(Payload):
    url: Text
    """A `data:` URL, or an address on one of `media_hosts`."""


class ImagePart(Payload):
    type: Literal["image_url"]
    image_url: ImageUrl | Text

    def image(self) -> Image:
        given = self.image_url
        return image_at(given if isinstance(given, str) else given.url)


def image_at(url: str) -> Image:
    if url[:5].lower() != "data:":
        return Image(url)
    try:
        # Its media type is not read: clients call every image a JPEG.
        return Image(base64.b64decode(url.partition(",")[2] + "=="))
    except ValueError:
        message = "image_url: a data: URL should hold the image in base64."
        raise RequestError(message, field="messages") from None


def _text_or_parts(value: object) -> str:
    return "<parts>" if isinstance(value, list) else "<text>"


_Part = TypeVar("_Part")
TextOr = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[list[_Part], Field(fail_fast=True), Tag("<parts>")],
    Discriminator(_text_or_parts),
]
Content = TextOr[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


def _plain_part(part: TextPart | ImagePart) -> str | Image:
    return part.text if isinstance(part, TextPart) else part.image()


class EarlierFunction(Payload):
    name: str
    arguments: str | dict[str, Any] = "{}"

    def plain(self) -> dict[str, Any]:
        """Clients send the arguments as JSON text, and templates take them as an object."""
        arguments = self.arguments
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = from_json(arguments or "{}")
        return {"name": self.name, "arguments": arguments}


class EarlierCall(Payload):
    id: str | None = None
    function: EarlierFunction


class Message(Payload):
    role: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,63}$")]
    content: Content | None = None
    name: str | None = None
    reasoning: str | None = Field(
        None, validation_alias=AliasChoices("reasoning", "reasoning_content")
    )
    tool_calls: Annotated[list[EarlierCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if (self.model_extra or {}).get("function_call"):
            raise ValueError("function_call is not supported; use tool_calls")
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")
        return self

    def plain(self) -> dict[str, Any]:
        content = self.content or ""
        calls = [
            without_nulls({"id": call.id, "type": "function", "function": call.function.plain()})
            for call in self.tool_calls or ()
        ]
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else list(map(_plain_part, content)),
            "name": self.name,
            "tool_calls": calls or None,
            "tool_call_id": self.tool_call_id,
        }
        # Templates differ in where they look for it.
        reasoning = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), self.reasoning)
        return without_nulls(message | reasoning)


Messages = Annotated[list[Message], Field(min_length=1, max_length=10_000, fail_fast=True)]


def check_row_count(count: int, field: str, settings: Settings) -> None:
    limit = min(settings.limits.max_rows_per_request, settings.limits.max_pending_rows)
    if count > limit:
        raise RequestError(
            f"{field}: this asks for {count} answers, and one request may ask for {limit}.",
            field=field,
        )


def check_prompts(
    prompts: Sequence[Prompt], field: str, settings: Settings, copies: int = 1
) -> None:
    check_row_count(len(prompts) * copies, field, settings)
    for prompt in prompts:
        check_images(images_in(prompt), settings)


def check_template_arguments(arguments: Mapping[str, Any]) -> None:
    reserved = _NOT_FOR_THE_TEMPLATE.intersection(arguments)
    if reserved:
        message = f"chat_template_kwargs: {min(reserved)} cannot be set here."
        raise RequestError(message, field="chat_template_kwargs")
