"""Compare the batched encoder's hidden states with PEFT's."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.adapters.adapter import LoweredAdapter, PeftAdapter, base_adapter
from serve_app.base.views import make_view
from serve_app.engine.encoder.model import BatchedEncoder, Text
from serve_app.engine.probe.checks import check_effect, checked_error, random_tokens, tokens_for
from serve_app.engine.probe.loras import fill_lora, random_lora, with_empty_lora
from serve_app.engine.reference import encoder_states

_LENGTHS = (21, 1, 13)


class EncoderProbe:
    """Three rows of random tokens: two with random LoRAs, and one of the bare base."""

    def __init__(self, base: PreTrainedModel) -> None:
        self._base = base
        random = torch.Generator().manual_seed(0)
        bare = base_adapter(base)
        adapters = [random_lora(base, "first", random), bare, random_lora(base, "last", random)]
        self._texts = [
            Text(adapter, random_tokens(bare, length, random))
            for adapter, length in zip(adapters, _LENGTHS, strict=True)
        ]

    def check(self, model: BatchedEncoder) -> float:
        """The error that `model` makes. Raises UnsupportedError if it is too large."""
        ours = torch.cat(_run(model, self._texts))
        return checked_error(ours, self._reference(), lambda: self._reference(True), self._base)

    @torch.no_grad()
    def _reference(self, in_float32: bool = False) -> Tensor:
        reference = with_empty_lora(self._base)
        expected = []
        for text in self._texts:
            fill_lora(reference, text.adapter)
            expected.append(encoder_states(reference, text.tokens, in_float32))
        return torch.cat(expected)


def check_encoders_adapter(
    model: BatchedEncoder,
    whole: PeftAdapter,
    base: PreTrainedModel,
    adapter: LoweredAdapter,
    inputs: dict[str, Any],
) -> float:
    bare = base_adapter(base)
    tokens = tokens_for(adapter)
    base_tokens = [min(token, bare.vocabulary_size - 1) for token in tokens]
    adapted, plain = _run(model, [Text(adapter, tokens), Text(bare, base_tokens)])
    theirs = encoder_states(whole.model, tokens, False, **inputs)
    exact = cache(lambda: encoder_states(whole.model, tokens, True, **inputs))
    error = checked_error(adapted, theirs, exact, base)
    their_plain = encoder_states(make_view(base), base_tokens)
    check_effect((adapted, plain), (theirs, their_plain), exact, base)
    return error


def _run(model: BatchedEncoder, texts: Sequence[Text]) -> list[Tensor]:
    adapters = [model.modules.to_device(text.adapter) for text in texts]
    return [states.float() for states in model.run(texts, adapters)]
