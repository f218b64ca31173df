"""PEFT's own logits, and how far other logits may be from them by rounding alone."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from serve_app.base.encoders import is_encoder
from serve_app.base.towers import backbone_of
from serve_app.base.views import CopyOnWrite
from serve_app.private.torch import tree_map

# The error allowed, as a share of the logits' spread. A wrong mask or adapter gives about 1.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
_QUANTIZED_TOLERANCE = 0.25  # 8-bit picks its outlier columns from the whole batch
_NARROW = (torch.float16, torch.bfloat16)


@torch.no_grad()
def peft_logits(
    model: Any, tokens: Sequence[int], in_float32: bool = False, **inputs: Tensor
) -> Tensor:
    """[tokens, vocabulary]. An encoder has no logits, and gives its last hidden states.

    With `in_float32`, a 16-bit model computes without its rounding.
    """
    ids = torch.tensor([tokens], device=model.device)
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with CopyOnWrite(model):  # PaCA's layers write into the weights that the engine reads
        if is_encoder(model.config):
            return peft_states(model, in_float32, **inputs)
        with InFloat32() if in_float32 else nullcontext():
            output = model(**inputs)
    logits: Tensor = output.logits[0, -len(tokens) :].float()
    return logits


@torch.no_grad()
def peft_states(model: Any, in_float32: bool = False, **inputs: Tensor) -> Tensor:
    """The last hidden states of one row: [tokens, hidden]. Virtual tokens may come first."""
    backbone = backbone_of(model)
    states: list[Tensor] = []
    hook = backbone.register_forward_hook(lambda _, __, out: states.append(out[0]))
    with hook, InFloat32() if in_float32 else nullcontext():
        output = model(**inputs)
    # PEFT calls its model's `forward` itself, which passes the hook by if that is the backbone.
    last: Tensor = states[-1] if states else output[0]
    return last[0].float()


def relative_error(ours: Tensor, theirs: Tensor, excused: int = 0) -> float:
    """Between two [rows, vocabulary] results, as a share of the spread of `theirs`.

    So many of the worst rows are `excused`, unless they are not even finite.
    """
    errors = (ours - theirs).std(-1) / theirs.std(-1)
    if errors.isfinite().all():
        errors = errors.sort().values[: len(errors) - excused]
    return float(errors.mean().maximum(errors.max() / 3))  # a mean would hide one wrong row


def tolerance(base: PreTrainedModel) -> float:
    return _QUANTIZED_TOLERANCE if getattr(base, "is_quantized", False) else _TOLERANCE[base.dtype]


def is_narrow(base: PreTrainedModel) -> bool:
    return base.dtype in _NARROW


class InFloat32(TorchFunctionMode):
    """Widens each operation's inputs as it runs, so no second copy of the model is needed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        is_in_place = name.endswith("_") and not name.endswith("__")
        if not (is_in_place or name in ("__get__", "__set__", "__setitem__")):
            args, kwargs = tree_map(_widened, (args, kwargs))
        result = func(*args, **kwargs or {})
        # PEFT checks that a LoRA on stacked experts leaves their dtype as it seems to be.
        return _widened(result) if isinstance(result, torch.dtype) else result


def _widened(value: object) -> object:
    if isinstance(value, Tensor) and value.dtype in _NARROW:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value
