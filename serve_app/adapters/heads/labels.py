"""A classifier's labels and activation, from the configs that were saved with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from serve_app.errors import LoadError, listed
from serve_app.files.locate import Artifact
from serve_app.files.sources import optional_json
from serve_app.messages import Activation

LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")
"""Keys of a model's config that people also write into an adapter's."""


@dataclass(frozen=True)
class Labelling:
    labels: tuple[str, ...]
    activation: Activation
    pad_id: int | None


def read_labelling(
    artifact: Artifact, base_config: PreTrainedConfig, count: int, tokenizer_pad_id: int | None
) -> Labelling:
    """`tokenizer_pad_id` is that of a tokenizer which was saved with the adapter."""
    saved = _saved_config(artifact)
    inherited = _flattened(base_config.to_dict())
    # Trainer copies its tokenizer's pad token into the model's config, which PEFT does not save.
    pad_ids = [saved.get("pad_token_id"), tokenizer_pad_id, inherited.get("pad_token_id")]
    if len(inherited.get("id2label", ())) != count:
        inherited = {}
    return Labelling(
        labels=_labels([saved, inherited], count, f"The classifier in {artifact.folder}"),
        activation=_activation((inherited | saved).get("problem_type"), count),
        pad_id=next((each for each in pad_ids if isinstance(each, int)), None),
    )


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
    """The labels of the first config that has id2label or label2id."""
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
    """The activation that transformers' text-classification pipeline would choose."""
    if problem_type == "regression":
        return "none"
    return "sigmoid" if count == 1 or problem_type == "multi_label_classification" else "softmax"
