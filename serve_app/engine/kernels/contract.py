"""What a device must compute. `plain` is the reference; `cpu` and `gpu` are faster.

Activations are contiguous [tokens, width] tensors of `Kernels.dtype`.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from serve_app.engine.cache.specs import RecurrenceSpec
from serve_app.engine.cache.storage import LayerCache
from serve_app.engine.kernels.weights import (
    ExpertLinear,
    ExpertWeights,
    HeldExperts,
    Linear,
    Norm,
    Product,
    Projection,
)
from serve_app.engine.model.batch import Batch, TileSizes
from serve_app.engine.model.routing import Routing

Rotary = tuple[Tensor, Tensor]
"""The cosines and sines of each token's position, both [tokens, head size]."""

QueryKeyValue = tuple[Tensor, Tensor, Tensor]
"""Each is [tokens, heads, size]."""

Pass = Callable[[], Tensor]

LENGTH_EPSILON = 1e-6
"""What the delta rule adds to a squared length before it divides by the root."""


class Activation(Enum):
    """x * sigmoid(linear * x + cubic * x ** 3), by those two coefficients."""

    SILU = (1.0, 0.0)
    GELU_TANH = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


class Draw(NamedTuple):
    """How to choose one row's token. Temperature 0 takes the largest score."""

    vocabulary_size: int
    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0
    step: int = 0
    random_state: Tensor | None = None
    """What the row's last draw returned, or None for its first."""


@dataclass(frozen=True)
class Drawn:
    tokens: Tensor
    """On the device. A row's is -1 if none of its scores is finite."""
    random_states: Sequence[Tensor | None]


@dataclass(frozen=True)
class Convolution:
    weight: Tensor  # float32 [taps, channels]; the last tap takes the token itself
    bias: Tensor  # float32 [channels]


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """For each head and token: S = exp(log_decay) * S + outer(key, update), and then query @ S.

    Mamba2's update is `strength * value`. The delta rule's is `strength * (value - key @ S)`, on
    the decayed S. It also gives keys the length 1, and queries the length key_size ** -0.5.
    """

    spec: RecurrenceSpec
    query: Tensor  # [tokens, key heads * key size]
    key: Tensor
    value: Tensor  # [tokens, heads * value size]
    log_decay: Tensor  # float32 [tokens, heads]
    strength: Tensor


class Workload(IntEnum):
    """What a step's adapters need. Each includes those before it."""

    BASE = auto()
    TERMS = auto()
    SCALED_INPUTS = auto()


class Recorder(Protocol):
    """Turns a forward pass into a replay on the same tensors, which needs no Python."""

    def sizes(self, most_tokens: int) -> list[int]:
        """The numbers of tokens for which a decode step is worth recording, in ascending order."""

    def mixed_sizes(self, most_tokens: int) -> list[int]:
        """The sizes to record of steps that also read prompts."""

    def workloads(self) -> list[Workload]:
        """Those that are worth recordings of their own, the least first."""

    def record(self, run: Pass) -> Pass | None:
        """None if this pass cannot be replayed."""


class Kernels(Protocol):
    name: str
    device: torch.device
    model_dtype: torch.dtype
    """What weights, adapters and the KV cache are stored in."""
    dtype: torch.dtype
    """That of activations."""
    tile_sizes: TileSizes
    stores_inputs_last: bool
    """Whether the inputs are the last axis in memory of a Term's `a`."""
    chains_terms: bool
    """Whether they follow a table's NEXT. Otherwise a blend's terms are copied side by side."""
    has_stateless_noise: bool
    """Whether a draw depends only on its seed and its step, and so can be made ahead."""
    runs_late: bool
    """Whether a call returns before the device has done it, so that Python can work meanwhile."""
    free_tokens: int
    """A step with this many tokens takes hardly longer than a step with one."""

    def product(self, modules: Sequence[nn.Module]) -> Product:
        """The linear `modules` as one product, whose outputs lie side by side."""

    def project(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        """The base's product, with each token's own adapter applied to it."""

    def apply_terms(self, x: Tensor, out: Tensor, linear: Projection, batch: Batch) -> None:
        """The second half of `project`, in place, where `out` is the base's product of `x`."""

    def stack(self, weights: ExpertWeights) -> HeldExperts:
        """Lay out the experts' weights as `project_experts` reads them."""

    def project_experts(
        self, x: Tensor, linear: ExpertLinear, routing: Routing, batch: Batch
    ) -> Tensor:
        """`x` has one line for each of `routing`. Each gets its own expert and its own adapter."""

    def norm(self, x: Tensor, norm: Norm, batch: Batch, add: Tensor | None = None) -> Tensor:
        """Add `add` to `x` in place, then normalize each stretch that is as wide as the weight."""

    def rotary(self, frequencies: Tensor, scale: float, batch: Batch) -> Rotary:
        """`frequencies` is float32 [head size / 2]."""

    def attend(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        rotary: Rotary | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Rotate the queries and keys, write keys and values to the cache, and attend to it.

        `qkv` holds each token's query heads, key heads and value heads. It may be overwritten.
        A layer that reads another's cache has only queries. `sinks` is float32 [heads]: one more
        score in each softmax, which has no value. `bias` is float32 [heads, distances].
        It is added to a score by how far the key lies behind the query. Its last holds beyond.
        """

    def attend_within_rows(
        self, heads: QueryKeyValue, batch: Batch, scale: float, mask: Tensor | None
    ) -> Tensor:
        """An encoder's attention, in which each chunk is a whole row: [tokens, heads, size].

        `mask` is for the longest row, and each takes its corner. It is boolean, or a bias of
        [1, heads, tokens, tokens].
        """

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        """Each run goes on from its line of `states`, and saves where `batch.saves` says."""

    def recur(self, inputs: Recurrence, states: Tensor, batch: Batch) -> Tensor:
        """The same. How a head's matrix lies within `states` is up to the kernels."""

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """The activation of each line's first half, times its second half."""

    def sample(self, scores: Tensor, draws: Sequence[Draw]) -> Drawn:
        """`scores` is float32 [rows, vocabulary].

        A row draws the token with the largest probability over exponential noise, as
        `torch.multinomial` does, and no other row can change it.
        """

    def queued(self) -> AbstractContextManager[None]:
        """Inside it, kernels may run late. Call `synchronize` before PyTorch reads a result."""

    def synchronize(self) -> None: ...

    def recorder(self) -> Recorder | None:
        """A new one, if steps can be replayed on this device."""
