"""One step's chunks, laid end to end as flat tensors."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, takewhile
from operator import itemgetter

import torch
from torch import Tensor

from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.cache.tables import BlockTables, upload
from serve_app.engine.continuous.sequence import NO_STATE, Chunk
from serve_app.engine.images.spans import Span, overlapping, rotary_position
from serve_app.engine.kernels.weights import DeviceAdapter, Term

CONTINUES = NO_STATE - 1
"""In place of a chunk's state: it goes on from the chunk before it, in the same batch."""


@dataclass(frozen=True)
class Segment:
    """A run of tokens with one adapter."""

    adapter: DeviceAdapter
    tokens: slice


@dataclass(frozen=True, kw_only=True)
class ImageTokens:
    """The part of a span that is in a batch."""

    span: Span
    part: slice
    """Its place in the span."""
    tokens: slice
    """Its place in the batch."""
    chunk: Chunk


@dataclass(frozen=True)
class TileSizes:
    """How many tokens a compiled kernel takes at a time."""

    of_an_adapter: int
    of_a_chunk: int
    of_a_source: int = 1
    """Of tokens that attend to the same encoder's, as a row's beams do."""


@dataclass(frozen=True)
class StepShape:
    """What a recorded step has room for. Batches with the same one have equally large tensors."""

    tokens: int
    chunks: int
    decoding: int


def segments_of(adapters: Sequence[DeviceAdapter], counts: Sequence[int]) -> list[Segment]:
    """The segments of tokens that lie in this order, `counts[i]` of them with `adapters[i]`."""
    segments: list[Segment] = []
    end = 0
    with_tokens = filter(itemgetter(1), zip(adapters, counts, strict=True))
    for adapter, run in groupby(with_tokens, key=itemgetter(0)):
        start = end
        end += sum(count for _, count in run)
        segments.append(Segment(adapter, slice(start, end)))
    return segments


class Batch:
    """The chunks of a single token must come first, since a GPU splits only their contexts."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        adapters: Sequence[DeviceAdapter],
        tables: BlockTables,
        tile_sizes: TileSizes,
        shape: StepShape | None = None,
    ) -> None:
        self.chunks = chunks
        self.adapters = adapters
        self.is_recorded = shape is not None
        self.decoding = len(list(takewhile(lambda chunk: len(chunk.tokens) == 1, chunks)))
        self.spans: list[slice] = []
        """Each chunk's place among the tokens."""
        self.size = 0
        for chunk in chunks:
            self.spans.append(slice(self.size, self.size + len(chunk.tokens)))
            self.size += len(chunk.tokens)
        self.images = list(self._image_tokens())
        self.segments = segments_of(adapters, [len(chunk.tokens) for chunk in chunks])
        self.largest_rank = max(adapter.largest_rank for adapter in adapters)
        self.scales_inputs = any(adapter.scales_inputs for adapter in adapters)
        self.has_peft_layers = any(adapter.layers for adapter in adapters)
        self.tables = tables.by_pool
        self._pool_count = tables.pool_count
        """For each pool, [slots, table_width]."""
        self.table_width = tables.tensor.shape[2]
        self.masks: dict[object, Tensor] = {}
        """Where attention keeps what is the same for every layer."""

        columns = self._token_columns() | self._tile_columns(tile_sizes) | self._state_columns()
        if tables.has_sources:
            columns |= self._source_columns(tile_sizes.of_a_source)
        if shape:
            self._add_spare_tiles(columns, shape, tile_sizes)
        self.tile_count = len(columns["tiles"]) // 3
        self.query_tile_count = len(columns["query_tiles"]) // 3
        self.run_count = len(columns["runs"]) // 3

        self.packed, views = _upload(columns, tables.tensor.device)
        self._views = views
        self.tokens = views["tokens"]
        self.positions = views["positions"]
        self.rotary_positions = views["rotary_positions"]
        """Those of text. They fall behind `positions` in some models, after an image."""
        self.is_long = views["is_long"]
        self.adapter_tables = views["adapter_tables"]
        """For each token, the address of its adapter's table."""
        self.kv_blocks = [views[f"blocks {table}"] for table in range(self._pool_count)]
        self.kv_blocks += self.kv_blocks[:1] * tables.has_sources  # which no step writes to
        self.kv_offsets = views["offsets"]
        """Where each token's key and value go, in each pool."""
        self.tiles = views["tiles"]
        """The segments, in pieces: first token, token count, address of the adapter's table."""
        self.query_tiles = views["query_tiles"]
        """The chunks, in pieces: first token, token count, slot in `tables`."""
        self.runs = views["runs"]
        """The tokens that pass one state along: first token, token count, that state's line."""
        self.token_runs = views["token_runs"]
        self.saves = views["saves"]
        """For each token, its run, and the line to save the state after it in. 0 saves nothing."""

    @property
    def has_prompts(self) -> bool:
        """Whether any chunk has several tokens, or in a recorded step may have."""
        return self.query_tile_count > self.decoding

    @cached_property
    def longest_chunk(self) -> int:
        return max(len(chunk.tokens) for chunk in self.chunks)

    @cached_property
    def edges(self) -> Tensor:
        """Each chunk's first token, and then the number of tokens."""
        return upload(array("q", [0, *(span.stop for span in self.spans)]), self.tokens.device)

    @cached_property
    def as_cross_attention_sees_it(self) -> "Batch":
        """Each token stands at the last place of its encoder's tokens, and so sees them all."""
        view = copy(self)
        longest = max(chunk.source_length for chunk in self.chunks)
        view.chunks = [replace(self.chunks[0], tokens=[0], start=longest - 1)]
        view.positions = self._views["source_positions"]
        view.query_tiles = self._views["source_tiles"]
        view.query_tile_count = view.decoding = len(view.query_tiles) // 3
        return view

    def terms(self, index: int) -> Iterator[tuple[slice, Term]]:
        """The runs of tokens whose adapter changes the Linear or Norm with this index."""
        for segment in self.segments:
            if index in segment.adapter.terms:
                yield segment.tokens, segment.adapter.terms[index]

    def _image_tokens(self) -> Iterator[ImageTokens]:
        for chunk, place in zip(self.chunks, self.spans, strict=True):
            if not chunk.spans:
                continue
            for span in overlapping(chunk.spans, chunk.start, chunk.end):
                start = max(span.start, chunk.start)
                end = min(span.end, chunk.end)
                offset = place.start - chunk.start
                yield ImageTokens(
                    span=span,
                    part=slice(start - span.start, end - span.start),
                    tokens=slice(start + offset, end + offset),
                    chunk=chunk,
                )

    def _token_columns(self) -> dict[str, list[int]]:
        tokens: list[int] = []
        positions: list[int] = []
        owners: list[int] = []  # each token's chunk
        for index, chunk in enumerate(self.chunks):
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            owners += [index] * len(chunk.tokens)
        places = [(self.chunks[owner], at) for owner, at in zip(owners, positions, strict=True)]
        addresses = [adapter.table.data_ptr() for adapter in self.adapters]
        columns = {
            "tokens": tokens,
            "positions": positions,
            "rotary_positions": positions,
            "is_long": [int(chunk.is_long) for chunk, _ in places],
            "adapter_tables": [addresses[owner] for owner in owners],
            "offsets": [at % BLOCK_SIZE for at in positions],
        }
        if any(chunk.spans for chunk in self.chunks):
            columns["rotary_positions"] = [rotary_position(each.spans, at) for each, at in places]
        for table in range(self._pool_count):
            columns[f"blocks {table}"] = [
                each.tables[table][at // BLOCK_SIZE] for each, at in places
            ]
        return columns

    def _tile_columns(self, sizes: TileSizes) -> dict[str, list[int]]:
        tiles = []
        for segment in self.segments:
            tiles += _tiles(segment.tokens, sizes.of_an_adapter, segment.adapter.table.data_ptr())
        query_tiles = []
        for chunk, span in zip(self.chunks, self.spans, strict=True):
            query_tiles += _tiles(span, sizes.of_a_chunk, chunk.slot)
        return {"tiles": tiles, "query_tiles": query_tiles}

    def _source_columns(self, tile_size: int) -> dict[str, list[int]]:
        """There is a tile for each token, so that their number is fixed. The last may be empty."""
        positions: list[int] = []
        tiles: list[int] = []
        for _, run in groupby(self.chunks, key=lambda chunk: chunk.source_blocks[0]):
            chunks = list(run)
            start = len(positions)
            for chunk in chunks:
                positions += [chunk.source_length - 1] * len(chunk.tokens)
            tiles += _tiles(slice(start, len(positions)), tile_size, chunks[0].slot)
        return {"source_positions": positions, "source_tiles": _filled(tiles, self.size)}

    def _add_spare_tiles(
        self, columns: dict[str, list[int]], shape: StepShape, sizes: TileSizes
    ) -> None:
        """They have no tokens. Each chunk may leave one tile partly filled."""
        tiles = min(shape.tokens, shape.tokens // sizes.of_an_adapter + shape.chunks)
        columns["tiles"] = _filled(columns["tiles"], tiles, owner=columns["tiles"][2])
        columns["runs"] = _filled(columns["runs"], shape.chunks)
        singles = columns["query_tiles"][: 3 * self.decoding]
        prompts = columns["query_tiles"][3 * self.decoding :]
        if prompts:
            prompts = _filled(prompts, shape.tokens // sizes.of_a_chunk + shape.chunks)
        columns["query_tiles"] = _filled(singles, shape.decoding) + prompts
        self.decoding = shape.decoding

    def _state_columns(self) -> dict[str, list[int]]:
        runs: list[int] = []
        token_runs = []
        saves = [0] * self.size
        for chunk, span in zip(self.chunks, self.spans, strict=True):
            if chunk.state == CONTINUES:
                runs[-2] += len(chunk.tokens)
            else:
                runs += (span.start, len(chunk.tokens), chunk.state + 1)
            token_runs += [len(runs) // 3 - 1] * len(chunk.tokens)
            for end, slot in chunk.saves.items():
                if chunk.start < end <= chunk.end:
                    saves[span.start + end - 1 - chunk.start] = slot + 1
        return {"runs": runs, "token_runs": token_runs, "saves": saves}


def _tiles(span: slice, size: int, owner: int) -> list[int]:
    if span.stop - span.start <= size:
        return [span.start, span.stop - span.start, owner]
    starts = range(span.start, span.stop, size)
    return [value for at in starts for value in (at, min(size, span.stop - at), owner)]


def _filled(tiles: list[int], count: int, owner: int = 0) -> list[int]:
    return tiles + [0, 0, owner] * (count - len(tiles) // 3)


def _upload(
    columns: Mapping[str, list[int]], device: torch.device
) -> tuple[Tensor, dict[str, Tensor]]:
    """One copy to the device, and a view of each column in it."""
    values = array("q")
    lengths: list[int] = []
    for column in columns.values():
        # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
        padding = len(column) % 2
        values.extend(column + [0] * padding)
        lengths += (len(column), padding)
    packed = upload(values, device)
    return packed, dict(zip(columns, packed.split_with_sizes(lengths)[::2], strict=True))
