"""Find each row's adapter and encode its prompt. Slow work has threads of its own."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from serve_app.engine.interface import Engine
from serve_app.engine.tasks.row import Row
from serve_app.errors import Fault, RequestError, for_the_log
from serve_app.events import Compiled, Failure, Start
from serve_app.messages import Audio, Chat, RowSpec, images_in, plain_adapter_name
from serve_app.runtime.catalog.catalog import Catalog
from serve_app.runtime.catalog.changes import Changes
from serve_app.runtime.catalog.view import View
from serve_app.runtime.keyed_pool import KeyedPool
from serve_app.runtime.parts import Parts
from serve_app.runtime.rows import RowFactory
from serve_app.runtime.tickets import Ticket, Tickets

logger = logging.getLogger(__name__)

_QUICK_PROMPT_CHARACTERS = 50_000


class Preparer:
    def __init__(
        self,
        catalog: Catalog,
        changes: Changes,
        factory: RowFactory,
        tickets: Tickets,
    ) -> None:
        self._catalog = catalog
        self._changes = changes
        self._factory = factory
        self._tickets = tickets
        self._quick = ThreadPoolExecutor(1, "prepare")
        self._slow = KeyedPool(4, "prepare-slow")
        self._media = KeyedPool(2, "prepare-media")
        self._loading = KeyedPool(4, "prepare-adapter")

    def submit(self, tickets: Sequence[Ticket]) -> None:
        self._quick.submit(self._sort, tickets)

    def close(self) -> None:
        for pool in (self._quick, self._slow, self._media, self._loading):
            pool.shutdown()

    def _sort(self, tickets: Sequence[Ticket]) -> None:
        """An adapter to load, a grammar or a huge prompt must not hold up the rest of a group."""
        quick = []
        for ticket in tickets:
            spec = ticket.spec
            try:
                ticket.loaded = self._tickets.adapters.acquire(spec, may_load=False)
                prepare = partial(self._prepare, [ticket])
                if ticket.loaded is None:
                    self._loading.submit(spec.adapter, prepare)
                elif images_in(spec.prompt) or isinstance(spec.prompt, Audio):
                    self._media.submit(spec.request_id or spec.id, prepare)
                elif _is_slow(spec):
                    self._slow.submit(spec.request_id or spec.id, prepare)
                else:
                    quick.append(ticket)
            except Exception as error:
                self._refuse(spec, error)
        self._prepare(quick)

    def _prepare(self, tickets: Sequence[Ticket]) -> None:
        rows: defaultdict[Engine, list[Row]] = defaultdict(list)
        for ticket in tickets:
            try:
                engine, made = self._rows(ticket)
                rows[engine] += made
            except Exception as error:
                self._refuse(ticket.spec, error)
        for engine, its_rows in rows.items():
            self._tickets.start(engine, its_rows)

    def _rows(self, ticket: Ticket) -> tuple[Engine, list[Row]]:
        spec = ticket.spec
        if ticket.cancelled:
            raise RequestError("The request was cancelled.", Fault.GENERATION)
        began = time.monotonic()
        while ticket.loaded is None:
            self._changes.wait_if_coming(spec.adapter)
            ticket.loaded = self._tickets.adapters.acquire(spec, may_load=True)
            ticket.load_s = time.monotonic() - began
        loaded = ticket.loaded
        if not spec.blend:
            loaded = View(self._catalog, spec.caller.access).labelled(loaded, spec.adapter)
        made = self._factory.make(spec, loaded)
        if isinstance(made, Parts):
            ticket.parts = made
        rows = made.rows if isinstance(made, Parts) else [made]
        for row in rows:
            row.start = replace(row.start, is_aliased=self._is_aliased(spec))
        self._tickets.attach(ticket, rows)
        if spec.reports_compiling and spec.has_a_grammar:
            self._tickets.deliver([Compiled(spec.id)])
        return ticket.loaded.engine, rows

    def _is_aliased(self, spec: RowSpec) -> bool:
        return plain_adapter_name(spec.adapter) in self._catalog.names.aliases and not spec.blend

    def _refuse(self, spec: RowSpec, error: Exception) -> None:
        if not isinstance(error, RequestError):
            logger.error("Row %s could not be prepared: %s", spec.id, for_the_log(error))
            message = "The request could not be prepared; the server's log has the cause."
            error = RequestError(message, Fault.GENERATION)
        start = None
        if error.fault is Fault.GENERATION and self._is_aliased(spec):
            # So that the metrics blame a canary that cannot load.
            side = self._catalog.names.side(spec.adapter, spec.alias_key)
            label = View(self._catalog, spec.caller.access).label(side, spec.adapter)
            start = Start(label, 0, None, version="none", is_aliased=True)
        self._tickets.deliver([Failure(spec.id, error, start)])


def _is_slow(spec: RowSpec) -> bool:
    if spec.options.grammar or (isinstance(spec.prompt, Chat) and spec.prompt.tools):
        return True
    return len(str(spec.prompt)) > _QUICK_PROMPT_CHARACTERS
