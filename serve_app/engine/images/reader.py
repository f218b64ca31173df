"""Run the model's own wrapper up to its language model, and keep what that would have been given.

So no tower needs code of ours.
"""

import hashlib
import threading
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from serve_app.base.towers import Towers, attach_towers, backbone_of, language_models_inputs
from serve_app.base.views import make_view
from serve_app.engine.images.spans import Span
from serve_app.engine.masks import LazyMask, make_masks_lazy
from serve_app.engine.process import on_a_passing_thread
from serve_app.engine.reference import InFloat32, is_narrow
from serve_app.engine.streams import on_the_loading_stream
from serve_app.errors import UnsupportedError

_LAYER_KINDS = ("full_attention", "sliding_attention")
_UNDERSTOOD = frozenset(
    """inputs_embeds position_ids attention_mask per_layer_inputs visual_pos_masks
    deepstack_visual_embeds""".split()
)


class ImageReader:
    """Any thread may use it. It reads one image at a time, which bounds its memory."""

    def __init__(self, base: PreTrainedModel) -> None:
        self._view = make_view(base)
        self._lock = threading.Lock()
        make_masks_lazy(self._view.config.get_text_config())
        for module in backbone_of(self._view).modules():
            if isinstance(module, nn.Embedding):  # the engine embeds the text itself
                vars(module)["forward"] = partial(_no_embeddings, module.weight)

    def spans(self, ids: list[int], inputs: Mapping[str, Tensor], towers: Towers) -> list[Span]:
        """Raises UnsupportedError if the language model needs more than a span holds."""
        with self._lock:
            return on_a_passing_thread(self._spans, ids, inputs, towers)

    @torch.no_grad()
    def _spans(self, ids: list[int], inputs: Mapping[str, Tensor], towers: Towers) -> list[Span]:
        view = self._view
        attach_towers(view, towers)
        # Most CPUs multiply bfloat16 many times more slowly.
        widens = view.device.type == "cpu" and is_narrow(view)
        with on_the_loading_stream(view.device):
            given = on_the_models_device(view, inputs)
            given["input_ids"] = torch.tensor([ids], device=view.device)
            given["attention_mask"] = torch.ones_like(given["input_ids"])
            with InFloat32() if widens else nullcontext():
                passed = language_models_inputs(view, given)
            for name in passed.keys() - _UNDERSTOOD - given.keys():
                if isinstance(passed[name], Tensor):
                    raise UnsupportedError(f"its language model takes {name}")
            return list(_cut_out(passed, ids, image_token_id(view)))


def image_token_id(model: PreTrainedModel) -> int | None:
    return getattr(model.config, "image_token_id", None)


def on_the_models_device(model: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """On a CPU, pixels keep their float32 for as long as the tower lets them."""
    dtype = None if model.device.type == "cpu" else model.dtype
    return {
        name: tensor.to(model.device, dtype if tensor.is_floating_point() else None)
        for name, tensor in inputs.items()
    }


def _no_embeddings(weight: Tensor, ids: Tensor) -> Tensor:
    return torch.zeros(*ids.shape, weight.shape[1], dtype=weight.dtype, device=weight.device)


def _cut_out(passed: dict[str, Any], ids: list[int], image_id: int | None) -> Iterator[Span]:
    positions = passed.get("position_ids")
    layer_inputs = passed.get("deepstack_visual_embeds")
    end = 0
    image_tokens = 0
    for is_image, run in groupby(ids, key=lambda token: token == image_id):
        start = end
        end += len(list(run))
        if not is_image:
            continue
        parts = {"embeddings": passed["inputs_embeds"][0, start:end].clone()}
        shift = 0
        if positions is not None and positions.ndim == 3:
            parts["positions"] = positions[-3:, 0, start:end].clone()
            shift = int(positions[-1, 0, end]) - end if end < len(ids) else 0
        if layer_inputs:
            among_images = slice(image_tokens, image_tokens + end - start)
            parts["layer_inputs"] = torch.stack([each[among_images] for each in layer_inputs])
        image_tokens += end - start
        content = (each.cpu().contiguous().view(torch.uint8).numpy() for each in parts.values())
        yield Span(
            start=start,
            digest=hashlib.sha256(b"".join(map(bytes, content))).digest(),
            shift=shift,
            sees_ahead=_sees_ahead(passed.get("attention_mask"), start, end, len(ids)),
            **parts,
        )


def _sees_ahead(masks: Any, start: int, end: int, length: int) -> frozenset[str]:
    by_kind = masks if isinstance(masks, dict) else dict.fromkeys(_LAYER_KINDS, masks)
    lazy = {kind: mask for kind, mask in by_kind.items() if isinstance(mask, LazyMask)}
    if end < length and any(mask.sees(end - 1, end) for mask in lazy.values()):
        raise UnsupportedError("its images see the text after them")
    return frozenset(kind for kind, mask in lazy.items() if mask.sees(start, end - 1))
