"""The tuned path on a CPU. It needs no compiler: every routine is already in PyTorch."""

import torch
from transformers import PreTrainedModel

from serve_app.engine.backend import Backend
from serve_app.engine.cpu.bags import BagDecode, BagLora
from serve_app.engine.cpu.packing import choose_packing, pack_for_fbgemm


def cpu_backend(model: PreTrainedModel) -> Backend:
    name, pack = choose_packing(model)
    # These are the packings that keep weights in merge.stored_dtype.
    merges = pack is pack_for_fbgemm or (pack is not None and model.dtype == torch.float32)
    return Backend(f"CPU routines with {name}", BagDecode, BagLora, pack, merges=merges)
