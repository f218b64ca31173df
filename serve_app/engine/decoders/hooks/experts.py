"""Stacked experts become two calls of `Kernels.project_experts`. The routing is transformers'."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from serve_app.base.experts import expert_weights, stacked_experts, weights_its_inputs
from serve_app.engine.decoders.hooks.gates import activation_of
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.kernels.weights import Projection
from serve_app.engine.model.routing import Routing
from serve_app.errors import UnsupportedError
from serve_app.private.transformers import gate_of, norm_after_experts


def survey(view: nn.Module) -> None:
    """They cache nothing, and are skipped, since transformers' own cannot run without weights."""
    for experts in stacked_experts(view).values():
        experts.forward = lambda x, *_, **__: x


def install(view: nn.Module, step: Step) -> None:
    for name, module in stacked_experts(view).items():
        experts = _Experts(name, module, step)
        if weights_its_inputs(module):
            block = view.get_submodule(name.rpartition(".")[0])
            block.forward = partial(_llama4_block, block, experts)
        else:
            module.forward = experts


def install_router(name: str, router: Any, step: Step) -> None:
    outputs, inputs = router.weight.shape
    linear = step.modules.add_terms(name, inputs, outputs)
    router.forward = partial(_route, step, linear, router.forward)


class _Experts:
    def __init__(self, name: str, module: Any, step: Step) -> None:
        self._module = module
        self._step = step
        self._activation = activation_of(self._own_activation)
        self._up, self._down = (step.modules.add_experts(name, w) for w in expert_weights(module))

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The names are transformers'. Each tensor has one line for each token."""
        step = self._step
        [count] = self._up.stack
        routing = Routing(top_k_index, count, step.batch)
        project = partial(step.kernels.project_experts, routing=routing, batch=step.batch)
        weights = top_k_weights.flatten().index_select(0, routing.choices)[:, None]
        x = step.lines(hidden_states).index_select(0, routing.tokens)
        if weights_its_inputs(self._module):
            x *= weights
        inner = project(x, self._up)
        if self._activation:
            inner = step.kernels.gate(inner, self._activation)
        else:
            inner = self._own_activation(inner).to(x.dtype).contiguous()
        shard = next(iter(self._down.shards), None)
        out = project(shard.inputs(inner) if shard else inner, self._down)
        if getattr(self._module, "has_post_expert_norm", False):
            if shard:
                out = shard.outputs(out)
                shard = None
            experts = top_k_index.flatten()[routing.choices]
            out = norm_after_experts(self._module, out, experts)
        if not weights_its_inputs(self._module):
            out *= weights
        by_token = out.index_select(0, routing.lines).view(*top_k_index.shape, -1)
        out = by_token.sum(1)
        # Ranks join their results last, when each token has a single line.
        return step.returned(shard.outputs(out) if shard else out, hidden_states)

    def _own_activation(self, x: Tensor) -> Tensor:
        module = self._module
        if weights_its_inputs(module):
            gate, up = x.chunk(2, dim=-1)
            activated: Tensor = module.act_fn(gate) * up
        else:
            activated = gate_of(module)(x)
        return activated


def _llama4_block(block: Any, experts: _Experts, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """transformers' own sends every token to every expert, most with a weight of zero."""
    hidden = hidden.flatten(0, -2)
    scores, logits = block.router(hidden)
    chosen = logits.topk(block.top_k, dim=1).indices
    return block.shared_expert(hidden) + experts(hidden, chosen, scores.gather(1, chosen)), logits


def _route(
    step: Step, linear: Projection, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with _AddingTerms(step, linear) as mode:
        routed = forward(*args, **kwargs)
    if mode.products != 1 and any(step.batch.terms(linear.index)):
        raise UnsupportedError(f"it changes {linear.names[0]}, which is no single product")
    return routed


class _AddingTerms(TorchFunctionMode):
    """A router multiplies by its bare weight, in a dtype of its choice. This adds the adapters'."""

    def __init__(self, step: Step, linear: Projection) -> None:
        super().__init__()
        self.products = 0
        self._step = step
        self._linear = linear

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        out = func(*args, **kwargs or {})
        if func is torch.nn.functional.linear:
            self.products += 1
            x = self._step.lines(args[0])
            terms = x.new_zeros(len(x), out.shape[-1])
            self._step.kernels.apply_terms(x, terms, self._linear, self._step.batch)
            out += terms.view_as(out)
        return out
