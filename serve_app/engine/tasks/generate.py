"""The task of generating: from logits to a row's new tokens, its text and its events."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import Tensor

from serve_app.adapters.heads.kinds import Reads
from serve_app.engine.faults import raise_if_fatal
from serve_app.engine.kernels.contract import Kernels
from serve_app.engine.tasks.detokenize import Detokenizer, SpaceCleaner, StopScanner, Vocabulary
from serve_app.engine.tasks.row import LateTokens, Row, Task, Turn
from serve_app.engine.tasks.sampling import Choice, Sampler, choose, lines_of
from serve_app.engine.tasks.score import PromptScores
from serve_app.errors import Fault, RequestError
from serve_app.events import Event, FinishReason, Start, Update
from serve_app.messages import Options


class TurnParser(Protocol):
    """Takes a chat's reasoning and tool calls out of its text."""

    def parse(self, update: Update) -> Update: ...


@dataclass(eq=False, kw_only=True)
class Generate(Task):
    options: Options
    sampler: Sampler
    scores: PromptScores
    eos_ids: frozenset[int]
    vocabulary: Vocabulary
    detokenizer: Detokenizer
    stops: StopScanner
    spaces: SpaceCleaner | None = None
    parser: TurnParser | None = None
    answer: list[int] = field(default_factory=list)
    can_run_late = True

    @property
    def reads(self) -> Reads:
        return Reads.LAST_LOGITS

    @property
    def tokens_left(self) -> int:
        return (self.options.max_new_tokens or 1) - len(self.answer)

    @property
    def is_sampled(self) -> bool:
        return bool(self.options.do_sample)

    def forced_tokens(self) -> list[int]:
        return self.sampler.constraint.forced_tokens() if self.sampler.constraint else []

    def earlier_outputs(self, row: Row) -> int:
        return len(self.scores.unscored)

    def read_earlier(self, outputs: Tensor) -> None:
        self.scores.add(outputs)

    @classmethod
    def advance(cls, turns: "Sequence[Turn[Generate]]", kernels: Kernels) -> list[Event]:
        """Give each row its next token, and one more for each token of its draft that was right.

        A draft never enters a choice: it only decides whether the next line of logits is valid. So
        a row gets the tokens that it would get without one.
        """
        events: list[Event] = []
        while turns:
            events += _choose_tokens(turns, kernels)
            turns = list(filter(_goes_on, turns))
        return events

    @classmethod
    def advance_late(cls, turns: "Sequence[Turn[Generate]]", kernels: Kernels) -> LateTokens | None:
        lines = lines_of(turns[0].outputs, [turn.lines.start for turn in turns])
        try:
            choices = choose([turn.task.sampler for turn in turns], lines, kernels)
        except Exception as error:
            raise_if_fatal(error)
            return None  # `advance` finds the row that is at fault

        def finish() -> list[Event]:
            events = []
            for turn, choice in zip(turns, choices.read(), strict=True):
                if not turn.row.finished:
                    events += _append(turn, [choice])
            return events

        return LateTokens(choices.tokens, finish)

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


def _goes_on(turn: Turn[Generate]) -> bool:
    """Whether its newest token was the draft's, so that the next line of logits is valid."""
    count = len(turn.new_tokens)
    if turn.row.finished or count > len(turn.draft):
        return False
    return turn.new_tokens[-1] == turn.draft[count - 1]


def _next_samplers(turn: Turn[Generate], kernels: Kernels) -> list[Sampler]:
    """For its next line, and for the later ones too if they can be chosen in the same call."""
    samplers = [turn.task.sampler]
    if turn.task.sampler.can_look_ahead(kernels):
        for token in turn.draft[len(turn.new_tokens) :]:
            samplers.append(samplers[-1].after(token))
    return samplers


def _choose_tokens(turns: Sequence[Turn[Generate]], kernels: Kernels) -> list[Event]:
    """One or more for each row. If that raises, the rows choose one by one to find the cause."""
    samplers: list[Sampler] = []
    lines: list[int] = []
    places = []
    for turn in turns:
        ahead = _next_samplers(turn, kernels)
        places.append(slice(len(samplers), len(samplers) + len(ahead)))
        samplers += ahead
        lines += turn.lines[len(turn.new_tokens) :][: len(ahead)]
    events: list[Event] = []
    try:
        choices = choose(samplers, lines_of(turns[0].outputs, lines), kernels).read()
    except Exception as error:
        raise_if_fatal(error)
        if len(turns) == 1:
            return [turns[0].row.fail(error)]
        for turn in turns:
            events += _choose_tokens([turn], kernels)
        return events
    for turn, place in zip(turns, places, strict=True):
        events += _append(turn, choices[place])
    return events


def _append(turn: Turn[Generate], choices: Sequence[Choice]) -> list[Event]:
    """Add the choices to the row, up to the first that is not the draft's."""
    events: list[Event] = []
    for choice in choices:
        try:
            events.append(turn.task.append(turn.row, choice))
        except Exception as error:
            return [*events, turn.row.fail(error)]
        turn.new_tokens.append(choice.token)
        if not _goes_on(turn):
            break
    return events
