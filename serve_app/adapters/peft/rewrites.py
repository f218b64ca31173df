"""Keep the weights that PiSSA, OLoRA and PaCA rewrite off the card, but for one layer at a time.

They rewrite every weight that they target, which together can be a second copy of the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from peft.tuners.lora.layer import LoraLayer
from peft.tuners.paca.layer import PacaLayer
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from serve_app.base.lazy import LazyParameter
from serve_app.base.linears import inner_linears
from serve_app.base.split.parameter import SplitParameter
from serve_app.base.views import view_of

_PARKED = "parked_weight"


class _ParkedWeight:
    """A rewritten weight on the host. Its layer has it only during a forward pass."""

    def __init__(self, layer: Any, original: Tensor) -> None:
        self._linear = layer.get_base_layer()
        self._original = original
        values: Tensor = self._linear.weight.data
        if isinstance(original, SplitParameter):
            self._rewritten: Tensor = original.with_values(values)
        else:
            self._rewritten = values.cpu()
        self._hooks = [
            layer.register_forward_pre_hook(self.bring),
            layer.register_forward_hook(self.put_away, always_call=True),
        ]
        self.put_away()

    def unpark(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.bring()

    def bring(self, *_: object) -> None:
        values = self._rewritten
        if isinstance(values, SplitParameter):
            values = values.unpack()
        self._linear.weight = nn.Parameter(values.to(self._original.device), False)

    def put_away(self, *_: object) -> None:
        self._linear.weight = self._original


def _pack_again_after_each_pass(layer: Any, original: Tensor) -> None:
    """PaCA writes into the weight and undoes that. A split or quantized one would stay unpacked."""
    if isinstance(original, LazyParameter):
        layer.register_forward_hook(partial(_put_back, original), always_call=True)


def _put_back(original: LazyParameter, layer: Any, *_: object) -> None:
    layer.get_base_layer().weight = original.detach()


@contextmanager
def parking_rewrites(view: PreTrainedModel) -> Iterator[None]:
    """While PEFT wraps `view`, park each rewritten weight as soon as its layer is in place."""
    linears = inner_linears(view).values()
    originals = {linear: view_of(linear.get_parameter("weight")) for linear in linears}

    def park(parent: nn.Module, name: str, layer: Any) -> None:
        if not isinstance(layer, LoraLayer | PacaLayer) or layer.get_base_layer() not in originals:
            return
        original = originals[layer.get_base_layer()]
        if isinstance(layer, PacaLayer):
            _pack_again_after_each_pass(layer, original)
        elif layer.get_base_layer().weight.data_ptr() != original.data_ptr():
            vars(layer)[_PARKED] = _ParkedWeight(layer, original)

    with register_module_module_registration_hook(park):
        yield


@contextmanager
def unparked(layer: nn.Module) -> Iterator[None]:
    """Inside the block, the layer has its rewritten weight."""
    parked = vars(layer).get(_PARKED)
    if parked is None:
        yield
        return
    parked.bring()
    try:
        yield
    finally:
        parked.put_away()


def unpark(model: nn.Module) -> None:
    """Give each layer its rewritten weight for good, so that it can serve requests."""
    for layer in model.modules():
        if _PARKED in vars(layer):
            vars(layer).pop(_PARKED).unpark()
