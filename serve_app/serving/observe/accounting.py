"""One request from its arrival to its end: its line in the log, and what the books say of it."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from types import TracebackType
from typing import Self

from starlette.requests import ClientDisconnect

from serve_app.errors import Fault, RequestError
from serve_app.protocols.dialect import Exchange
from serve_app.serving.keys import ALL_RIGHTS, Key
from serve_app.serving.observe.logs import outcome_of
from serve_app.serving.observe.metrics import RequestMetrics
from serve_app.serving.observe.record import Record
from serve_app.serving.observe.traces import configured_traces
from serve_app.serving.observe.usage import UsageLog
from serve_app.serving.wire.job import Job

logger = logging.getLogger(__name__)


class Books:
    """All that records requests: the metrics, the usage log and the traces."""

    def __init__(self, usage_folder: str | None) -> None:
        self.metrics = RequestMetrics()
        self.traces = configured_traces()
        self._usage = None
        if usage_folder:
            self._usage = UsageLog(usage_folder, self.metrics.usage_unwritten.record)

    def add(self, record: Record, route: str, headers: Mapping[str, str]) -> None:
        self.metrics.record(record)
        if self._usage:
            self._usage.add(record)
        if self.traces:
            self.traces.add(record, route, headers)

    def close(self) -> None:
        if self._usage:
            self._usage.close()
        if self.traces:
            self.traces.close()


class Account:
    """How its block ends is the request's outcome."""

    def __init__(
        self,
        name: str,
        books: Books,
        route: str,
        key: Key = ALL_RIGHTS,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.key = key
        self.base = ""
        self.exchange: Exchange | None = None
        self.job: Job | None = None
        self.error: RequestError | None = None
        """For one that a stream reports itself, and so does not raise."""
        self.held = ExitStack()
        """What the request holds until it ends."""
        self._books = books
        self._route = route
        self._headers = headers or {}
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
        record = self._record(outcome)
        if self.key.budget:
            self.key.budget.spend(record.prompt_tokens + record.completion_tokens)
        self._books.add(record, self._route, self._headers)
        if job is None:
            logger.info("Request %s: %s", self.name, said)
            return
        start = record.start
        who = f"{start.model!r}, version {start.version}" if start else "no adapter"
        tokens = record.completion_tokens or record.prompt_tokens
        logger.info(
            "Request %s: %s, %s, %d tokens, %.2f s", self.name, said, who, tokens, record.seconds
        )

    def _record(self, outcome: str) -> Record:
        record = Record(
            request_id=self.name,
            key=self.key.name,
            base=self.base,
            outcome=outcome,
            seconds=self.seconds,
        )
        if not (self.job and self.exchange):
            return record
        results = self.job.results()
        prompt_tokens, completion_tokens = self.job.tokens_used(self.exchange.rows_per_prompt)
        return replace(
            record,
            start=self.job.first_start(),
            results=results,
            first_token_s=self.job.first_token_at - self._began,
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens if self.exchange.has_answers else 0,
        )
