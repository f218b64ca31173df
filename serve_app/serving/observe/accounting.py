"""Each request's line in the log, and its share of the metrics."""

import logging
import time
from types import TracebackType
from typing import Self

from serve_app.errors import RequestError
from serve_app.serving.observe.logs import outcome_of
from serve_app.serving.observe.metrics import RequestMetrics
from serve_app.serving.wire.job import Job

logger = logging.getLogger(__name__)


class Account:
    """Wraps one request. How the block ends is its outcome."""

    def __init__(self, name: str, metrics: RequestMetrics) -> None:
        self.job: Job | None = None
        self._name, self._metrics, self._began = name, metrics, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        outcome = said = "ok" if error is None else "disconnected"
        if isinstance(error, RequestError):
            outcome, said = error.fault.value, outcome_of(error)
        job, seconds = self.job, time.monotonic() - self._began
        results = job.results() if job else []
        start = results[0].start if results else job.failed_start if job else None
        first_s = job.first_token_at - self._began if job else 0
        self._metrics.record(outcome, start, results, first_s, seconds)
        who = f"{start.model!r}, version {start.version}" if start else "no adapter"
        tokens = sum(result.generated_tokens for result in results)
        logger.info("Request %s: %s, %s, %d tokens, %.2f s", self._name, said, who, tokens, seconds)
