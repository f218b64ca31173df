"""Decide how each weight is split over the ranks, from a model without weights."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from serve_app.base.encoders import is_encoder
from serve_app.base.experts import expert_weights, stacked_experts
from serve_app.base.linears import is_linear, linear_shape
from serve_app.base.quantized.choice import Mxfp4, with_inputs_last
from serve_app.base.quantized.format import Format
from serve_app.base.split.shard import Split, Style
from serve_app.base.towers import backbone_of
from serve_app.base.views import make_view
from serve_app.engine.cache.specs import AttentionSpec, CacheSpecs
from serve_app.engine.decoders.choice import cache_specs
from serve_app.engine.decoders.hooks import gates, latent
from serve_app.engine.decoders.transformers import cache_specs as surveyed_specs
from serve_app.errors import UnsupportedError

MOST_RANKS = 16
_QUERY_LAYERS = ("q_proj", "q_b_proj", latent.EXPANSION)
_KEY_LAYERS = ("k_proj", "v_proj")
_OUTPUT_LAYERS = ("o_proj", "out_proj")
_WORTH_GATHERING = 1 / 16  # of the hidden size squared


def possible_sizes(model: PreTrainedModel, form: Format | None) -> list[int]:
    """The numbers of ranks that its heads allow. Raises UnsupportedError if it cannot be split."""
    if is_encoder(model.config) or model.config.is_encoder_decoder:
        raise UnsupportedError("it has an encoder")
    if isinstance(form, Mxfp4) or (form and form.name == "8bit"):
        raise UnsupportedError(f"only whole layers can multiply weights in {form.name}")
    layers = set(cache_specs(model).attention.values())
    sizes = range(1, MOST_RANKS + 1)
    return [size for size in sizes if all(spec.can_split(size) for spec in layers)]


def plan_splits(model: PreTrainedModel, size: int) -> dict[str, Split]:
    """By the name of the weight. `size` is one of `possible_sizes`."""
    inside = set(backbone_of(model).modules())
    least_values = _WORTH_GATHERING * model.config.get_text_config().hidden_size ** 2
    layers: dict[str, Split | None] = {}
    for name, module in model.named_modules():
        if module not in inside:
            continue
        if _is_plain_linear(module) and name not in layers:
            inputs, outputs = linear_shape(module)
            if outputs % size == 0 and inputs * outputs >= least_values:
                layers[name] = Split(Style.GATHER, size)
        elif gates.activation_in(module):
            layers |= _mlp_splits(name, module, size)
    layers |= _attention_splits(model, cache_specs(model), size)
    splits = {f"{name}.weight": split for name, split in layers.items() if split}
    for name, experts in stacked_experts(model).items():
        splits |= _expert_splits(model, name, experts, size)
    return splits


def _is_plain_linear(module: nn.Module) -> bool:
    return is_linear(module) and type(module) in (nn.Linear, Conv1D)


def _mlp_splits(name: str, mlp: Any, size: int) -> dict[str, Split | None]:
    """None keeps a layer whole."""
    can_split = all(width % size == 0 for width in linear_shape(mlp.down_proj))
    styles = {"gate_proj": Style.COLUMN, "up_proj": Style.COLUMN, "down_proj": Style.ROW}
    return {
        f"{name}.{key}": Split(style, size) if can_split else None for key, style in styles.items()
    }


def _expert_splits(model: nn.Module, name: str, experts: Any, size: int) -> dict[str, Split]:
    """Every rank has a part of every expert, so all have equal work however tokens are routed."""
    up, down = (f"{name}.{key}" for key in expert_weights(experts))
    _, hidden, inner = with_inputs_last(model, down).shape
    if inner % size or hidden % size:
        return {}
    parts = with_inputs_last(model, up).shape[1] // inner
    if not getattr(experts, "is_concatenated", True):  # gates and ups take turns
        parts = 1
    return {up: Split(Style.COLUMN, size, parts), down: Split(Style.ROW, size)}


def _attention_splits(model: PreTrainedModel, specs: CacheSpecs, size: int) -> dict[str, Split]:
    """Empty unless its modules run on fewer heads. Their projections are then gathered."""
    splits = {}
    for name, spec in specs.attention.items():
        module = model.get_submodule(name)
        if not _treats_heads_alike(module, spec):
            return {}
        for key, _ in module.named_children():
            if key in _QUERY_LAYERS:
                splits[f"{name}.{key}"] = Split(Style.COLUMN, size)
            elif key in _KEY_LAYERS:
                splits[f"{name}.{key}"] = Split(Style.COLUMN, min(size, spec.kv_heads))
            elif key in _OUTPUT_LAYERS:
                splits[f"{name}.{key}"] = Split(Style.ROW, size)
    wanted = {name: spec.of_one_rank(size) for name, spec in specs.attention.items()}
    return splits if _specs_when_split(model, splits) == wanted else {}


def _treats_heads_alike(module: nn.Module, spec: AttentionSpec) -> bool:
    """A norm over all heads together, as OLMo has, needs them all."""
    children = dict(module.named_children())
    outputs = [children[key] for key in _OUTPUT_LAYERS if key in children]
    if len(outputs) != 1 or not _is_plain_linear(outputs[0]):
        return False
    if spec.is_latent:
        return True
    known = (*_QUERY_LAYERS, *_KEY_LAYERS, *_OUTPUT_LAYERS, "sinks")
    others = (each for key, each in module.named_parameters() if not key.startswith(known))
    return all(each.shape == (spec.head_size,) for each in others)


def _specs_when_split(model: PreTrainedModel, splits: dict[str, Split]) -> object:
    view = make_view(model)
    for name, split in splits.items():
        layer = view.get_submodule(name)
        inputs, outputs = linear_shape(layer)
        if split.style is Style.ROW:
            layer.forward = partial(_zeros, inputs // split.pieces, outputs)
        else:
            layer.forward = partial(_zeros, inputs, outputs // split.pieces)
    try:
        return surveyed_specs(view).attention
    except (RuntimeError, ValueError, UnsupportedError):  # it counts on the config's heads
        return None


def _zeros(inputs: int, outputs: int, x: Tensor) -> Tensor:
    return x @ x.new_zeros(inputs, outputs)
