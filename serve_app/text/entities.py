"""From each token's logits to entities, by transformers' own token-classification pipeline."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from serve_app.messages import Options
from serve_app.text.config import TextConfig
from serve_app.text.head_inputs import HeadInput


def entity_finder(
    text: str, encoded: HeadInput, labels: Sequence[str], config: TextConfig, options: Options
) -> Callable[[Tensor], list[dict[str, Any]]]:
    # Importing the pipelines takes a second, which only a model that tags should pay.
    from transformers.pipelines import token_classification as library

    # Only its last stage is used, which reads no more than these two.
    pipeline = object.__new__(library.TokenClassificationPipeline)
    pipeline.tokenizer = config.vocabulary.tokenizer
    pipeline.model = SimpleNamespace(config=SimpleNamespace(id2label=dict(enumerate(labels))))
    strategy = library.AggregationStrategy(options.aggregation_strategy or "simple")
    known: dict[str, Any] = {
        "sentence": text,
        "input_ids": [encoded.ids],
        "offset_mapping": encoded.offsets and [encoded.offsets],
        "special_tokens_mask": torch.tensor([encoded.is_special]),
    }

    def find(logits: Tensor) -> list[dict[str, Any]]:
        outputs = [known | {"logits": logits[None]}]
        entities = pipeline.postprocess(outputs, strategy, options.ignore_labels)
        return [entity | {"score": float(entity["score"])} for entity in entities]

    return find
