"""Lay an adapter's changes out as the kernels' terms, all in one buffer."""

from collections.abc import Mapping, Sequence
from math import prod

import torch
from torch import Tensor

from serve_app.adapters.adapter import LinearChange
from serve_app.engine.kernels.contract import Kernels
from serve_app.engine.kernels.weights import Projection, Term

_ALIGNMENT = 128
"""In bytes. As many zeros follow each tensor, so that a kernel may read a whole last vector."""
_NO_CHANGE = LinearChange()

Changes = Mapping[Projection, Sequence[LinearChange | None]]
"""For each product, the change to each of its parts."""


def pack_terms(
    changes: Changes, norm_weights: Mapping[int, Tensor], kernels: Kernels
) -> tuple[Tensor, dict[int, Term]]:
    """The buffer, and each term by the index of its Projection or Norm."""
    dtype = kernels.model_dtype
    filled = {linear: [each or _NO_CHANGE for each in parts] for linear, parts in changes.items()}
    size = sum(_term_bytes(linear, parts, dtype) for linear, parts in filled.items())
    size += sum(_room(weight.numel(), torch.float32) for weight in norm_weights.values())
    buffer = _Buffer(size, kernels)
    terms = {linear.index: _term(linear, parts, buffer) for linear, parts in filled.items()}
    for index, weight in norm_weights.items():
        terms[index] = Term(scale_out=buffer.take(weight.shape, torch.float32).copy_(weight))
    return buffer.bytes, terms


class _Buffer:
    def __init__(self, size: int, kernels: Kernels) -> None:
        # From pinned memory, the copy to a GPU does not hold up the step that needs it.
        is_pinned = kernels.device.type == "cuda"
        self.bytes = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        self.stores_inputs_last = kernels.stores_inputs_last
        dtype = self.matrix_dtype = kernels.model_dtype
        self._views = {each: self.bytes.view(each) for each in (dtype, torch.float32) if size}
        self._used = 0

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A contiguous tensor."""
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        tensor = self._views[dtype].as_strided(shape, strides, self._used // dtype.itemsize)
        self._used += _room(prod(shape), dtype)
        return tensor


def _room(count: int, dtype: torch.dtype) -> int:
    return (count * dtype.itemsize // _ALIGNMENT + 2) * _ALIGNMENT


def _rank(change: LinearChange) -> int:
    return 0 if change.a is None or change.b is None else change.a.shape[-2]


def _term_bytes(linear: Projection, parts: Sequence[LinearChange], dtype: torch.dtype) -> int:
    ranks = [_rank(change) for change in parts]
    matrices = prod(linear.stack)
    size = _room(matrices * linear.inputs * sum(ranks), dtype)
    for rank, width in zip(ranks, linear.widths, strict=True):
        size += _room(matrices * rank * width, dtype)
    if parts[0].scale_in is not None:
        size += _room(linear.inputs, torch.float32)
    if any(change.scale_out is not None or change.shift is not None for change in parts):
        size += 2 * _room(sum(linear.widths), torch.float32)
    return size


def _term(linear: Projection, parts: Sequence[LinearChange], buffer: _Buffer) -> Term:
    total_rank = sum(map(_rank, parts))
    stack = linear.stack
    dtype = buffer.matrix_dtype
    a = None
    if total_rank and buffer.stores_inputs_last:
        a = buffer.take((*stack, total_rank, linear.inputs), dtype).mT
    elif total_rank:
        a = buffer.take((*stack, linear.inputs, total_rank), dtype)
    bs: list[Tensor | None] = []
    first = 0
    for change, width in zip(parts, linear.widths, strict=True):
        rank = _rank(change)
        if a is None or change.a is None or change.b is None or not rank:
            bs.append(None)
            continue
        # Compiled kernels trust these shapes, and a copy would broadcast a wrong one.
        if change.a.shape != (*stack, rank, linear.inputs) or change.b.shape != (
            *stack,
            width,
            rank,
        ):
            raise ValueError(f"an adapter's term does not fit {linear.names}")
        a.narrow(-1, first, rank).copy_(change.a.mT)
        bs.append(buffer.take((*stack, rank, width), dtype).copy_(change.b.mT))
        first += rank
    return Term(
        a=a,
        bs=bs,
        scale_in=_joined([parts[0].scale_in], [linear.inputs], 1, buffer),
        scale_out=_joined([change.scale_out for change in parts], linear.widths, 1, buffer),
        shift=_joined([change.shift for change in parts], linear.widths, 0, buffer),
    )


def _joined(
    vectors: Sequence[Tensor | None], widths: Sequence[int], absent: float, buffer: _Buffer
) -> Tensor | None:
    """The parts' vectors end to end, with `absent` for a part that has none."""
    if all(vector is None for vector in vectors):
        return None
    joined = buffer.take((sum(widths),), torch.float32).fill_(absent)
    for place, vector in zip(joined.split(list(widths)), vectors, strict=True):
        if vector is not None:
            place.copy_(vector.view(len(place)))
    return joined
