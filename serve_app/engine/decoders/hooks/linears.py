"""Linear layers become `Kernels.project`."""

from functools import partial
from typing import Any

from torch import Tensor

from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.kernels.weights import Linear


def install(name: str, module: Any, step: Step) -> None:
    module.forward = partial(_project, step, step.modules.add_linear(name))


def _project(step: Step, linear: Linear, x: Tensor) -> Tensor:
    lines = step.lines(x)
    if not linear.shards and lines.shape[1] != linear.inputs:
        raise ValueError(f"{linear.names[0]} does not get one line for each token")
    out = step.modules.project(lines, linear, step.batch)
    return step.returned(out, x).view(*x.shape[:-1], -1)
