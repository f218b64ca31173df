"""Show a quantized checkpoint to transformers as a plain one, whose weights are packed."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from serve_app.base.quantized.format import FormatError, SavedFormat, SavedLayer, unsupported
from serve_app.base.quantized.parameter import QuantizedParameter

# The arithmetic is weight-only, so neither activations nor the KV cache are quantized.
OF_ACTIVATIONS = re.compile(
    r"\.((input|output|activation|q|k|v|kv)(_global)?_scale|(input|output|k|v)_zero_point)$"
)
_SCALED_ACTIVATION = re.compile(r"\.(act|act_fn|activation_fn|gelu_impl)\.scales$")
_OF_AN_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.down_proj\.weight")
_CODES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class _Lazy:
    """transformers reads each tensor as `tensor[...]`, when its turn comes."""

    read: Callable[[], Tensor]

    def __getitem__(self, _: object) -> Tensor:
        return self.read()


def state_dict_of(
    files: Iterable[Path],
    form: SavedFormat,
    transposed: Collection[str],
    device: str,
    cleanup: ExitStack,
) -> dict[str, Any]:
    """`transposed` are the layers that keep their inputs first. `cleanup` closes the files."""
    readers: dict[str, Callable[[], Tensor]] = {}
    for file in files:
        readers |= _readers(file, cleanup)
    weights = {}
    for name in _quantized_layers(readers, form):
        saved = {end: readers.pop(name + end) for end in form.endings if name + end in readers}
        layer = SavedLayer(
            name, {end: partial(_moved, read, device) for end, read in saved.items()}
        )
        key = name if "" in saved else f"{name}.weight"
        weights[key] = _Lazy(partial(_packed, layer, form, name in transposed))
    for name, read in readers.items():
        if name in weights:
            raise FormatError(f"holds {name} twice: quantized, and as it was")
        if _SCALED_ACTIVATION.search(name):
            raise unsupported(f"AWQ's scaled activations, as in {name}")
        if not OF_ACTIVATIONS.search(name):
            weights[name] = _Lazy(partial(_plain, name, read))
    return weights


def stack_llama4s_experts(weights: dict[str, Any]) -> None:
    """Quantizers save a layer for each, which transformers stacks only in other families."""
    experts = Counter(found[1] for found in map(_OF_AN_EXPERT.fullmatch, weights) if found)
    for name, count in experts.items():
        for stacked, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            names = [
                [f"{name}.{index}.{part}_proj.weight" for part in parts] for index in range(count)
            ]
            if all(each in weights for of_one in names for each in of_one):
                lazy = [[weights.pop(each) for each in of_one] for of_one in names]
                weights[f"{name}.{stacked}"] = _Lazy(partial(_stacked, lazy))


def _stacked(experts: list[list[_Lazy]]) -> Tensor:
    return torch.stack([torch.cat([part[...] for part in parts]) for parts in experts]).mT


def _readers(file: Path, cleanup: ExitStack) -> dict[str, Callable[[], Tensor]]:
    """No tensor stays mapped, since it would change when its file is overwritten."""
    if file.suffix == ".safetensors":
        opened = cleanup.enter_context(safe_open(file, "pt", backend="pread"))
        return {name: partial(opened.get_tensor, name) for name in opened.keys()}  # noqa: SIM118
    tensors = torch.load(file, "cpu", weights_only=True, mmap=True)
    return {name: tensor.clone for name, tensor in tensors.items()}


def _quantized_layers(names: Iterable[str], form: SavedFormat) -> list[str]:
    mark = re.compile("|".join(f"{re.escape(each)}$" for each in form.marks))
    return [mark.sub("", name) for name in names if mark.search(name)]


def _moved(read: Callable[[], Tensor], device: str) -> Tensor:
    return read().to(device)


def _packed(layer: SavedLayer, form: SavedFormat, is_transposed: bool) -> Tensor:
    layout = form.layout(layer.name)
    if layout is None:
        raise layer.damaged("", "is quantized, though the config leaves it out")
    weight = QuantizedParameter.of(form.read(layer, layout), torch.float32)
    return weight.transposed() if is_transposed else weight


def _plain(name: str, read: Callable[[], Tensor]) -> Tensor:
    tensor = read()
    if tensor.dtype in _CODES and name.endswith(("weight", "_proj")):
        raise FormatError(f"is damaged: {name} is {tensor.dtype}, and has no scales")
    return tensor
