"""The tuned path on a CPU. It needs no compiler: every routine is already in PyTorch."""

from transformers import PreTrainedModel

from serve_app.engine.backend import Backend
from serve_app.engine.cpu.bags import BagDecode, BagLora
from serve_app.engine.cpu.packing import choose_packing


def cpu_backend(model: PreTrainedModel) -> Backend:
    name, pack = choose_packing(model)
    return Backend(f"CPU routines with {name}", BagDecode, BagLora, pack)
