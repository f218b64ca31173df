"""What `/v1/responses` and `/v1/messages` share: each is translated to a chat completion."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from serve_app.events import Result, Update
from serve_app.protocols.blocks import Blocks, Change
from serve_app.protocols.dialect import Exchange
from serve_app.protocols.openai import ChatExchange
from serve_app.protocols.openai_shapes import ChatParameters
from serve_app.protocols.payload import without_nulls
from serve_app.settings import Settings

Json = dict[str, Any]


class ChatTranslation(Exchange):
    """An Exchange of one row."""

    def __init__(self, payload: Mapping[str, Any], translated: Json, settings: Settings) -> None:
        """What is `translated` wins over the chat's own parameters in `payload`."""
        chat = {key: payload[key] for key in payload.keys() & ChatParameters.parameter_names()}
        exchange = ChatExchange(chat | without_nulls(translated), settings)
        self.requests = exchange.requests
        self.stream = exchange.stream
        self._streamed: Blocks | None = None

    def reply(self, results: Sequence[Result]) -> Json:
        [result] = results
        answer = Blocks(result.start)
        for update in result.updates:
            list(answer.add(update))
        return self._whole(answer)

    def events(self, index: int, update: Update) -> Iterator[Json]:
        if update.start:
            self._streamed = Blocks(update.start)
            yield from self._opening(self._streamed)
        if self._streamed:
            for change in self._streamed.add(update):
                yield from self._changed(change)

    def closing_events(self) -> Iterator[Json]:
        if self._streamed:
            yield from self._closing(self._streamed)

    @abstractmethod
    def _whole(self, answer: Blocks) -> Json: ...

    @abstractmethod
    def _opening(self, answer: Blocks) -> Iterator[Json]: ...

    @abstractmethod
    def _changed(self, change: Change) -> Iterator[Json]: ...

    @abstractmethod
    def _closing(self, answer: Blocks) -> Iterator[Json]: ...


def assistants_turn(messages: list[Json]) -> Json:
    """The last message if it is the assistant's, or else a new one. Its parts come one by one."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    return messages[-1]


def add_thought(messages: list[Json], thought: str) -> None:
    turn = assistants_turn(messages)
    turn["reasoning"] = turn.get("reasoning", "") + thought


def add_call(messages: list[Json], call_id: str, name: str, arguments: object) -> None:
    call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
    assistants_turn(messages).setdefault("tool_calls", []).append(call)


def add_result(messages: list[Json], call_id: str, content: object) -> None:
    messages.append({"role": "tool", "tool_call_id": call_id, "content": content})


def with_named_results(messages: list[Json]) -> list[Json]:
    """Each result gets its tool's name, which some templates print."""
    names = {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
        if "tool_call_id" in message:
            message["name"] = names.get(message["tool_call_id"])
    return messages


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: object
) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": without_nulls(function | {"strict": strict or None})}
