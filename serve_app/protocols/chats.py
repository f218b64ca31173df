"""A chat's messages, in OpenAI's shape, which every dialect takes or is translated to."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from serve_app.errors import RequestError
from serve_app.known_keys import OFF, Harmless, always, when
from serve_app.messages import Image, Part, text_part
from serve_app.protocols.payload import ByType, Payload, Text, TextOr, aliases, without_nulls

CACHING_HINTS = always("cache_control prompt_cache_breakpoint")
"""Prefixes are reused here without being marked."""

_LOW_DETAIL_SIDE = 512  # pixels, as OpenAI defines `detail: low`
# These are arguments of transformers' own, and would never reach the template.
_NOT_FOR_THE_TEMPLATE = frozenset(
    """conversation messages chat_template tools tokenize sanitize_control_tokens
    return_assistant_tokens_mask add_generation_prompt continue_final_message""".split()
)

Detail = Literal["auto", "low", "high", "original"]


class TextPart(Payload):
    goes_to_the_template = True
    harmless = CACHING_HINTS | always("id index annotations")

    type: Literal["text"]
    text: str

    def plain(self) -> Part:
        return self.other_keys | text_part(self.text)


class ImageUrl(Payload):
    url: Text
    """A `data:` URL, or an address on one of `media_hosts`."""
    detail: Detail | None = None
    """`low` shrinks it to 512 pixels first. Otherwise the model's processor alone decides."""


def _as_image_url(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class ImagePart(Payload):
    goes_to_the_template = True
    harmless = CACHING_HINTS | always("id uuid")

    type: Literal["image_url"]
    image_url: Annotated[
        ImageUrl, BeforeValidator(_as_image_url, json_schema_input_type=ImageUrl | Text)
    ]

    def plain(self) -> Part:
        longest_side = _LOW_DETAIL_SIDE if self.image_url.detail == "low" else None
        image = Image(_source_at(self.image_url.url), longest_side)
        return self.other_keys | {"type": "image", "image": image}


def _source_at(url: str) -> bytes | str:
    if url[:5].lower() != "data:":
        return url
    try:
        # Its media type is not read: clients call every image a JPEG.
        return base64.b64decode(url.partition(",")[2] + "==")
    except ValueError:
        message = "image_url: a data: URL should hold the image in base64."
        raise RequestError(message, field="messages") from None


class EarlierFunction(Payload):
    harmless = always("parsed_arguments description")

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
    harmless = always("index") | when(["function"], "type")

    id: str | None = None
    function: EarlierFunction

    def plain(self) -> dict[str, Any]:
        return without_nulls({"id": self.id, "type": "function", "function": self.function.plain()})


class Message(Payload):
    goes_to_the_template = True
    harmless: ClassVar[Harmless] = {
        **CACHING_HINTS,
        # Clients send an earlier reply back whole, and datasets weigh their turns.
        **always("id annotations parsed provider_specific_fields weight"),
        **when(OFF, "function_call audio refusal"),
    }

    role: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,63}$")]
    content: TextOr[ByType[TextPart | ImagePart]] | None = None
    name: str | None = None
    reasoning: str | None = aliases("reasoning", "reasoning_content", "thinking")
    tool_calls: Annotated[list[EarlierCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")
        return self

    def plain(self) -> dict[str, Any]:
        content = self.content or ""
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else [each.plain() for each in content],
            "name": self.name,
            "tool_calls": [call.plain() for call in self.tool_calls or ()] or None,
            "tool_call_id": self.tool_call_id,
        }
        # Templates differ in where they look for it.
        reasoning = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), self.reasoning)
        return without_nulls(message | reasoning) | self.other_keys


Messages = Annotated[list[Message], Field(min_length=1, max_length=10_000, fail_fast=True)]


def check_template_arguments(arguments: Mapping[str, Any]) -> None:
    reserved = _NOT_FOR_THE_TEMPLATE.intersection(arguments)
    if reserved:
        message = f"chat_template_kwargs: {min(reserved)} cannot be set here."
        raise RequestError(message, field="chat_template_kwargs")
