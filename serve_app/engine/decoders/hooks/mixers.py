"""A recurrent mixer's convolution and scan become `Kernels.convolve` and `Kernels.recur`.

Each mixer has its own table of the functions that it calls, which the package `kernels` keeps.
The mixer is given no cache, so it hands them all of a step's tokens at once.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from serve_app.engine.cache.specs import ConvolutionSpec, RecurrenceSpec, StateSpec
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.kernels.contract import Convolution, Recurrence
from serve_app.errors import UnsupportedError
from serve_app.private.transformers import functions_of

_CONVOLUTION = "causal_conv1d_forward"
_DELTA_RULE = "chunk_gated_delta_rule"
_MAMBA2 = "mamba2_scan_forward"


def survey(view: nn.Module) -> dict[str, StateSpec]:
    specs: dict[str, StateSpec] = {}
    names = {module: name for name, module in view.named_modules()}

    def note(name: str, spec: StateSpec) -> None:
        if name in specs:
            raise UnsupportedError("one of its recurrent modules runs twice in a pass")
        specs[name] = spec

    def convolve(convolution: nn.Conv1d, x: Tensor, *_: object, **options: Any) -> Tensor:
        if options.get("dilation", 1) != 1 or convolution.groups != convolution.in_channels:
            raise UnsupportedError("it has a dilated or a grouped convolution")
        taps = convolution.kernel_size[0]
        note(names[convolution], ConvolutionSpec(channels=convolution.in_channels, taps=taps))
        return x

    def delta_rule(name: str, _: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        if not options.get("use_qk_l2norm_in_kernel") or options["g"].ndim != 3:
            raise UnsupportedError("it has a delta rule of another kind")
        note(name, _delta_rule_spec(key, value))
        return value, None

    def scan(name: str, mixer: Any, x: Tensor, *_: object, **__: object) -> Tensor:
        if tuple(mixer.time_step_limit or (0, math.inf)) != (0, math.inf):
            raise UnsupportedError("transformers applies its time_step_limit only to prompts")
        note(name, _mamba2_spec(mixer))
        return x

    for name, mixer in mixers_of(view).items():
        hooks = {_DELTA_RULE: partial(delta_rule, name), _MAMBA2: partial(scan, name)}
        _replace_functions(mixer, {_CONVOLUTION: convolve, **hooks})
    return specs


def install(view: nn.Module, specs: Mapping[str, StateSpec], step: Step) -> None:
    convolutions = {}
    for name, module in view.named_modules():
        if isinstance(module, nn.Conv1d) and name in specs:
            weight = module.weight[:, 0].T.float().contiguous()
            bias = torch.zeros_like(weight[0]) if module.bias is None else module.bias.float()
            convolutions[module] = (name, Convolution(weight, bias))

    def convolve(module: nn.Conv1d, x: Tensor, *_: object, **options: Any) -> Tensor:
        """`x` and the result are [1, channels, tokens]."""
        name, convolution = convolutions[module]
        states = step.cache.states[name]
        out = step.kernels.convolve(step.lines(x.mT), convolution, states, step.batch)
        if options.get("activation"):
            out = _activation(options["activation"])(out)
        return step.returned(out, x)[None].mT

    for name, mixer in mixers_of(view).items():
        hooks: dict[str, Callable[..., Any]] = {_CONVOLUTION: convolve}
        spec = specs.get(name)
        if isinstance(spec, RecurrenceSpec):
            hooks[_DELTA_RULE] = partial(_delta_rule, step, name, spec)
            hooks[_MAMBA2] = partial(_mamba2, step, name, spec)
        _replace_functions(mixer, hooks)


def mixers_of(view: nn.Module) -> dict[str, Any]:
    modules = view.named_modules()
    return {n: m for n, m in modules if _CONVOLUTION in vars(m).get("_kernel_funcs", ())}


def _delta_rule(
    step: Step,
    name: str,
    spec: RecurrenceSpec,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **_: object,
) -> tuple[Tensor, None]:
    inputs = Recurrence(
        spec=spec,
        query=step.lines(query),
        key=step.lines(key),
        value=step.lines(value),
        log_decay=g[0].float().contiguous(),
        strength=beta[0].float().contiguous(),
    )
    out = step.kernels.recur(inputs, step.cache.states[name], step.batch)
    return step.returned(out, value).view(value.shape), None


def _mamba2(
    step: Step,
    name: str,
    spec: RecurrenceSpec,
    mixer: Any,
    x: Tensor,
    key: Tensor,
    query: Tensor,
    time_step: Tensor,
    *_: object,
    **__: object,
) -> Tensor:
    """Mamba2 calls the key B, and the query C."""
    strength = softplus(time_step[0].float() + mixer.dt_bias).contiguous()
    inputs = Recurrence(
        spec=spec,
        query=step.lines(query),
        key=step.lines(key),
        value=step.lines(x),
        log_decay=strength * -mixer.A_log.float().exp(),
        strength=strength,
    )
    out = step.kernels.recur(inputs, step.cache.states[name], step.batch)
    by_head = (step.batch.size, spec.heads, spec.value_size)
    skipped = inputs.value.view(by_head) * mixer.D.float()[:, None]
    return step.returned(out.view(by_head) + skipped, x).view(x.shape)


def _delta_rule_spec(key: Tensor, value: Tensor) -> RecurrenceSpec:
    return RecurrenceSpec(
        heads=value.shape[2],
        key_heads=key.shape[2],
        key_size=key.shape[3],
        value_size=value.shape[3],
        is_delta_rule=True,
    )


def _mamba2_spec(mixer: Any) -> RecurrenceSpec:
    return RecurrenceSpec(
        heads=mixer.num_heads,
        key_heads=mixer.n_groups,
        key_size=mixer.ssm_state_size,
        value_size=mixer.head_dim,
        is_delta_rule=False,
    )


@cache
def _activation(name: str) -> nn.Module:
    activation: nn.Module = ACT2FN[name]
    return activation


class _Function:
    """What `kernels` expects in a mixer's table: something to call, with a method `forward`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    __call__ = forward


def _replace_functions(mixer: Any, hooks: Mapping[str, Callable[..., Any]]) -> None:
    """Any other function of a mixer would mix the tokens of different rows, so it raises."""
    functions = functions_of(mixer)
    for name in functions:
        functions[name] = _Function(hooks.get(name) or partial(_refuse, name))


def _refuse(name: str, *_: object, **__: object) -> None:
    raise UnsupportedError(f"its recurrent layers call {name}, which has no kernel here")
