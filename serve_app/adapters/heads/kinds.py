"""The heads. An adapter without one generates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from serve_app.messages import Activation, Task

Stage = Callable[[Tensor], Tensor]


class Reads(Enum):
    """What a head is given, as [tokens, width]."""

    LAST_STATE = auto()
    ALL_STATES = auto()
    LAST_LOGITS = auto()
    ALIGNMENTS = auto()
    """For each token, the weights of some heads of cross-attention."""


@dataclass(frozen=True, kw_only=True)
class InputRules:
    """How sentence-transformers turns this model's texts into tokens."""

    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    cuts: bool = False
    """Whether a text that is too long is cut, and not refused."""
    max_length: int | None = None
    """Unset, it is the tokenizer's."""
    lengths: Mapping[str, int | None] = field(default_factory=dict)
    """In its place, for a `query` or a `document`."""
    lower_case: bool = False
    as_chat: bool = False
    template_arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Classifier:
    """Gives a logit for each label. With one label, it is a reranker or a reward model."""

    compute: Stage
    reads: Reads
    labels: tuple[str, ...]
    activation: Activation
    task: Task = "classify"
    """With `tag`, each token has logits of its own."""
    pad_id: int | None = None
    """transformers classifies a decoder's row at the last token that is not this one."""
    rules: InputRules | None = None
    takes_token_types: bool = True
    nbytes: int = 0

    def __call__(self, states: Tensor) -> Tensor:
        return self.compute(states.float())


POOLINGS: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, places: places @ states / places.sum(),
    "lasttoken": lambda states, _: states[-1],
}
"""Each takes the tokens' states, and their places counted from 1."""


@dataclass(frozen=True, kw_only=True)
class Embedder:
    poolings: Sequence[str]
    """Their vectors are joined end to end."""
    pools_the_prompt: bool = True
    stages: Sequence[Stage] = ()
    normalizes: bool = False
    """Whether its last stage does."""
    dimensions: int | None = None
    similarity: str = "cosine"
    rules: InputRules | None = None
    nbytes: int = 0
    task: Task = "embed"

    @property
    def reads(self) -> Reads:
        return Reads.LAST_STATE if set(self.poolings) == {"lasttoken"} else Reads.ALL_STATES

    def __call__(self, states: Tensor, prompt_tokens: int) -> Tensor:
        places = torch.arange(1.0, len(states) + 1, device=states.device)
        first = 0 if self.pools_the_prompt else min(prompt_tokens, len(states) - 1)
        kept = states[first:].float()
        vector = torch.cat([POOLINGS[name](kept, places[first:]) for name in self.poolings])
        for stage in self.stages:
            vector = stage(vector)
        return vector


Head = Classifier | Embedder


def token_scorer(true_id: int, false_id: int | None, rules: InputRules) -> Classifier:
    """For a reranker that is asked a question, and answers yes or no."""

    def compute(logits: Tensor) -> Tensor:
        return logits[:, true_id] - (0 if false_id is None else logits[:, false_id])

    return Classifier(
        compute=compute,
        reads=Reads.LAST_LOGITS,
        labels=("LABEL_0",),
        activation="sigmoid",
        task="rerank",
        rules=rules,
    )
