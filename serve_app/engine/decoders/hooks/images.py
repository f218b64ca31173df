"""What a language model needs of an image besides its embeddings."""

from typing import Any

import torch
from torch import Tensor

from serve_app.engine.cache.storage import LayerCache
from serve_app.engine.kernels.plain.attention import attend_within_image
from serve_app.engine.model.batch import Batch


def decoder_inputs(batch: Batch) -> dict[str, Any]:
    positions = batch.rotary_positions[None]
    layer_inputs = []
    is_image = torch.zeros_like(positions, dtype=torch.bool) if batch.images else None
    for image in batch.images:
        span = image.span
        if span.positions is not None:
            if positions.ndim == 2:
                positions = positions.repeat(len(span.positions), 1, 1)
            positions[:, 0, image.tokens] = span.positions[:, image.part]
        if span.layer_inputs is not None and is_image is not None:
            layer_inputs.append(span.layer_inputs[:, image.part])
            is_image[0, image.tokens] = True
    inputs: dict[str, Any] = {"position_ids": positions}
    if layer_inputs:
        inputs["visual_pos_masks"] = is_image
        inputs["deepstack_visual_embeds"] = list(torch.cat(layer_inputs, dim=1))
    return inputs


def attend_ahead(query: Tensor, out: Tensor, cache: LayerCache, batch: Batch) -> None:
    """Redo the tokens of images that see their own later ones, whose keys are now in the cache.

    `query` is [tokens, heads, size], and `out` is [tokens, heads * value size].
    """
    kind = "sliding_attention" if cache.spec.window else "full_attention"
    for image in batch.images:
        if kind in image.span.sees_ahead:
            attended = attend_within_image(query[image.tokens], cache, batch, image)
            out[image.tokens] = attended.flatten(1)
