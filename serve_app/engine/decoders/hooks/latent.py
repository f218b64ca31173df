"""Latent attention keeps each token's latent, and never expands it into keys and values.

The expansion moves to the other side: a head's query goes through its part of the weight, and so
does its result. Each head is then as an expert that every token visits, with the token's adapter.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from serve_app.adapters.adapter import LinearChange
from serve_app.base.linears import is_linear, weight_matrix
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.kernels.weights import ExpertLinear, ExpertWeights
from serve_app.engine.model.routing import Routing
from serve_app.errors import UnsupportedError

EXPANSION = "kv_b_proj"


def is_latent(module: Any) -> bool:
    expansion = getattr(module, EXPANSION, None)
    if not (hasattr(module, "expand_kv") and expansion and is_linear(expansion)):
        return False
    return expansion.bias is None and expansion.in_features == module.kv_lora_rank


def keep_compressed(module: Any) -> None:
    """Its attention then gets one head: the latent as values, and with the rotary part as keys."""
    module.expand_kv = lambda latent, rotary: (torch.cat([latent, rotary], dim=-1), latent)


class Expansion:
    """Stands for the module's `kv_b_proj`, on the heads of this rank."""

    def __init__(self, name: str, module: Any, heads: int, step: Step) -> None:
        self._name = f"{name}.{EXPANSION}"
        self._step = step
        self._heads = heads
        self._sizes = [module.qk_nope_head_dim, module.v_head_dim]
        modules = step.modules
        weight = weight_matrix(modules.own_linear(self._name))
        keys, values = self._by_head(weight.to(step.kernels.model_dtype))
        self._into = modules.add_stack(f"{name} keys", ExpertWeights(keys.mT.contiguous(), None))
        self._out = modules.add_stack(f"{name} values", ExpertWeights(values.contiguous(), None))
        self._key_scales, self._value_scales = (
            modules.add_terms(f"{name} {kind} scales", heads * size, heads * size)
            for kind, size in zip(("key", "value"), self._sizes, strict=True)
        )
        modules.add_rewrite(self._name, self._changes)

    def routing(self) -> Routing:
        batch = self._step.batch
        every_head = torch.arange(self._heads, device=batch.tokens.device)
        return Routing(every_head.expand(batch.size, -1), self._heads, batch)

    def into_the_latent(self, query: Tensor, routing: Routing) -> Tensor:
        """From [1, heads, tokens, key size] to the same with the size of the cached keys."""
        step = self._step
        plain = step.lines(query[0, :, :, : self._sizes[0]].transpose(0, 1)).clone()
        step.kernels.apply_terms(plain, plain, self._key_scales, step.batch)
        rotary = query[..., self._sizes[0] :]
        return torch.cat([self._project(plain, self._into, routing)[None], rotary], dim=-1)

    def out_of_the_latent(self, attended: Tensor, routing: Routing) -> Tensor:
        """From [tokens, heads * latent size] to [tokens, heads * value size]."""
        step = self._step
        values = step.lines(self._project(attended, self._out, routing).transpose(0, 1))
        step.kernels.apply_terms(values, values, self._value_scales, step.batch)
        return values

    def _project(self, x: Tensor, linear: ExpertLinear, routing: Routing) -> Tensor:
        """From [tokens, heads * inputs] to [heads, tokens, outputs]."""
        step = self._step
        lines = x.view(-1, linear.inputs).index_select(0, routing.choices)
        out = step.kernels.project_experts(lines, linear, routing, step.batch)
        return out.view(self._heads, step.batch.size, -1)

    def _by_head(self, lines: Tensor) -> tuple[Tensor, ...]:
        """From [outputs, ...] to the keys' and the values' [heads, size, ...]."""
        heads: Tensor = lines.unflatten(0, (self._heads, -1))
        return heads.split_with_sizes(self._sizes, dim=1)

    def _changes(self, change: LinearChange) -> dict[str, LinearChange]:
        if change.scale_in is not None:
            raise UnsupportedError(f"it scales the inputs of {self._name}")
        into = out = key_scales = value_scales = LinearChange()
        if change.a is not None and change.b is not None:
            a = change.a.expand(self._heads, -1, -1)
            of_keys, of_values = self._by_head(change.b)
            into = LinearChange(of_keys.mT, a.mT)
            out = LinearChange(a, of_values)
        if change.scale_out is not None:
            of_keys, of_values = self._by_head(change.scale_out)
            key_scales = LinearChange(scale_out=of_keys.flatten())
            value_scales = LinearChange(scale_out=of_values.flatten())
        if change.shift is not None:  # a shift of all keys changes no softmax
            value_scales = replace(value_scales, shift=self._by_head(change.shift)[1].flatten())
        linears = (self._into, self._out, self._key_scales, self._value_scales)
        changes = (into, out, key_scales, value_scales)
        return {linear.names[0]: each for linear, each in zip(linears, changes, strict=True)}
