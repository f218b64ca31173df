"""Choose one row's next token, with transformers' processors in transformers' order."""

from collections.abc import Collection, Sequence
from typing import Protocol

import torch
import transformers as hf
from torch import Tensor

from serve_app.messages import Options

GREEDY_BELOW = 1e-5
"""Lower temperatures would overflow, and choose the likeliest token anyway."""


class Constraint(Protocol):
    def mask(self, scores: Tensor) -> Tensor:
        """`scores`, with -inf for every token that may not come next."""

    def accept(self, token_id: int) -> None: ...


class Sampler:
    """Holds a row's own random state, so that its neighbours cannot change its text."""

    def __init__(
        self,
        options: Options,
        eos_ids: Collection[int],
        rules: Sequence[hf.LogitsProcessor] = (),
        constraint: Constraint | None = None,
    ) -> None:
        """`rules` are processors that the model's generation config asks for."""
        self.constraint = constraint
        self._options = options
        self._eos_ids = sorted(eos_ids)
        self._generator: torch.Generator | None = None
        self._processors = list(rules)
        if options.repetition_penalty not in (None, 1):
            penalty = float(options.repetition_penalty or 1)
            self._processors.insert(0, hf.RepetitionPenaltyLogitsProcessor(penalty))
        if options.no_repeat_ngram_size:
            self._processors.append(hf.NoRepeatNGramLogitsProcessor(options.no_repeat_ngram_size))
        self._filters = _filters(options)
        self.takes_the_largest_logit = not (
            options.do_sample
            or self._processors
            or constraint
            or options.logit_bias
            or options.min_new_tokens
            or options.frequency_penalty
            or options.presence_penalty
        )

    def choose(self, logits: Tensor, history: list[int], generated: int) -> tuple[Tensor, Tensor]:
        """The token and its score, still on the device. The last `generated` ids are the answer."""
        scores = self.scores(logits, history, generated)
        if not self._options.do_sample:
            score, token = scores.max(-1)
            return token, score
        if self._generator is None:
            self._generator = torch.Generator(scores.device).manual_seed(self._options.seed or 0)
        # The draw that torch.multinomial makes, less its checks, which wait for the device.
        noise = torch.empty_like(scores).exponential_(generator=self._generator)
        score, token = (scores.softmax(-1) / noise).max(-1)
        return token, score

    def scores(self, logits: Tensor, history: list[int], generated: int) -> Tensor:
        """[vocabulary] logits, after every penalty, mask and filter."""
        options, device = self._options, logits.device
        scores = logits[None].clone()
        if options.logit_bias:
            ids = torch.tensor(list(options.logit_bias), device=device)
            scores[0, ids] += torch.tensor(list(options.logit_bias.values()), device=device)
        if self._processors:
            ids = torch.tensor([history], device=device)
            for processor in self._processors:
                scores = processor(ids, scores)
        if generated and (options.frequency_penalty or options.presence_penalty):
            ids = torch.tensor([history[-generated:]], device=device)
            counts = torch.zeros_like(scores).scatter_add_(1, ids, scores.new_ones(ids.shape))
            scores -= counts * (options.frequency_penalty or 0)
            scores -= counts.sign() * (options.presence_penalty or 0)
        if self.constraint:
            scores = self.constraint.mask(scores)
        elif generated < (options.min_new_tokens or 0):
            scores[0, self._eos_ids] = -torch.inf
        return (self._warp(scores) if options.do_sample else scores)[0]

    def _warp(self, scores: Tensor) -> Tensor:
        scores = scores / (self._options.temperature or 1)
        top_k, width = self._options.top_k or 0, scores.shape[-1]
        if not 0 < top_k < width:
            return self._filter(scores)
        # The later filters sort, so they see only the candidates. Twice top_k leaves room for
        # the ties with the k-th score, which transformers keeps.
        best, ids = scores.topk(min(2 * top_k + 32, width))
        best = best.masked_fill(best < best[:, top_k - 1 : top_k], -torch.inf)
        return torch.full_like(scores, -torch.inf).scatter_(1, ids, self._filter(best))

    def _filter(self, scores: Tensor) -> Tensor:
        for warper in self._filters:
            scores = warper(None, scores)
        return scores


def _filters(options: Options) -> list[hf.LogitsProcessor]:
    filters: list[hf.LogitsProcessor] = []
    if options.top_p is not None and options.top_p < 1:
        filters.append(hf.TopPLogitsWarper(options.top_p))
    if options.min_p:
        filters.append(hf.MinPLogitsWarper(options.min_p))
    if options.typical_p is not None and options.typical_p < 1:
        filters.append(hf.TypicalLogitsWarper(options.typical_p))
    return filters
