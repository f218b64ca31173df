"""A full model may have been saved with another head than the class that loads it has."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from serve_app.base.encoders import POOLER, is_encoder
from serve_app.base.report import saved_tensors
from serve_app.errors import LoadError
from serve_app.files.locate import Artifact

_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")
_OTHER_TASKS = ("ForQuestionAnswering", "ForMultipleChoice", "ForAudioClassification")
_OF_A_CLASSIFIER = re.compile(
    rf"(classifier|pre_classifier|score|qa_outputs|classification_head|head|dense|norm|{POOLER})\."
)
_OF_PRETRAINING = re.compile(
    r"(cls|lm_head|decoder|\w*predictions|sop_classifier|generator_lm_head|vocab_\w+)\."
)


def saved_class(config: PreTrainedConfig) -> str:
    return str(next(iter(config.architectures or ()), ""))


def take_saved_head(
    report: dict[str, Any], model: PreTrainedModel, artifact: Artifact
) -> Mapping[str, Tensor]:
    """The tensors of a classifier's head, which `report` then no longer lists as unused."""
    unused = set(report["unexpected_keys"])
    saved_as = saved_class(model.config)
    is_served = is_encoder(model.config) and saved_as.endswith("ForQuestionAnswering")
    if saved_as.endswith(_OTHER_TASKS) and not is_served:
        raise LoadError(
            f"{artifact.name} is a {saved_as}, whose task is not served on this family."
        )
    if is_encoder(model.config):
        unused = {name for name in unused if not _OF_PRETRAINING.match(name)}
    elif not saved_as.endswith(_CLASSIFIERS):
        return {}
    head = set(filter(_OF_A_CLASSIFIER.match, unused))
    report["unexpected_keys"] = unused - head
    return saved_tensors(artifact, head)


def excuse_a_missing_head(report: dict[str, Any], model: PreTrainedModel) -> bool:
    """For a model that was not saved as one that generates. Returns whether this one can."""
    missing = set(report["missing_keys"])
    if is_encoder(model.config):
        of_the_pooler = {name for name in missing if name.startswith(f"{POOLER}.")}
        for name in of_the_pooler:  # so that a classifier which needs it is refused
            model.get_parameter(name).data.fill_(torch.nan)
        report["missing_keys"] = missing - of_the_pooler
        return False
    name = saved_class(model.config)
    is_classifier = name.endswith(_CLASSIFIERS)
    is_bare = name.endswith("Model") and "LMHead" not in name
    head = model.get_output_embeddings()
    lacking = {key for key, part in model.named_parameters() if part is head.weight} & missing
    if lacking and (is_classifier or is_bare) and not model.config.is_encoder_decoder:
        head.weight = model.get_input_embeddings().weight  # which frees the random one
        report["missing_keys"] = missing - lacking
        return False
    return not is_classifier
