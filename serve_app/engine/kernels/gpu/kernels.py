"""The kernels' contract on a GPU. A step's launches do not depend on its rows or its adapters.

Nothing that varies under traffic is a `constexpr`, so start-up compiles all that will ever run.
"""

from array import array
from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from serve_app.engine.cache.storage import LayerCache
from serve_app.engine.cache.tables import upload
from serve_app.engine.kernels.contract import (
    Activation,
    Convolution,
    Draw,
    Drawn,
    Recorder,
    Recurrence,
    Rotary,
)
from serve_app.engine.kernels.gpu import layers, recurrence, sampling
from serve_app.engine.kernels.gpu.attention_launch import PROMPT_TILE, attend
from serve_app.engine.kernels.gpu.experts_launch import project_experts
from serve_app.engine.kernels.gpu.products import fused_product
from serve_app.engine.kernels.gpu.recorder import CudaRecorder
from serve_app.engine.kernels.plain.kernels import PlainKernels
from serve_app.engine.kernels.weights import (
    MAX_PARTS,
    ExpertLinear,
    Linear,
    Norm,
    Product,
    Projection,
)
from serve_app.engine.model.batch import Batch, TileSizes
from serve_app.engine.model.routing import Routing

_AMPERE = (8, 0)
_TOKEN_TILE = 16
_RANK_TILE = 16
_RANK_PROGRAMS = 4
_COLUMN_TILE = 128
_ELEMENTWISE_TILE = 1024
_STATE_COLUMN_TILE = 32
_MAX_SPLITS = 8
_VOCABULARY_TILE = 2048
_VOCABULARY_SPLITS = 32


class GpuKernels(PlainKernels):
    name = "Triton kernels"
    tile_sizes = TileSizes(of_an_adapter=_TOKEN_TILE, of_a_chunk=PROMPT_TILE)
    stores_inputs_last = True
    has_stateless_noise = True
    runs_late = True

    def __init__(self, dtype: torch.dtype, device: torch.device, graphs: bool) -> None:
        super().__init__(dtype, device)
        self._has_graphs = graphs
        self.has_tensor_cores = (
            device.type != "cuda" or torch.cuda.get_device_capability(device) >= _AMPERE
        )
        """Triton uses none on earlier cards."""

    def recorder(self) -> Recorder | None:
        return CudaRecorder(records_prompts=self.has_tensor_cores) if self._has_graphs else None

    def product(self, modules: Sequence[nn.Module]) -> Product:
        return fused_product(modules, self.model_dtype) or super().product(modules)

    def apply_terms(self, x: Tensor, out: Tensor, linear: Projection, batch: Batch) -> None:
        rank = batch.largest_rank
        if not (rank or any(batch.terms(linear.index))):
            return
        splits = min(_MAX_SPLITS, cdiv(linear.inputs, _COLUMN_TILE))
        shared = {
            "partial_sums": x.new_empty(batch.size, splits, max(rank, 1), dtype=torch.float32),
            "tiles": batch.tiles,
            "index": linear.index,
            "largest_rank": rank,
            "splits": splits,
            "token_tile": _TOKEN_TILE,
            "rank_tile": _RANK_TILE,
        }
        if rank:
            grid = (batch.tile_count, min(_RANK_PROGRAMS, cdiv(rank, _RANK_TILE)), splits)
            layers.shrink_kernel[grid](
                inputs=x, width=linear.inputs, input_tile=_COLUMN_TILE, **shared
            )
        grid = (batch.tile_count, cdiv(max(linear.widths), _COLUMN_TILE), len(linear.widths))
        first_width, second_width, third_width = (*linear.widths, 0, 0)[:MAX_PARTS]
        layers.expand_kernel[grid](
            outputs=out,
            first_width=first_width,
            second_width=second_width,
            third_width=third_width,
            common_factor=gcd(16, *linear.widths),
            column_tile=_COLUMN_TILE,
            **shared,
        )

    def scale_inputs(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        if not batch.scales_inputs or len(linear.widths) > 1:
            return x
        out = torch.empty_like(x)
        layers.scale_kernel[batch.tile_count, cdiv(linear.inputs, _COLUMN_TILE)](
            inputs=x,
            outputs=out,
            tiles=batch.tiles,
            index=linear.index,
            width=linear.inputs,
            token_tile=_TOKEN_TILE,
            column_tile=_COLUMN_TILE,
        )
        return out

    def project_experts(
        self, x: Tensor, linear: ExpertLinear, routing: Routing, batch: Batch
    ) -> Tensor:
        return project_experts(x, linear, routing, batch)

    def norm(self, x: Tensor, norm: Norm, batch: Batch, add: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x)
        width = len(norm.weight)
        per_token = x.shape[1] // width
        layers.norm_kernel[batch.tile_count, min(_TOKEN_TILE, batch.size)](
            residual=x,
            update=x if add is None else add,
            outputs=out,
            weight=norm.weight,
            tiles=batch.tiles,
            index=norm.index,
            epsilon=norm.epsilon,
            width=width,
            padded_width=next_power_of_2(width),
            per_token=per_token,
            padded_per_token=next_power_of_2(per_token),
            adds=add is not None,
        )
        return out

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        width = gate_up.shape[1] // 2
        out = gate_up.new_empty(len(gate_up), width)
        linear, cubic = activation.value
        layers.gate_kernel[len(gate_up), cdiv(width, _ELEMENTWISE_TILE)](
            gate_up=gate_up,
            outputs=out,
            width=width,
            linear=linear,
            cubic=cubic,
            column_tile=_ELEMENTWISE_TILE,
        )
        return out

    def attend(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        rotary: Rotary | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        return attend(qkv, cache, batch, rotary, sinks, bias, self.has_tensor_cores)

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        taps, channels = convolution.weight.shape
        out = torch.empty_like(x)
        recurrence.convolve_kernel[batch.size, cdiv(channels, _ELEMENTWISE_TILE)](
            inputs=x,
            outputs=out,
            weight=convolution.weight,
            bias=convolution.bias,
            states=states,
            runs=batch.runs,
            token_runs=batch.token_runs,
            saves=batch.saves,
            channels=channels,
            taps=taps,
            column_tile=_ELEMENTWISE_TILE,
        )
        return out

    def recur(self, inputs: Recurrence, states: Tensor, batch: Batch) -> Tensor:
        spec = inputs.spec
        out = torch.empty_like(inputs.value)
        grid = (batch.run_count, spec.heads, cdiv(spec.value_size, _STATE_COLUMN_TILE))
        arguments = {
            "queries": inputs.query,
            "keys": inputs.key,
            "values": inputs.value,
            "log_decays": inputs.log_decay,
            "strengths": inputs.strength,
            "outputs": out,
            "states": states,
            "runs": batch.runs,
            "saves": batch.saves,
            "heads": spec.heads,
            "key_heads": spec.key_heads,
            "key_size": spec.key_size,
            "padded_key_size": max(next_power_of_2(spec.key_size), recurrence.CHUNK_TOKENS),
            "value_size": spec.value_size,
            "state_columns": states.shape[-1],
            "column_tile": _STATE_COLUMN_TILE,
            "is_delta_rule": spec.is_delta_rule,
        }
        longest_run = batch.size
        if batch.has_prompts and self.has_tensor_cores:
            recurrence.recur_in_chunks_kernel[grid](**arguments)
            longest_run = recurrence.CHUNK_TOKENS
        recurrence.recur_kernel[grid](longest_run=longest_run, **arguments)
        return out

    def sample(self, scores: Tensor, draws: Sequence[Draw]) -> Drawn:
        """The noise is not PyTorch's, which would take a launch for each row."""
        rows, width = scores.shape
        integers = array("q")
        floats = array("f")
        for draw in draws:
            seed = draw.seed - 2**64 if draw.seed >= 2**63 else draw.seed
            integers.extend((min(draw.vocabulary_size, width), seed, draw.step))
            floats.extend((draw.temperature, draw.top_p, draw.min_p))
        tokens = torch.empty(rows, dtype=torch.int64, device=scores.device)
        shared = {
            "scores": scores.contiguous(),
            "integers": upload(integers, scores.device),
            "floats": upload(floats, scores.device),
            "speeds": scores.new_empty(rows, width),
            "leads": scores.new_empty(rows, _VOCABULARY_SPLITS, 2),
            "leaders": tokens.new_empty(rows, _VOCABULARY_SPLITS),
            "width": width,
            "splits": _VOCABULARY_SPLITS,
            "token_tile": _VOCABULARY_TILE,
        }
        sampling.race_kernel[rows, _VOCABULARY_SPLITS](**shared)
        sampling.sample_kernel[rows,](tokens=tokens, **shared)
        return Drawn(tokens, [None] * rows)
