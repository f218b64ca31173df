"""Choose the next token of a batch of rows, as transformers' processors would for each alone."""

from array import array
from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
import transformers as hf
from torch import Tensor

from serve_app.engine.cache.tables import upload
from serve_app.engine.kernels.contract import Draw, Kernels
from serve_app.engine.streams import download
from serve_app.messages import Options

GREEDY_BELOW = 1e-5
"""Lower temperatures would overflow, and choose the likeliest token anyway."""

_LOWEST_LOGPROB = -9999.0  # JSON has no -inf

Scored = tuple[float, list[tuple[int, float]]]
"""A token's log probability, and the likeliest tokens with theirs."""


class Constraint(Protocol):
    def allowed_tokens(self) -> bytes:
        """A byte for each token of the vocabulary, which is 0 if it may not come next."""

    def accept(self, token_id: int) -> None: ...

    def forced_tokens(self) -> list[int]:
        """The usual spelling of whatever text must come next."""


class Choice(NamedTuple):
    token: int
    """-1 if no token has a finite score."""
    random_state: Tensor | None
    logprob: float | None = None
    likeliest: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True)
class Choices:
    """Those of several rows, which the device may still be making."""

    tokens: Tensor
    """On the device, with 0 in place of -1."""
    read: Callable[[], list[Choice]]


class Sampler:
    """What a row's next choice depends on. Only `accept` changes it."""

    def __init__(
        self,
        options: Options,
        history: Sequence[int],
        vocabulary_size: int,
        eos_ids: Collection[int] = (),
        rules: Sequence[hf.LogitsProcessor] = (),
        constraint: Constraint | None = None,
    ) -> None:
        """`history` is what the decoder has seen. `rules` come from the generation config."""
        self.options = options
        self.constraint = constraint
        self.history = array("q", history)
        self._generated = 0
        self._size = vocabulary_size
        self._greedy = Draw(vocabulary_size)
        self._eos_ids = sorted(eos_ids)
        self._random_state: Tensor | None = None
        self.rules = list(rules)
        """Its copies share them."""
        if options.no_repeat_ngram_size:
            self.rules.insert(0, hf.NoRepeatNGramLogitsProcessor(options.no_repeat_ngram_size))

        self.repetition_penalty = options.repetition_penalty or 1
        self.has_penalties = bool(
            self.repetition_penalty != 1 or options.frequency_penalty or options.presence_penalty
        )
        distinct = dict.fromkeys(history if self.has_penalties else ())
        self.seen = array("q", distinct)
        """Each token of the history, once."""
        self.deductions = array("f", [0] * len(distinct))
        """For each of those, what the frequency and presence penalties take off."""
        self._places = {token: place for place, token in enumerate(distinct)}
        self._in_answer: set[int] = set()

        # typical_p has to sort, so such rows go through transformers' own filters.
        self._filters = (
            sampling_filters(options) if options.do_sample and (options.typical_p or 1) < 1 else []
        )
        self.top_k = 0 if self._filters or not options.do_sample else max(options.top_k or 0, 0)
        self.has_masks = bool(self.rules or constraint or options.min_new_tokens or self._filters)
        self.changes_scores = bool(
            options.logit_bias or self.has_penalties or self.has_masks or self.top_k
        )

    def accept(self, choice: Choice) -> None:
        token = choice.token
        options = self.options
        if self.constraint:
            self.constraint.accept(token)
        self.history.append(token)
        self._generated += 1
        self._random_state = choice.random_state
        if not self.has_penalties:
            return
        if token not in self._places:
            self._places[token] = len(self.seen)
            self.seen.append(token)
            self.deductions.append(0)
        presence = 0 if token in self._in_answer else options.presence_penalty or 0
        self.deductions[self._places[token]] += presence + (options.frequency_penalty or 0)
        self._in_answer.add(token)

    def after(self, token: int) -> "Sampler":
        """A copy that has accepted `token`. A constraint cannot be copied, so it must have none."""
        later = copy(self)
        later.history = self.history[:]
        if self.has_penalties:
            for name in ("seen", "deductions", "_places", "_in_answer"):
                setattr(later, name, copy(getattr(self, name)))
        later.accept(Choice(token, random_state=None))
        return later

    def can_look_ahead(self, kernels: Kernels) -> bool:
        return not self.has_masks and (kernels.has_stateless_noise or not self.options.do_sample)

    def apply_rules(self, scores: Tensor, beams: Sequence["Sampler"]) -> None:
        """Rule tokens out in place. `scores` has a line for each of its row's `beams`."""
        is_too_short = self._generated < (self.options.min_new_tokens or 0)
        if is_too_short and self._eos_ids and not self.constraint:
            scores.index_fill_(1, upload(array("q", self._eos_ids), scores.device), -torch.inf)
        if self.rules:  # last, so that a forced token wins
            lines = scores[:, : self._size]
            tokens = array("q", b"".join(beam.history.tobytes() for beam in beams))
            histories = upload(tokens, scores.device).view(len(beams), -1)
            for rule in self.rules:
                lines = rule(histories, lines)
            scores[:, : self._size] = lines

    def apply_filters(self, scores: Tensor, row: int) -> None:
        for warper in self._filters:
            scores[row, : self._size] = warper(None, scores[row, None, : self._size])[0]

    def draw(self) -> Draw:
        options = self.options
        if not options.do_sample:
            return self._greedy
        settings = (options.temperature or 1, options.top_p or 1, options.min_p or 0)
        temperature, top_p, min_p = (1, 1, 0) if self._filters else settings
        random = (options.seed or 0, self._generated, self._random_state)
        return Draw(self._size, temperature, top_p, min_p, *random)


def processed(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """After each sampler's biases, penalties and masks. It is a copy, unless none has any."""
    if not any(sampler.changes_scores for sampler in samplers):
        return logits
    scores = logits.clone(memory_format=torch.contiguous_format)
    _add_biases(scores, samplers)
    _penalize(scores, samplers)
    end = 0
    for _, run in groupby(samplers, key=lambda sampler: id(sampler.rules)):
        beams = list(run)
        end += len(beams)
        if beams[0].has_masks:
            beams[0].apply_rules(scores[end - len(beams) : end], beams)
    _constrain(scores, samplers)
    for row, sampler in enumerate(samplers):
        sampler.apply_filters(scores, row)
    _keep_top_k(scores, samplers)
    return scores


def choose(samplers: Sequence[Sampler], logits: Tensor, kernels: Kernels) -> Choices:
    """One for each row of the float32 `logits`. It changes neither them nor the samplers."""
    scores = processed(samplers, logits)
    drawn = kernels.sample(scores, [sampler.draw() for sampler in samplers])
    read_tokens = download(drawn.tokens)
    tokens = drawn.tokens.clamp(min=0)

    counts = {row: n for row, s in enumerate(samplers) if (n := s.options.top_logprobs) is not None}
    read_logprobs: Callable[[], list[Scored]] = list
    if counts:
        chosen = lines_of(tokens, counts)
        lines = lines_of(logits, counts)
        if any(samplers[row].options.logprobs_mode == "processed" for row in counts):
            draws = [samplers[row].draw() for row in counts]
            lines = _as_drawn_from(lines_of(scores, counts), draws, chosen)
        read_logprobs = log_probabilities(lines, chosen, max(counts.values()))

    def read() -> list[Choice]:
        [ids] = read_tokens()
        choices = list(map(Choice, ids, drawn.random_states))
        for row, (logprob, likeliest) in zip(counts, read_logprobs(), strict=True):
            choices[row] = choices[row]._replace(
                logprob=logprob, likeliest=likeliest[: counts[row]]
            )
        return choices

    return Choices(tokens, read)


def _as_drawn_from(scores: Tensor, draws: Sequence[Draw], chosen: Tensor) -> Tensor:
    """After the temperature and the filters that `Kernels.sample` applies for itself."""
    settings = array("f", [v for d in draws for v in (d.temperature or 1, d.top_p, d.min_p)])
    temperature, top_p, min_p = upload(settings, scores.device).view(-1, 3).split(1, dim=1)
    scaled: Tensor = scores / temperature
    if all(draw.top_p == 1 and not draw.min_p for draw in draws):
        return scaled
    shares, order = scaled.softmax(-1).sort(descending=True)
    is_past_the_nucleus = (shares.cumsum(-1) - shares >= top_p) & (top_p < 1)
    is_out = is_past_the_nucleus | (shares < min_p * shares[:, :1])
    is_out = torch.zeros_like(is_out).scatter_(1, order, is_out)
    # At the nucleus's edge, the kernel's sums may round the other way.
    is_out.scatter_(1, chosen[:, None], False)
    return scaled.masked_fill_(is_out, -torch.inf)


def log_probabilities(logits: Tensor, tokens: Tensor, top: int) -> Callable[[], list[Scored]]:
    """For each line and its token. Only the result waits for the device."""
    logprobs = logits.log_softmax(-1).clamp_(min=_LOWEST_LOGPROB)
    values, ids = logprobs.topk(min(top, logits.shape[1]))
    downloaded = download(logprobs.gather(1, tokens[:, None])[:, 0], ids, values)

    def read() -> list[Scored]:
        lines = zip(*downloaded(), strict=True)
        return [(chosen, list(zip(*best, strict=True))) for chosen, *best in lines]

    return read


def lines_of(scores: Tensor, rows: Collection[int]) -> Tensor:
    """`rows` are in ascending order."""
    if len(rows) == len(scores):
        return scores
    if not rows:
        return scores[:0]
    return scores[upload(array("q", rows), scores.device)]


def _add_biases(scores: Tensor, samplers: Sequence[Sampler]) -> None:
    places = array("q")
    amounts = array("f")
    for row, sampler in enumerate(samplers):
        for token, amount in (sampler.options.logit_bias or {}).items():
            places.append(row * scores.shape[1] + token)
            amounts.append(amount)
    if places:
        scores.view(-1).index_add_(0, upload(places, scores.device), upload(amounts, scores.device))


def _constrain(scores: Tensor, samplers: Sequence[Sampler]) -> None:
    """Every grammar's mask reaches the device in one copy."""
    width = scores.shape[1]
    rows = array("q")
    allowed = array("B")
    for row, sampler in enumerate(samplers):
        if sampler.constraint:
            rows.append(row)
            allowed.frombytes(sampler.constraint.allowed_tokens()[:width].ljust(width, b"\0"))
    if rows:
        places = upload(rows, scores.device)
        forbidden = upload(allowed, scores.device).view(-1, width) == 0
        scores[places] = scores[places].masked_fill_(forbidden, -torch.inf)


def _penalize(scores: Tensor, samplers: Sequence[Sampler]) -> None:
    """Every row's repetition, frequency and presence penalties, in one gather and one scatter."""
    rows = array("q")
    ids = array("q")
    factors = array("f")
    deductions = array("f")
    for row, sampler in enumerate(samplers):
        rows += array("q", [row]) * len(sampler.seen)
        factors += array("f", [sampler.repetition_penalty]) * len(sampler.seen)
        ids += sampler.seen
        deductions += sampler.deductions
    if not ids:
        return
    row_of, id_of = upload(rows + ids, scores.device).view(2, -1)
    amounts = upload(factors + deductions, scores.device)
    factor, deduction = amounts.view(2, -1)
    before = scores[row_of, id_of]
    scores[row_of, id_of] = torch.where(before < 0, before * factor, before / factor) - deduction


def _keep_top_k(scores: Tensor, samplers: Sequence[Sampler]) -> None:
    """Ties with the k-th score are kept, as in transformers."""
    counts = [sampler.top_k if sampler.top_k < scores.shape[1] else 0 for sampler in samplers]
    if any(counts):
        places = upload(array("q", counts), scores.device)[:, None] - 1
        floors = scores.topk(max(counts)).values.gather(1, places.clamp(min=0))
        scores.masked_fill_(scores < floors.masked_fill_(places < 0, -torch.inf), -torch.inf)


def sampling_filters(options: Options, least_kept: int = 1) -> list[hf.LogitsProcessor]:
    keep = {"min_tokens_to_keep": least_kept}
    filters = [hf.TemperatureLogitsWarper(float(options.temperature or 1))]
    if (options.top_k or 0) > 0:
        filters.append(hf.TopKLogitsWarper(options.top_k, **keep))
    if (options.top_p or 1) < 1:
        filters.append(hf.TopPLogitsWarper(options.top_p, **keep))
    if options.min_p:
        filters.append(hf.MinPLogitsWarper(options.min_p, **keep))
    if (options.typical_p or 1) < 1:
        filters.append(hf.TypicalLogitsWarper(options.typical_p, **keep))
    return filters
