"""Which rows may share a padded call. Left padding changes the answers of some models."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from serve_app.base.encoders import hears_speech, without_peft
from serve_app.base.limits import attention_thresholds, context_length, positions_depend_on_batch
from serve_app.base.views import CopyOnWrite, make_view
from serve_app.engine.reference import relative_error, tolerance

_IGNORE_THE_MASK = ("rwkv", "xlstm", "recurrent_gemma")  # in 16 bits, too faintly for the probe
_PROBE_PADDING = 160


def longest_padded_row(base: PreTrainedModel, probe: bool) -> int:
    """Rows of different lengths may share a call while it stays within this many tokens."""
    config = base.config.get_text_config()
    if config.model_type in _IGNORE_THE_MASK or positions_depend_on_batch(base.config):
        return 0
    # These count padding too.
    limit = min([context_length(base.config), *attention_thresholds(base.config).values()])
    if probe and not base.config.is_encoder_decoder:
        return limit if _ignores_padding(base, min(_PROBE_PADDING, limit - 8)) else 0
    return limit


def next_logits(model: Any, ids: list[int], padding: int = 0, **inputs: Tensor) -> Tensor:
    """The first token's logits, from `generate` as the padded engine calls it."""
    input_ids = torch.tensor([[0] * padding + ids], device=model.device)
    mask = torch.tensor([[0] * padding + [1] * len(ids)], device=model.device)
    config = GenerationConfig(
        max_new_tokens=1, output_logits=True, return_dict_in_generate=True, pad_token_id=0
    )
    with CopyOnWrite(model):  # PaCA's layers write into weights that a running engine reads
        output = model.generate(
            input_ids=input_ids, attention_mask=mask, generation_config=config, **inputs
        )
    logits: Tensor = output.logits[0][0].float()
    return logits


def plain_generate(model: Any) -> Callable[..., Any]:
    """Whisper's own would build a prompt and cut the audio, which the row has had done."""
    if hears_speech(model.config):
        return partial(GenerationMixin.generate, without_peft(model))
    generate: Callable[..., Any] = model.generate
    return generate


def _ignores_padding(base: PreTrainedModel, padding: int) -> bool:
    view = make_view(base)
    ids = [5, 6, 7, 8]
    padded = next_logits(view, ids, max(padding, 1))
    alone = next_logits(view, ids)
    return relative_error(padded[None], alone[None]) <= tolerance(base)
