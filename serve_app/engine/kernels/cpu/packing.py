"""Repack an unquantized matrix once, into panels that the product kernel reads from end to end."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from serve_app.engine.kernels.cpu import target, twelve_bits
from serve_app.engine.kernels.cpu.formats import step_bytes
from serve_app.engine.kernels.cpu.launches import run_now
from serve_app.engine.kernels.cpu.panels import Matrix
from serve_app.engine.kernels.cpu.target import PAIRS, PANEL
from serve_app.engine.kernels.weights import address

_MOST_MISSES = 0.002  # of the weights; each costs a long prompt as much as a whole vector does


@dataclass(frozen=True, kw_only=True)
class Panels:
    """The tensors behind a Matrix, which has the fields' meanings."""

    kind: int
    weights: Tensor  # [panels, steps, ...]
    inputs: int
    tables: Tensor | None = None
    miss_starts: Tensor | None = None
    misses: Tensor | None = None

    def matrix(self) -> Tensor:
        """Their addresses for a kernel, which are valid while these panels live."""
        matrix = Matrix(
            kind=self.kind,
            panels=address(self.weights),
            inputs=self.inputs,
            steps=self.weights[0].nbytes // step_bytes(self.kind),
            step_bytes=step_bytes(self.kind),
            tables=address(self.tables),
            miss_starts=address(self.miss_starts),
            misses=address(self.misses),
        )
        return torch.tensor(matrix)

    def unpack(self, outputs: slice) -> Tensor:
        """The inverse of packing: [outputs, inputs]."""
        wanted = slice(outputs.start // PANEL, math.ceil(outputs.stop / PANEL))
        panels = self.weights[wanted]
        if self.tables is not None and self.miss_starts is not None:
            pairs = torch.empty(len(panels), self.inputs // 2, PANEL, 2, dtype=torch.bfloat16)
            arguments = twelve_bits.Arguments(
                panels=panels,
                panel_count=len(panels),
                tables=self.tables[wanted],
                pairs=pairs,
                inputs=self.inputs,
                miss_starts=self.miss_starts[wanted.start :],
                misses=self.misses,
            )
            run_now(twelve_bits.decompress, arguments)
            panels = pairs
        matrix = panels.transpose(1, 2).reshape(len(panels) * PANEL, -1)
        first = outputs.start - wanted.start * PANEL
        return matrix[first : first + outputs.stop - outputs.start]


class ExpertPanels:
    """Each expert has whole panels."""

    @torch.no_grad()
    def __init__(self, weight: Tensor) -> None:
        self._count, self._outputs, _ = weight.shape
        padded = pad(weight, (0, 0, 0, -self._outputs % PANEL))
        self._padded_outputs = padded.shape[1]
        self._panels = pack(padded.flatten(0, 1))

    def matrix(self) -> Tensor:
        return self._panels.matrix()

    def unpack(self, columns: slice) -> Tensor:
        lines: Tensor = self._panels.unpack(slice(0, self._count * self._padded_outputs))
        return lines.reshape(self._count, self._padded_outputs, -1)[:, : self._outputs][:, columns]


@torch.no_grad()
def pack(weight: Tensor) -> Panels:
    inputs = weight.shape[1]
    in_pairs = _fits_pairs(weight.dtype, inputs)
    if weight.dtype == torch.bfloat16 and target.HAS_BYTE_SHUFFLE and inputs % 4 == 0:
        compressed = _pack_twelve_bits(weight)
        if compressed:
            return compressed
    kind = PAIRS if in_pairs else target.KINDS_OF_DTYPES[weight.dtype]
    return Panels(weights=_arrange(weight, in_pairs), inputs=inputs, kind=kind)


def _pack_twelve_bits(weight: Tensor) -> Panels | None:
    """None if its exponents are too varied."""
    inputs = weight.shape[1]
    pairs = _arrange(weight, in_pairs=True)
    count = len(pairs)
    arguments = twelve_bits.Arguments(
        panels=torch.empty(count, inputs // 4, twelve_bits.STEP_BYTES, dtype=torch.uint8),
        panel_count=count,
        tables=torch.empty(count, target.VECTOR_BYTES, dtype=torch.uint8),
        pairs=pairs,
        inputs=inputs,
        miss_starts=torch.zeros(count + 1, dtype=torch.int64),
        misses=None,
        scratch=torch.empty(
            torch.get_num_threads(), twelve_bits.SCRATCH_INTEGERS, dtype=torch.long
        ),
    )
    run_now(twelve_bits.compress, arguments)
    missed = int(arguments.miss_starts.cumsum_(0)[-1])
    if missed > _MOST_MISSES * weight.numel():
        return None
    misses = torch.empty(missed, dtype=torch.int64)
    if missed:
        run_now(twelve_bits.compress, arguments._replace(misses=misses))
    return Panels(
        kind=target.TWELVE_BITS,
        weights=arguments.panels,
        inputs=inputs,
        tables=arguments.tables,
        miss_starts=arguments.miss_starts,
        misses=misses,
    )


def _fits_pairs(dtype: torch.dtype, inputs: int) -> bool:
    return dtype == torch.bfloat16 and target.HAS_BFLOAT16_DOT and inputs % 2 == 0


def _arrange(matrix: Tensor, in_pairs: bool) -> Tensor:
    """[outputs, inputs] to [panels, inputs, PANEL], or to [panels, inputs / 2, PANEL, 2]."""
    extra = -len(matrix) % PANEL
    if extra:
        matrix = pad(matrix, (0, 0, 0, extra))
    panels = matrix.reshape(len(matrix) // PANEL, PANEL, -1, 2 if in_pairs else 1)
    return panels.transpose(1, 2).contiguous()
