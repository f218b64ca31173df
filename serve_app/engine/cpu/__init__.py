"""The tuned path on a CPU. It needs no compiler: every routine is already in PyTorch."""

import torch
from transformers import PreTrainedModel

from serve_app.engine.backend import Backend
from serve_app.engine.cpu.bags import BagDecode, BagLora
from serve_app.engine.cpu.packing import choose_packing, pack_for_fbgemm


def cpu_backend(model: PreTrainedModel) -> Backend:
    name, pack = choose_packing(model)
    # Never into bfloat16, whose 8 bits would round much of an adapter away.
    merges = pack is pack_for_fbgemm or (pack is not None and model.dtype == torch.float32)
    return Backend(f"CPU routines with {name}", BagDecode, BagLora, pack, merges=merges)
