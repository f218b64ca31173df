"""RMS norms become `Kernels.norm`. They are known by what they compute, not by their class."""

import inspect
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.kernels.weights import Norm
from serve_app.private.torch import children_of

_ANY_WIDTH = 8


def install(name: str, module: Any, step: Step) -> bool:
    """Returns whether `module` is such a norm."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    offset = _offset(module, epsilon) if isinstance(epsilon, float) else None
    if epsilon is None or offset is None:
        return False
    norm = step.modules.add_norm(name, epsilon, offset)

    @cache
    def of_width(width: int) -> Norm:
        if len(norm.weight):
            return norm
        return replace(norm, weight=torch.ones(width, device=step.kernels.device))

    def forward(x: Tensor) -> Tensor:
        axis = step.token_axis(x)
        tokens_first = x.movedim(axis, 0)
        out = step.modules.norm(step.lines(tokens_first), of_width(x.shape[-1]), step.batch)
        return step.returned(out, x).view(tokens_first.shape).movedim(0, axis)

    module.forward = forward
    return True


def _offset(module: nn.Module, epsilon: float) -> float | None:
    """What it adds to its weight: 0 or 1. None if it computes anything else."""
    parameters = dict(module.named_parameters())
    weight = parameters.pop("weight", None)
    takes_more = len(inspect.signature(module.forward).parameters) > 1
    if parameters or children_of(module) or takes_more or (weight is not None and weight.ndim != 1):
        return None
    width = _ANY_WIDTH if weight is None else len(weight)
    random = torch.Generator().manual_seed(0)
    # The first line is so small that epsilon counts.
    x = torch.randn(1, 2, width, generator=random) + 1
    x[:, 0] *= epsilon**0.5
    trial = {} if weight is None else {"weight": torch.randn(width, generator=random)}
    try:
        out = torch.func.functional_call(module, trial, x)
    except (RuntimeError, ValueError):  # a norm of another shape
        return None
    unit = rms_norm(x, [width], eps=epsilon)
    offsets = (0, 1) if trial else (0,)
    for offset in offsets:
        expected = unit * (trial.get("weight", 1) + offset)
        if out.shape == x.shape and torch.allclose(out.float(), expected, atol=1e-5):
            return offset
    return None
