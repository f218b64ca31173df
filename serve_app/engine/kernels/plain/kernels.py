"""The kernels' contract, and its implementation in plain PyTorch, which runs on any device.

`cpu` and `gpu` subclass it, and override what they compute faster. Activations are contiguous
[tokens, width] tensors of `Kernels.dtype`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from serve_app.engine.cache.specs import LayerCache
from serve_app.engine.kernels.plain.attention import attend_to_chunk, attend_to_single_tokens
from serve_app.engine.kernels.weights import Linear, Norm, Product
from serve_app.engine.model.batch import Batch

Rotary = tuple[Tensor, Tensor]
"""The cosines and sines of each token's position, both [tokens, head size]."""

Pass = Callable[[], Tensor]
Recorder = Callable[[Pass], Pass | None]
"""Turns a forward pass into a replay on the same tensors, or gives None if it cannot."""


@dataclass(frozen=True)
class Draw:
    """How to choose one row's token. Temperature 0 takes the largest score."""

    vocabulary_size: int
    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0
    step: int = 0
    random_state: Tensor | None = None
    """What the row's last draw returned, or None for its first."""


class Kernels:
    name = "plain PyTorch"
    packs = False
    """Whether `product` makes a copy of the weights, in a layout of its own."""
    tile_tokens = 16
    """How many tokens of one adapter or one chunk a compiled kernel takes at a time."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.model_dtype = dtype
        """What weights, adapters and the KV cache are stored in."""
        self.dtype = dtype
        self.device = device
        self.free_tokens = 4 if device.type == "cpu" else 32
        """A step with this many tokens takes hardly longer than a step with one."""

    def product(self, modules: Sequence[nn.Module]) -> Product:
        """The linear `modules` as one product, whose outputs lie side by side."""

        def product(x: Tensor) -> Tensor:
            outputs = [module(x.to(self.model_dtype)) for module in modules]
            joined: Tensor = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
            return joined.to(self.dtype).contiguous()

        return product

    def graph_sizes(self, most_tokens: int) -> list[int]:
        """The numbers of tokens for which a decode step is recorded, in ascending order."""
        return []

    def recorder(self) -> Recorder:
        return lambda _: None

    def queued(self) -> AbstractContextManager[None]:
        """Inside it, kernels may run late. Call `synchronize` before PyTorch reads a result."""
        return nullcontext()

    def synchronize(self) -> None:
        """Nothing to do where the kernels and PyTorch's operations share one stream."""

    def project(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        """The base's product, with each token's own adapter applied to it."""
        out = linear.product(self.scale_inputs(x, linear, batch))
        for tokens, term in batch.terms(linear.index):
            own = out[tokens]
            if term.a is not None:
                shrunk, first = x[tokens] @ term.a, 0
                for columns, b in zip(linear.columns(), term.bs, strict=True):
                    if b is not None:
                        own[:, columns] += shrunk[:, first : first + len(b)] @ b
                        first += len(b)
            if term.scale_out is not None:
                own *= term.scale_out
            if term.shift is not None:
                own += term.shift
        return out

    def scale_inputs(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        scaled = x
        for tokens, term in batch.terms(linear.index) if batch.scales_inputs else ():
            if term.scale_in is not None:
                scaled = x.clone() if scaled is x else scaled
                scaled[tokens] *= term.scale_in
        return scaled

    def norm(self, x: Tensor, norm: Norm, batch: Batch, add: Tensor | None = None) -> Tensor:
        """Add `add` to `x` in place, then normalize each stretch that is as wide as the weight."""
        if add is not None:
            x += add
        unit = rms_norm(x.view(len(x), -1, len(norm.weight)), norm.weight.shape, eps=norm.epsilon)
        out = unit * norm.weight
        for tokens, term in batch.terms(norm.index):
            if term.scale_out is not None:
                out[tokens] = unit[tokens] * term.scale_out
        return out.to(self.dtype).view_as(x)

    def rotary(self, frequencies: Tensor, scale: float, batch: Batch) -> Rotary:
        """`frequencies` is float32 [head size / 2]."""
        angles = (batch.positions[:, None] * frequencies).repeat(1, 2)
        return (angles.cos() * scale).to(self.dtype), (angles.sin() * scale).to(self.dtype)

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, rotary: Rotary | None) -> Tensor:
        """Rotate the queries and keys, write keys and values to the cache, and attend to it.

        `qkv` holds each token's query heads, key heads and value heads. It may be overwritten.
        """
        spec = cache.spec
        heads = qkv.view(len(qkv), -1, spec.head_size)
        turned, value = heads.split_with_sizes([spec.heads + spec.kv_heads, spec.kv_heads], dim=1)
        if rotary:
            (cos, sin), (first, second) = rotary, turned.chunk(2, dim=-1)
            turned = turned * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]
        query, key = turned.split_with_sizes([spec.heads, spec.kv_heads], dim=1)
        cache.write(batch.kv_blocks, batch.kv_offsets, key, value)
        outputs = []
        if batch.decoding:
            outputs.append(attend_to_single_tokens(query[: batch.decoding], cache, batch))
        for index in range(batch.decoding, len(batch.chunks)):
            outputs.append(attend_to_chunk(query[batch.spans[index]], cache, batch, index))
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return joined.reshape(len(qkv), -1)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return silu(gate).mul_(up)

    def sample(self, scores: Tensor, draws: Sequence[Draw]) -> list[tuple[int, Tensor | None]]:
        """Each row's token and new random state. The token is -1 if no score is finite.

        `scores` is float32 [rows, vocabulary]. A row draws what `torch.multinomial` would draw
        for it alone: the token with the largest probability over exponential noise.
        """
        best, tokens = scores.max(dim=-1)
        states: list[Tensor | None] = [None] * len(draws)
        if sampled := [row for row, draw in enumerate(draws) if draw.temperature]:
            noise = scores.new_ones(len(sampled), scores.shape[1])
            for own, row in zip(noise, sampled, strict=True):
                states[row] = _draw_noise(own, draws[row])
            tokens[sampled] = _race(scores[sampled], noise, [draws[row] for row in sampled])
        return list(zip(tokens.where(best.isfinite(), -1).tolist(), states, strict=True))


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
