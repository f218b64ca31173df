"""The model behind one small interface: submit requests, and get their events back."""

import logging
import queue
import re
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial

from serve_app.engine.interface import Engine
from serve_app.engine.memory import release_freed_memory
from serve_app.engine.tasks.row import Row
from serve_app.errors import Fault, PeftServeError, RequestError, summary
from serve_app.messages import (
    Chat,
    Compiled,
    Event,
    Failure,
    ModelInfo,
    Request,
    Result,
    Start,
    Update,
    is_last,
    plain_adapter_name,
)
from serve_app.runtime.catalog.names import Catalog
from serve_app.runtime.gpus import usable_gpus
from serve_app.runtime.lanes import KeyedPool
from serve_app.runtime.loaders import LoadedAdapter, Loader, on_own_thread
from serve_app.runtime.rows import RowFactory
from serve_app.runtime.tokenizers import Tokenizers
from serve_app.runtime.worker import Worker
from serve_app.settings import Settings, with_user_config

logger = logging.getLogger(__name__)

Sink = Callable[[list[Event]], None]
"""Gets all of one step's events at once, on another thread. It must not block."""

_QUICK_PROMPT_CHARACTERS = 50_000


@dataclass
class _Ticket:
    sink: Sink
    adapter: str | None
    loaded: LoadedAdapter | None = None
    row: Row | None = None
    cancelled: bool = False


class ModelHost:
    def __init__(
        self, settings: Settings, granted_gpus: int, awaits_user_config: bool = False
    ) -> None:
        """If it awaits one, it is ready only after `reconfigure`, which may replace adapters."""
        self._settings = settings
        gpus = usable_gpus(granted_gpus, settings.require_gpu)
        self._gpus_missing = granted_gpus - gpus
        self.loader = on_own_thread(Loader, settings, gpus)
        self.catalog = Catalog(settings, self.loader)
        if not awaits_user_config:
            self.catalog.configure(settings)
        release_freed_memory()
        self.factory = RowFactory(settings, bool(self.catalog.default.adapter.classifier))
        self.tokenizers = Tokenizers(self.catalog, self.factory.prompts)
        self._tickets: dict[str, _Ticket] = {}
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._update_error: str | None = None
        self._quick_lane = ThreadPoolExecutor(1, "prepare")
        self._slow_lane = KeyedPool(4, "prepare-slow")
        self._loading_lane = KeyedPool(4, "prepare-adapter")
        self._workers = {
            engine: Worker(engine, self._deliver, self._give_up) for engine in self.loader.engines
        }

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """Start the requests and return. Each gets exactly one last event, whatever happens."""
        with self._lock:
            self._tickets.update({each.id: _Ticket(sink, each.adapter) for each in requests})
        self._quick_lane.submit(self._sort_into_lanes, requests)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        """Run the requests to their ends. Raises the first error among them."""
        updates: dict[str, list[Update]] = {request.id: [] for request in requests}
        for update in self.stream(requests):
            updates[update.request_id].append(update)
        return [Result.of(row) for row in updates.values()]

    def stream(self, requests: Sequence[Request]) -> Generator[Update, None, None]:
        """The requests' updates as they come. Closing it, or an error, frees the rows."""
        inbox: queue.SimpleQueue[list[Event]] = queue.SimpleQueue()
        unfinished = {request.id for request in requests}
        group = uuid.uuid4().hex
        self.submit([replace(each, group=each.group or group) for each in requests], inbox.put)
        try:
            while unfinished:
                for event in inbox.get():
                    if isinstance(event, Failure):
                        raise event.error
                    if is_last(event):
                        unfinished.remove(event.request_id)
                    if isinstance(event, Update):
                        yield event
        finally:
            self.cancel(unfinished)

    def cancel(self, request_ids: Iterable[str]) -> None:
        with self._lock:
            for ticket in filter(None, map(self._tickets.get, request_ids)):
                ticket.cancelled = True
                if ticket.row:
                    ticket.row.cancelled = True

    def reconfigure(self, user_config: object) -> None:
        """Change the adapters and aliases while rows run. If it raises, the old ones stay."""
        try:
            self.catalog.configure(with_user_config(self._settings, user_config))
        except Exception as error:
            is_ours = isinstance(error, PeftServeError)
            self._update_error = _without_paths(str(error) if is_ours else summary(error))
            raise
        self._update_error = None
        release_freed_memory()

    @property
    def rows(self) -> int:
        """Rows running and waiting."""
        return len(self._tickets)

    def held_adapters(self) -> set[str]:
        """The names that a new row would cause no load for."""
        with self._lock:
            coming = {plain_adapter_name(ticket.adapter) for ticket in self._tickets.values()}
        return self.catalog.ready_names() | coming

    def load(self) -> dict[str, int]:
        stats = [engine.stats() for engine in self._workers]
        running = sum(each.running for each in stats)
        load = {
            "rows_running": running,
            "rows_waiting": max(0, self.rows - running),
            "adapters_in_use": self.catalog.on_demand.in_use,
            "adapter_loads": self.catalog.on_demand.loads,
            "update_failed": int(self._update_error is not None),
            "gpus_missing": self._gpus_missing,
        }
        for each in stats:
            load |= asdict(each.batch) if each.batch else {}
        return load

    def info(self) -> ModelInfo:
        loader, default = self.loader, self.catalog.default
        model = loader.model
        names, broken = self.catalog.survey()
        bits = [n for n in ("8bit", "4bit") if getattr(model, f"is_loaded_in_{n}", False)]
        return ModelInfo(
            model_id=default.name,
            base_model=loader.base.name,
            architecture=type(model).__name__,
            dtype=str(model.dtype).removeprefix("torch."),
            quantization=next(iter(bits), None),
            device=str(model.device),
            engine=loader.engine,
            engine_reason=loader.engine_reason,
            max_total_tokens=default.context_length,
            has_chat_template=bool(default.text_config.chat_template),
            prompt_fields=self.factory.prompts.fields,
            adapter_names=names,
            adapters=[loaded.info for loaded in self.catalog.loaded() if loaded.info],
            load=self.load(),
            broken_adapters=broken,
            base_version=loader.base.version,
            expects_chat=self.factory.prompts.expects_chat(default.text_config),
            aliases=self.catalog.aliases,
            update_error=self._update_error,
        )

    def failure(self) -> str | None:
        """Why this host must be replaced, if it must. Its rows are then failed, to be retried."""
        seconds = max(worker.seconds_in_step for worker in self._workers.values())
        if seconds > self._settings.limits.stuck_after_s:
            self._give_up(f"The engine has been stuck in one step for {seconds:.0f} s.")
        return self._failure

    def close(self) -> None:
        self.cancel(list(self._tickets))
        self._quick_lane.shutdown()
        self._slow_lane.shutdown()
        self._loading_lane.shutdown()
        for worker in self._workers.values():
            worker.stop()

    def _sort_into_lanes(self, requests: Sequence[Request]) -> None:
        """An adapter to load, a grammar or a huge prompt must not hold up the rest of a group."""
        quick = []
        for request in requests:
            try:
                start = partial(self._start, [request])
                if not self.catalog.is_loaded(request.adapter, request.alias_key):
                    self._loading_lane.submit(request.adapter, start)
                elif _is_slow(request):
                    self._slow_lane.submit(request.group or request.id, start)
                else:
                    quick.append(request)
            except Exception as error:
                self._refuse(request, error)
        self._start(quick)

    def _refuse(self, request: Request, error: Exception) -> None:
        if not isinstance(error, RequestError):
            logger.error("Row %s could not be prepared", request.id, exc_info=error)
            message = "The request could not be prepared; the server's log has the cause."
            error = RequestError(message, Fault.GENERATION)
        start = None
        if error.fault is Fault.GENERATION and self.catalog.is_alias(request.adapter):
            # So that the metrics blame a canary that cannot load.
            side = self.catalog.resolve(request.adapter, request.alias_key)
            start = Start(side, 0, None, version="none", is_aliased=True)
        self._deliver([Failure(request.id, error, start)])

    def _start(self, requests: Sequence[Request]) -> None:
        rows: defaultdict[Engine, list[Row]] = defaultdict(list)
        for request in requests:
            try:
                engine, row = self._prepare(request)
                rows[engine].append(row)
                if row.sampler.constraint and request.reports_compiling:
                    self._deliver([Compiled(request.id)])
            except Exception as error:
                self._refuse(request, error)
        for engine, own in rows.items():
            self._workers[engine].add(own)
        if self._failure:
            self._give_up(self._failure)

    def _prepare(self, request: Request) -> tuple[Engine, Row]:
        ticket = self._tickets.get(request.id)
        if ticket is None or ticket.cancelled:
            raise RequestError("The request was cancelled.", Fault.GENERATION)
        ticket.loaded = self.catalog.acquire(request.adapter, request.alias_key)
        row = self.factory.make(request, ticket.loaded)
        row.start = replace(row.start, is_aliased=self.catalog.is_alias(request.adapter))
        with self._lock:
            ticket.row, row.cancelled = row, ticket.cancelled
        return ticket.loaded.engine, row

    def _deliver(self, events: list[Event]) -> None:
        by_sink: defaultdict[Sink, list[Event]] = defaultdict(list)
        with self._lock:
            for event in events:
                if (ticket := self._tickets.get(event.request_id)) is None:
                    continue
                by_sink[ticket.sink].append(event)
                if is_last(event):
                    del self._tickets[event.request_id]
                    if ticket.loaded:
                        self.catalog.release(ticket.loaded)
        for sink, own in by_sink.items():
            sink(own)

    def _give_up(self, failure: str) -> None:
        self._failure = failure
        self.cancel(list(self._tickets))
        error = RequestError("The model's engine has stopped.", Fault.UNAVAILABLE)
        self._deliver([Failure(request_id, error) for request_id in list(self._tickets)])


def _is_slow(request: Request) -> bool:
    has_tools = isinstance(request.prompt, Chat) and request.prompt.tools
    return (
        bool(has_tools or request.options.grammar)
        or len(str(request.prompt)) > _QUICK_PROMPT_CHARACTERS
    )


def _without_paths(message: str) -> str:
    """Only the last part of each, since clients can read this."""
    return re.sub(r"(?<![\w./])/(?:[^\s/]+/)+", "", message)
