"""What each layer keeps between steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod

import torch

_STATE_ALIGNMENT = 32  # columns, so that a kernel reads and writes only whole vectors


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One layer's attention. It gets no mask, so causality, window and soft cap are ours."""

    heads: int
    kv_heads: int
    head_size: int
    """That of queries and keys."""
    value_size: int
    scale: float
    window: int | None = None
    """A token sees at most this many, itself included."""
    is_chunked: bool = False
    """The window does not slide. It starts anew at each multiple of its size."""
    softcap: float | None = None
    source: str | None = None
    """The earlier layer whose keys and values it reads, if it has none of its own."""
    is_cross: bool = False
    """It reads all of the encoder's tokens, whose blocks lie in the tensors of `source`."""
    is_latent: bool = False
    """Its values are the first part of its keys, and are not stored again."""

    @property
    def values_per_token(self) -> int:
        if self.source:
            return 0
        return self.kv_heads * (self.head_size + (0 if self.is_latent else self.value_size))

    def can_split(self, ranks: int) -> bool:
        shares_keys_evenly = self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0
        return self.heads % ranks == 0 and shares_keys_evenly

    def of_one_rank(self, ranks: int) -> "AttentionSpec":
        return replace(self, heads=self.heads // ranks, kv_heads=max(1, self.kv_heads // ranks))

    def first_visible(self, position: int) -> int:
        if not self.window:
            return 0
        if self.is_chunked:
            return position - position % self.window
        return max(0, position + 1 - self.window)


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec:
    """A causal convolution of each channel by itself. Its state is its latest inputs."""

    channels: int
    taps: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.taps - 1, self.channels


@dataclass(frozen=True, kw_only=True)
class RecurrenceSpec:
    """A gated delta net or a Mamba2. Its state is one matrix for each head."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    is_delta_rule: bool

    @property
    def shape(self) -> tuple[int, ...]:
        columns = self.value_size + -self.value_size % _STATE_ALIGNMENT
        return self.heads, self.key_size, columns


StateSpec = ConvolutionSpec | RecurrenceSpec


@dataclass(frozen=True)
class CacheSpecs:
    """By the name of the module that needs the cache, in the order of the layers."""

    attention: Mapping[str, AttentionSpec]
    states: Mapping[str, StateSpec] = field(default_factory=dict)
    long_after: int | None = None
    """With LongRoPE, all keys of a row change once it has more tokens than this."""

    def of_one_rank(self, ranks: int) -> "CacheSpecs":
        """Each rank attends with its own heads, and keeps every recurrent state."""
        layers = {name: spec.of_one_rank(ranks) for name, spec in self.attention.items()}
        return replace(self, attention=layers)

    @property
    def has_cross_attention(self) -> bool:
        return any(spec.is_cross for spec in self.attention.values())

    @property
    def widest_window(self) -> int:
        return max((spec.window or 0 for spec in self.attention.values()), default=0)

    @property
    def state_bytes(self) -> int:
        """Those of one slot. States are float32, whatever the model's dtype."""
        return sum(prod(spec.shape) for spec in self.states.values()) * torch.float32.itemsize

    @property
    def is_keys_and_values_alone(self) -> bool:
        """Whether every layer has keys and values of its own, and of one size, and no more."""
        layers = (spec for spec in self.attention.values() if not spec.is_cross)
        is_odd = any(spec.source or spec.value_size != spec.head_size for spec in layers)
        return not (self.states or is_odd)

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        return sum(spec.values_per_token for spec in self.attention.values()) * dtype.itemsize

    def window_bytes_per_token(self, dtype: torch.dtype) -> int:
        """The part of `kv_bytes_per_token` that belongs to layers with a window."""
        layers = (spec for spec in self.attention.values() if spec.window)
        return sum(spec.values_per_token for spec in layers) * dtype.itemsize
