"""The running rows' block tables, kept on the device. A step writes only what has changed."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from serve_app.engine.continuous.sequence import Chunk


def upload(values: "array[int] | array[float]", device: torch.device) -> Tensor:
    """A tensor of `values` on the device. From pinned memory, the copy does not wait for a GPU."""
    dtype = torch.int64 if values.typecode == "q" else torch.float32
    host = torch.frombuffer(values, dtype=dtype)
    return (
        host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.clone()
    )


@dataclass
class _Entry:
    blocks: list[int]
    """Held so that no other list can take its id."""
    row: int
    written: int = 0


class BlockTables:
    """A sequence only ever appends to its list of blocks, so that list stands for its table."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.tensor = torch.zeros(rows, width, dtype=torch.int64, device=device)
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # least recent first

    def rows_of(self, chunks: Sequence[Chunk]) -> list[int]:
        """Each chunk's row of `tensor`, which this brings up to date."""
        keys, (capacity, width) = [id(chunk.blocks) for chunk in chunks], self.tensor.shape
        if len(set(keys)) > capacity or any(len(chunk.blocks) > width for chunk in chunks):
            raise ValueError("the step is larger than the block tables")
        for key in keys:
            if key in self._entries:
                self._entries.move_to_end(key)
        for key, chunk in zip(keys, chunks, strict=True):
            if key not in self._entries:
                is_full = len(self._entries) == capacity
                row = self._entries.popitem(last=False)[1].row if is_full else len(self._entries)
                self._entries[key] = _Entry(chunk.blocks, row)

        entries, places, blocks = [self._entries[key] for key in keys], array("q"), array("q")
        for entry in entries:
            first = entry.row * width
            places.extend(range(first + entry.written, first + len(entry.blocks)))
            blocks.extend(entry.blocks[entry.written :])
        if places:
            where, what = upload(places + blocks, self.tensor.device).view(2, -1)
            self.tensor.view(-1).index_copy_(0, where, what)
        for entry in entries:
            entry.written = len(entry.blocks)
        return [entry.row for entry in entries]
