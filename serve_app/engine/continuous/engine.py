"""The continuous engine: rows of any adapters join and leave one running batch at every step."""

import torch

from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.continuous.scheduler import Scheduler
from serve_app.engine.continuous.sequence import Chunk, Sequence
from serve_app.engine.continuous.speculation import Speculation
from serve_app.engine.interface import BatchStats, Stats
from serve_app.engine.memory_plan import MemoryPlan
from serve_app.engine.model.runner import Runner
from serve_app.engine.tasks.generate import cancel, fail, finish, is_out_of_memory, raise_if_fatal
from serve_app.engine.tasks.row import Row
from serve_app.engine.tasks.score import score
from serve_app.messages import Event


class ContinuousEngine:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, speculation: Speculation, plan: MemoryPlan
    ) -> None:
        self.memory_plan = plan
        self.model = runner.model
        self.runner = runner
        self.scheduler = scheduler
        self._speculation = speculation
        self._rows: dict[Sequence, Row] = {}

    def add(self, row: Row) -> None:
        sequence = Sequence(row.adapter, row.prompt, row.group, len(row.unscored))
        self._rows[sequence] = row
        self.scheduler.waiting.append(sequence)

    @torch.inference_mode()
    def step(self) -> list[Event]:
        events: list[Event] = [cancel(row) for row in self._rows.values() if row.cancelled]
        self._drop_finished()
        self._speculation.propose(self._rows)
        if work := self.scheduler.schedule():
            events += self._run(work)
        self._drop_finished()
        return events

    def stats(self) -> Stats:
        scheduler, pool = self.scheduler, self.scheduler.pool
        batch = BatchStats(
            kv_tokens_used=(pool.size - pool.available) * BLOCK_SIZE,
            kv_tokens_total=pool.size * BLOCK_SIZE,
            prefix_tokens_reused=scheduler.reused_tokens,
            adapter_bytes_used=self.runner.adapters.used_bytes,
            draft_tokens=self._speculation.drafted,
            draft_tokens_accepted=self._speculation.accepted,
        )
        return Stats(len(scheduler.running), len(scheduler.waiting), batch)

    def _run(self, work: dict[Sequence, Chunk]) -> list[Event]:
        """A pass changes no row, so one that raises can be run again in halves.

        That needs less memory, and it finds the row that is at fault.
        """
        (first, chunk), *others = work.items()
        try:
            logits = self.runner.run(list(work.values()))
        except Exception as error:
            raise_if_fatal(error)
            is_short_of_memory = is_out_of_memory(error)
            if not others and not (is_short_of_memory and len(chunk.tokens) > 1):
                return [fail(self._rows[first], error)]
        else:
            return self._finish(work, logits)
        if is_short_of_memory:
            self.runner.adapters.drop_all_but([each.adapter for each in work.values()])
        if not others:
            first.draft = []
            return self._run({first: first.next_chunk(len(chunk.tokens) // 2)})
        items, middle = list(work.items()), len(work) // 2
        return self._run(dict(items[:middle])) + self._run(dict(items[middle:]))

    def _finish(self, work: dict[Sequence, Chunk], logits: torch.Tensor) -> list[Event]:
        events: list[Event] = []
        if any(chunk.scores for chunk in work.values()):
            events, logits = self._score(work, logits)
        due = [s for s, c in work.items() if c.outputs > c.scores and not self._rows[s].finished]
        rows, drafts = [self._rows[each] for each in due], [each.draft for each in due]
        answered = {sequence: len(self._rows[sequence].answer) for sequence in work}
        events += finish(rows, drafts, logits, self.model.kernels)
        for sequence, chunk in work.items():
            row = self._rows[sequence]
            new_tokens = row.answer[answered[sequence] :]
            self._speculation.record(row, sequence.draft, new_tokens)
            self.scheduler.commit(sequence, chunk, new_tokens)
        return events

    def _score(
        self, work: dict[Sequence, Chunk], logits: torch.Tensor
    ) -> tuple[list[Event], torch.Tensor]:
        """Returns the failures, and the logits that are left to choose tokens from."""
        failures: list[Event] = []
        left, parts = [logits[:0]], logits.split([chunk.outputs for chunk in work.values()])
        for (sequence, chunk), own in zip(work.items(), parts, strict=True):
            try:
                if chunk.scores:
                    score(self._rows[sequence], own[: chunk.scores])
                left.append(own[chunk.scores :])
            except Exception as error:
                raise_if_fatal(error)
                failures.append(fail(self._rows[sequence], error))
        return failures, torch.cat(left)

    def _drop_finished(self) -> None:
        for sequence in [sequence for sequence, row in self._rows.items() if row.finished]:
            self._speculation.forget(self._rows.pop(sequence))
            self.scheduler.remove(sequence)
