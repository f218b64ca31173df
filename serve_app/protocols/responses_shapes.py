"""The payload of OpenAI's `/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from serve_app import constraints as c
from serve_app.known_keys import OFF, Harmless, always, when
from serve_app.protocols.chats import CACHING_HINTS, Detail
from serve_app.protocols.openai_shapes import ChatParameters
from serve_app.protocols.payload import ByType, Payload, Text, TextOr, aliases


class TextPart(Payload):
    harmless = CACHING_HINTS | always("annotations logprobs parsed")  # of an earlier reply

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ImagePart(Payload):
    harmless = CACHING_HINTS

    type: Literal["input_image"]
    image_url: Text
    detail: Detail | None = None


_Content = TextOr[ByType[TextPart | ImagePart]]


class _AnyItem(Payload):
    # Clients send an earlier reply's items back whole, with their own notes.
    harmless: ClassVar[Harmless] = {
        **always("id status phase end_turn internal_chat_message_metadata_passthrough"),
        **when([{"type": "direct"}], "caller"),
        **when(OFF, "async"),
    }

    type: str = "message"


class Message(_AnyItem):
    role: str
    content: _Content


class Reasoning(_AnyItem):
    harmless = always("encrypted_content")  # which only OpenAI's own models can read

    content: list[TextPart] | None = None
    summary: list[TextPart] | None = None


class Call(_AnyItem):
    harmless = always("parsed_arguments")

    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = aliases("arguments", "input", default=...)
    """JSON, or for a custom tool any text."""


class CallOutput(_AnyItem):
    harmless = always("name namespace")  # its call has them

    call_id: str
    output: _Content


def _kind(value: object) -> str | None:
    if not isinstance(value, dict):
        return None
    return str(value.get("type") or "message").replace("custom_tool", "function")


_Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[Reasoning, Tag("reasoning")]
    | Annotated[Call, Tag("function_call")]
    | Annotated[CallOutput, Tag("function_call_output")],
    Discriminator(
        _kind,
        custom_error_type="item_type",
        custom_error_message="An item should be a message, reasoning, a function_call or its "
        "output, given whole: this server stores nothing",
    ),
]


class _AnyTool(Payload):
    # Every tool is shown from the start, and what it returns is given as text.
    harmless: ClassVar[Harmless] = {
        **always("defer_loading output_schema"),
        **when([["direct"]], "allowed_callers"),
        **when(OFF, "async"),
    }

    name: str
    description: str | None = None


class Function(_AnyTool):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _InputFormat(Payload):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class CustomTool(_AnyTool):
    """A tool whose input is one text. The model is shown its grammar, and is not held to it."""

    type: Literal["custom"]
    format: _InputFormat = _InputFormat()


class Namespace(_AnyTool):
    type: Literal["namespace"]
    tools: list[ByType[Function | CustomTool]] = Field(fail_fast=True)


Tool = Annotated[
    Annotated[Function, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")],
    Discriminator(
        _kind,
        custom_error_type="tool_type",
        custom_error_message="A tool should be a function, a custom tool or a namespace: this "
        'server runs no tool itself. In Codex\'s config, set web_search = "disabled"',
    ),
]


class ToolChoice(Payload):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    mode: str | None = None
    tools: list[Tool] = Field(default_factory=list)


class _TextOptions(Payload):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class _ReasoningOptions(Payload):
    # Reasoning is returned whole, and all of it that a request holds goes to the template.
    harmless: ClassVar[Harmless] = {
        **always("summary generate_summary"),
        **when(["auto", "all_turns"], "context"),
        **when(["standard"], "mode"),
    }

    effort: str | None = None


class ResponsesRequest(ChatParameters):
    harmless: ClassVar[Harmless] = {
        # The first two bound what is refused anyway: hosted tools, and log probabilities.
        **always("max_tool_calls top_logprobs stream_options"),
        **always("client_metadata access_programs request_country storage_routing"),
        **when(OFF, "previous_response_id conversation prompt background context_management"),
    }

    input: TextOr[_Item]
    instructions: str | None = None
    max_output_tokens: c.Positive | None = None
    tools: list[Tool] = Field(default_factory=list, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: list[str] = Field(default_factory=list, fail_fast=True)
    truncation: Literal["auto", "disabled"] | None = None  # type: ignore[assignment]
    """With either, an input that is too long is refused."""
