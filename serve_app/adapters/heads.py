"""A classifier is an adapter like any other, and a linear head on its last hidden state."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedModel

from serve_app.errors import LoadError, listed
from serve_app.files.locate import Artifact
from serve_app.files.sources import optional_json
from serve_app.messages import Activation

HEAD_MODULES = ("score", "classifier")
LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")
"""Keys of a model's config that people also write into an adapter's."""

_HEAD = re.compile(r"(?:base_model\.|model\.)*score\.(.*)")


@dataclass(frozen=True)
class Classifier:
    """A head that gives a logit for each label, in place of one for each token."""

    weight: Tensor  # [labels, hidden], in float32, on the model's device
    bias: Tensor | None
    labels: tuple[str, ...]
    activation: Activation
    pad_id: int | None
    """transformers classifies at the last token that is not this one."""

    def __call__(self, hidden: Tensor) -> Tensor:
        return torch.nn.functional.linear(hidden.to(self.weight), self.weight, self.bias)


def split_head(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The other tensors, and the head's under their names within it."""
    head = {found[1]: t for name, t in tensors.items() if (found := _HEAD.fullmatch(name))}
    return {name: t for name, t in tensors.items() if not _HEAD.fullmatch(name)}, head


def read_classifier(
    artifact: Artifact,
    head: Mapping[str, Tensor],
    base: PreTrainedModel,
    tokenizer_pad_id: int | None,
) -> Classifier:
    """`tokenizer_pad_id` is that of a tokenizer which was saved with the adapter."""
    where = f"The classifier in {artifact.folder}"
    inputs = _head_inputs(base, artifact.folder)
    if "weight" not in head or head.keys() - {"weight", "bias"}:
        holds = f"only {listed(f'score.{name}' for name in head)}" if head else "none"
        raise LoadError(
            f"{where} needs its head's weights, score.weight, and has {holds}. Train it with "
            'task_type="SEQ_CLS", and without the head among its target_modules.'
        )
    weight = head["weight"].to(base.device, torch.float32)
    bias = head.get("bias")
    if weight.shape[1:] != (inputs,) or (bias is not None and bias.shape != weight.shape[:1]):
        raise LoadError(
            f"{where} has a head of {list(weight.shape)}, and the base gives it {inputs} inputs. "
            "It was probably trained on another base: set `base_model` to the right one."
        )
    saved = _saved_config(artifact)
    inherited = _flattened(base.config.to_dict())
    # Trainer copies its tokenizer's pad token into the model's config, which PEFT does not save.
    pad_ids = (saved.get("pad_token_id"), tokenizer_pad_id, inherited.get("pad_token_id"))
    if len(inherited.get("id2label", ())) != len(weight):
        inherited = {}
    return Classifier(
        weight=weight,
        bias=None if bias is None else bias.to(weight),
        labels=_labels([saved, inherited], len(weight), where),
        activation=_activation((inherited | saved).get("problem_type"), len(weight)),
        pad_id=next((each for each in pad_ids if isinstance(each, int)), None),
    )


def _head_inputs(base: PreTrainedModel, folder: Path) -> int:
    """Refuses a base whose classifiers are more than a linear layer on the last token."""
    kind = type(base.config)
    head = None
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
    """A checkpoint's files win over its run's, and the adapter's config over the model's."""
    files = [folder / "config.json" for folder in reversed(artifact.config_folders)]
    config: dict[str, Any] = {}
    for file in (*files, artifact.folder / "adapter_config.json"):
        config |= _flattened(optional_json(file))
    return config


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that a head reads. A multimodal model may have them at the top or in text_config."""
    text = config.get("text_config") or {}
    found = {}
    for key in ("pad_token_id", *LABEL_KEYS):
        # transformers takes the pad token from the text model, and the labels from the top.
        values = [config.get(key), text.get(key)]
        if key == "pad_token_id":
            values.reverse()
        chosen = [value for value in values if value is not None]
        chosen.sort(key=_is_placeholder)
        if chosen:
            found[key] = chosen[0]
    return found


def _is_placeholder(labels: object) -> bool:
    """transformers names labels LABEL_0, LABEL_1 and so on, where nobody else has."""
    if not isinstance(labels, dict):
        return False
    return all(f"LABEL_{a}" == b or f"LABEL_{b}" == a for a, b in labels.items())


def _labels(configs: list[dict[str, Any]], count: int, where: str) -> tuple[str, ...]:
    """From the first config that names them, in either direction."""
    for config in configs:
        for key in ("id2label", "label2id"):
            named = config.get(key, {})
            if not _is_placeholder(named):
                return _in_order(named, key, count, where)
    return tuple(f"LABEL_{index}" for index in range(count))


def _in_order(named: object, key: str, count: int, where: str) -> tuple[str, ...]:
    pairs = named.items() if isinstance(named, dict) else ()
    by_id = {str(label_id): str(name) for label_id, name in pairs}
    if key == "label2id":
        by_id = {label_id: name for name, label_id in by_id.items()}
    if by_id.keys() != set(map(str, range(count))):
        raise LoadError(
            f"{where} has {count} classes, so the {key} that was saved with it should name "
            f"the ids 0 to {count - 1}. It has {listed(by_id) or 'no ids'}."
        )
    return tuple(by_id[str(index)] for index in range(count))


def _activation(problem_type: object, count: int) -> Activation:
    """As transformers' text-classification pipeline chooses."""
    if problem_type == "regression":
        return "none"
    return "sigmoid" if count == 1 or problem_type == "multi_label_classification" else "softmax"
