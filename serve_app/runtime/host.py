"""The model behind one small interface: submit rows, and get their events back."""

import queue
import uuid
from collections.abc import Collection, Generator, Sequence
from dataclasses import asdict, replace

from serve_app.engine.interface import Engine
from serve_app.engine.process import on_a_passing_thread
from serve_app.engine.tasks.row import Row
from serve_app.errors import Fault, PeftServeError, RequestError, summary, without_paths
from serve_app.events import Event, Failure, Notice, Output, Result, is_last
from serve_app.files.resolve import Resolved, resolve
from serve_app.info import ModelInfo
from serve_app.messages import ANYONE, Access, RowSpec, plain_adapter_name
from serve_app.ranks.leader import Leader
from serve_app.registry.link import RegistryLink
from serve_app.runtime.catalog.catalog import Catalog
from serve_app.runtime.catalog.changes import Changes, files_of_model
from serve_app.runtime.catalog.row_adapters import RowAdapters
from serve_app.runtime.catalog.view import View
from serve_app.runtime.gpus import usable_gpus
from serve_app.runtime.hooked_rows import HookedRows
from serve_app.runtime.hooks import Hooks
from serve_app.runtime.model_info import model_info
from serve_app.runtime.preparing import Preparer
from serve_app.runtime.rows import RowFactory
from serve_app.runtime.served_model import ServedModel
from serve_app.runtime.sharing import Scopes
from serve_app.runtime.tickets import Sink, Tickets
from serve_app.runtime.tokenizers import Tokenizers
from serve_app.runtime.worker import Worker
from serve_app.settings import Settings, with_user_config


class ModelHost:
    def __init__(
        self,
        settings: Settings,
        granted_gpus: int,
        resolved: Resolved | None = None,
        awaits_user_config: bool = False,
        link: RegistryLink | None = None,
    ) -> None:
        """If it awaits one, it is ready only after `reconfigure`, which may replace adapters."""
        self._settings = settings
        self._ranks = Leader(settings.limits.patience_s)
        try:
            self._load(granted_gpus, resolved or resolve(settings), link or RegistryLink.alone())
            if not awaits_user_config:
                self.reconfigure(None)
        except BaseException:
            self._ranks.close()
            raise

    def _load(self, granted_gpus: int, resolved: Resolved, link: RegistryLink) -> None:
        settings = self._settings
        hooks = Hooks(settings.hooks)
        self._hooked = HookedRows(hooks, self._submit) if settings.hooks else None
        gpus = usable_gpus(granted_gpus, settings.require_gpu)
        self._gpus_missing = granted_gpus - gpus
        self._link = link
        link.wait_for_the_table()
        artifact = files_of_model(resolved.model, link)
        self.model = on_a_passing_thread(
            ServedModel,
            settings,
            resolved,
            artifact,
            gpus,
            self._ranks,
            keeps_proofs=link.is_shared,
        )
        link.check_in(self.model.base.version, has_started=False)
        self.catalog = Catalog(settings, self.model, link)
        self.changes = Changes(settings, resolved.adapters, self.catalog, link)
        scopes = Scopes(settings.prefix_cache)
        self.factory = RowFactory(settings, self.model, scopes)
        self.tokenizers = Tokenizers(self.catalog, self.model, self.factory.prompts, hooks)
        self._tickets = Tickets(RowAdapters(self.catalog), scopes, self._run)
        self._preparer = Preparer(self.catalog, self.changes, self.factory, self._tickets)
        self._failure: str | None = None
        self.update_error: str | None = None
        self._workers: dict[Engine, Worker] = {}

    def submit(self, specs: Sequence[RowSpec], sink: Sink) -> None:
        """Start the rows and return. Each gets exactly one last event, whatever happens."""
        if self._hooked:
            self._hooked.submit(specs, sink)
        else:
            self._submit(specs, sink)

    def complete(self, specs: Sequence[RowSpec]) -> list[Result]:
        """Run the rows to their ends. Raises the first error among them."""
        outputs: dict[str, list[Output]] = {spec.id: [] for spec in specs}
        for output in self.stream(specs):
            outputs[output.row_id].append(output)
        return Result.of_rows(outputs.values())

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
                    if not isinstance(event, Notice):
                        yield event
        finally:
            self.cancel(unfinished)

    def cancel(self, row_ids: Collection[str]) -> None:
        if self._hooked:
            self._hooked.cancel(row_ids)
        self._tickets.cancel(row_ids)

    def reconfigure(self, user_config: object) -> None:
        """Change the adapters and aliases while rows run. If it raises, the old ones stay.

        A replica that starts with a wrong config takes the last good one, if there is one.
        """
        try:
            settings = with_user_config(self._settings, user_config)
            self.changes.configure(settings, is_starting=not self._workers)
            self.update_error = None
        except Exception as error:
            is_ours = isinstance(error, PeftServeError)
            self.update_error = without_paths(str(error) if is_ours else summary(error))
            if self._workers or self._link.release.config is None:
                raise
            self.catalog.catch_up()  # which raises if that cannot be loaded either
        self.catalog.folders.warn_of_shadowed(self.catalog.names.taken())
        if not self._workers:
            on_a_passing_thread(self.model.start, self.catalog.loaded())
            for engine in self.model.engines.all:
                self._workers[engine] = Worker(engine, self._tickets.deliver, self._give_up)
            self._link.check_in(self.model.base.version, has_started=True)
            self.changes.warn_of_stranded_aliases()

    @property
    def rows(self) -> int:
        """Rows running and waiting."""
        return self._tickets.count() + (self._hooked.count() if self._hooked else 0)

    def held_adapters(self) -> set[str]:
        """The names that a new row would cause no load for."""
        names = self.catalog.names
        loaded = (each.name for each in self.catalog.loaded())
        coming = (plain_adapter_name(spec.adapter) for spec in self._tickets.specs())
        return {*names.configured, *names.aliases, *loaded, *coming}

    def gauges(self) -> dict[str, int]:
        stats = [engine.stats() for engine in self._workers]
        running = sum(each.running for each in stats)
        load = {
            "rows_running": running,
            "rows_waiting": max(0, self.rows - running),
            "adapters_in_use": self.catalog.cache.in_use,
            "adapter_loads": self.catalog.loads,
            "update_failed": int(self.update_error is not None),
            "gpus_missing": self._gpus_missing,
        }
        for each in stats:
            if each.batch:
                load |= asdict(each.batch)
        return load

    def info(self, access: Access = ANYONE) -> ModelInfo:
        prompts = self.factory.prompts
        whole = model_info(self.model, self.catalog, prompts, self.gauges(), self.update_error)
        return View(self.catalog, access).info(whole)

    def failure(self) -> str | None:
        """Why this host must be replaced, if it must. Its rows are then failed, to be retried."""
        seconds = max((worker.seconds_in_step for worker in self._workers.values()), default=0)
        if self._ranks.failure:
            self._give_up(self._ranks.failure)
        elif seconds > self._settings.limits.stuck_after_s:
            self._give_up(f"The engine has been stuck in one step for {seconds:.0f} s.")
        return self._failure

    def close(self) -> None:
        self.cancel([spec.id for spec in self._tickets.specs()])
        self._preparer.close()
        self.catalog.close()
        for worker in self._workers.values():
            worker.stop()
        self._ranks.close()

    def _submit(self, specs: Sequence[RowSpec], sink: Sink) -> None:
        self._preparer.submit(self._tickets.open(specs, sink))

    def _run(self, engine: Engine, rows: list[Row]) -> None:
        self._workers[engine].add(rows)
        if self._failure:
            self._give_up(self._failure)

    def _give_up(self, failure: str) -> None:
        self._failure = failure
        row_ids = [spec.id for spec in self._tickets.specs()]
        self.cancel(row_ids)
        error = RequestError("The model's engine has stopped.", Fault.UNAVAILABLE)
        self._tickets.deliver([Failure(row_id, error) for row_id in row_ids])
