"""Convert a LoRA's or DoRA's tensors without PEFT, once PEFT has loaded another of its layout.

A layout is the config, with every tensor's name, shape and dtype. It decides where each tensor
belongs and how it is scaled, so adapters of one layout differ only in their values.
"""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.adapters.adapter import LinearChange, LoweredAdapter
from serve_app.adapters.peft.apply import AppliedAdapter
from serve_app.adapters.peft.formulas import NAME, ExpertFactors, dora_change, expert_factors
from serve_app.adapters.read import SavedAdapter
from serve_app.base.linears import is_linear
from serve_app.base.packed import with_weights

MAGNITUDES = "lora_magnitude_vector"
_LORA_TENSOR = re.compile(rf".+\.(lora_[AB]\.weight|lora_B\.bias|{MAGNITUDES}(\.weight)?)")
_LARGEST_VALUE = 100  # larger weights may overflow, which only a forward pass shows
_UNSCALED = 2**-7  # an untrained DoRA's scales are this close to 1, if they were saved in bfloat16
# The other ways to start a LoRA read the base's weights, and rewrite them on every load.
# An orthogonal start has no zeros, so only a forward pass shows that it was never trained.
PLAIN_STARTS = (True, False, "gaussian", "eva")
_NOT_THE_ARITHMETIC = ("base_model_name_or_path", "revision", "auto_mapping", "lora_dropout")


@dataclass(frozen=True)
class _SavedNames:
    """The saved names of one module's tensors."""

    a: str
    b: str
    bias: str | None
    magnitudes: str | None
    scale: float
    factors: ExpertFactors | None
    """For stacked experts."""


@dataclass(frozen=True)
class Recipe:
    """How to convert any adapter of one layout."""

    terms: dict[str, _SavedNames]
    """By the names that a LoweredAdapter gives them."""
    vocabulary_size: int

    @torch.no_grad()
    def convert(self, saved: SavedAdapter, base: PreTrainedModel) -> LoweredAdapter:
        linears = {name: self._change(name, saved.tensors, base) for name in self.terms}
        return LoweredAdapter(
            digest=saved.digest, vocabulary_size=self.vocabulary_size, linears=linears
        )

    def _change(self, name: str, tensors: dict[str, Tensor], base: PreTrainedModel) -> LinearChange:
        term = self.terms[name]
        a = tensors[term.a]
        if term.factors:
            return term.factors.change(a, tensors[term.b], term.scale)
        b = tensors[term.b].float() * term.scale
        if term.magnitudes:  # the base is unpacked a layer at a time
            layer = with_weights(base.get_submodule(name))
            return dora_change(a, b, tensors[term.magnitudes], layer)
        shift = tensors[term.bias].float() * term.scale if term.bias else None
        return LinearChange(a, b, shift=shift)


def has_a_term(adapter: LoweredAdapter) -> bool:
    factors = ((change.a, change.b) for change in adapter.linears.values())
    return any(a is not None and b is not None and b.any() and a.any() for a, b in factors)


def has_effect(adapter: LoweredAdapter) -> bool:
    """Whether a converted LoRA or DoRA changes any layer."""
    if has_a_term(adapter):
        return True
    for change in adapter.linears.values():
        if change.scale_out is not None:
            if (change.scale_out - 1).abs().max() > _UNSCALED:
                return True
        elif change.shift is not None and change.shift.any():
            return True
    return False


def layout_of(saved: SavedAdapter) -> Hashable | None:
    """None if only PEFT can load it: it is no plain LoRA or DoRA, or has other tensors too."""
    config = saved.config
    if saved.method not in ("LORA", "DORA") or config.init_lora_weights not in PLAIN_STARTS:
        return None
    if saved.largest_value > _LARGEST_VALUE or not all(map(_LORA_TENSOR.fullmatch, saved.tensors)):
        return None
    options = {k: _in_order(v) for k, v in vars(config).items() if k not in _NOT_THE_ARITHMETIC}
    tensors = tuple((name, t.shape, t.dtype) for name, t in sorted(saved.tensors.items()))
    return repr(options), saved.peft_version, tensors


def recipe_from(saved: SavedAdapter, applied: AppliedAdapter) -> Recipe | None:
    """Where PEFT put each tensor, and the scale that it gave it. None if it did more than that."""
    model = applied.model.get_base_model()
    tensor_map = applied.tensor_map
    if applied.lost or tensor_map.unplaced or tensor_map.untrained:
        return None
    saved_names = {name: in_file for in_file, name in tensor_map.names.items()}
    terms = {}
    for module in _modules_of(saved_names):
        layer: Any = model.get_submodule(module)
        magnitudes = saved_names.get(f"{module}.{MAGNITUDES}")
        magnitudes = saved_names.get(f"{module}.{MAGNITUDES}.weight", magnitudes)
        if not hasattr(layer, "lora_variant") or bool(layer.lora_variant) != bool(magnitudes):
            return None
        if magnitudes and not is_linear(layer.get_base_layer()):
            return None
        is_on_experts = isinstance(layer, ParamWrapper) and layer.get_param().ndim == 3
        term = _SavedNames(
            a=saved_names[f"{module}.lora_A.weight"],
            b=saved_names[f"{module}.lora_B.weight"],
            bias=saved_names.get(f"{module}.lora_B.bias"),
            magnitudes=magnitudes,
            scale=layer.scaling[NAME],
            factors=expert_factors(layer) if is_on_experts else None,
        )
        if saved.tensors[term.a].shape != layer.lora_A[NAME].weight.shape:
            return None  # it is in an older layout
        name = module.replace(".base_layer", "")
        terms[f"{name}.{layer.parameter_name}" if is_on_experts else name] = term
    return Recipe(terms, model.config.get_text_config().vocab_size)


def _modules_of(names: dict[str, str]) -> Iterator[str]:
    return (name.removesuffix(".lora_A.weight") for name in names if ".lora_A." in name)


def _in_order(value: object) -> object:
    """PEFT keeps targets in a set, whose order differs from one save to the next."""
    return sorted(value) if isinstance(value, set) else value
