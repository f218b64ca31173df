"""Any other module with weights runs as it is. An adapter's own layer then redoes its tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from serve_app.engine.decoders.hooks.step import Step


def install(name: str, module: Any, step: Step) -> None:
    module.forward = partial(_run, step, name, module.forward)


def _run(step: Step, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    out = forward(*args, **kwargs)
    if not step.batch.has_peft_layers:
        return out
    for segment in step.batch.segments:
        if name not in segment.adapter.layers:
            continue
        x = args[0]
        part = partial(_part, step, segment.tokens, step.token_axis(x))
        # A gated norm's second argument is cut like its first. A router's bias is not cut.
        inputs = [
            step.modules.as_peft_takes_it(part(each)) if _is_like(each, x) else each
            for each in args
        ]
        results = segment.adapter.layers[name](*inputs, **kwargs)
        for whole, result in zip(_as_tuple(out), _as_tuple(results), strict=True):
            part(whole).copy_(result)
    return out


def _part(step: Step, tokens: slice, axis: int, tensor: Tensor) -> Tensor:
    per_token, rest = divmod(tensor.shape[axis], step.batch.size)
    if rest:
        raise ValueError("a module does not keep its tokens on one axis")
    return tensor.narrow(axis, tokens.start * per_token, (tokens.stop - tokens.start) * per_token)


def _is_like(value: object, x: Tensor) -> bool:
    return isinstance(value, Tensor) and value.ndim == x.ndim


def _as_tuple(value: Any) -> tuple[Tensor, ...]:
    return value if isinstance(value, tuple) else (value,)
