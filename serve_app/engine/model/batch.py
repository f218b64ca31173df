"""One step's chunks, laid end to end as flat tensors."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.cache.tables import BlockTables, upload
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.kernels.weights import DeviceAdapter, Term


@dataclass(frozen=True)
class Segment:
    """A run of tokens with one adapter."""

    adapter: DeviceAdapter
    tokens: slice


def segments_of(adapters: Sequence[DeviceAdapter], counts: Sequence[int]) -> list[Segment]:
    """The segments of tokens that lie in this order, `counts[i]` of them with `adapters[i]`."""
    segments: list[Segment] = []
    end = 0
    for adapter, count in zip(adapters, counts, strict=True):
        start = end
        end += count
        if segments and segments[-1].adapter is adapter:
            start = segments.pop().tokens.start
        if start < end:
            segments.append(Segment(adapter, slice(start, end)))
    return segments


class Batch:
    """The chunks of a single token must come first, since a GPU splits only their contexts."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        adapters: Sequence[DeviceAdapter],
        tables: BlockTables,
        tile_tokens: int,
        fixed_shape: bool = False,
    ) -> None:
        """With `fixed_shape`, batches of equally many single tokens have equal shapes."""
        self.chunks = chunks
        self.adapters = adapters
        self.decoding = sum(len(chunk.tokens) == 1 for chunk in chunks)
        self.spans: list[slice] = []
        """Each chunk's place among the tokens."""
        self.size = 0
        for chunk in chunks:
            self.spans.append(slice(self.size, self.size + len(chunk.tokens)))
            self.size += len(chunk.tokens)
        self.segments = segments_of(adapters, [len(chunk.tokens) for chunk in chunks])
        self.largest_rank = max(adapter.largest_rank for adapter in adapters)
        self.scales_inputs = any(adapter.scales_inputs for adapter in adapters)
        self.has_peft_layers = any(adapter.layers for adapter in adapters)
        self.tables = tables.tensor
        self.table_width = tables.tensor.shape[1]
        self.masks: dict[object, Tensor] = {}
        """Where attention keeps what is the same for every layer."""

        tokens, positions, blocks, query_tiles = (list[int]() for _ in range(4))
        for chunk, span in zip(chunks, self.spans, strict=True):
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.end)
            blocks += [chunk.blocks[at // BLOCK_SIZE] for at in range(chunk.start, chunk.end)]
            query_tiles += _tiles(span, tile_tokens, chunk.slot)
        tiles = []
        for segment in self.segments:
            tiles += _tiles(segment.tokens, tile_tokens, segment.adapter.table.data_ptr())
        if fixed_shape:
            tiles += [0, 0, tiles[2]] * (self.size - len(tiles) // 3)
        self.tile_count = len(tiles) // 3
        self.query_tile_count = len(query_tiles) // 3
        offsets = [position % BLOCK_SIZE for position in positions]

        columns = (tokens, positions, blocks, offsets, tiles, query_tiles)
        self.packed, views = _upload(columns, self.tables.device)
        self.tokens, self.positions = views[:2]
        self.kv_blocks, self.kv_offsets = views[2:4]
        """Where each token's key and value go."""
        self.tiles = views[4]
        """The segments, in pieces: first token, token count, address of the adapter's table."""
        self.query_tiles = views[5]
        """The chunks, in pieces: first token, token count, slot in `tables`."""

    def terms(self, index: int) -> Iterator[tuple[slice, Term]]:
        """The runs of tokens whose adapter changes the Linear or Norm with this index."""
        for segment in self.segments:
            if index in segment.adapter.terms:
                yield segment.tokens, segment.adapter.terms[index]


def _tiles(span: slice, size: int, owner: int) -> list[int]:
    starts = range(span.start, span.stop, size)
    return [value for at in starts for value in (at, min(size, span.stop - at), owner)]


def _upload(columns: Sequence[list[int]], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """One copy to the device, and a view of each column in it."""
    values = array("q")
    places = []
    for column in columns:
        places.append(slice(len(values), len(values) + len(column)))
        values.extend(column)
        # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
        values.extend([0] * (len(values) % 2))
    packed = upload(values, device)
    return packed, [packed[place] for place in places]
