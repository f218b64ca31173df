"""The kernels' contract on a GPU. A step's launches do not depend on how many adapters it has."""

from functools import cache

import torch
import triton
from torch import Tensor
from torch.nn.functional import rms_norm

from serve_app.engine.batching.blocks import BLOCK_SIZE
from serve_app.engine.kernels import weights
from serve_app.engine.kernels.batch import Batch
from serve_app.engine.kernels.cache import LayerCache
from serve_app.engine.kernels.gpu import programs
from serve_app.engine.kernels.gpu.recorder import CudaRecorder
from serve_app.engine.kernels.plain import Kernels
from serve_app.engine.kernels.weights import MAX_PARTS, Linear, Norm

_SMALLEST_DOT = 16
_RANK_TILE = 16
_COLUMN_TILE = 128
_MAX_SPLITS = 8


class GpuKernels(Kernels):
    def __init__(self, dtype: torch.dtype, device: torch.device, graphs: bool) -> None:
        super().__init__(dtype, device)
        self.name = "Triton kernels" + (" in CUDA graphs" if graphs else "")
        self.make_recorder = CudaRecorder if graphs else None

    def project(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        out, rank = linear.product(self.scale_inputs(x, linear, batch)), batch.largest_rank
        if not (rank or any(batch.terms(linear.index))):
            return out
        splits = min(_MAX_SPLITS, triton.cdiv(linear.inputs, _COLUMN_TILE))
        partial_sums = x.new_empty(batch.size, splits, max(rank, 1), dtype=torch.float32)
        shared = (batch.tiles, linear.index, rank)
        if rank:
            programs.shrink_kernel[batch.tile_count, triton.cdiv(rank, _RANK_TILE), splits](
                *(x, partial_sums, *shared, linear.inputs),
                *(splits, self.tile_tokens, _RANK_TILE, _COLUMN_TILE),
            )
        column_tiles = triton.cdiv(max(linear.widths), _COLUMN_TILE)
        programs.expand_kernel[batch.tile_count, column_tiles, len(linear.widths)](
            *(partial_sums, out, *shared, *(*linear.widths, 0, 0)[:MAX_PARTS]),
            *(splits, self.tile_tokens, _RANK_TILE, _COLUMN_TILE),
        )
        return out

    def scale_inputs(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        if not batch.scales_inputs or len(linear.widths) > 1:
            return x
        return self._scale(x, _ones(linear.inputs, x.device), weights.SCALE_IN, linear.index, batch)

    def norm(self, x: Tensor, norm: Norm, batch: Batch, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        unit = rms_norm(x.view(-1, len(norm.weight)), norm.weight.shape, eps=norm.epsilon)
        return self._scale(unit.view_as(x), norm.weight, weights.SCALE_OUT, norm.index, batch)

    def attend_to_single_tokens(self, query: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        query, spec = query.contiguous(), cache.spec
        outputs, group = torch.empty_like(query), spec.heads // spec.kv_heads
        programs.decode_attention_kernel[len(query), spec.kv_heads](
            *(query, cache.keys, cache.values, outputs, batch.tables, batch.positions),
            table_width=batch.table_width,
            scale=spec.scale,
            kv_heads=spec.kv_heads,
            group=group,
            size=spec.head_size,
            padded_group=max(_SMALLEST_DOT, triton.next_power_of_2(group)),
            padded_size=max(_SMALLEST_DOT, triton.next_power_of_2(spec.head_size)),
            block_size=BLOCK_SIZE,
            window=spec.window or 0,
            softcap=spec.softcap or 0.0,
        )
        return outputs

    def _scale(self, x: Tensor, default: Tensor, field: int, index: int, batch: Batch) -> Tensor:
        out = torch.empty_like(x)
        programs.scale_kernel[batch.tile_count, triton.cdiv(x.shape[1], _COLUMN_TILE)](
            *(x, out, default, batch.tiles, index, field),
            *(x.shape[1], len(default), self.tile_tokens, _COLUMN_TILE),
        )
        return out


@cache
def _ones(width: int, device: torch.device) -> Tensor:
    return torch.ones(width, device=device)
