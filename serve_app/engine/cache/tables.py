"""The running rows' block tables, kept on the device. A step writes only what has changed."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from serve_app.engine.continuous.sequence import Chunk


def upload(values: "array[int] | array[float]", device: torch.device) -> Tensor:
    """A tensor of `values` on the device. From pinned memory, the copy does not wait for a GPU."""
    dtype = torch.int64 if values.typecode == "q" else torch.float32
    host = torch.frombuffer(values, dtype=dtype)
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.clone()


class BlockTables:
    """A line of blocks for each slot. The scheduler gives a running sequence its slot."""

    def __init__(self, slots: int, width: int, spare_block: int, device: torch.device) -> None:
        self.spare_slot = slots
        """One slot past the scheduler's, which holds the spare block. Padding uses it."""
        self.tensor = torch.zeros(slots + 1, width, dtype=torch.int64, device=device)
        self.tensor[self.spare_slot] = spare_block

    def update(self, chunks: Sequence[Chunk]) -> None:
        width = self.tensor.shape[1]
        places = array("q")
        blocks = array("q")
        for chunk in chunks:
            if len(chunk.blocks) > width:
                raise ValueError("a sequence is longer than the block tables")
            line = chunk.slot * width
            places.extend(range(line + chunk.known_blocks, line + len(chunk.blocks)))
            blocks.extend(chunk.blocks[chunk.known_blocks :])
        if places:
            where, what = upload(places + blocks, self.tensor.device).view(2, -1)
            self.tensor.view(-1).index_copy_(0, where, what)
