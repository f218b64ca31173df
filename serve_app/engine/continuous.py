"""The tuned path: rows join and leave one running batch at every step."""

import torch

from serve_app.engine.interface import fail_alone, raise_if_fatal
from serve_app.engine.row import Row, advance
from serve_app.engine.runner import Runner
from serve_app.engine.scheduler import Chunk, Scheduler, Seat
from serve_app.messages import Event


class ContinuousEngine:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.runner = runner
        self.scheduler = scheduler

    @property
    def running(self) -> int:
        return len(self.scheduler.running)

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting)

    def add(self, row: Row) -> None:
        self.scheduler.waiting.append(row)

    @torch.inference_mode()
    def step(self) -> list[Event]:
        rows = [*self.scheduler.waiting, *(seat.row for seat in self.scheduler.running)]
        events: list[Event] = [row.abandon() for row in rows if row.cancelled]
        if events:
            self.scheduler.drop_finished()
        if work := self.scheduler.schedule():
            events += self._run(work)
        self.scheduler.drop_finished()
        return events

    def _run(self, work: list[tuple[Seat, Chunk]]) -> list[Event]:
        """If the pass raises, its halves run apart: that saves memory, and finds a bad row."""
        try:
            logits = self.runner.run([chunk for _, chunk in work])
            rows = [seat.row for seat, chunk in work if chunk.wants_logits]
            events = advance(rows, logits) if rows else []
        except Exception as error:
            raise_if_fatal(error)
            if len(work) == 1:
                return [fail_alone(work[0][0].row, error)]
        else:
            for seat, chunk in work:
                self.scheduler.commit(seat, chunk)
            return events
        middle = len(work) // 2
        return self._run(work[:middle]) + self._run(work[middle:])
