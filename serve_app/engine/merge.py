"""Fold a deployment's only adapter into the packed weights, so that its rows need no LoRA step."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from serve_app.artifacts.plain_lora import LoraWeights, LowRank
from serve_app.engine.row import Weights

# A term so faint that rounding would take more than this share of it stays a LoRA.
_MOST_ROUNDED_AWAY = 0.03


def stored_dtype(model_dtype: torch.dtype) -> torch.dtype:
    """What merged weights are kept in. bfloat16's 8 bits would round much of an adapter away."""
    return torch.float32 if model_dtype == torch.float32 else torch.float16


class Merger:
    """Rows of the base share the merged weights, and take the adapter out again as a LoRA."""

    def __init__(self, adapter: Weights | None = None) -> None:
        self._adapter = adapter
        self._folded: LoraWeights = {}
        self._remainders = WeakKeyDictionary[Weights, Weights]()

    @property
    def has_merged(self) -> bool:
        return bool(self._folded)

    def fold(self, module: str, weight: Tensor) -> Tensor:
        """The [outputs, inputs] weight to pack for `module`. The model's own is left as it is."""
        if self._adapter is None or (term := self._adapter.lora.get(module)) is None:
            return weight
        change = term.b.float() @ term.a.float() * term.scale
        merged = (weight + change).to(stored_dtype(weight.dtype)).float()
        if not (merged - weight - change).norm() <= _MOST_ROUNDED_AWAY * change.norm():
            return weight
        self._folded[module] = term
        return merged

    def remainder(self, weights: Weights) -> Weights:
        """What a row must add to the packed weights to run on `weights`."""
        if self._adapter is None or not self._folded:
            return weights
        if weights not in self._remainders:
            if weights.digest == self._adapter.digest:
                lora = {name: t for name, t in weights.lora.items() if name not in self._folded}
            else:
                lora = weights.lora | {
                    name: _difference(weights.lora.get(name), term)
                    for name, term in self._folded.items()
                }
            self._remainders[weights] = replace(weights, lora=lora)
        return self._remainders[weights]


def _difference(own: LowRank | None, folded: LowRank) -> LowRank:
    if own is None:
        return replace(folded, scale=-folded.scale)
    b = torch.cat([own.b.float() * own.scale, folded.b.float() * -folded.scale], dim=1)
    return LowRank(torch.cat([own.a.float(), folded.a.float()]), b, 1.0)
