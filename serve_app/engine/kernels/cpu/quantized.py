"""Lay a quantized weight out in panels, and get it back from them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from serve_app.base.quantized.weight import Coding, QuantizedWeight
from serve_app.engine.kernels.cpu import target
from serve_app.engine.kernels.cpu.formats import step_bytes
from serve_app.engine.kernels.cpu.launches import float_argument
from serve_app.engine.kernels.cpu.panels import Matrix
from serve_app.engine.kernels.cpu.target import LANES, PANEL, VECTOR_BYTES
from serve_app.engine.kernels.weights import address

LEAST_GROUP = 4
"""The inputs of one step."""
_LARGEST_LEVEL = 2040  # as an integer. It is a multiple of 12, so 4-bit floats stay exact.


@dataclass(frozen=True)
class _Arrangement:
    """A panel's codes are `item`s of this `shape`, and are stored with their axes in `order`."""

    item: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]

    def apply(self, codes: Tensor) -> Tensor:
        """From [panels, PANEL, bytes]."""
        items = codes.view(self.item).view(len(codes), *self.shape)
        return items.permute(0, *self.order).contiguous()

    def undo(self, panels: Tensor) -> Tensor:
        axes = [1 + self.order.index(axis) for axis in range(1, panels.ndim)]
        items = panels.permute(0, *axes).contiguous()
        return items.view(len(panels), PANEL, -1).view(torch.uint8)


# The steps, -1, come first in each. `formats.py` says how a step is read.
_ARRANGEMENTS = {
    target.EIGHT_BITS: _Arrangement(torch.uint8, (PANEL, -1), (2, 1)),
    target.FLOAT8: _Arrangement(torch.uint8, (PANEL, -1), (2, 1)),
    target.EIGHT_BIT_WORDS: _Arrangement(torch.int16, (PANEL, -1), (2, 1)),
    target.FOUR_BITS: _Arrangement(torch.int16, (2, LANES, -1), (3, 2, 1)),
    target.FOUR_BIT_WORDS: _Arrangement(torch.int16, (2, LANES // 4, 4, -1), (4, 2, 1, 3)),
}


class QuantizedPanels:
    """Each expert has whole panels."""

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        self.kind = _kind_for(weight, dtype)
        self._shape = weight.shape
        self._group = weight.group
        in_panels = weight.map_outputs(_in_panels)
        self.codes = _ARRANGEMENTS[self.kind].apply(in_panels.codes)
        self._rest = replace(in_panels, codes=self.codes[:0]).map_outputs(_transposed)
        """Its scales, zeros and gains are [panels, groups, PANEL]."""
        levels = torch.arange(16.0) if weight.levels is None else weight.levels
        self._unit = 1.0
        self._largest_level = 2**weight.coding.bits - 1
        if weight.coding is Coding.TABLE4:
            self._unit = float(levels.abs().max()) / _LARGEST_LEVEL
            self._largest_level = _LARGEST_LEVEL
        is_in_words = self.kind in target.IN_WORDS
        self._table = _word_table(levels / self._unit) if is_in_words else levels

    def matrix(self) -> Tensor:
        """Their addresses for a kernel, which are valid while these panels live."""
        weight = self._rest
        matrix = Matrix(
            kind=self.kind,
            panels=address(self.codes),
            inputs=self._shape[-1],
            steps=self.codes[0].nbytes // step_bytes(self.kind),
            step_bytes=step_bytes(self.kind),
            tables=address(self._table),
            group=self._group,
            scales=address(weight.scales),
            scale_kind=target.KINDS_OF_DTYPES[weight.scales.dtype],
            zeros=address(weight.zeros),
            usual_zero=weight.coding.usual_zero,
            gains=address(weight.gains),
            order=address(weight.order),
            unit=float_argument(self._unit),
            largest_input=min(2**15 - 1, (2**31 - 1) // (self._group * self._largest_level)),
            threshold=float_argument(weight.outlier_size),
        )
        return torch.tensor(matrix)

    def quantized(self, outputs: slice) -> QuantizedWeight:
        """The weights of these outputs as they were given."""
        *experts, count, _ = self._shape
        start, stop, _ = outputs.indices(count)
        first = start // PANEL
        wanted = slice(None) if experts else slice(first, math.ceil(stop / PANEL))
        rest = self._rest.map_outputs(lambda tensor: tensor[wanted].mT)
        in_panels = replace(rest, codes=_ARRANGEMENTS[self.kind].undo(self.codes[wanted]))
        lines = in_panels.map_outputs(lambda tensor: tensor.reshape(*experts, -1, tensor.shape[-1]))
        skipped = 0 if experts else first * PANEL
        return lines.of_outputs(slice(start - skipped, stop - skipped))


def _kind_for(weight: QuantizedWeight, dtype: torch.dtype) -> int:
    """Inputs of 16 bits go twice as fast, and lose less than the model's own dtype does."""
    in_words = target.HAS_BYTE_SHUFFLE and dtype != torch.float32 and not weight.outlier_size
    if weight.coding is Coding.FLOAT8:
        return target.FLOAT8
    if weight.coding is Coding.INT8:
        return target.EIGHT_BIT_WORDS if in_words else target.EIGHT_BITS
    return target.FOUR_BIT_WORDS if in_words else target.FOUR_BITS


def _in_panels(tensor: Tensor) -> Tensor:
    """[..., outputs, width] to [panels, PANEL, width]."""
    padded = pad(tensor, (0, 0, 0, -tensor.shape[-2] % PANEL))
    return padded.reshape(-1, PANEL, tensor.shape[-1]).contiguous()


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous()


def _word_table(levels: Tensor) -> Tensor:
    """A vector of the levels' low bytes, and one of their high bytes. Each repeats after 16."""
    octets = levels.round().short().view(torch.uint8).view(16, 2).T
    return octets.repeat(1, VECTOR_BYTES // 16).contiguous()
