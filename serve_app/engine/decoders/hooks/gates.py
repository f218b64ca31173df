"""A gated MLP becomes one product for both of its halves, `Kernels.gate`, and one more product.

Like a norm, it is known by what it computes. Any other keeps its own forward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from serve_app.base.linears import is_linear
from serve_app.base.views import make_view
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.kernels.contract import Activation
from serve_app.engine.kernels.weights import Linear
from serve_app.private.torch import children_of

_PARTS = ("gate_proj", "up_proj", "down_proj")
_PARTS_IN_T5 = ("wi_0", "wi_1", "wo")
_TRIAL_WIDTH = 32


def install(name: str, module: Any, step: Step) -> list[nn.Module]:
    """Returns the linear layers that it has taken over: none, unless `module` is such an MLP."""
    activation = activation_in(module)
    if activation is None:
        return []
    *inner, last = (f"{name}.{part}" for part in _parts_of(module))
    gate_up = step.modules.add_linear(*inner)
    down = step.modules.add_linear(last)
    module.forward = partial(_run, step, gate_up, activation, down)
    return [module.get_submodule(part) for part in _parts_of(module)]


def activation_in(module: Any) -> Activation | None:
    """None unless `module` is such an MLP."""
    parts: list[Any] = [children_of(module).get(part) for part in _parts_of(module)]
    if not all(map(is_linear, parts)):
        return None
    if set(module.parameters()) != {weight for part in parts for weight in part.parameters()}:
        return None
    return activation_of(partial(_between_the_products, module))


def activation_of(function: Callable[[Tensor], Tensor]) -> Activation | None:
    """The one with which `Kernels.gate` computes the same as `function`, if there is one."""
    random = torch.Generator().manual_seed(0)
    sizes = torch.tensor([[1.0], [1000.0]])  # the second line shows a clamp
    gate_up = torch.randn(2, 2 * _TRIAL_WIDTH, generator=random) * sizes
    try:
        out = function(gate_up.clone())
    except (RuntimeError, TypeError, ValueError):  # it needs other widths or arguments
        return None
    x, up = gate_up.chunk(2, dim=1)
    for activation in Activation:
        linear, cubic = activation.value
        expected = x * (linear * x + cubic * x**3).sigmoid() * up
        if isinstance(out, Tensor) and out.shape == x.shape and out.allclose(expected, atol=1e-5):
            return activation
    return None


def _parts_of(module: nn.Module) -> tuple[str, ...]:
    return _PARTS_IN_T5 if _PARTS_IN_T5[0] in children_of(module) else _PARTS


def _between_the_products(module: Any, gate_up: Tensor) -> Any:
    """With products that change nothing but the width."""
    view = make_view(module)
    gate, up, down = map(view.get_submodule, _parts_of(module))
    gate.forward = lambda x: x[..., :_TRIAL_WIDTH]
    up.forward = lambda x: x[..., _TRIAL_WIDTH:]
    down.forward = lambda x: x
    down.weight = nn.Parameter(gate_up)  # T5 casts to its dtype
    return view(gate_up)


def _run(step: Step, gate_up: Linear, activation: Activation, down: Linear, x: Tensor) -> Tensor:
    project = step.modules.project
    gated = step.kernels.gate(project(step.lines(x), gate_up, step.batch), activation)
    return step.returned(project(gated, down, step.batch), x).view(*x.shape[:-1], -1)
