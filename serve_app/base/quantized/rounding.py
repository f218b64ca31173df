"""`quantization: int4` and `int8`: each weight is rounded to the nearest value of its group."""

import re

import torch
from torch import Tensor

from serve_app.base.quantized.format import Format, Layout
from serve_app.base.quantized.weight import Coding, QuantizedWeight, even_group, from_codes, stack

LAYOUTS = {
    "int4": Layout(Coding.INT4, group=64, has_zeros=True),
    "int8": Layout(Coding.INT8, group=128, has_zeros=True),
}
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)$")


class Rounding(Format):
    def __init__(self, name: str) -> None:
        self.name = name

    def layout(self, layer: str) -> Layout | None:
        """A router is small, and rounding it would send tokens to other experts."""
        return None if _ROUTER.search(layer) else LAYOUTS[self.name]


def rounded(weight: Tensor, layout: Layout) -> QuantizedWeight:
    """`weight` is [outputs, inputs], or a stack of such."""
    if weight.ndim == 3:
        experts = stack([rounded(expert, layout) for expert in weight])
        assert experts
        return experts
    group = even_group(layout.group or weight.shape[1], weight.shape[1])
    largest_code = 2**layout.coding.bits - 1
    values = weight.float().unflatten(1, (-1, group))
    lowest = values.amin(-1, keepdim=True).clamp_(max=0)
    highest = values.amax(-1, keepdim=True).clamp_(min=0)
    narrow = torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float16
    scales = ((highest - lowest) / largest_code).to(narrow)
    # The next larger scale, so that rounding it cuts off no weight, and none is 0.
    scales = scales.nextafter(scales.new_tensor(torch.inf)).clamp_(min=2**-24)
    zeros = (-lowest / scales).round_()
    codes = (values / scales).round_().add_(zeros).clamp_(0, largest_code).byte()
    return from_codes(layout.coding, codes.flatten(1), scales[..., 0], group, zeros[..., 0].byte())
