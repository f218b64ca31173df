"""One request from its arrival to its end: its line in the log, and its share of the metrics."""

import logging
import time
from contextlib import ExitStack
from types import TracebackType
from typing import Self

from starlette.requests import ClientDisconnect

from serve_app.errors import Fault, RequestError
from serve_app.serving.observe.logs import outcome_of
from serve_app.serving.observe.metrics import RequestMetrics
from serve_app.serving.wire.job import Job

logger = logging.getLogger(__name__)


class Account:
    """How its block ends is the request's outcome."""

    def __init__(self, name: str, metrics: RequestMetrics) -> None:
        self.name = name
        self.job: Job | None = None
        self.error: RequestError | None = None
        """For one that a stream reports itself, and so does not raise."""
        self.held = ExitStack()
        """What the request holds until it ends."""
        self._metrics = metrics
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: TracebackType | None) -> None:
        self.held.close()
        job = self.job
        error = raised or self.error
        if isinstance(error, RequestError):
            outcome = error.fault.value
            said = outcome_of(error)
        elif isinstance(error, Exception) and not isinstance(error, ClientDisconnect):
            outcome = Fault.GENERATION.value
            said = f"{outcome} ({type(error).__name__})"
        elif error or (job and not job.finished()):
            outcome = said = "disconnected"
        else:
            outcome = said = "ok"
        if job is None:
            self._metrics.record(outcome)
            logger.info("Request %s: %s", self.name, said)
            return
        results = job.results()
        start = results[0].start if results else job.failed_start
        seconds = self.seconds
        self._metrics.record(outcome, start, results, job.first_token_at - self._began, seconds)
        who = f"{start.model!r}, version {start.version}" if start else "no adapter"
        tokens = sum(len(each.updates) or each.start.prompt_tokens for each in results)
        logger.info("Request %s: %s, %s, %d tokens, %.2f s", self.name, said, who, tokens, seconds)
