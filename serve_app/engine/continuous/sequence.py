"""A row as the scheduler sees it: its tokens, and how many of them are in the KV cache."""

from dataclasses import dataclass

from serve_app.adapters.adapter import Adapter
from serve_app.engine.cache.blocks import BLOCK_SIZE, chain_key

_NEVER = 2**62
MOST_SCORED = 256
"""Prompt tokens of one row that have logits at once, so that these do not grow with the prompt."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence that run in one step, on one adapter."""

    adapter: Adapter
    tokens: list[int]
    start: int
    """The position of the first token. Virtual tokens count."""
    blocks: list[int]
    outputs: int
    """How many of its tokens, counted from the last, need logits."""
    scores: int = 0
    """How many of those, counted from the first, only score the prompt's next token."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Sequence:
    def __init__(
        self, adapter: Adapter, prompt: list[int], group: str = "", scored: int = 0
    ) -> None:
        """The last `scored` tokens of the prompt need their log probabilities."""
        self.adapter = adapter
        self.group = group
        """Names the request. Requests share the batch fairly, however many rows each has."""
        self.overtaken = 0
        """How many sequences were admitted while this one did not fit."""
        self.tokens = [0] * adapter.virtual_tokens + prompt
        """Virtual tokens take positions and cache slots like any other. Their ids are not read."""
        self.scoring = range(len(self.tokens) - 1 - scored, len(self.tokens) - 1)
        """The positions whose logits are still to score a token."""
        self.draft: list[int] = []
        """Guesses at the tokens after the last one. The next step verifies them."""
        self.blocks: list[int] = []
        self.computed = 0
        """How many tokens have their keys and values in `blocks`."""
        self._adapter_start = _last_match(prompt, adapter.invocation)
        self._block_keys: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def next_chunk(self, most_tokens: int) -> Chunk:
        """The next tokens to compute. The chunk that reaches the last token carries the draft."""
        start = self.computed
        end = min(start + most_tokens, len(self.tokens))
        # A chunk is computed in one way, so it ends where a prefix ends or an aLoRA starts.
        prefix_end = 0 if self.adapter.prefix is None else self.adapter.virtual_tokens
        end = min([end, *(edge for edge in (prefix_end, self._adapter_start) if edge > start)])
        if self.scoring:
            end = min(end, self.scoring.start + MOST_SCORED)
        scores = len(range(self.scoring.start, min(end, self.scoring.stop)))
        adapter, tokens = self._adapter_at(start), self.tokens[start:end]
        if end < len(self.tokens):
            return Chunk(adapter, tokens, start, self.blocks, scores, scores)
        outputs = scores + 1 + len(self.draft)
        return Chunk(adapter, tokens + self.draft, start, self.blocks, outputs, scores)

    def block_key(self, index: int) -> bytes:
        """The name under which the prefix cache knows this sequence's full block `index`."""
        while (known := len(self._block_keys)) <= index:
            start, end = known * BLOCK_SIZE, (known + 1) * BLOCK_SIZE
            # The blocks before an aLoRA's invocation are the base's own, and are shared with it.
            owner = f"{self._adapter_at(end - 1).digest} from {self._switch_within(start, end)}"
            previous = self._block_keys[-1] if known else b""
            self._block_keys.append(chain_key(previous, owner, self.tokens[start:end]))
        return self._block_keys[index]

    def _adapter_at(self, position: int) -> Adapter:
        inactive = self.adapter.inactive
        return inactive if inactive and position < self._adapter_start else self.adapter

    def _switch_within(self, start: int, end: int) -> int:
        """Tells apart blocks of the same tokens in which an aLoRA starts at different places."""
        return self._adapter_start if start < self._adapter_start < end else start


def _last_match(tokens: list[int], wanted: tuple[int, ...]) -> int:
    if not wanted:
        return 0
    starts = reversed(range(len(tokens)))
    return next((at for at in starts if tuple(tokens[at : at + len(wanted)]) == wanted), _NEVER)
