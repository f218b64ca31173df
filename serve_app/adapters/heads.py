"""A classifier is an adapter like any other, and a linear head on its last hidden state."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedModel

from serve_app.adapters.adapter import Classifier
from serve_app.errors import LoadError, listed
from serve_app.files.locate import Artifact
from serve_app.files.sources import optional_json
from serve_app.messages import Activation

HEAD_MODULES = ("score", "classifier")
LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")
"""Keys of a model's config that people also write into an adapter's."""

_HEAD = re.compile(r"(?:base_model\.|model\.)*score\.(.*)")


def split_head(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The other tensors, and the head's under their names within it."""
    head = {found[1]: t for name, t in tensors.items() if (found := _HEAD.fullmatch(name))}
    return {name: t for name, t in tensors.items() if not _HEAD.fullmatch(name)}, head


def read_classifier(
    artifact: Artifact, head: Mapping[str, Tensor], base: PreTrainedModel, own_pad_id: int | None
) -> Classifier:
    """`own_pad_id` is that of a tokenizer which was saved with the adapter."""
    where, inputs = f"The classifier in {artifact.folder}", _head_inputs(base, artifact.folder)
    if "weight" not in head or head.keys() - {"weight", "bias"}:
        holds = f"only {listed(f'score.{name}' for name in head)}" if head else "none"
        raise LoadError(
            f"{where} needs its head's weights, score.weight, and has {holds}. Train it with "
            'task_type="SEQ_CLS", and without the head among its target_modules.'
        )
    weight, bias = head["weight"].float(), head.get("bias")
    if weight.shape[1:] != (inputs,) or (bias is not None and bias.shape != weight.shape[:1]):
        raise LoadError(
            f"{where} has a head of {list(weight.shape)}, and the base gives it {inputs} inputs. "
            "It was probably trained on another base: set `base_model` to the right one."
        )
    # PEFT saves nothing of the model's config, so the base's is all that some adapters have.
    inherited = base.config.to_dict() if base.config.num_labels == len(weight) else {}
    config = inherited | _saved_config(artifact)
    pad_ids = (config.get("pad_token_id"), base.config.get_text_config().pad_token_id, own_pad_id)
    return Classifier(
        weight,
        None if bias is None else bias.float(),
        _labels(config, len(weight), where),
        _activation(config.get("problem_type"), len(weight)),
        next((each for each in pad_ids if isinstance(each, int)), None),
    )


def _head_inputs(base: PreTrainedModel, folder: Path) -> int:
    """Refuses a base whose classifiers are more than a linear layer on the last token."""
    kind, head = type(base.config), None
    if kind in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        with torch.device("meta"):
            config = kind.from_dict(base.config.to_dict())
            head = getattr(MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[kind](config), "score", None)
    if not isinstance(head, torch.nn.Linear):
        raise LoadError(
            f"The adapter in {folder} is a classifier, and its base is a {base.config.model_type} "
            "model. Classifiers are served only on decoders, such as Llama, Qwen or GPT-2."
        )
    return head.in_features


def _saved_config(artifact: Artifact) -> dict[str, Any]:
    files = [folder / "config.json" for folder in reversed(artifact.config_folders)]
    configs = map(optional_json, [*files, artifact.folder / "adapter_config.json"])
    return {key: value for each in configs for key, value in each.items() if value is not None}


def _labels(config: Mapping[str, Any], count: int, where: str) -> tuple[str, ...]:
    named = config.get("id2label") or {}
    by_id = {str(key): name for key, name in named.items()} if isinstance(named, dict) else {}
    # transformers' placeholders say nothing, and a config of the base has two of them.
    if isinstance(named, dict) and all(name == f"LABEL_{key}" for key, name in by_id.items()):
        return tuple(f"LABEL_{index}" for index in range(count))
    if by_id.keys() != set(map(str, range(count))):
        raise LoadError(
            f"{where} has {count} classes, so the id2label that was saved with it should name "
            f"the ids 0 to {count - 1}. It has {listed(by_id) or 'no ids'}."
        )
    return tuple(str(by_id[str(index)]) for index in range(count))


def _activation(problem_type: object, count: int) -> Activation:
    """As transformers' text-classification pipeline chooses."""
    if problem_type == "regression":
        return "none"
    return "sigmoid" if count == 1 or problem_type == "multi_label_classification" else "softmax"
