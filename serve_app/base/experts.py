"""Read a mixture's stacked experts and its routers alike, whichever family they are from."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from serve_app.base.lazy import LazyParameter
from serve_app.private.torch import children_of, own_parameters

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
_PER_TOKEN_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_USUAL_PER_TOKEN = 8


def is_stacked(module: nn.Module) -> bool:
    """Whether it holds all of a layer's experts, in a form that we can compute."""
    if not (hasattr(module, "has_gate") or weights_its_inputs(module)):
        return False
    weights = expert_weights(module).values()
    is_plain = all(
        type(each) is nn.Parameter or isinstance(each, LazyParameter) for each in weights
    )
    return len(weights) == 2 and is_plain


def stacked_experts(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if is_stacked(module)}


def is_mixture(model: nn.Module) -> bool:
    """Whether it has experts, stacked or as separate modules."""
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def weights_its_inputs(module: nn.Module) -> bool:
    """Llama 4's experts bypass transformers' interface, and take the router's weight first."""
    return type(module).__name__ == "Llama4TextExperts"


def stores_inputs_first(module: nn.Module) -> bool:
    """Whether its weights are [experts, inputs, outputs]."""
    return getattr(module, "is_transposed", False) or weights_its_inputs(module)


def expert_weights(module: nn.Module) -> dict[str, Tensor]:
    """The two stacked weights by name, in the order in which they are used."""
    found = {name: own_parameters(module).get(name) for name in _PROJECTIONS}
    return {name: weight for name, weight in found.items() if weight is not None}


def is_router(module: nn.Module) -> bool:
    """Whether it holds a bare weight, multiplies by it, and returns more than that product."""
    weight = own_parameters(module).get("weight")
    if weight is None or weight.ndim != 2 or children_of(module):
        return False
    return any(hasattr(module, name) for name in ("top_k", "num_experts", "n_routed_experts"))


def experts_per_token(config: PreTrainedConfig) -> int:
    """An estimate of how many experts each token uses."""
    counts = (getattr(config, key, None) for key in _PER_TOKEN_KEYS)
    return next((count for count in counts if isinstance(count, int)), _USUAL_PER_TOKEN)
