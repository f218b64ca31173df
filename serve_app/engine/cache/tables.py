"""The running rows' block tables, kept on the device. A step writes only what has changed."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.continuous.sequence import Chunk

_DTYPES = {"q": torch.int64, "f": torch.float32, "B": torch.uint8}


def upload(values: "array[int] | array[float]", device: torch.device) -> Tensor:
    """A tensor of `values` on the device. From pinned memory, the copy does not wait for a GPU."""
    host = torch.frombuffer(values, dtype=_DTYPES[values.typecode])
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.clone()


class BlockTables:
    """For each pool, a line of blocks for each slot. The scheduler gives a sequence its slot."""

    def __init__(
        self,
        slots: int,
        width: int,
        pools: Sequence[int],
        device: torch.device,
        has_sources: bool = False,
    ) -> None:
        """`pools` has each pool's size, which is also the number of its spare block.

        With `has_sources`, one more table has the blocks of each sequence's encoder.
        """
        self.has_sources = has_sources
        self.pool_count = len(pools)
        pools = [*pools, pools[0]] if has_sources else pools
        self.spare_slot = slots
        """One slot past the scheduler's, which holds the spare blocks. Padding uses it."""
        self.tensor = torch.zeros(len(pools), slots + 1, width, dtype=torch.int64, device=device)
        self.by_pool = self.tensor.unbind()
        for table, spare_block in zip(self.by_pool, pools, strict=True):
            table[self.spare_slot] = spare_block

    def update(self, chunks: Sequence[Chunk]) -> None:
        tables, lines, width = self.tensor.shape
        places = array("q")
        blocks = array("q")
        for chunk in chunks:
            if len(chunk.blocks) > width:
                raise ValueError("a sequence is longer than the block tables")
            if tables == 1 and chunk.known_blocks == len(chunk.blocks):
                continue
            # The window's blocks are taken anew for each chunk, from its first token on.
            known = (chunk.known_blocks, min(chunk.known_blocks, chunk.start // BLOCK_SIZE))
            if self.has_sources:
                known = (chunk.known_blocks, len(chunk.source_blocks) if chunk.known_blocks else 0)
            for table in range(tables):
                line = (table * lines + chunk.slot) * width
                places.extend(range(line + known[table], line + len(chunk.tables[table])))
                blocks.extend(chunk.tables[table][known[table] :])
        if places:
            where, what = upload(places + blocks, self.tensor.device).view(2, -1)
            self.tensor.view(-1).index_copy_(0, where, what)
