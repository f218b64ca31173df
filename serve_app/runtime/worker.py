"""The thread that steps an engine. Each engine has its own, so that neither stalls the other."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from serve_app.engine.interface import Engine
from serve_app.engine.tasks.row import Row
from serve_app.errors import for_the_log
from serve_app.events import Event

logger = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, engine: Engine, report: Callable[[list[Event]], None], on_crash: Callable[[str], None]
    ) -> None:
        self._engine = engine
        self._report = report
        self._on_crash = on_crash
        self._arrivals: queue.SimpleQueue[list[Row] | None] = queue.SimpleQueue()
        self._step_began: float | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def seconds_in_step(self) -> float:
        began = self._step_began
        return 0 if began is None else time.monotonic() - began

    def add(self, rows: list[Row]) -> None:
        """Rows added together reach their engine in the same step."""
        self._arrivals.put(rows)

    def stop(self) -> None:
        """Return once the rows in hand have ended."""
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            stopping = False
            while self._is_busy() or not stopping:
                if not self._is_busy() or not self._arrivals.empty():
                    stopping |= self._take_arrivals()
                self._step()
        except BaseException as error:
            logger.error("The engine thread died of %s", for_the_log(error))
            self._on_crash("The engine thread has died.")

    def _is_busy(self) -> bool:
        return self._engine.has_rows

    def _take_arrivals(self) -> bool:
        """Wait for one arrival and take all that are there. True if told to stop."""
        while (rows := self._arrivals.get()) is not None:
            for row in rows:
                self._engine.add(row)
            if self._arrivals.empty():
                return False
        return True

    def _step(self) -> None:
        if not self._is_busy():
            return
        self._step_began = time.monotonic()
        events = self._engine.step()
        self._step_began = None
        if events:
            self._report(events)
