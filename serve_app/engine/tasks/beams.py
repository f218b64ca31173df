"""Beam search, as transformers does it. The row's events come all at once, at its end."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from serve_app.adapters.heads.kinds import Reads
from serve_app.engine.cache.tables import upload
from serve_app.engine.faults import NOT_FINITE, raise_if_fatal
from serve_app.engine.kernels.contract import Kernels
from serve_app.engine.streams import download
from serve_app.engine.tasks.generate import Generate
from serve_app.engine.tasks.row import Branch, Row, Task, Turn
from serve_app.engine.tasks.sampling import (
    Choice,
    Sampler,
    log_probabilities,
    processed,
    sampling_filters,
)
from serve_app.errors import Fault, RequestError
from serve_app.events import Event, Update
from serve_app.messages import Options

_NO_BEAM = -1e9  # transformers' total for a beam that does not exist yet


@dataclass(frozen=True)
class Beam:
    sampler: Sampler
    choices: tuple[Choice, ...] = ()
    total: float = 0
    """The sum of its tokens' scores."""

    @property
    def tokens(self) -> list[int]:
        return [choice.token for choice in self.choices]


class Candidate(NamedTuple):
    total: float
    parent: int
    token: int


class BeamSearch(Task):
    def __init__(self, options: Options, make_answer: Callable[[], Generate]) -> None:
        """`make_answer` gives the task that a single greedy answer would have."""
        self.options = options
        self.beam_count = options.num_beams or 1
        self._make_answer = make_answer
        self._first = make_answer()
        self.eos_ids = self._first.eos_ids
        self.root = Beam(self._first.sampler)
        self.live = [self.root]
        self._finished: list[tuple[float, Beam]] = []  # the best first, each with its score
        self.arrived: dict[int, tuple[Tensor, int]] = {}
        self._branches: list[Branch] = []
        # Enough that the beams can go on, even if each has every EOS among its best tokens.
        self.per_beam = max(2, 1 + len(self.eos_ids))
        self._random = torch.Generator().manual_seed(options.seed or 0)

    @property
    def reads(self) -> Reads:
        return Reads.LAST_LOGITS

    @property
    def tokens_left(self) -> int:
        return (self.options.max_new_tokens or 1) - len(self.live[0].choices)

    def earlier_outputs(self, row: Row) -> int:
        return self._first.earlier_outputs(row)

    def read_earlier(self, outputs: Tensor) -> None:
        self._first.read_earlier(outputs)

    def take_branches(self) -> list[Branch]:
        branches = self._branches
        self._branches = []
        return branches

    @classmethod
    def advance(cls, turns: "Sequence[Turn[BeamSearch]]", kernels: Kernels) -> list[Event]:
        """A row moves on once all its beams have their logits, which may take several steps."""
        for turn in turns:
            turn.task.arrive(turn)
        rows = {turn.task: turn.row for turn in turns}
        due = {task: row for task, row in rows.items() if len(task.arrived) == len(task.live)}
        return _step_together(due) if due else []

    def scores(self, beams: Sequence[Beam], logprobs: Tensor) -> Tensor:
        """Each beam's scores for its next token."""
        return self.normalized(processed([beam.sampler for beam in beams], logprobs))

    def extended(self, parent: Beam, token: int, logprobs: Tensor, total: float = 0) -> Beam:
        """`logprobs` are the parent's, as the model gave them."""
        choice = Choice(token, random_state=None)
        if self.options.top_logprobs is not None:
            chosen = upload(array("q", [token]), logprobs.device)
            [(logprob, likeliest)] = log_probabilities(
                logprobs[None], chosen, self.options.top_logprobs
            )()
            choice = choice._replace(logprob=logprob, likeliest=likeliest)
        return Beam(parent.sampler.after(token), (*parent.choices, choice), total)

    def ends(self, parent: Beam, token: int) -> bool:
        if token in self.eos_ids or len(parent.choices) + 1 == self.options.max_new_tokens:
            return True
        if not self.options.stop:
            return False
        vocabulary = self._first.vocabulary
        text = vocabulary.decode([*parent.tokens, token], keep=vocabulary.special_ids)
        return any(stop in text for stop in self.options.stop)

    def finish(self, row: Row, finished: Sequence[tuple[float, Beam]]) -> list[Event]:
        """The events of the best answers, one answer after another."""
        count = self.options.num_return_sequences or 1
        wanted = [*finished, *[finished[-1]] * count][:count]  # forced tokens may leave fewer
        events: list[Update] = []
        for place, (score, beam) in enumerate(wanted, 1):
            answer = replace(self._make_answer(), scores=self._first.scores)
            for choice in beam.choices:
                events.append(answer.append(row, choice))
                if events[-1].finish:
                    break
            last = events[-1]
            events[-1] = replace(
                last,
                finish=last.finish or "stop_sequence",
                score=score,
                has_next=place < len(wanted),
            )
        row.finished = True
        return list(events)

    def arrive(self, turn: "Turn[BeamSearch]") -> None:
        if turn.beam is None and self.live[0].choices:
            # The row was preempted, and has read its prompt again.
            self.arrived = {}
            self._branches = [Branch(0, beam.tokens) for beam in self.live]
        else:
            self.arrived[turn.beam or 0] = (turn.outputs, turn.lines.start)

    def normalized(self, scores: Tensor) -> Tensor:
        if self.is_sampled:
            for warper in sampling_filters(self.options, least_kept=self.per_beam):
                scores = warper(None, scores)
        return scores.log_softmax(-1) if self.options.renormalize_logits else scores

    @property
    def is_sampled(self) -> bool:
        return bool(self.options.do_sample)

    def drawn(self, totals: Tensor) -> list[Candidate]:
        """In place of the best candidates, where the beams are sampled."""
        unborn = (totals[:1] + _NO_BEAM).expand(self.beam_count - len(totals), -1)
        flat = torch.cat([totals, unborn]).flatten().cpu()
        count = min(self.per_beam * self.beam_count, len(flat))
        places = torch.multinomial(flat.softmax(-1), count, generator=self._random)
        pairs = zip(flat[places].tolist(), places.tolist(), strict=True)
        return [Candidate(total, *divmod(place, totals.shape[1])) for total, place in pairs]

    def step(self, row: Row, candidates: list[Candidate], logprobs: Tensor) -> list[Event]:
        count = self.beam_count
        possible = [each for each in candidates if each.total > _NO_BEAM / 2]  # and so no NaN
        best = sorted(possible, key=lambda each: -each.total)[: self.per_beam * count]
        length = len(self.live[0].choices) + 1
        live: list[Beam] = []
        branches = []
        for rank, (total, parent, token) in enumerate(best):
            ends = self.ends(self.live[parent], token)
            if ends and rank >= count:
                continue
            beam = self.extended(self.live[parent], token, logprobs[parent], total)
            if ends:
                self._finished.append((self._score(total, length), beam))
                continue
            live.append(beam)
            branches.append(Branch(parent, [token]))
            if len(live) == count:
                break
        self._finished = sorted(self._finished, key=lambda each: -each[0])[:count]
        if live and self._could_improve(live[0], length):
            self.live = live
            self._branches = branches
            self.arrived = {}
            return []
        if not self._finished:
            raise RequestError(f"No token can come next. {NOT_FINITE}", Fault.GENERATION)
        return self.finish(row, self._finished)

    def _could_improve(self, best: Beam, length: int) -> bool:
        options = self.options
        if len(self._finished) < self.beam_count:
            return True
        if options.early_stopping is True:
            return False
        if options.early_stopping == "never" and self._length_penalty > 0:
            length = options.max_new_tokens or length
        return self._score(best.total, length) > self._finished[-1][0]

    def _score(self, total: float, length: int) -> float:
        return total / math.pow(length, self._length_penalty)

    @property
    def _length_penalty(self) -> float:
        return 1 if self.options.length_penalty is None else self.options.length_penalty


def _step_together(rows: dict[BeamSearch, Row]) -> list[Event]:
    """If that raises, the rows step one by one to find the cause."""
    try:
        found = list(_candidates(list(rows)))
    except Exception as error:
        raise_if_fatal(error)
        if len(rows) == 1:
            return [row.fail(error) for row in rows.values()]
        return [event for task, row in rows.items() for event in _step_together({task: row})]
    events: list[Event] = []
    for (task, row), (candidates, logprobs) in zip(rows.items(), found, strict=True):
        try:
            events += task.step(row, candidates, logprobs)
        except Exception as error:
            raise_if_fatal(error)
            events.append(row.fail(error))
    return events


def _candidates(tasks: list[BeamSearch]) -> Iterator[tuple[list[Candidate], Tensor]]:
    """For each task, the best next tokens of each beam, and its beams' log probabilities."""
    beams = [beam for task in tasks for beam in task.live]
    logprobs = _lines([task.arrived[i] for task in tasks for i in range(len(task.live))])
    logprobs = logprobs.log_softmax(-1)
    scores = processed([beam.sampler for beam in beams], logprobs)
    totals = upload(array("f", [beam.total for beam in beams]), scores.device)[:, None]
    sizes = [len(task.live) for task in tasks]
    parts = scores.split(sizes)
    if any(task.is_sampled or task.options.renormalize_logits for task in tasks):
        parts = [task.normalized(part) for task, part in zip(tasks, parts, strict=True)]
        scores = torch.cat(parts)
    most = max(task.beam_count * task.per_beam for task in tasks)
    best, tokens = scores.topk(min(most, scores.shape[1]))
    all_totals, all_tokens = download(best + totals, tokens)()
    end = 0
    for task, part in zip(tasks, parts, strict=True):
        start = end
        end += len(part)
        if task.is_sampled:
            candidates = task.drawn(part + totals[start:end])
        else:
            candidates = [
                Candidate(total, line - start, token)
                for line in range(start, end)
                for total, token in zip(all_totals[line], all_tokens[line], strict=True)
            ]
        yield candidates, logprobs[start:end]


def _lines(places: list[tuple[Tensor, int]]) -> Tensor:
    """Most often they are all from one step. Steps may differ in their widest vocabulary."""
    first = places[0][0]
    if all(logits is first for logits, _ in places):
        return first.index_select(0, upload(array("q", [line for _, line in places]), first.device))
    lines = [logits[line] for logits, line in places]
    return torch.nn.utils.rnn.pad_sequence(lines, batch_first=True, padding_value=-math.inf)
