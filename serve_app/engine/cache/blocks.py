"""Share out the KV cache in blocks, and remember which blocks hold a reusable prefix."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

BLOCK_SIZE = 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


@dataclass(frozen=True)
class Sharing:
    """Whose blocks a row may reuse. Rows share a block only if they give it the same scope."""

    scope: str = ""
    inherited: tuple[tuple[int, str], ...] = ()
    """Other scopes for the prompt's start, in order. Each reaches up to so many tokens."""
    outlives_request: bool = True
    """Whether later requests can have the same `scope`."""

    def scope_of(self, end: int) -> str:
        """Who may reuse the block that ends after this many tokens."""
        return next((scope for reach, scope in self.inherited if end <= reach), self.scope)


def chain_key(previous: bytes, owner: object, tokens: Sequence[int]) -> bytes:
    """A block's name: a hash of everything that its keys and values depend on, and its scope."""
    return hashlib.sha256(previous + ascii(owner).encode() + array("q", tokens).tobytes()).digest()


class BlockPool:
    """Hands out numbers. Slots of recurrent state are shared and evicted as blocks are."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.copies: dict[int, int] = {}
        """For each new block, the one to copy into it before the next step."""
        self._empty = list(reversed(range(size)))
        self._reusable: OrderedDict[int, None] = OrderedDict()  # unowned; least recent first
        self._owners = [0] * size
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._reusable)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._reusable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._owners[block] = 1
        return block

    def count_unshared(self, blocks: Sequence[int]) -> int:
        return sum(self._owners[block] == 1 for block in blocks)

    def holds(self, key: bytes) -> bool:
        return key in self._block_of

    def share(self, key: bytes) -> int:
        """Become an owner of the block with this content, which the pool must hold."""
        block = self._block_of[key]
        self._owners[block] += 1
        self._reusable.pop(block, None)
        return block

    def add_owner(self, blocks: Iterable[int]) -> None:
        """For blocks that are owned already."""
        for block in blocks:
            self._owners[block] += 1

    def has_to_copy(self, blocks: list[int], position: int) -> bool:
        """Whether a token at this position would go into a block that other beams own too."""
        return position % BLOCK_SIZE > 0 and self._owners[blocks[position // BLOCK_SIZE]] > 1

    def unshare(self, blocks: list[int], position: int) -> None:
        """Swap that block for one of its own, which `copies` then says how to fill."""
        shared = blocks[position // BLOCK_SIZE]
        own = blocks[position // BLOCK_SIZE] = self.allocate()
        self.release([shared])
        self.copies[own] = shared

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        for block in reversed(blocks):  # so that a prefix is evicted from its end
            self._owners[block] -= 1
            if self._owners[block]:
                continue
            if block in self._key_of:
                self._reusable[block] = None
                self._reusable.move_to_end(block, last=not evict_first)
            else:
                self._empty.append(block)

    def is_consistent(self, tables: Iterable[Sequence[int]]) -> bool:
        """Whether `tables` account for every owner, and each other block is free exactly once."""
        owners = Counter(block for table in tables for block in table)
        unowned = [block for block in range(self.size) if not owners[block]]
        return (
            self._owners == [owners[block] for block in range(self.size)]
            and sorted([*self._empty, *self._reusable]) == unowned
            and {block: key for key, block in self._block_of.items()} == self._key_of
        )
