"""Read held-out rows in the shapes that trainers and providers take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator
from pydantic_core import from_json

from serve_app.errors import RequestError, listed
from serve_app.known_keys import OFF, Harmless, always, when
from serve_app.messages import Chat, Tools, text_of
from serve_app.offline.columns import AUDIO_KEYS, NOTES, TRANSCRIPT_KEYS, Columns
from serve_app.offline.data_files import Record
from serve_app.protocols.chats import Message, Messages, check_template_arguments
from serve_app.protocols.payload import Payload, Text, without_nulls
from serve_app.settings import Settings

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_PROMPT_KEYS = ("text", "prompt", "messages", "conversations")


@dataclass(frozen=True)
class Example:
    place: str
    """Where it stands in its file, such as `line 3`."""
    whole: str | Chat
    prompt: str | Chat | None = None
    """The part of `whole` that is given and not scored."""
    answer: str | None = None


def _from_json_text(value: object) -> object:
    """Tables cannot nest, so datasets hold such columns as JSON text."""
    return from_json(value or "null") if isinstance(value, str) else value


def _from_sharegpt(turns: object) -> object:
    if not isinstance(turns, list):
        return turns
    messages = []
    for turn in turns:
        if isinstance(turn, Mapping) and "from" in turn:
            role = str(turn["from"])
            if role == "function_call":
                raise ValueError("a function_call turn is not read; write it as `tool_calls`")
            others = {key: value for key, value in turn.items() if key not in ("from", "value")}
            turn = others | {"role": _SHAREGPT_ROLES.get(role, role), "content": turn.get("value")}
        messages.append(turn)
    return messages


_JSON_TEXT = BeforeValidator(_from_json_text)
_Turns = Annotated[Messages | None, BeforeValidator(_from_sharegpt), _JSON_TEXT]


class _Row(Payload):
    harmless: ClassVar[Harmless] = {
        **always(" ".join(NOTES)),
        **when(OFF, "images image videos audios documents functions history"),
    }

    label: Any = None
    """In KTO's data, false marks an answer to avoid."""
    text: Text | None = None
    prompt: Text | Messages | None = None
    completion: str | Messages | None = None
    messages: _Turns = None
    conversations: _Turns = None
    system: str | None = None
    tools: Annotated[list[dict[str, Any]] | None, _JSON_TEXT] = None
    chat_template_kwargs: Annotated[dict[str, Any] | None, _JSON_TEXT] = None


EVAL_COLUMNS = Columns(
    prompts=(*_PROMPT_KEYS, *AUDIO_KEYS),
    others={*_Row.parameter_names(), *TRANSCRIPT_KEYS, "language"},
    harmless={*NOTES, "duration"},
)


def read_example(record: Record, settings: Settings) -> Example:
    values = record.parse()
    if not any(values.get(key) for key in _PROMPT_KEYS):
        raise _no_example(values)
    row = _Row.parse(values, settings)
    label = str(row.label).strip().lower()  # a table has only text
    if label == "false" or (label == "0" and row.completion):
        raise RequestError("Its `label` is false, so it is an answer to avoid. Leave it out.")
    is_chat = row.messages or row.conversations or isinstance(row.prompt, list)
    if row.system and not is_chat and not row.text:
        raise RequestError("It has `system`, and no chat to put that in. Write it as `messages`.")
    if isinstance(row.prompt, str) and isinstance(row.completion, str):
        return Example(record.place, row.prompt + row.completion, row.prompt, row.completion)
    turns = row.messages or row.conversations
    if isinstance(row.prompt, list) and isinstance(row.completion, list):
        turns = row.prompt + row.completion
    if turns:
        return _chat_example(record.place, turns, row)
    if row.text:
        return Example(record.place, row.text)
    raise _no_example(values)


def _no_example(values: Mapping[str, Any]) -> RequestError:
    return RequestError(
        "A row needs `text`, `messages`, or `prompt` with a `completion` of the same kind. "
        f"This one has {listed((key[:40] for key in values), 8) or 'no keys'}. Write it out as "
        "the model saw it in training."
    )


def _chat_example(place: str, turns: list[Message], row: _Row) -> Example:
    messages = [turn.plain() for turn in turns]
    if row.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row.system})
    *given, last = messages
    if not given or last["role"] != "assistant":
        raise RequestError("A chat should have a question, and end with the assistant.")
    if (turns[-1].model_extra or {}).get("weight") == 0:
        raise RequestError("Its last turn has a `weight` of 0, so it is not to be learned.")
    # Datasets fill the keys that a row lacks with nulls.
    arguments = without_nulls(row.chat_template_kwargs or {})
    check_template_arguments(arguments)
    tools = Tools([_as_tool(each) for each in row.tools]) if row.tools else None
    prompt = Chat(given, template_arguments=arguments, tools=tools)
    whole = replace(prompt, messages=messages, add_generation_prompt=False)
    answer = None if "tool_calls" in last else text_of(last["content"])
    return Example(place, whole, prompt, answer)


def _as_tool(given: dict[str, Any]) -> dict[str, Any]:
    tool = given if "function" in given else {"type": "function", "function": given}
    if not (isinstance(tool["function"], dict) and isinstance(tool["function"].get("name"), str)):
        raise RequestError("tools: each needs a name.")
    return tool
