"""The model behind one small interface: submit rows, and get their events back."""

import logging
import queue
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from serve_app.engine.interface import Engine
from serve_app.engine.process import on_a_passing_thread
from serve_app.engine.tasks.generate import Generate
from serve_app.engine.tasks.row import Row
from serve_app.errors import (
    Fault,
    PeftServeError,
    RequestError,
    for_the_log,
    summary,
    without_paths,
)
from serve_app.files.resolve import Resolved, resolve
from serve_app.messages import (
    Chat,
    Compiled,
    Event,
    Failure,
    ModelInfo,
    Output,
    Result,
    RowSpec,
    Start,
    Update,
    images_in,
    is_last,
    plain_adapter_name,
)
from serve_app.runtime.catalog.blends import RowAdapters
from serve_app.runtime.catalog.names import Catalog
from serve_app.runtime.catalog.store import MemoryStore, Store
from serve_app.runtime.gpus import usable_gpus
from serve_app.runtime.lanes import KeyedPool
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.rows import RowFactory
from serve_app.runtime.served_model import ServedModel
from serve_app.runtime.sharing import Scopes
from serve_app.runtime.tokenizers import Tokenizers
from serve_app.runtime.worker import Worker
from serve_app.settings import Settings, with_user_config

logger = logging.getLogger(__name__)

Sink = Callable[[list[Event]], None]
"""Gets all of one step's events at once, on another thread. It must not block."""

_QUICK_PROMPT_CHARACTERS = 50_000


@dataclass
class _Ticket:
    """What the host knows of a row, from `submit` until its last event."""

    spec: RowSpec
    sink: Sink
    loaded: LoadedAdapter | None = None
    row: Row | None = None
    answer: list[str] = field(default_factory=list)
    is_plain_text: bool = True
    """False once the answer has reasoning or a call."""
    cancelled: bool = False


class ModelHost:
    def __init__(
        self,
        settings: Settings,
        granted_gpus: int,
        resolved: Resolved | None = None,
        awaits_user_config: bool = False,
        store: Store | None = None,
    ) -> None:
        """If it awaits one, it is ready only after `reconfigure`, which may replace adapters."""
        self._settings = settings
        resolved = resolved or resolve(settings)
        gpus = usable_gpus(granted_gpus, settings.require_gpu)
        self._gpus_missing = granted_gpus - gpus
        self.model = on_a_passing_thread(ServedModel, settings, resolved, gpus)
        self.catalog = Catalog(settings, self.model, resolved.adapters, store or MemoryStore())
        self._adapters = RowAdapters(self.catalog)
        self._scopes = Scopes(settings.prefix_cache)
        self.factory = RowFactory(settings, self.model, self._scopes)
        self.tokenizers = Tokenizers(self.catalog, self.model, self.factory.prompts)
        self._tickets: dict[str, _Ticket] = {}
        self._lock = threading.Lock()
        self._failure: str | None = None
        self.update_error: str | None = None
        self._quick_lane = ThreadPoolExecutor(1, "prepare")
        self._slow_lane = KeyedPool(4, "prepare-slow")
        self._image_lane = KeyedPool(2, "prepare-images")
        self._loading_lane = KeyedPool(4, "prepare-adapter")
        self._workers: dict[Engine, Worker] = {}
        if not awaits_user_config:
            self.reconfigure(None)

    def submit(self, specs: Sequence[RowSpec], sink: Sink) -> None:
        """Start the rows and return. Each gets exactly one last event, whatever happens."""
        tickets = [_Ticket(spec, sink) for spec in specs]
        with self._lock:
            self._tickets.update({ticket.spec.id: ticket for ticket in tickets})
        self._quick_lane.submit(self._sort_into_lanes, tickets)

    def complete(self, specs: Sequence[RowSpec]) -> list[Result]:
        """Run the rows to their ends. Raises the first error among them."""
        outputs: dict[str, list[Output]] = {spec.id: [] for spec in specs}
        for output in self.stream(specs):
            outputs[output.row_id].append(output)
        return [Result.of(each) for each in outputs.values()]

    def stream(self, specs: Sequence[RowSpec]) -> Generator[Output, None, None]:
        """The rows' outputs as they come. Closing it, or an error, frees the rows."""
        inbox: queue.SimpleQueue[list[Event]] = queue.SimpleQueue()
        unfinished = {spec.id for spec in specs}
        request_id = uuid.uuid4().hex
        self.submit([replace(s, request_id=s.request_id or request_id) for s in specs], inbox.put)
        try:
            while unfinished:
                for event in inbox.get():
                    if isinstance(event, Failure):
                        raise event.error
                    if is_last(event):
                        unfinished.remove(event.row_id)
                    if not isinstance(event, Compiled):
                        yield event
        finally:
            self.cancel(unfinished)

    def cancel(self, row_ids: Iterable[str]) -> None:
        with self._lock:
            for ticket in filter(None, map(self._tickets.get, row_ids)):
                ticket.cancelled = True
                if ticket.row:
                    ticket.row.cancelled = True

    def reconfigure(self, user_config: object) -> None:
        """Change the adapters and aliases while rows run. If it raises, the old ones stay."""
        try:
            self.catalog.configure(with_user_config(self._settings, user_config))
        except Exception as error:
            is_ours = isinstance(error, PeftServeError)
            self.update_error = without_paths(str(error) if is_ours else summary(error))
            raise
        self.update_error = None
        if not self._workers:
            on_a_passing_thread(self.model.start, self.catalog.loaded())
            engines = self.model.engines.all
            self._workers = {each: Worker(each, self._deliver, self._give_up) for each in engines}

    @property
    def rows(self) -> int:
        """Rows running and waiting."""
        return len(self._tickets)

    def held_adapters(self) -> set[str]:
        """The names that a new row would cause no load for."""
        with self._lock:
            coming = {plain_adapter_name(ticket.spec.adapter) for ticket in self._tickets.values()}
        return self.catalog.ready_names() | coming

    def gauges(self) -> dict[str, int]:
        stats = [engine.stats() for engine in self._workers]
        running = sum(each.running for each in stats)
        load = {
            "rows_running": running,
            "rows_waiting": max(0, self.rows - running),
            "adapters_in_use": self.catalog.on_demand.in_use,
            "adapter_loads": self.catalog.on_demand.loads,
            "update_failed": int(self.update_error is not None),
            "gpus_missing": self._gpus_missing,
        }
        for each in stats:
            load |= asdict(each.batch) if each.batch else {}
        return load

    def info(self) -> ModelInfo:
        default = self.catalog.default
        model = self.model.base.model
        engine = self.model.engines.default
        names, broken = self.catalog.survey()
        loaded = self.catalog.loaded()
        bits = [n for n in ("8bit", "4bit") if getattr(model, f"is_loaded_in_{n}", False)]
        return ModelInfo(
            model_id=default.name,
            task=default.task,
            base_model=self.model.bare.name,
            base_task=self.model.bare.task,
            reads_images=bool(default.text_config.images),
            takes_tools=bool(default.text_config.turns.tools),
            architecture=type(model).__name__,
            dtype=str(model.dtype).removeprefix("torch."),
            quantization=next(iter(bits), None),
            device=str(model.device),
            engine=engine.name,
            engine_reason=engine.reason,
            max_total_tokens=default.context_length,
            has_chat_template=bool(default.text_config.chat_template),
            prompt_fields=self.factory.prompts.fields,
            adapter_names=names,
            adapters=[each.info for each in loaded if each.info],
            load=self.gauges(),
            broken_adapters=broken,
            base_version=self.model.bare.version,
            expects_chat=self.factory.prompts.expects_chat(default.text_config),
            aliases=self.catalog.aliases,
            update_error=self.update_error,
            findings=[*self.model.findings, *(found for each in loaded for found in each.findings)],
        )

    def failure(self) -> str | None:
        """Why this host must be replaced, if it must. Its rows are then failed, to be retried."""
        seconds = max((worker.seconds_in_step for worker in self._workers.values()), default=0)
        if seconds > self._settings.limits.stuck_after_s:
            self._give_up(f"The engine has been stuck in one step for {seconds:.0f} s.")
        return self._failure

    def close(self) -> None:
        self.cancel(list(self._tickets))
        self._quick_lane.shutdown()
        self._slow_lane.shutdown()
        self._image_lane.shutdown()
        self._loading_lane.shutdown()
        for worker in self._workers.values():
            worker.stop()

    def _sort_into_lanes(self, tickets: Sequence[_Ticket]) -> None:
        """An adapter to load, a grammar or a huge prompt must not hold up the rest of a group."""
        quick = []
        for ticket in tickets:
            spec = ticket.spec
            try:
                ticket.loaded = self._adapters.acquire(spec, may_load=False)
                start = partial(self._start, [ticket])
                if ticket.loaded is None:
                    self._loading_lane.submit(spec.adapter, start)
                elif images_in(spec.prompt):
                    self._image_lane.submit(spec.request_id or spec.id, start)
                elif _is_slow(spec):
                    self._slow_lane.submit(spec.request_id or spec.id, start)
                else:
                    quick.append(ticket)
            except Exception as error:
                self._refuse(spec, error)
        self._start(quick)

    def _start(self, tickets: Sequence[_Ticket]) -> None:
        rows: defaultdict[Engine, list[Row]] = defaultdict(list)
        for ticket in tickets:
            try:
                engine, row = self._prepare(ticket)
                rows[engine].append(row)
            except Exception as error:
                self._refuse(ticket.spec, error)
        for engine, its_rows in rows.items():
            self._workers[engine].add(its_rows)
        if self._failure:
            self._give_up(self._failure)

    def _prepare(self, ticket: _Ticket) -> tuple[Engine, Row]:
        spec = ticket.spec
        if ticket.cancelled:
            raise RequestError("The request was cancelled.", Fault.GENERATION)
        while ticket.loaded is None:
            ticket.loaded = self._adapters.acquire(spec, may_load=True)
        row = self.factory.make(spec, ticket.loaded)
        is_aliased = self.catalog.is_alias(spec.adapter) and not spec.blend
        row.start = replace(row.start, is_aliased=is_aliased)
        with self._lock:
            ticket.row = row
            row.cancelled = ticket.cancelled
        if (
            spec.reports_compiling
            and isinstance(row.task, Generate)
            and row.task.sampler.constraint
        ):
            self._deliver([Compiled(spec.id)])
        return ticket.loaded.engine, row

    def _refuse(self, spec: RowSpec, error: Exception) -> None:
        if not isinstance(error, RequestError):
            logger.error("Row %s could not be prepared: %s", spec.id, for_the_log(error))
            message = "The request could not be prepared; the server's log has the cause."
            error = RequestError(message, Fault.GENERATION)
        start = None
        if error.fault is Fault.GENERATION and self.catalog.is_alias(spec.adapter):
            # So that the metrics blame a canary that cannot load.
            side = self.catalog.resolve(spec.adapter, spec.alias_key)
            start = Start(side, 0, None, version="none", is_aliased=True)
        self._deliver([Failure(spec.id, error, start)])

    def _deliver(self, events: list[Event]) -> None:
        by_sink: defaultdict[Sink, list[Event]] = defaultdict(list)
        with self._lock:
            for event in events:
                ticket = self._tickets.get(event.row_id)
                if ticket is None:
                    continue
                by_sink[ticket.sink].append(event)
                if isinstance(event, Update):
                    ticket.answer.append(event.text)
                    ticket.is_plain_text &= not (event.reasoning or event.tool_calls)
                if is_last(event):
                    self._close(ticket, is_answered=isinstance(event, Update))
        for sink, its_events in by_sink.items():
            sink(its_events)

    def _close(self, ticket: _Ticket, is_answered: bool) -> None:
        del self._tickets[ticket.spec.id]
        if ticket.loaded:
            self._adapters.release(ticket.loaded)
        row = ticket.row
        if is_answered and row and isinstance(row.task, Generate):
            tokens = row.prompt + row.task.answer if ticket.is_plain_text else row.prompt
            self._scopes.remember(ticket.spec.prompt, "".join(ticket.answer), tokens, row.sharing)

    def _give_up(self, failure: str) -> None:
        self._failure = failure
        self.cancel(list(self._tickets))
        error = RequestError("The model's engine has stopped.", Fault.UNAVAILABLE)
        self._deliver([Failure(row_id, error) for row_id in list(self._tickets)])


def _is_slow(spec: RowSpec) -> bool:
    if spec.options.grammar or (isinstance(spec.prompt, Chat) and spec.prompt.tools):
        return True
    return len(str(spec.prompt)) > _QUICK_PROMPT_CHARACTERS
