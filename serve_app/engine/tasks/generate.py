"""The task of generating: from logits to a row's new tokens, its text and its events."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Protocol

from torch import Tensor

from serve_app.adapters.heads.kinds import Reads
from serve_app.engine.faults import raise_if_fatal
from serve_app.engine.kernels.contract import Kernels
from serve_app.engine.tasks.detokenize import Detokenizer, SpaceCleaner, StopScanner, Vocabulary
from serve_app.engine.tasks.row import Row
from serve_app.engine.tasks.sampling import Choice, Sampler, choose, lines_of
from serve_app.engine.tasks.score import PromptScores
from serve_app.errors import Fault, RequestError
from serve_app.messages import Event, FinishReason, Options, Start, Update


class TurnParser(Protocol):
    """Takes a chat's reasoning and tool calls out of its text."""

    def parse(self, update: Update) -> Update: ...


@dataclass(eq=False, kw_only=True)
class Generate:
    options: Options
    sampler: Sampler
    scores: PromptScores
    eos_ids: frozenset[int]
    vocabulary: Vocabulary
    detokenizer: Detokenizer
    stops: StopScanner
    spaces: SpaceCleaner | None = None
    parser: TurnParser | None = None
    decoder_start: int | None = None
    """The first token of an encoder-decoder's answer."""
    answer: list[int] = field(default_factory=list)
    reads = Reads.LAST_LOGITS

    @property
    def tokens_left(self) -> int:
        return (self.options.max_new_tokens or 1) - len(self.answer)

    def append(self, row: Row, choice: Choice) -> Update:
        if choice.token < 0 or math.isnan(choice.logprob or 0):
            raise RequestError(
                "No token can come next: the model's scores are not finite, or every token is "
                "ruled out. In float16, try bfloat16 or float32.",
                Fault.GENERATION,
            )
        self.sampler.accept(choice)
        self.answer.append(choice.token)
        token = self.vocabulary.token(choice.token, choice.logprob, choice.likeliest)
        if choice.token in self.eos_ids:
            token = replace(token, special=True)
        text, reason = self._text_of(choice.token)
        start = self._start(row) if len(self.answer) == 1 else None
        update = Update(row.id, token, text, start, reason, stop=self.stops.matched)
        if self.parser:
            update = self.parser.parse(update)
        row.finished = update.finish is not None
        return update

    def _text_of(self, token_id: int) -> tuple[str, FinishReason | None]:
        """What the token adds to the answer, and why it ends the answer if it does."""
        reason: FinishReason | None = None
        text = ""
        if token_id in self.eos_ids:
            reason = "eos_token"
        else:
            text = self.detokenizer.push(token_id)
            if not self.tokens_left:
                reason = "length"
        if reason:
            text += self.detokenizer.flush()
        if self.spaces:
            text = self.spaces.push(text, last=reason is not None)
        text = self.stops.push(text, last=reason is not None)
        if self.stops.matched:
            reason = "stop_sequence"
        return text, reason

    def _start(self, row: Row) -> Start:
        given = row.start.prompt_details[: self.options.score_from]
        return replace(row.start, prompt_details=[*given, *self.scores.tokens])


@dataclass(eq=False)
class Advance:
    """One generating row's part in a step."""

    row: Row
    task: Generate
    draft: Sequence[int] = ()
    new_tokens: list[int] = field(default_factory=list)
    """`finish` fills it."""

    @property
    def goes_on(self) -> bool:
        """Whether its newest token was the draft's, so that the next line of logits is valid."""
        count = len(self.new_tokens)
        if self.row.finished or count > len(self.draft):
            return False
        return self.new_tokens[-1] == self.draft[count - 1]

    def next_samplers(self, kernels: Kernels) -> list[Sampler]:
        """For its next line, and for the later ones too if they can be chosen in the same call."""
        samplers = [self.task.sampler]
        if self.task.sampler.can_look_ahead(kernels):
            for token in self.draft[len(self.new_tokens) :]:
                samplers.append(samplers[-1].after(token))
        return samplers


def finish(advances: Sequence[Advance], logits: Tensor, kernels: Kernels) -> list[Event]:
    """Give each row its next token, and one more for each token of its draft that was right.

    `logits` has 1 + len(draft) lines for each row. A draft never enters a choice: it only decides
    whether the next line is valid. So a row gets the tokens that it would get without one.
    """
    line_counts = (1 + len(advance.draft) for advance in advances)
    first_lines = dict(zip(advances, accumulate(line_counts, initial=0), strict=False))
    events: list[Event] = []
    active = list(advances)
    while active:
        events += _choose_tokens({each: first_lines[each] for each in active}, logits, kernels)
        active = [advance for advance in active if advance.goes_on]
    return events


def _choose_tokens(
    first_lines: dict[Advance, int], logits: Tensor, kernels: Kernels
) -> list[Event]:
    """One or more for each row. If that raises, the rows choose one by one to find the cause."""
    samplers: list[Sampler] = []
    lines = []
    places = {}
    for advance, first in first_lines.items():
        ahead = advance.next_samplers(kernels)
        places[advance] = slice(len(samplers), len(samplers) + len(ahead))
        samplers += ahead
        lines += [first + len(advance.new_tokens) + index for index in range(len(ahead))]
    events: list[Event] = []
    try:
        choices = choose(samplers, lines_of(logits, lines), kernels)
    except Exception as error:
        raise_if_fatal(error)
        if len(first_lines) == 1:
            return [advance.row.fail(error) for advance in first_lines]
        for advance, first in first_lines.items():
            events += _choose_tokens({advance: first}, logits, kernels)
        return events
    for advance, place in places.items():
        events += _append(advance, choices[place])
    return events


def _append(advance: Advance, choices: Sequence[Choice]) -> list[Event]:
    """Up to the first that is not the draft's."""
    events: list[Event] = []
    for choice in choices:
        try:
            events.append(advance.task.append(advance.row, choice))
        except Exception as error:
            return [*events, advance.row.fail(error)]
        advance.new_tokens.append(choice.token)
        if not advance.goes_on:
            break
    return events
