"""Launch the experts' products, on plain weights or on packed ones."""

from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from serve_app.base.quantized.parameter import QuantizedParameter
from serve_app.engine.kernels.gpu import experts
from serve_app.engine.kernels.gpu.products import arguments_for
from serve_app.engine.kernels.weights import ExpertLinear, ExpertWeights
from serve_app.engine.model.batch import Batch
from serve_app.engine.model.routing import Routing
from serve_app.errors import UnsupportedError

_INPUT_TILE = 64
# Lines and columns. An H100's fastest instructions need 64 lines, which only prompts fill.
_DECODING_TILE = (16, 64)
_PROMPT_TILE = (64, 128)
_RANK_TILE = 16
_RANK_PROGRAMS = 4


def project_experts(x: Tensor, linear: ExpertLinear, routing: Routing, batch: Batch) -> Tensor:
    base = linear.weights
    if not isinstance(base, ExpertWeights):
        raise TypeError("only the kernels that packed these weights can read them")
    [count] = linear.stack
    [outputs] = linear.widths
    rank = batch.largest_rank
    is_large = batch.has_prompts and x.element_size() == 2
    line_tile, column_tile = _PROMPT_TILE if is_large else _DECODING_TILE
    # Each expert that has any lines may leave one tile partly filled.
    tiles = len(x) // line_tile + min(count, len(x))
    shared = {
        "inputs": x,
        "shrunk": x.new_empty(len(x), max(rank, 1)),
        "starts": routing.starts,
        "adapter_tables": routing.adapter_tables,
        "index": linear.index,
        "largest_rank": rank,
        "experts": count,
        "padded_experts": next_power_of_2(count),
        "width": linear.inputs,
        "line_tile": line_tile,
        "rank_tile": _RANK_TILE,
        "input_tile": _INPUT_TILE,
    }
    if rank:
        grid = (tiles, min(_RANK_PROGRAMS, cdiv(rank, _RANK_TILE)))
        experts.shrink_experts_kernel[grid](**shared)
    out = x.new_empty(len(x), outputs)
    experts.project_experts_kernel[tiles, cdiv(outputs, column_tile)](
        outputs=out,
        bias=x if base.bias is None else base.bias,  # `x` is then not read
        output_width=outputs,
        has_bias=base.bias is not None,
        column_tile=column_tile,
        **_weight_arguments(base.weight),
        **shared,
    )
    return out


def _weight_arguments(weight: Tensor) -> dict[str, Any]:
    """A plain weight takes the place of the codes, and of the tensors that are not read."""
    strides = ("expert_stride", "output_stride", "input_stride")
    if not isinstance(weight, QuantizedParameter):
        tensors = ("codes", "scales", "zeros", "gains", "levels", "order")
        unset = ("coding", "group", "usual_zero", "has_zeros", "has_gains", "has_order")
        arguments: dict[str, Any] = dict(zip(strides, weight.stride(), strict=True))
        return arguments | dict.fromkeys(tensors, weight) | dict.fromkeys(unset, 0)
    packed = weight.packed()
    if packed is None:
        raise UnsupportedError("its experts are quantized in groups of outputs")
    return {
        **arguments_for(packed),
        **dict.fromkeys(strides, 0),
        "order": packed.scales if packed.order is None else packed.order,
        "has_order": packed.order is not None,
    }
