"""Weights repacked once, in the layout that this CPU's matrix routine reads fastest."""

from collections.abc import Callable

import psutil
import torch
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.engine.backend import Product

Pack = Callable[[Tensor, Tensor | None], Product]

_TYPICAL_ROWS = 16


def choose_packing(model: PreTrainedModel) -> tuple[str, Pack | None]:
    """By the CPU's instructions and not by timing, so that equal replicas give equal answers."""
    features = torch.cpu.get_capabilities()
    # The packed weights are a second copy: PEFT and the padded engine need the first.
    fits = psutil.virtual_memory().available > 2 * model.get_memory_footprint()
    if not (fits and features.get("avx2")) or getattr(model, "is_quantized", False):
        return "unpacked weights", None
    has_bfloat16 = features.get("avx512_bf16") or features.get("amx_bf16")
    if model.dtype == torch.float32 or (model.dtype == torch.bfloat16 and has_bfloat16):
        return "weights packed for oneDNN", pack_for_onednn
    return "weights packed for FBGEMM", pack_for_fbgemm


def pack_for_onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    linear, dtype = torch.ops.mkldnn._linear_pointwise.default, weight.dtype

    def product(rows: Tensor) -> Tensor:
        outputs: Tensor = linear(rows.to(dtype), packed, bias, "none", [], "")
        return outputs.float()

    return product


def pack_for_fbgemm(weight: Tensor, bias: Tensor | None) -> Product:
    """16-bit weights and float32 arithmetic. float16 holds a bfloat16 weight to within 3e-8."""
    packed = torch.ops.quantized.linear_prepack_fp16(
        weight.float().contiguous(), None if bias is None else bias.float()
    )
    linear = torch.ops.quantized.linear_dynamic_fp16.default

    def product(rows: Tensor) -> Tensor:
        # Asking `packed` for a __torch_function__ costs more than a small product does.
        with torch._C.DisableTorchFunction():
            outputs: Tensor = linear(rows, packed)
        return outputs

    return product
