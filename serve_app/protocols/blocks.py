"""A chat's answer as blocks of reasoning, of text and of calls, as the newer APIs give it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from serve_app.events import Start, Update
from serve_app.messages import ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    index: int
    kind: Kind
    text: str = ""
    """A call's is its arguments."""
    call: ToolCall | None = None


Change = tuple[Literal["open", "delta", "close"], Block, str]
"""With the text that a delta adds. The block has that already."""


@dataclass
class Blocks:
    start: Start
    blocks: list[Block] = field(default_factory=list)
    tokens: int = 0
    reasoning_tokens: int = 0
    last: Update | None = None

    def add(self, update: Update) -> Iterator[Change]:
        self.tokens += 1
        self.reasoning_tokens += update.is_reasoning
        self.last = update
        if update.reasoning:
            yield from self._extend("reasoning", update.reasoning)
        if update.text:
            yield from self._extend("text", update.text)
        for call in update.tool_calls:
            yield from self._extend("call", call.arguments, call)
        if update.finish:
            if not self.blocks:
                yield from self._extend("text", "")
            yield "close", self.blocks[-1], ""

    def _extend(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Change]:
        if call or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield "close", self.blocks[-1], ""
            self.blocks.append(Block(len(self.blocks), kind, call=call))
            yield "open", self.blocks[-1], ""
        self.blocks[-1].text += text
        yield "delta", self.blocks[-1], text
