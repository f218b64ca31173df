"""Zero-shot classification: a model of entailment judges one hypothesis for each label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from serve_app.errors import RequestError, listed
from serve_app.events import Classification, Result
from serve_app.messages import Pair
from serve_app.protocols.classify import LabelScore, ranked_labels, rows_for
from serve_app.protocols.dialect import Exchange
from serve_app.protocols.limits import check_prompts
from serve_app.protocols.parameters import Pooling
from serve_app.protocols.payload import Some, Text, flattened
from serve_app.settings import Settings


def _split_at_commas(labels: object) -> object:
    if not isinstance(labels, str):
        return labels
    return [label.strip() for label in labels.split(",") if label.strip()]


class ZeroShotRequest(Pooling):
    inputs: Text | Some[Text]
    candidate_labels: Annotated[Some[Text], BeforeValidator(_split_at_commas)]
    hypothesis_template: Annotated[str, Field(pattern=r"\{\}", max_length=1000)] = (
        "This example is {}."
    )
    multi_label: bool = False
    """Score each label by itself, and not against the others."""


class ZeroShotExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = self._body = ZeroShotRequest.parse(flattened(payload), settings)
        texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
        check_prompts(texts, "inputs", settings, settings.limits.texts, len(body.candidate_labels))
        hypotheses = [
            body.hypothesis_template.replace("{}", each) for each in body.candidate_labels
        ]
        pairs = [Pair(text, hypothesis) for text in texts for hypothesis in hypotheses]
        body.truncation = body.truncation or "only_first"  # as the pipeline does
        self.requests = rows_for(pairs, body, "classify", "inputs", settings)

    def reply(self, results: Sequence[Result]) -> object:
        count = len(self._body.candidate_labels)
        judged = list(map(_judgement, results))
        answers = [self._ranked(judged[at : at + count]) for at in range(0, len(judged), count)]
        return answers[0] if isinstance(self._body.inputs, str) else answers

    def _ranked(self, judged: list[Classification]) -> list[LabelScore]:
        entails = _entailment(judged[0].labels)
        logits = [each.logits[entails] for each in judged]
        found = replace(judged[0], labels=self._body.candidate_labels, activation="softmax")
        if self._body.multi_label or len(judged) == 1:
            contradicts = -1 if entails == 0 else 0
            logits = [each.logits[entails] - each.logits[contradicts] for each in judged]
            found = replace(found, activation="sigmoid")
        return ranked_labels(replace(found, logits=logits))


def _judgement(result: Result) -> Classification:
    if result.classification is None:
        raise RequestError("candidate_labels: this model labels tokens.", field="candidate_labels")
    return result.classification


def _entailment(labels: Sequence[str]) -> int:
    """Where no labels are named, transformers takes the last."""
    for place, label in enumerate(labels):
        if label.lower().startswith("entail"):
            return place
    if len(labels) > 1 and labels[-1].startswith("LABEL_"):
        return -1
    raise RequestError(
        f"candidate_labels: that needs a model of entailment, and this one gives {listed(labels)}.",
        field="candidate_labels",
    )
