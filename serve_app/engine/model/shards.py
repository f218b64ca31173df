"""Cut an adapter as the base is cut. Its term joins the base's product before ranks add up."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from serve_app.adapters.adapter import Layer, LinearChange
from serve_app.base.split.shard import INPUT_AXIS, OUTPUT_AXIS, Shard, Style


def own_change(change: LinearChange, shard: Shard) -> LinearChange:
    """The factor that faces the split side is cut, and the other stays whole."""
    if shard.split.style is Style.ROW:
        axes = {"a": INPUT_AXIS, "scale_in": -1}
    else:
        axes = {"b": OUTPUT_AXIS, "scale_out": -1}
    whole = vars(change)
    own = {key: shard.own(whole[key], axis) for key, axis in axes.items() if whole[key] is not None}
    if change.shift is not None:
        own["shift"] = shard.own_addend(change.shift)
    return replace(change, **own)


def own_layer(layer: Layer, shard: Shard) -> Layer:
    """PEFT's layer takes and gives whole activations. The result stands for this rank's product."""
    return partial(_run_whole, layer, shard)


def _run_whole(layer: Layer, shard: Shard, x: Tensor) -> Tensor:
    if shard.split.style is Style.ROW:
        x = shard.gather(x, -1)
    return shard.own_addend(layer(x))
