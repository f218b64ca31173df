"""The kernels' contract in plain PyTorch. `cpu` and `gpu` override what they compute faster."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, rms_norm, silu

from serve_app.engine.cache.storage import LayerCache
from serve_app.engine.kernels.contract import (
    Activation,
    Convolution,
    Draw,
    Drawn,
    QueryKeyValue,
    Recorder,
    Recurrence,
    Rotary,
)
from serve_app.engine.kernels.plain import encoder_attention, experts, recurrence
from serve_app.engine.kernels.plain.attention import attend_to_chunk, attend_to_single_tokens
from serve_app.engine.kernels.weights import (
    ExpertLinear,
    ExpertWeights,
    HeldExperts,
    Linear,
    Norm,
    Product,
    Projection,
    Term,
)
from serve_app.engine.model.batch import Batch, TileSizes
from serve_app.engine.model.routing import Routing


class PlainKernels:
    name = "plain PyTorch"
    tile_sizes = TileSizes(of_an_adapter=16, of_a_chunk=64)
    stores_inputs_last = False
    chains_terms = False
    has_stateless_noise = False
    runs_late = False

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.model_dtype = dtype
        self.dtype = dtype
        self.device = device
        self.free_tokens = 4 if device.type == "cpu" else 32

    def product(self, modules: Sequence[nn.Module]) -> Product:
        def product(x: Tensor) -> Tensor:
            outputs = [module(x.to(self.model_dtype)) for module in modules]
            joined: Tensor = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
            return joined.to(self.dtype).contiguous()

        return product

    def recorder(self) -> Recorder | None:
        return None

    def queued(self) -> AbstractContextManager[None]:
        return nullcontext()

    def synchronize(self) -> None:
        """Nothing to do where the kernels and PyTorch's operations share one stream."""

    def project(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        out = linear.product(self.scale_inputs(x, linear, batch))
        self.apply_terms(x, out, linear, batch)
        return out

    def apply_terms(self, x: Tensor, out: Tensor, linear: Projection, batch: Batch) -> None:
        for tokens, term in batch.terms(linear.index):
            _apply_term(term, x[tokens], out[tokens], linear.columns())

    def scale_inputs(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        if not batch.scales_inputs:
            return x
        scaled = x.clone()
        for tokens, term in batch.terms(linear.index):
            if term.scale_in is not None:
                scaled[tokens] *= term.scale_in
        return scaled

    def stack(self, weights: ExpertWeights) -> HeldExperts:
        return weights

    def project_experts(
        self, x: Tensor, linear: ExpertLinear, routing: Routing, batch: Batch
    ) -> Tensor:
        return experts.project(x.to(self.model_dtype), linear, routing, batch).to(self.dtype)

    def norm(self, x: Tensor, norm: Norm, batch: Batch, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        unit = rms_norm(x.view(len(x), -1, len(norm.weight)), norm.weight.shape, eps=norm.epsilon)
        out = unit * norm.weight
        for tokens, term in batch.terms(norm.index):
            if term.scale_out is not None:
                out[tokens] = unit[tokens] * term.scale_out
        return out.to(self.dtype).view_as(x)

    def rotary(self, frequencies: Tensor, scale: float, batch: Batch) -> Rotary:
        angles = (batch.positions[:, None] * frequencies).repeat(1, 2)
        return (angles.cos() * scale).to(self.dtype), (angles.sin() * scale).to(self.dtype)

    def attend(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        rotary: Rotary | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        spec = cache.spec
        kv_heads = 0 if spec.source else spec.kv_heads
        width = (spec.heads + kv_heads) * spec.head_size
        turned = qkv[:, :width].unflatten(1, (-1, spec.head_size))
        if rotary:
            cos, sin = rotary
            first, second = turned.chunk(2, dim=-1)
            turned = turned * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]
        query, key = turned.split_with_sizes([spec.heads, kv_heads], dim=1)
        if kv_heads:
            value = qkv[:, width:].unflatten(1, (kv_heads, spec.value_size))
            cache.write(batch.kv_blocks[cache.table], batch.kv_offsets, key, value)
        outputs = []
        if batch.decoding:
            singles = query[: batch.decoding]
            outputs.append(attend_to_single_tokens(singles, cache, batch, sinks, bias))
        for index in range(batch.decoding, len(batch.chunks)):
            queries = query[batch.spans[index]]
            outputs.append(attend_to_chunk(queries, cache, batch, index, sinks, bias))
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return joined.reshape(len(qkv), -1)

    def attend_within_rows(
        self, heads: QueryKeyValue, batch: Batch, scale: float, mask: Tensor | None
    ) -> Tensor:
        return encoder_attention.attend_within_rows(heads, batch, scale, mask)

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        return recurrence.convolve(x.float(), convolution, states, batch).to(self.dtype)

    def recur(self, inputs: Recurrence, states: Tensor, batch: Batch) -> Tensor:
        return recurrence.recur(inputs, states, batch).to(self.dtype)

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        activated = silu(gate) if activation is Activation.SILU else gelu(gate, approximate="tanh")
        return activated.mul_(up)

    def sample(self, scores: Tensor, draws: Sequence[Draw]) -> Drawn:
        best, tokens = scores.max(dim=-1)
        states: list[Tensor | None] = [None] * len(draws)
        sampled = [row for row, draw in enumerate(draws) if draw.temperature]
        if sampled:
            noise = scores.new_ones(len(sampled), scores.shape[1])
            for line, row in zip(noise, sampled, strict=True):
                states[row] = _draw_noise(line, draws[row])
            tokens[sampled] = _race(scores[sampled], noise, [draws[row] for row in sampled])
        return Drawn(tokens.where(best.isfinite(), -1), states)


def _apply_term(term: Term, x: Tensor, out: Tensor, columns: list[slice]) -> None:
    if term.a is not None:
        shrunk = x @ term.a
        first = 0
        for part, b in zip(columns, term.bs, strict=True):
            if b is not None:
                out[:, part] += shrunk[:, first : first + len(b)] @ b
                first += len(b)
    if term.scale_out is not None:
        out *= term.scale_out
    if term.shift is not None:
        out += term.shift


def _draw_noise(noise: Tensor, draw: Draw) -> Tensor:
    generator = torch.Generator(noise.device).manual_seed(draw.seed)
    if draw.random_state is not None:
        generator.set_state(draw.random_state)
    noise[: draw.vocabulary_size].exponential_(generator=generator)
    return generator.get_state()


def _race(scores: Tensor, noise: Tensor, draws: Sequence[Draw]) -> Tensor:
    settings = scores.new_tensor([(d.temperature, d.top_p, d.min_p) for d in draws])
    temperature, top_p, min_p = settings.split(1, dim=1)
    shares = (scores / temperature).softmax(dim=-1)
    race = (shares / noise).masked_fill_(shares < min_p * shares.amax(-1, keepdim=True), -1)
    # Top-p needs no sort. A winner lies outside the nucleus if likelier tokens fill it, and
    # then the race is run again among those tokens. That seldom takes more than two rounds.
    while True:
        winners: Tensor = race.argmax(dim=-1, keepdim=True)
        likelier = shares > shares.gather(1, winners)
        outside = ((shares * likelier).sum(-1, keepdim=True) >= top_p) & (top_p < 1)
        outside &= likelier.any(-1, keepdim=True)  # the likeliest token is always inside
        if not outside.any():
            return winners[:, 0]
        race.masked_fill_(outside & ~likelier, -1)
