"""On a decoder, a classifier is an adapter like any other, and a linear layer on its states."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    PreTrainedModel,
)

from serve_app.adapters.heads.kinds import Classifier, Reads
from serve_app.adapters.heads.labels import read_labelling
from serve_app.errors import LoadError, listed
from serve_app.files.locate import Artifact
from serve_app.messages import Task

HEAD_MODULES = ("score", "classifier", "classification_head")
_HEAD = re.compile(r"(?:base_model\.|model\.)*(?:score|classifier|classification_head)\.(.*)")
_CLASSES = {
    "classify": MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "tag": MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}


def split_head(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The other tensors, and the head's under their names within it."""
    head = {found[1]: t for name, t in tensors.items() if (found := _HEAD.fullmatch(name))}
    return {name: t for name, t in tensors.items() if not _HEAD.fullmatch(name)}, head


def decoder_classifier(
    artifact: Artifact,
    head: Mapping[str, Tensor],
    base: PreTrainedModel,
    tokenizer_pad_id: int | None,
    task: Task,
) -> Classifier:
    where = f"The classifier in {artifact.folder}"
    if base.config.model_type == "bart" and task == "classify":
        return _barts_classifier(artifact, head, base)
    layer = _head_layer(base, artifact.folder, task)
    inputs = layer.in_features
    needed = dict(layer.named_parameters()).keys()
    if needed - head.keys() or head.keys() - {"weight", "bias"}:
        names = listed(f"score.{name}" for name in needed)
        holds = f"only {listed(f'score.{name}' for name in head)}" if head else "none"
        raise LoadError(
            f"{where} needs its head's weights, {names}, and has {holds}. Train it with "
            "task_type SEQ_CLS or TOKEN_CLS, and without the head among its target_modules."
        )
    weight = head["weight"].to(base.device, torch.float32)
    bias = head.get("bias")
    if weight.shape[1:] != (inputs,) or (bias is not None and bias.shape != weight.shape[:1]):
        raise LoadError(
            f"{where} has a head of {list(weight.shape)}, and the base gives it {inputs} inputs. "
            "It was probably trained on another base: set `base_model` to the right one."
        )
    bias = None if bias is None else bias.to(weight)
    labelling = read_labelling(artifact, base.config, len(weight), tokenizer_pad_id)
    if task == "tag":
        return Classifier(
            compute=lambda states: torch.nn.functional.linear(states.to(weight), weight, bias),
            reads=Reads.ALL_STATES,
            labels=labelling.labels,
            activation=labelling.activation,
            task=task,
        )
    return Classifier(
        compute=lambda states: torch.nn.functional.linear(states[-1].to(weight), weight, bias),
        reads=Reads.LAST_STATE,
        **vars(labelling),
    )


def _barts_classifier(
    artifact: Artifact, head: Mapping[str, Tensor], base: PreTrainedModel
) -> Classifier:
    """It has a hidden layer, and reads the decoder's state at the input's last token."""
    names = [f"{layer}.{key}" for layer in ("dense", "out_proj") for key in ("weight", "bias")]
    if head.keys() != set(names):
        raise LoadError(
            f"The classifier in {artifact.folder} needs exactly {listed(names)} of its "
            "classification_head. Train it with that in modules_to_save, and not in target_modules."
        )
    tensors = [head[name].to(base.device, torch.float32) for name in names]
    labelling = read_labelling(artifact, base.config, len(tensors[-1]), None)

    def compute(states: Tensor) -> Tensor:
        inner = torch.nn.functional.linear(states[-1], *tensors[:2]).tanh()
        return torch.nn.functional.linear(inner, *tensors[2:])

    return Classifier(
        compute=compute,
        reads=Reads.LAST_STATE,
        labels=labelling.labels,
        activation=labelling.activation,
    )


def _head_layer(base: PreTrainedModel, folder: Path, task: Task) -> torch.nn.Linear:
    """Refuses a base whose classifiers are more than a linear layer."""
    kind = type(base.config)
    head = None
    if kind in _CLASSES[task]:
        with torch.device("meta"):
            config = kind.from_dict(base.config.to_dict())
            model = _CLASSES[task][kind](config)
        head = getattr(model, "score", getattr(model, "classifier", None))
    if not isinstance(head, torch.nn.Linear):
        raise LoadError(
            f"The adapter in {folder} is a classifier, and its base is a {base.config.model_type} "
            "model. Classifiers are served on encoders, BART, and decoders such as Llama or Qwen."
        )
    return head
