"""What a format must say of itself, and the checked reading that all formats share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from serve_app.base.quantized.weight import Coding, QuantizedWeight, even_group, from_codes
from serve_app.errors import LoadError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_FLOAT8_NAN = 0x7F


class FormatError(LoadError):
    """Its message is a phrase, which follows the name of the folder."""


@dataclass(frozen=True)
class Layout:
    """How one layer is quantized."""

    coding: Coding
    group: int | None
    """How many inputs share a scale. None is all of them."""
    has_zeros: bool = False
    scale_bytes: int = 2

    def nbytes(self, shape: Sequence[int]) -> int:
        """What a replica holds for a weight of this shape, whose inputs are its last axis."""
        group = even_group(self.group or shape[-1], shape[-1])
        per_weight = self.coding.bits / 8 + (self.scale_bytes + self.has_zeros) / group
        return math.ceil(math.prod(shape) * per_weight)


class Format:
    name: str
    marks: ClassVar[tuple[str, ...]] = ()
    """A saved layer is quantized if it has a tensor whose name ends in one of these."""

    def layout(self, layer: str) -> Layout | None:
        """None for a layer that the config leaves unquantized."""
        raise NotImplementedError


class SavedFormat(Format):
    """One whose checkpoints we read. Its constructor takes their `quantization_config`."""

    endings: ClassVar[tuple[str, ...]]
    """Those of all tensors that hold a layer's weight."""

    def read(self, layer: "SavedLayer", layout: Layout) -> QuantizedWeight:
        raise NotImplementedError


@dataclass(frozen=True)
class SavedLayer:
    """The tensors of one quantized layer."""

    name: str
    tensors: Mapping[str, Callable[[], Tensor]]
    """By what follows the layer's name in theirs."""

    def get(self, ending: str, dtypes: Sequence[torch.dtype], *shape: int | None) -> Tensor:
        """None in `shape` is any length. With no shape, it may have any."""
        if ending not in self.tensors:
            raise self.damaged(ending, "is missing")
        tensor = self.tensors[ending]()
        if tensor.dtype not in dtypes:
            raise self.damaged(ending, f"is {tensor.dtype}, and not {dtypes[0]}")
        if shape and not _fits(tensor, shape):
            raise self.damaged(ending, f"is {list(tensor.shape)}, and not {list(shape)}")
        if tensor.is_floating_point() and not _is_finite(tensor):
            raise self.damaged(ending, "holds NaN or infinity")
        return tensor

    def damaged(self, ending: str, fault: str) -> FormatError:
        return FormatError(
            f"is damaged, or does not fit its quantization_config: {self.name}{ending} {fault}"
        )

    def block_scales(self, ending: str, shape: Sequence[int], block: Sequence[int]) -> Tensor:
        """Each is for a `block` of outputs and inputs. Returns a line for each output."""
        *experts, outputs, inputs = shape
        wanted = (*experts, math.ceil(outputs / block[0]), math.ceil(inputs / block[1]))
        scales = self.get(ending, (*FLOATS, torch.float8_e4m3fn))
        if scales.numel() == math.prod(wanted) == 1:
            scales = scales.view(wanted)
        if scales.shape != wanted:
            raise self.damaged(ending, f"is {list(scales.shape)}, and not {list(wanted)}")
        if scales.dtype not in FLOATS:
            scales = scales.half()
        return scales.repeat_interleave(block[0], dim=-2)[..., :outputs, :]

    def in_activation_order(
        self, ending: str, layout: Layout, codes: Tensor, scales: Tensor, zeros: Tensor | None
    ) -> QuantizedWeight:
        """The tensor `ending`, if there is one, gives each input's group."""
        inputs = codes.shape[-1]
        group = layout.group or inputs
        if ending not in self.tensors:
            return from_codes(layout.coding, codes, scales, group, zeros)
        groups, order = self.get(ending, (torch.int32, torch.int64), inputs).sort(stable=True)
        places = torch.arange(inputs, device=codes.device)
        is_unset = bool((groups == -1).all())  # as compressed-tensors leaves it if it is unused
        if not (is_unset or torch.equal(groups.long(), places // group)):
            raise self.damaged(ending, f"does not make groups of {group}")
        if torch.equal(order, places):
            return from_codes(layout.coding, codes, scales, group, zeros)
        sorted_weight = from_codes(layout.coding, codes[:, order], scales, group, zeros)
        return replace(sorted_weight, order=order)


def codes_in(words: Tensor, bits: int) -> Tensor:
    """The unsigned codes along the last axis, each in a byte. The lowest bits come first."""
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return octets
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def integer_coding(bits: object, method: str) -> Coding:
    if bits not in (4, 8):
        raise unsupported(f"{method} in {bits} bits")
    return Coding.INT4 if bits == 4 else Coding.INT8


def group_size(config: Mapping[str, Any]) -> int | None:
    size = config.get("group_size", 128)
    if size in (-1, None):
        return None
    if not isinstance(size, int) or size < 1:
        raise FormatError(f"has the group_size {size!r} in its quantization_config")
    return size


def is_listed(layer: str, names: Sequence[str]) -> bool:
    """A name stands for a layer, or for any module that holds it."""
    return any(f".{name}." in f".{layer}." for name in names)


def unsupported(scheme: str) -> FormatError:
    return FormatError(
        f"is quantized with {scheme}, which is not supported. Serve a GPTQ, AWQ, FP8 or "
        "compressed-tensors copy, or the original with `quantization: int4`"
    )


def _fits(tensor: Tensor, shape: Sequence[int | None]) -> bool:
    lengths = zip(tensor.shape, shape, strict=False)
    return tensor.ndim == len(shape) and all(wanted in (None, found) for found, wanted in lengths)


def _is_finite(tensor: Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:
        return not (tensor.view(torch.uint8) & _FLOAT8_NAN == _FLOAT8_NAN).any()
    return bool(tensor.isfinite().all())
