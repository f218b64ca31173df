"""The routines that a step is computed with. A new kernel joins the engine as a Backend."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from serve_app.engine.attention import DecodeAttention, GatheredDecode, PagedAttention
from serve_app.engine.layout import Layout
from serve_app.engine.lora import LoraProduct, SegmentedLora

Product = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Backend:
    name: str
    decode_attention: Callable[[Layout], DecodeAttention] = GatheredDecode
    lora: Callable[[Layout], LoraProduct] = SegmentedLora
    pack: Callable[[Tensor, Tensor | None], Product] | None = None
    """Turns an [outputs, inputs] weight and its bias into a faster product on float32 rows."""
    graphs: bool = False
    merges: bool = False
    """Whether `pack` keeps enough digits for an adapter to be folded into the weights."""


PLAIN = Backend("plain PyTorch")


@dataclass(frozen=True)
class Step:
    """What a forward pass needs besides the model."""

    layout: Layout
    attend: PagedAttention
    add_lora: LoraProduct
