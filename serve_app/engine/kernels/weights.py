"""The base's and the adapters' weights, in the form that the kernels read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol, runtime_checkable

from torch import Tensor

from serve_app.adapters.adapter import Layer, SegmentedAdapter, TokenChange
from serve_app.base.quantized.weight import QuantizedWeight
from serve_app.base.split.shard import Shard

Product = Callable[[Tensor], Tensor]
"""[tokens, inputs] to [tokens, outputs], through a weight matrix and its bias."""


@runtime_checkable
class PackedWeights(Protocol):
    """Weights that the kernels hold in a layout of their own. The originals are no longer read."""

    def unpack(self, columns: slice) -> Tensor:
        """The weights of these outputs as they were given, [..., outputs, inputs]."""


@runtime_checkable
class QuantizedWeights(Protocol):
    """The same for quantized ones, which lose nothing by it."""

    def quantized(self, columns: slice) -> QuantizedWeight:
        """The weights of these outputs as they were given."""


MAX_PARTS = 3

# The columns of DeviceAdapter.table. An address is 0 where the adapter has no such tensor.
# In a blend, GAIN has a float's bits, and NEXT is the address of the next adapter's row.
RANK, A, SCALE_IN, SCALE_OUT, SHIFT, GAIN, NEXT, PART_RANKS = range(8)
PART_BS = PART_RANKS + MAX_PARTS
COLUMNS = PART_BS + MAX_PARTS


@dataclass(frozen=True, eq=False, kw_only=True)
class Projection:
    """One matrix product. Its parts are modules that take the same input, as q, k and v do."""

    index: int
    """Its row in every adapter's table."""
    names: Sequence[str]
    inputs: int
    widths: Sequence[int]
    stack: tuple[int, ...] = ()
    """The axes that its matrices have in front: none, or one for the experts."""
    shards: Sequence[Shard] = ()
    """One for each part, if it is split over ranks. The sizes above are then this rank's."""

    def columns(self) -> list[slice]:
        """Each part's place in the output."""
        return [slice(*ends) for ends in pairwise(accumulate(self.widths, initial=0))]


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Projection):
    product: Product


@dataclass(frozen=True)
class ExpertWeights:
    weight: Tensor  # [experts, outputs, inputs], in any order in memory
    bias: Tensor | None  # [experts, outputs]


HeldExperts = ExpertWeights | PackedWeights | QuantizedWeights


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertLinear(Projection):
    """The same product in each of a layer's experts. It has one part."""

    weights: HeldExperts


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm. An adapter's own weight for it is the `scale_out` of its Term."""

    index: int
    name: str
    weight: Tensor  # float32
    epsilon: float
    offset: float = 0
    """What its module adds to the saved weight. Gemma's adds 1."""


@dataclass(frozen=True)
class Term:
    """One adapter's change to one Projection or Norm. LinearChange has the formula."""

    a: Tensor | None = None  # [*stack, inputs, sum of the parts' ranks]
    bs: Sequence[Tensor | None] = ()  # for each part, [*stack, its rank, its width]
    scale_in: Tensor | None = None  # these three are float32
    scale_out: Tensor | None = None
    shift: Tensor | None = None

    @property
    def rank(self) -> int:
        return 0 if self.a is None else self.a.shape[-1]

    def within(self, buffer: Tensor) -> "Term":
        """The same term, in a copy of the buffer that holds it."""

        def moved(part: Tensor | None) -> Tensor | None:
            if part is None:
                return None
            return buffer.view(part.dtype).as_strided(
                part.shape, part.stride(), part.storage_offset()
            )

        return Term(
            a=moved(self.a),
            bs=[moved(b) for b in self.bs],
            scale_in=moved(self.scale_in),
            scale_out=moved(self.scale_out),
            shift=moved(self.shift),
        )

    def table_row(self) -> list[int]:
        bs = [*self.bs, *[None] * (MAX_PARTS - len(self.bs))]
        tensors = (self.a, self.scale_in, self.scale_out, self.shift)
        ranks = [0 if b is None else b.shape[-2] for b in bs]
        return [self.rank, *map(address, tensors), 0, 0, *ranks, *map(address, bs)]


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedAdapter(SegmentedAdapter):
    """An adapter laid out for the kernels. `linears` and `norms` keep what those cannot take."""

    buffer: Tensor
    """The bytes of all terms, so that one copy brings them to the device."""
    terms: Mapping[int, Term]

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        yield self.buffer

    def places(self) -> list[object]:
        in_products = {index: [b is None for b in term.bs] for index, term in self.terms.items()}
        return [*super().places(), in_products]


@dataclass(frozen=True, eq=False, kw_only=True)
class DeviceAdapter:
    """An adapter on the device, at its own rank. Compiled kernels find it through `table`."""

    vocabulary_size: int
    terms: Mapping[int, Term]
    table: Tensor  # [projections and norms, COLUMNS], and as many again for each part of a blend
    largest_rank: int
    scales_inputs: bool
    layers: Mapping[str, Layer]
    embedding: TokenChange | None
    head: TokenChange | None
    head_rows: Product | None
    """The logits of `head.ids`."""
    prompt: Tensor | None
    prefix: Tensor | None
    parts: Sequence["DeviceAdapter"] = ()
    """Those whose tensors a blend's table points at."""


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
