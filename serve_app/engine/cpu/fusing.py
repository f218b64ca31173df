"""Join the linears of a Llama layer that read the same input, so that they are one product."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from serve_app.engine.merge import Merger

_GROUPS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


class FusedLinear(NamedTuple):
    names: list[str]
    outputs: list[int]
    weight: Tensor
    bias: Tensor | None


@torch.no_grad()
def fused_linears(model: Any, layer: int, merger: Merger) -> Iterator[FusedLinear]:
    """Query-key-value, output, gate-up and down, with `merger`'s adapter folded in."""
    for group in _GROUPS:
        names = [f"model.layers.{layer}.{name}" for name in group]
        linears = [model.get_submodule(name) for name in names]
        weights = [merger.fold(name, m.weight) for name, m in zip(names, linears, strict=True)]
        bias = None if linears[0].bias is None else torch.cat([m.bias for m in linears])
        yield FusedLinear(names, [m.out_features for m in linears], torch.cat(weights), bias)
