"""The continuous engine: rows of any adapters join and leave one running batch at every step."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.adapters.adapter import Adapter, PeftAdapter, as_lowered
from serve_app.adapters.heads.kinds import Reads
from serve_app.adapters.peft.lowering import PREFIX_METHODS
from serve_app.base.lazy import packed_bytes, weight_bytes
from serve_app.base.limits import source_length
from serve_app.base.split.parameter import unsplit_bytes
from serve_app.engine.cache.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.cache.manager import CacheManager
from serve_app.engine.cache.storage import CacheSizes
from serve_app.engine.continuous.scheduler import Scheduler
from serve_app.engine.continuous.sequence import Sequence, Work, adapters_of
from serve_app.engine.continuous.speculation import Speculation
from serve_app.engine.faults import is_out_of_memory, raise_if_fatal
from serve_app.engine.interface import Admission, BatchStats, EngineLimits, Stats
from serve_app.engine.memory import least_free_bytes, stranded_bytes
from serve_app.engine.memory_plan import MemoryPlan, demand_of, plan_memory, refuse_unless_it_fits
from serve_app.engine.model.runner import Adapters, BatchedModel, Runner, RunnerLimits
from serve_app.engine.options import EngineOptions
from serve_app.engine.probe.checks import lower_and_check
from serve_app.engine.probe.graphs import drop_graphs_unless_they_match
from serve_app.engine.streams import wait_for_this_stream
from serve_app.engine.tasks.row import Row, Task, Turn, advance
from serve_app.engine.tasks.sampling import lines_of
from serve_app.errors import Fault, RequestError, UnsupportedError
from serve_app.events import Event
from serve_app.ranks.group import RankError

logger = logging.getLogger(__name__)


_Outputs = dict[Sequence, tuple[Tensor, range]]
"""For each row of a step, the hidden states or the logits, and its own lines of them."""
_Turns = dict[Sequence, Turn[Task]]
_OUTGROWN = (
    "This request needs more of the KV cache than the server has. Shorten the prompt, or lower "
    "`num_beams` or `max_new_tokens`."
)
_PLACEHOLDER = 0
_ENCODER_ROWS = 1024  # they need no cache, so in practice only their tokens limit a step


@dataclass(frozen=True)
class _LateStep:
    """One whose tokens have not been read. The next step is launched before they are."""

    work: Work
    """It keeps the adapters alive while the device reads them."""
    turns: _Turns
    finish: Callable[[], list[Event]]


class ContinuousEngine:
    name = "continuous"
    runner: Runner
    scheduler: Scheduler
    _speculation: Speculation

    def __init__(self, model: BatchedModel, options: EngineOptions, reason: str = "") -> None:
        self.model = model
        self.reason = reason
        self.limits = EngineLimits(options.context_length, options.max_rows)
        self._options = options
        self._rows: dict[Sequence, Row] = {}
        self._refused: list[Event] = []
        self._late: _LateStep | None = None

    def verify(self, adapter: PeftAdapter, base: PreTrainedModel) -> Admission:
        reference: Any = adapter.model
        if adapter.virtual_tokens and not self.model.has_decoder:
            raise UnsupportedError("its virtual tokens go in front of an encoder's own")
        is_a_prefix = reference.active_peft_config.peft_type in PREFIX_METHODS
        if is_a_prefix and not self.model.cache_specs.is_keys_and_values_alone:
            raise UnsupportedError("a trained prefix needs plain keys and values in every layer")
        return lower_and_check(adapter, base, self.model)

    def forget(self, adapter: Adapter) -> None:
        if self.limits.memory_plan:
            with suppress(RankError):  # the health check reports that
                self.runner.forget(adapter.digest)

    def start(self, expects_padded_rows: bool = False) -> None:
        options = self._options
        plan = self._plan(expects_padded_rows)
        has_decoder = self.model.has_decoder
        rows = plan.rows if has_decoder else _ENCODER_ROWS
        sizes = CacheSizes(
            blocks=blocks_for(plan.kv_tokens) if has_decoder else rows,  # which then hold nothing
            window_blocks=blocks_for(plan.window_tokens),
            state_slots=plan.state_slots,
        )
        runner_limits = RunnerLimits(
            cache=sizes,
            slots=rows,
            source_length=source_length(self.model.modules.model.config, options.context_length),
            context_length=options.context_length,
            adapters=options.max_adapters,
            adapter_bytes=plan.adapter_bytes,
        )
        self.runner = self.model.ranks.mirror(Runner, self.model, runner_limits)
        draft_tokens = self.model.free_tokens if options.speculation and has_decoder else 0
        device_type = self.model.kernels.device.type
        step_tokens = options.step_tokens_on(device_type)
        self.runner.warm_up(max(plan.rows, draft_tokens), step_tokens)
        if device_type == "cuda":
            self.model.ranks.call(drop_graphs_unless_they_match, self.runner, runner_limits)
        if self.runner.graphs.shapes:
            self.reason += ", and its decode steps are replayed from graphs"
        window = self.model.cache_specs.widest_window
        # A decoder's keys depend on all that its encoder has read, so rows would rarely share any.
        reuses_prefixes = options.prefix_cache and not self.model.encoder
        self.scheduler = Scheduler(
            CacheManager(sizes, reuses_prefixes, window, step_tokens),
            max_rows=rows,
            source_tokens=options.source_tokens_on(device_type),
            step_tokens=step_tokens,
            adapters_fit=self.runner.adapters.fit,
            pauses_bulk=device_type == "cpu",
        )
        self._speculation = Speculation(draft_tokens, share_answers=options.prefix_cache)
        longest = min(options.context_length, sizes.blocks * BLOCK_SIZE)
        self.limits = EngineLimits(longest, rows, plan)

    def add(self, row: Row) -> None:
        sequence = Sequence(
            as_lowered(row.adapter),
            row.opening if self.model.encoder else row.prompt,
            request_id=row.request_id,
            scored=row.task.earlier_outputs(row) if self.model.has_decoder else 0,
            sharing=row.sharing,
            long_after=self.model.cache_specs.long_after,
            spans=tuple(row.images.spans) if row.images else (),
            source=row.source if self.model.encoder else None,
        )
        sequence.key = row.key
        sequence.priority = row.priority
        sequence.aligns = row.task.reads is Reads.ALIGNMENTS
        sequence.add_beams(row.task.beam_count - 1)
        for span in sequence.spans:
            self.model.ranks.share(span)
        caches = self.scheduler.caches
        if sequence.overshoot and caches.window_demand([sequence]) > caches.window_capacity:
            message = "An image has more tokens than the KV cache has room for at once."
            self._refused.append(row.fail(RequestError(message, Fault.GENERATION)))
        self._rows |= dict.fromkeys(sequence.beams, row)
        self.scheduler.waiting.append(sequence)

    @torch.inference_mode()
    def step(self) -> list[Event]:
        events = self._refused
        self._refused = []
        rows = self._rows.values()
        events += [row.cancel() for row in rows if row.cancelled and not row.finished]
        if not self._reads_late():
            events += self._read_late_tokens()
        self._drop_finished()
        if self._late is None:
            self._speculation.propose(self._rows)
        work = self.scheduler.schedule()
        copies = self.scheduler.caches.take_copies()
        if any(copies):
            self.runner.copy_blocks(copies)
        events += self._run(work) if work else self._read_late_tokens()
        while self.scheduler.outgrown:
            events += self._fail(self.scheduler.outgrown.pop(), RequestError(_OUTGROWN))
        self._drop_finished()
        return events

    @property
    def has_rows(self) -> bool:
        return bool(self._rows)

    def stats(self) -> Stats:
        scheduler = self.scheduler
        pool = scheduler.caches.fullest_pool
        batch = BatchStats(
            kv_tokens_used=(pool.size - pool.available) * BLOCK_SIZE,
            kv_tokens_total=pool.size * BLOCK_SIZE,
            prefix_tokens_reused=scheduler.reused_tokens,
            adapter_bytes_used=self.runner.adapters.used_bytes,
            draft_tokens=self._speculation.drafted,
            draft_tokens_accepted=self._speculation.accepted,
        )
        waiting = sum(len(lead.beams) for lead in list(scheduler.waiting))
        return Stats(len(self._rows) - waiting, waiting, batch if self.model.has_decoder else None)

    def _plan(self, expects_padded_rows: bool) -> MemoryPlan:
        base = self.model.modules.model
        device = self.model.kernels.device
        weights = weight_bytes(base)
        is_packed = packed_bytes(base) > 0
        demand = demand_of(
            base,
            device.type,
            weights,
            self.model.cache_specs,
            self._options,
            expects_padded_rows,
            is_packed,
        )
        ranks = self.model.ranks
        if ranks.size > 1:
            demand = replace(demand, unsplit_bytes=unsplit_bytes(base))
        total = weights + ranks.call(least_free_bytes, ranks, device, self._options.gpu_share)
        plan = plan_memory(total, device.type, demand)
        logger.info("Memory on %s, %s.", device, plan)
        if device.type == "cuda":
            logger.info("The allocator holds %d MB unused.", stranded_bytes(device) // 10**6)
        refuse_unless_it_fits(plan, demand)
        return plan

    def _run(self, work: Work) -> list[Event]:
        """A pass changes no row, so one that raises can be run again in halves.

        That needs less memory, and it finds the row that is at fault.
        """
        first, *others = work
        try:
            outputs = self._forward(work)
        except Exception as error:
            raise_if_fatal(error)
            is_short_of_memory = is_out_of_memory(error)
            is_divisible = (
                len(work[first].tokens) > max(1, first.overshoot) and not work[first].source
            )
            can_shrink = is_short_of_memory and is_divisible
            if not others and not can_shrink:
                return self._read_late_tokens() + self._fail(first, error)
        else:
            return self._read_late_tokens() + self._finish(work, outputs)
        events = self._read_late_tokens()
        if is_short_of_memory:
            self.runner.drop_adapters_but({chunk.adapter for chunk in work.values()})
        if not others:
            return events + self._run(self.scheduler.shorten(first, len(work[first].tokens) // 2))
        items = [(each, each.with_its_token(chunk)) for each, chunk in work.items()]
        middle = len(items) // 2
        return events + self._run(dict(items[:middle])) + self._run(dict(items[middle:]))

    def _fail(self, sequence: Sequence, error: Exception) -> list[Event]:
        row = self._rows[sequence]
        return [] if row.finished else [row.fail(error)]

    def _forward(self, work: Work) -> _Outputs:
        adapters = adapters_of(work)
        outputs: _Outputs = {}
        encoded = {sequence: chunk for sequence, chunk in work.items() if chunk.source}
        if encoded:
            outputs |= _shared_out(self.runner.encode(list(encoded.values()), adapters), encoded)
        for sequence, chunk in work.items():
            if chunk.aligns:
                outputs |= _shared_out(self.runner.align(chunk, adapters), {sequence: chunk})
        others = {sequence: chunk for sequence, chunk in work.items() if sequence not in outputs}
        return outputs | self._decode(others, adapters) if others else outputs

    def _decode(self, work: Work, adapters: Adapters) -> _Outputs:
        """Only the rows that need logits go through the language model's head."""
        hidden = self.runner.run(list(work.values()), adapters)
        outputs = _shared_out(hidden, work)
        for_the_head = {
            sequence: chunk
            for sequence, chunk in work.items()
            if self._rows[sequence].task.reads is Reads.LAST_LOGITS
        }
        lines = [line for sequence in for_the_head for line in outputs[sequence][1]]
        logits = self.runner.logits(lines_of(hidden, lines), list(for_the_head.values()), adapters)
        return outputs | _shared_out(logits, for_the_head)

    def _finish(self, work: Work, outputs: _Outputs) -> list[Event]:
        # A row may have ended at the token that was read after this step's launch.
        going_on = {each: chunk for each, chunk in work.items() if not self._rows[each].finished}
        events: list[Event] = []
        turns = {}
        for sequence, chunk in going_on.items():
            row = self._rows[sequence]
            values, lines = outputs[sequence]
            if chunk.scores:
                events += _read_earlier(row, values[lines.start : lines.start + chunk.scores])
            if row.finished or not chunk.reaches_last_token:
                continue
            row.began_at = sequence.began_at
            if sequence.reused and not row.start.cached_tokens:
                cached = max(0, sequence.reused - sequence.adapter.virtual_tokens)
                row.start = replace(row.start, cached_tokens=cached)
            beam = sequence.lead.beams.index(sequence) if sequence.lead.has_branched else None
            own_lines = lines[chunk.scores :]
            turns[sequence] = Turn(row, row.task, values, own_lines, sequence.draft, beam)
        late = self._advance_late(work, turns)
        at_once = [turn for sequence, turn in turns.items() if sequence not in late]
        events += advance(at_once, self.model.kernels)
        for turn in at_once:
            self._speculation.record(turn)
        for sequence, chunk in going_on.items():
            if sequence in late:
                self.scheduler.commit(sequence, chunk, [_PLACEHOLDER])
                if late[sequence].task.tokens_left == 1:  # so it needs no further step
                    self.scheduler.remove(sequence)
            else:
                new_tokens = turns[sequence].new_tokens if sequence in turns else []
                self.scheduler.commit(sequence, chunk, new_tokens)
        for sequence, turn in turns.items():
            self._follow_the_task(sequence.lead, turn)
        if not turns:
            wait_for_this_stream(self.model.kernels.device)  # otherwise, reading a token does
        return events

    def _follow_the_task(self, lead: Sequence, turn: Turn[Task]) -> None:
        if turn.row.finished:
            return
        if turn.row.task is not turn.task:
            self.scheduler.begin_again(lead, turn.row.opening)
        elif branches := turn.task.take_branches():
            self.scheduler.branch(lead, branches)

    def _reads_late(self) -> bool:
        """A draft needs the last token, and gains more than the overlap does."""
        return self.model.kernels.runs_late and not self._speculation.share_of(len(self._rows))

    def _advance_late(self, work: Work, turns: _Turns) -> _Turns:
        """Returns the turns whose tokens the device is now choosing."""
        adding = {sequence: turn for sequence, turn in turns.items() if turn.task.can_run_late}
        if not (adding and self._reads_late()):
            return {}
        [task_class] = {type(turn.task) for turn in adding.values()}
        late = task_class.advance_late(list(adding.values()), self.model.kernels)
        if late is None:
            return {}
        self.runner.take_late_tokens(late.tokens)
        for place, sequence in enumerate(adding):
            sequence.late_token = place
        self._late = _LateStep(work, adding, late.finish)
        return adding

    def _read_late_tokens(self) -> list[Event]:
        if self._late is None:
            return []
        events = self._late.finish()
        for sequence, turn in self._late.turns.items():
            sequence.late_token = None
            if turn.new_tokens:
                [sequence.tokens[-1]] = turn.new_tokens
                self._speculation.record(turn)
        self._late = None
        return events

    def _drop_finished(self) -> None:
        for sequence in [sequence for sequence, row in self._rows.items() if row.finished]:
            self._speculation.forget(self._rows.pop(sequence))
            self.scheduler.remove(sequence)


def _shared_out(values: Tensor, work: Work) -> _Outputs:
    outputs = {}
    first = 0
    for sequence, chunk in work.items():
        outputs[sequence] = (values, range(first, first + chunk.outputs))
        first += chunk.outputs
    return outputs


def _read_earlier(row: Row, outputs: Tensor) -> list[Event]:
    """Returns the row's failure, if it fails."""
    try:
        row.task.read_earlier(outputs)
    except Exception as error:
        raise_if_fatal(error)
        return [row.fail(error)]
    return []
