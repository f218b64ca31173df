"""Apply an adapter to the base's towers. PEFT's own layers then run there, whatever the method."""

import threading
from dataclasses import dataclass

import torch

from serve_app.adapters.peft.apply import apply_adapter
from serve_app.adapters.peft.rewrites import unpark
from serve_app.adapters.read import SavedAdapter
from serve_app.base.load import Base
from serve_app.base.packed import with_weights
from serve_app.base.towers import Towers, attach_towers, removed_towers
from serve_app.base.views import private_bytes
from serve_app.errors import LoadError, listed, without_paths


@dataclass(frozen=True, eq=False)
class AdaptedTowers:
    modules: Towers
    tensors: int = 0
    """How many of the adapter's they hold."""
    nbytes: int = 0
    damage: str | None = None
    """Why images are refused. The adapter still answers text."""


def tower_tensors(saved: SavedAdapter, base: Base) -> list[str]:
    towers = [f".{name}." for name in removed_towers(base.model)]
    return [name for name in saved.tensors if any(tower in f".{name}" for tower in towers)]


def adapt_towers(
    saved: SavedAdapter, names: list[str], base: Base, peft_lock: threading.Lock
) -> AdaptedTowers | None:
    """None if it leaves them as they are. `names` are its `tower_tensors`."""
    if base.towers is None or _add_nothing(saved, names):
        return None
    plain = base.towers.load()
    whole = with_weights(base.model)
    attach_towers(whole, plain)
    try:
        with peft_lock:
            applied = apply_adapter(saved, whole)
    except LoadError as error:
        if isinstance(error.__context__, torch.OutOfMemoryError):
            raise
        return AdaptedTowers({}, damage=without_paths(str(error)))
    dropped = {*applied.lost, *applied.tensor_map.harmless} & {*names}
    if dropped:
        return AdaptedTowers({}, damage=f"PEFT does not keep {listed(dropped, 3)}.")
    model = applied.model.get_base_model()
    modules = {name: model.get_submodule(name) for name in plain}
    for module in modules.values():
        unpark(module)
    return AdaptedTowers(modules, len(names), private_bytes(modules.values(), whole))


def _add_nothing(saved: SavedAdapter, names: list[str]) -> bool:
    """Training on text alone leaves a tower's LoRA at the zeros that it began with."""
    for name in names:
        is_idle = ".lora_B." in name and not saved.tensors[name].any()
        if not (is_idle or ".lora_A." in name):
            return False
    return True
