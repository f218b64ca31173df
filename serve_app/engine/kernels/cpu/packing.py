"""Repack a weight matrix once, into panels that the product kernel reads from end to end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from serve_app.base.linears import is_unquantized, linear_shape, weight_matrix
from serve_app.engine.kernels.cpu import eight_bits, target, twelve_bits
from serve_app.engine.kernels.cpu.formats import step_bytes
from serve_app.engine.kernels.cpu.launches import float_argument, run_now
from serve_app.engine.kernels.cpu.panels import Matrix
from serve_app.engine.kernels.cpu.target import LANES, PAIRS, PANEL
from serve_app.engine.kernels.weights import ExpertWeights, address
from serve_app.private.bitsandbytes import (
    EightBitWeight,
    FourBitWeight,
    eight_bit_weight,
    four_bit_weight,
)

KINDS = {
    torch.float32: target.FLOAT32,
    torch.bfloat16: target.BFLOAT16,
    torch.float16: target.FLOAT16,
}
_MOST_MISSES = 0.002  # of the weights; each costs a long prompt as much as a whole vector does


@dataclass(frozen=True, kw_only=True)
class Panels:
    """The tensors behind a Matrix, which has the fields' meanings."""

    kind: int
    weights: Tensor  # [panels, steps, ...]
    inputs: int
    tables: Tensor | None = None
    scales: Tensor | None = None
    threshold: float = 0
    miss_starts: Tensor | None = None
    misses: Tensor | None = None

    @property
    def is_lossless(self) -> bool:
        return self.scales is None

    def matrix(self) -> Tensor:
        """Their addresses for a kernel, which are valid while these panels live."""
        steps = self.weights[0].nbytes // step_bytes(self.kind)
        matrix = Matrix(
            kind=self.kind,
            panels=address(self.weights),
            inputs=self.inputs,
            steps=steps,
            step_bytes=step_bytes(self.kind),
            tables=address(self.tables),
            scales=address(self.scales),
            group=steps if self.scales is None else steps // self.scales.shape[1],
            threshold=float_argument(self.threshold),
            miss_starts=address(self.miss_starts),
            misses=address(self.misses),
        )
        return torch.tensor(matrix)

    def unpack(self, outputs: slice) -> Tensor:
        """The inverse of lossless packing: [outputs, inputs]."""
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
    """PackedWeights. Each expert has whole panels."""

    @torch.no_grad()
    def __init__(self, experts: ExpertWeights, dtype: torch.dtype) -> None:
        self._count, self.outputs, _ = experts.weight.shape
        padded = pad(experts.weight.to(dtype), (0, 0, 0, -self.outputs % PANEL))
        self._padded_outputs = padded.shape[1]
        self._panels = _pack_unquantized(padded.flatten(0, 1))
        self.matrix = self._panels.matrix()
        self.bias = None if experts.bias is None else experts.bias.float().contiguous()

    def unpack(self, columns: slice) -> Tensor:
        lines: Tensor = self._panels.unpack(slice(0, self._count * self._padded_outputs))
        return lines.reshape(self._count, self._padded_outputs, -1)[:, : self.outputs][:, columns]


@torch.no_grad()
def pack(modules: Sequence[Any], dtype: torch.dtype) -> Panels | None:
    """The modules' weights side by side, or None if only the modules themselves can multiply."""
    inputs = linear_shape(modules[0])[0]
    if all(map(is_unquantized, modules)):
        return _pack_unquantized(torch.cat([weight_matrix(each) for each in modules]).to(dtype))
    in_four_bits = list(filter(None, map(four_bit_weight, modules)))
    if len(in_four_bits) == len(modules) and inputs % 4 == 0:
        return _pack_four_bits(in_four_bits, inputs, _fits_pairs(dtype, inputs))
    in_eight_bits = list(filter(None, map(eight_bit_weight, modules)))
    if len(in_eight_bits) == len(modules):
        return _pack_eight_bits(in_eight_bits, inputs)
    return None


def joined_bias(modules: Sequence[Any]) -> Tensor | None:
    if all(module.bias is None for module in modules):
        return None
    biases = [torch.zeros(linear_shape(m)[1]) if m.bias is None else m.bias for m in modules]
    return torch.cat(biases).detach().float()


def _pack_unquantized(weight: Tensor) -> Panels:
    inputs = weight.shape[1]
    in_pairs = _fits_pairs(weight.dtype, inputs)
    if weight.dtype == torch.bfloat16 and target.HAS_BYTE_SHUFFLE and inputs % 4 == 0:
        compressed = _pack_twelve_bits(weight)
        if compressed:
            return compressed
    kind = PAIRS if in_pairs else KINDS[weight.dtype]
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


def _pack_eight_bits(parts: Sequence[EightBitWeight], inputs: int) -> Panels:
    scales = torch.cat([part.scales for part in parts]) / eight_bits.LARGEST_CODE
    return Panels(
        weights=_arrange(torch.cat([part.codes for part in parts]), in_pairs=False),
        inputs=inputs,
        kind=target.EIGHT_BITS,
        scales=_arrange(scales[:, None], in_pairs=False),
        threshold=parts[0].threshold or math.inf,
    )


def _pack_four_bits(parts: Sequence[FourBitWeight], inputs: int, in_pairs: bool) -> Panels:
    # A block of bitsandbytes may run on into the next output, so scales go by smaller groups.
    group = math.gcd(inputs, *(part.block_size for part in parts))
    scales = [
        p.scales.repeat_interleave(p.block_size // group)[: len(p.codes) // group] for p in parts
    ]
    codes = _arrange(torch.cat([part.codes for part in parts]).view(-1, inputs), in_pairs)
    nibbles = codes.view(len(codes), -1, 4, 2, LANES)
    return Panels(
        weights=(nibbles[..., 0, :] | nibbles[..., 1, :] << 4).transpose(-1, -2).contiguous(),
        inputs=inputs,
        kind=target.FOUR_BIT_PAIRS if in_pairs else target.FOUR_BITS,
        scales=_arrange(torch.cat(scales).view(-1, inputs // group), in_pairs=False),
        tables=parts[0].levels,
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
