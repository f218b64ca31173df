"""The kernels' contract on a GPU. A step's launches do not depend on its rows or its adapters.

Nothing that varies under traffic is a `constexpr`, so start-up compiles all that will ever run.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear as matrix_product
from triton import cdiv, next_power_of_2

from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.cache.specs import LayerCache
from serve_app.engine.cache.tables import upload
from serve_app.engine.kernels.gpu import attention, layers, sampling
from serve_app.engine.kernels.gpu.recorder import CudaRecorder
from serve_app.engine.kernels.plain.kernels import Draw, Kernels, Recorder, Rotary
from serve_app.engine.kernels.weights import MAX_PARTS, Linear, Norm, Product
from serve_app.engine.model.batch import Batch

_SMALLEST_DOT = 16
_RANK_TILE = 16
_RANK_PROGRAMS = 4
_COLUMN_TILE = 128
_ELEMENTWISE_TILE = 1024
_HEAD_TILE = 16
_MOST_QUERIES = 64  # in one attention program, whose sums must fit in registers
_MAX_SPLITS = 8
_VOCABULARY_TILE = 2048


class GpuKernels(Kernels):
    context_splits, least_split_blocks = 8, 8
    """A decoding row's context is shared among this many programs, each with at least so much."""

    def __init__(self, dtype: torch.dtype, device: torch.device, graphs: bool) -> None:
        super().__init__(dtype, device)
        self.name = "Triton kernels" + (" in CUDA graphs" if graphs else "")
        self._has_graphs = graphs

    def graph_sizes(self, most_tokens: int) -> list[int]:
        powers = range((most_tokens - 1).bit_length() + 1 if self._has_graphs else 0)
        return [2**power for power in powers]

    def recorder(self) -> Recorder:
        return CudaRecorder() if self._has_graphs else super().recorder()

    def product(self, modules: Sequence[nn.Module]) -> Product:
        if len(modules) == 1 or any(type(module) is not nn.Linear for module in modules):
            return super().product(modules)
        if len({module.bias is None for module in modules}) > 1:
            return super().product(modules)
        weight = _join([module.weight for module in modules])
        bias = None if modules[0].bias is None else _join([module.bias for module in modules])
        return lambda x: matrix_product(x, weight, bias)

    def project(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        out, rank = linear.product(self.scale_inputs(x, linear, batch)), batch.largest_rank
        if not (rank or any(batch.terms(linear.index))):
            return out
        splits = min(_MAX_SPLITS, cdiv(linear.inputs, _COLUMN_TILE))
        partial_sums = x.new_empty(batch.size, splits, max(rank, 1), dtype=torch.float32)
        shared = (batch.tiles, linear.index, rank)
        sizes = (splits, self.tile_tokens, _RANK_TILE, _COLUMN_TILE)
        if rank:
            grid = (batch.tile_count, min(_RANK_PROGRAMS, cdiv(rank, _RANK_TILE)), splits)
            layers.shrink_kernel[grid](x, partial_sums, *shared, linear.inputs, *sizes)
        grid = (batch.tile_count, cdiv(max(linear.widths), _COLUMN_TILE), len(linear.widths))
        widths = (*linear.widths, 0, 0)[:MAX_PARTS]
        layers.expand_kernel[grid](partial_sums, out, *shared, *widths, *sizes)
        return out

    def scale_inputs(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        if not batch.scales_inputs or len(linear.widths) > 1:
            return x
        out = torch.empty_like(x)
        layers.scale_kernel[batch.tile_count, cdiv(linear.inputs, _COLUMN_TILE)](
            x, out, batch.tiles, linear.index, linear.inputs, self.tile_tokens, _COLUMN_TILE
        )
        return out

    def norm(self, x: Tensor, norm: Norm, batch: Batch, add: Tensor | None = None) -> Tensor:
        out, width = torch.empty_like(x), len(norm.weight)
        per_token, longest = x.shape[1] // width, min(self.tile_tokens, batch.size)
        tensors = (x, x if add is None else add, out, norm.weight, batch.tiles)
        sizes = (width, next_power_of_2(width), per_token, next_power_of_2(per_token))
        layers.norm_kernel[batch.tile_count, longest](
            *tensors, norm.index, norm.epsilon, *sizes, add is not None
        )
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        tokens, width = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(tokens, width)
        grid = (tokens, cdiv(width, _ELEMENTWISE_TILE))
        layers.swiglu_kernel[grid](gate_up, out, width, _ELEMENTWISE_TILE)
        return out

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, rotary: Rotary | None) -> Tensor:
        spec, size = cache.spec, cache.spec.head_size
        out = qkv.new_empty(batch.size, spec.heads * size)
        grid = (batch.size, cdiv(spec.heads + 2 * spec.kv_heads, _HEAD_TILE))
        attention.rotate_and_store_kernel[grid](
            *(qkv, *(rotary or (qkv, qkv)), cache.keys, cache.values),
            *(batch.kv_blocks, batch.kv_offsets, spec.heads, spec.kv_heads, size),
            *(next_power_of_2(size // 2), _HEAD_TILE, BLOCK_SIZE, rotary is not None),
        )
        if rows := batch.decoding:
            splits = self.context_splits
            parts = qkv.new_empty(rows, spec.heads, splits, size, dtype=torch.float32)
            log_totals = parts.new_empty(rows, spec.heads, splits)
            self._attend_tiles(qkv, cache, batch, range(rows), 1, parts, log_totals, splits)
            attention.merge_kernel[rows, cdiv(spec.heads, _HEAD_TILE)](
                parts, log_totals, out, spec.heads, size, next_power_of_2(size), _HEAD_TILE, splits
            )
        if prompts := range(batch.decoding, batch.query_tile_count):
            self._attend_tiles(qkv, cache, batch, prompts, self.tile_tokens, out, out, splits=1)
        return out

    def _attend_tiles(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        tiles: range,
        token_tile: int,
        out: Tensor,
        log_totals: Tensor,
        splits: int,
    ) -> None:
        spec = cache.spec
        group = spec.heads // spec.kv_heads
        head_tile = min(next_power_of_2(group), _MOST_QUERIES // token_tile)
        head_tile = max(head_tile, _SMALLEST_DOT // token_tile)
        attention.attention_kernel[len(tiles), spec.kv_heads * cdiv(group, head_tile), splits](
            *(qkv, cache.keys, cache.values, out, log_totals),
            *(batch.query_tiles, batch.positions, batch.tables, tiles.start, batch.table_width),
            *(spec.scale, spec.kv_heads, group, spec.head_size),
            *(max(_SMALLEST_DOT, next_power_of_2(spec.head_size)), token_tile, head_tile),
            *(BLOCK_SIZE, spec.window or 0, spec.softcap or 0.0, splits, self.least_split_blocks),
        )

    def sample(self, scores: Tensor, draws: Sequence[Draw]) -> list[tuple[int, Tensor | None]]:
        """The noise is not PyTorch's, which would take a launch for each row."""
        rows, width = scores.shape
        integers, floats = array("q"), array("f")
        for draw in draws:
            seed = draw.seed - 2**64 if draw.seed >= 2**63 else draw.seed
            integers.extend((min(draw.vocabulary_size, width), seed, draw.step))
            floats.extend((draw.temperature, draw.top_p, draw.min_p))
        tokens = torch.empty(rows, dtype=torch.int64, device=scores.device)
        settings = (upload(each, scores.device) for each in (integers, floats))
        sampling.sample_kernel[rows,](
            scores.contiguous(), *settings, tokens, width, _VOCABULARY_TILE
        )
        return [(token, None) for token in tokens.tolist()]


@torch.inference_mode(False)
def _join(parameters: Sequence[Any]) -> Tensor:
    """One tensor of which the parameters become parts, so that the weights are not held twice."""
    joined = torch.cat([parameter.data for parameter in parameters])
    parts = joined.split([len(parameter) for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.data = part
    return joined
