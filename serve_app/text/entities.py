"""From each token's logits to entities, by transformers' own token-classification pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from serve_app.messages import Options
from serve_app.private.transformers import entity_grouper
from serve_app.text.config import TextConfig
from serve_app.text.head_inputs import HeadInput


def entity_finder(
    text: str, encoded: HeadInput, labels: Sequence[str], config: TextConfig, options: Options
) -> Callable[[Tensor], list[dict[str, Any]]]:
    group = entity_grouper(config.vocabulary.tokenizer, labels)
    strategy = options.aggregation_strategy or "simple"
    known: dict[str, Any] = {
        "sentence": text,
        "input_ids": [encoded.ids],
        "offset_mapping": encoded.offsets and [encoded.offsets],
        "special_tokens_mask": torch.tensor([encoded.is_special]),
    }

    def find(logits: Tensor) -> list[dict[str, Any]]:
        outputs = [known | {"logits": logits[None]}]
        entities = group(outputs, strategy, options.ignore_labels)
        return [entity | {"score": float(entity["score"])} for entity in entities]

    return find
