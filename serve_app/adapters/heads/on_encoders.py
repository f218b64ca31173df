"""On an encoder, a classifier's head is transformers' own class, less the encoder within it."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedModel,
)
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from serve_app.adapters.heads.kinds import Classifier, Reads
from serve_app.adapters.heads.labels import read_labelling
from serve_app.base.encoders import POOLER
from serve_app.base.load import explaining_errors
from serve_app.base.views import make_view
from serve_app.errors import LoadError, listed
from serve_app.files.locate import Artifact
from serve_app.messages import Task

_LAST_LAYER = re.compile(r"(^|\.)(classifier(\.out_proj)?|score|qa_outputs)\.weight$")
_CLASSES = {"tag": AutoModelForTokenClassification, "extract": AutoModelForQuestionAnswering}
_QUANTIZATION_MARKS = ("is_loaded_in_4bit", "is_loaded_in_8bit", "is_quantized")


def label_count(tensors: Mapping[str, Tensor]) -> int | None:
    """None unless they hold a head's last layer."""
    return next((len(each) for name, each in tensors.items() if _LAST_LAYER.search(name)), None)


def with_head(
    encoder: PreTrainedModel,
    task: Task,
    labels: int,
    saved_head: Mapping[str, Tensor],
    artifact: Artifact,
) -> PreTrainedModel:
    """The model as it was trained, around a view of `encoder`. What was not saved is NaN."""
    config = copy.deepcopy(encoder.config)
    config.num_labels = labels
    kind = _CLASSES.get(task, AutoModelForSequenceClassification)
    with explaining_errors(artifact.folder), torch.device("meta"):
        # Only code that was trusted to load the base can be named here.
        model = kind.from_config(config, dtype=encoder.dtype, trust_remote_code=_is_remote(encoder))
    view = make_view(encoder)
    if hasattr(view, POOLER) and getattr(model.base_model, POOLER, None) is None:
        setattr(view, POOLER, None)
    setattr(model, model.base_model_prefix, view)
    for name, empty in list(model.named_parameters()):
        if not empty.is_meta:
            continue
        value = saved_head.get(name)
        if value is None or value.shape != empty.shape:
            value = torch.full(empty.shape, torch.nan)
        parent, _, leaf = name.rpartition(".")
        value = value.to(encoder.device, encoder.dtype, copy=True)
        setattr(model.get_submodule(parent), leaf, nn.Parameter(value, requires_grad=False))
    vars(model).update({key: getattr(encoder, key, False) for key in _QUANTIZATION_MARKS})
    return model.eval()


def encoder_classifier(artifact: Artifact, model: PreTrainedModel, task: Task) -> Classifier:
    """`model` comes from `with_head`, and may have had an adapter applied to it since."""
    head = make_view(model)
    setattr(head, head.base_model_prefix, _GivenStates(head.base_model))
    lost = [
        name.replace(".base_layer", "")
        for name, weight in head.named_parameters()
        if ".original_module." not in name and weight.isnan().any()
    ]
    if lost:
        raise LoadError(
            f"The classifier in {artifact.folder} needs {listed(lost, 3)}, which neither it nor "
            "its base has saved. Training began those from random values, so they are lost. "
            "Train it with its task_type, and with them in modules_to_save."
        )
    head.float()

    @torch.no_grad()
    def compute(states: Tensor) -> Tensor:
        mask = torch.ones(1, len(states), dtype=torch.long, device=states.device)
        output = head(inputs_embeds=states[None], attention_mask=mask)
        if task == "extract":
            return torch.stack([output.start_logits[0], output.end_logits[0]], dim=1)
        logits: Tensor = output.logits[0]
        return logits

    labelling = read_labelling(artifact, model.base_model.config, model.config.num_labels, None)
    return Classifier(
        compute=compute,
        reads=Reads.ALL_STATES,
        labels=labelling.labels,
        activation=labelling.activation,
        task=task,
        nbytes=sum(weight.nbytes for weight in head.parameters()),
    )


class _GivenStates(nn.Module):
    """Stands for the encoder: the embeddings that it is given are already its last states."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.pooler = getattr(encoder, POOLER, None)
        self.activation = getattr(encoder, "pooler_activation", None)  # ALBERT's

    def forward(self, *_: object, inputs_embeds: Tensor, **__: object) -> Any:
        pooled = None
        if self.pooler and self.activation:
            pooled = self.activation(self.pooler(inputs_embeds[:, 0]))
        elif self.pooler:
            pooled = self.pooler(inputs_embeds)
        return BaseModelOutputWithPoolingAndCrossAttentions(inputs_embeds, pooled)


def _is_remote(model: PreTrainedModel) -> bool:
    return not type(model).__module__.startswith("transformers.models.")
