"""Run a model once as it loads, so that one that cannot answer never becomes healthy."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.adapters.adapter import PeftAdapter
from serve_app.base.encoders import hears_speech, is_encoder
from serve_app.base.views import make_view
from serve_app.engine.faults import raise_if_fatal
from serve_app.engine.padded.padding import next_logits
from serve_app.engine.reference import peft_logits
from serve_app.errors import LoadError, summary

_NO_EFFECT = 1e-5  # an adapter that moves no logit by this much changes nothing


class NotFiniteError(LoadError):
    """A first forward pass gave NaN or infinite values."""


def changes_the_logits(adapter: PeftAdapter, base: PreTrainedModel, what: str) -> bool:
    """Raises LoadError if it cannot answer."""
    tokens = sample_tokens(base, adapter.model.active_peft_config)
    adapted = first_logits(adapter.model, tokens, adapter.task_count, what)
    plain = first_logits(base, tokens)
    return adapted.shape != plain.shape or bool((adapted - plain).abs().max() >= _NO_EFFECT)


def sample_tokens(base: PreTrainedModel, peft_config: Any = None) -> tuple[int, ...]:
    """Ordinary tokens, and those without which the adapter would not act."""
    size = base.config.get_text_config().vocab_size
    tokens = [size // 7, size // 5, size // 3]
    for key in ("alora_invocation_tokens", "token_indices", "trainable_token_indices"):
        needed = getattr(peft_config, key, None)
        if isinstance(needed, list):
            tokens += [token for token in needed[:32] if token < size]
    return tuple(tokens)


def first_logits(
    model: Any, tokens: tuple[int, ...], task_count: int = 0, what: str = "The model"
) -> Tensor:
    """An encoder has no logits, and gives its last token's hidden state."""
    inputs = {"task_ids": torch.tensor([0], device=model.device)} if task_count else {}
    # The base is copied by other threads, so it must never run itself.
    runner = model if hasattr(model, "peft_config") else make_view(model)
    try:
        if is_encoder(model.config) or hears_speech(model.config):
            logits = peft_logits(runner, tokens, False, **inputs)[-1]
        else:
            logits = next_logits(runner, list(tokens), 0, **inputs)
    except Exception as error:
        raise_if_fatal(error)
        raise LoadError(
            f"{what} loads, but its first forward pass raises {summary(error)}"
        ) from error
    if logits.isnan().any() or not logits.max().isfinite():
        is_narrow = model.dtype == torch.float16
        cure = "Set `dtype` to bfloat16 or float32." if is_narrow else "Its weights are damaged."
        raise NotFiniteError(
            f"{what} gives NaN or infinite logits in its first forward pass. {cure}"
        )
    return logits
