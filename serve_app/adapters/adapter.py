"""What a row runs on. Nothing that reads these types needs to know the PEFT method."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from serve_app.messages import BASE_NAME

Layer = Callable[..., Any]
"""Takes and returns what the module does that it stands in for, most often [1, tokens, ...]."""


class Tier(Enum):
    """How an adapter runs, the fastest way first."""

    LOWERED = "lowered"
    BY_SEGMENT = "by segment"
    PADDED = "padded"


@dataclass(frozen=True)
class LinearChange:
    """y = scale_out * (base(scale_in * x) + b @ a @ x) + shift. None leaves a part out.

    On stacked experts it has only `a` and `b`, each with one more axis in front.
    """

    a: Tensor | None = None  # [rank, inputs]
    b: Tensor | None = None  # [outputs, rank]
    scale_in: Tensor | None = None  # [inputs]; never together with `a` and `b`
    scale_out: Tensor | None = None  # [outputs]
    shift: Tensor | None = None  # [outputs]


@dataclass(frozen=True)
class TokenChange:
    """A change to the embedding or the head: `rows` replace those of `ids`, then b @ a is added."""

    ids: Tensor  # [changed tokens], ascending; they include every added token
    rows: Tensor  # [changed tokens, hidden]
    bias: Tensor | None = None  # [changed tokens]
    a: Tensor | None = None  # [rank, hidden]
    b: Tensor | None = None  # [vocabulary, rank]


@dataclass(frozen=True, eq=False, kw_only=True)
class Adapter:
    """What every tier has. The base model is the adapter that changes nothing."""

    digest: str
    """Two adapters with the same digest compute the same thing."""
    vocabulary_size: int
    virtual_tokens: int = 0
    """How many positions come before the prompt."""

    @property
    def nbytes(self) -> int:
        """The memory that it holds besides the base's."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class LoweredAdapter(Adapter):
    """Tensors alone, on the host. The batched kernels compute all of it."""

    linears: Mapping[str, LinearChange] = field(default_factory=dict)
    """By the name of the module, or for stacked experts by that of the weight."""
    norms: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    """For each norm that it trained, the parameters by name."""
    embedding: TokenChange | None = None
    head: TokenChange | None = None
    prompt: Tensor | None = None  # [virtual tokens, hidden]
    prefix: Tensor | None = None  # [virtual tokens, layers, key and value, kv heads * head size]
    invocation: tuple[int, ...] = ()
    """aLoRA acts from the last place where the prompt holds these tokens."""
    inactive: "LoweredAdapter | None" = None
    """What the tokens before `invocation` run on."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def tensors(self) -> Iterator[Tensor]:
        for change in (*self.linears.values(), self.embedding, self.head):
            if change:
                yield from (part for part in vars(change).values() if part is not None)
        for parameters in self.norms.values():
            yield from parameters.values()
        yield from (tensor for tensor in (self.prompt, self.prefix) if tensor is not None)

    def places(self) -> list[object]:
        """Where its tensors belong."""
        return [*self.linears, *self.norms]

    def equals(self, other: Adapter) -> bool:
        """Whether the two have the same tensors in the same places, bit for bit."""
        if not isinstance(other, LoweredAdapter) or self.places() != other.places():
            return False
        ours = list(self.tensors())
        theirs = list(other.tensors())
        return len(ours) == len(theirs) and all(map(Tensor.equal, ours, theirs))


@dataclass(frozen=True, eq=False, kw_only=True)
class SegmentedAdapter(LoweredAdapter):
    """Lowered where there is a formula. Elsewhere PEFT's own layers run on its tokens."""

    layers: Mapping[str, Layer] = field(default_factory=dict)
    """Each is called in place of the base's module of that name."""
    layer_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.layer_bytes


@dataclass(frozen=True, eq=False, kw_only=True)
class BlendedAdapter(LoweredAdapter):
    """The base, plus the low-rank terms of several adapters. It holds no copy of those."""

    parts: Sequence[tuple[LoweredAdapter, float]]
    """Each with its weight."""

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(part.nbytes for part, _ in self.parts)


@dataclass(frozen=True, eq=False, kw_only=True)
class PeftAdapter(Adapter):
    """A whole model, which the padded engine runs as it is."""

    model: nn.Module
    model_bytes: int = 0
    task_count: int = 0
    """Poly and multitask prompt tuning have tasks, of which a request's `task_id` picks one."""

    @property
    def nbytes(self) -> int:
        return self.model_bytes


def base_adapter(base: PreTrainedModel) -> LoweredAdapter:
    vocabulary_size = base.config.get_text_config().vocab_size
    return LoweredAdapter(digest=BASE_NAME, vocabulary_size=vocabulary_size)


def as_lowered(adapter: Adapter) -> LoweredAdapter:
    if not isinstance(adapter, LoweredAdapter):
        raise TypeError("the continuous engine runs only lowered adapters")
    return adapter
