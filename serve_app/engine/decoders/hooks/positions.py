"""Absolute positions, as BART and Whisper add them, are counted within each row of the batch."""

from typing import Any

import torch
from torch import Tensor, nn

from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.model.batch import Batch


def install(view: nn.Module, stack: Any, step: Step, skips_padding: bool) -> set[nn.Module]:
    """Returns the module that it has taken over, if the encoder or decoder `stack` has one.

    With `skips_padding`, a padding token does not count towards the positions after it.
    """
    module = getattr(stack, "embed_positions", None)
    if module is None:
        return set()
    is_learned = isinstance(module, nn.Embedding)
    table = module.weight if is_learned else module.weights  # M2M100 and NLLB have the second

    def embed(*_: object, **__: object) -> Tensor:
        batch = step.batch
        if is_learned:
            places = batch.positions + getattr(module, "offset", 0)
        elif skips_padding:
            places = counted_past_padding(batch, module.padding_idx)
        else:
            places = (batch.positions + 1) * (
                batch.tokens != module.padding_idx
            ) + module.padding_idx
        embeddings: Tensor = table.index_select(0, places).to(step.dtype)
        return embeddings[None]

    module.forward = embed
    step.modules.refuse_changes_to(name_in(view, module))
    return {module}


def name_in(view: nn.Module, module: nn.Module) -> str:
    return str(next(name for name, each in view.named_modules() if each is module))


def counted_past_padding(batch: Batch, padding_id: int) -> Tensor:
    """As RoBERTa and NLLB count, from after the padding token's id. Each chunk is a whole row."""
    counts = batch.tokens != padding_id
    counted = torch.cat([counts[span].cumsum(0) for span in batch.spans])
    return counted * counts + padding_id
