"""The usage log: a JSON line for each request that used tokens. No request waits for the disk."""

import json
import logging
import threading
import uuid
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from serve_app.errors import SettingsError, summary
from serve_app.serving.observe.record import Record
from serve_app.settings.values import is_bucket

logger = logging.getLogger(__name__)

FORMAT = 1
_WRITE_EVERY_S = 0.2
_MOST_UNWRITTEN = 200_000  # about 60 MB


class UsageLog:
    """Each process has a file of its own for each day, so no two ever write to one."""

    def __init__(self, folder: str, report: Callable[[int], None]) -> None:
        """`report` gets the number of records that could not be written, at each try."""
        if is_bucket(folder):
            raise SettingsError("`usage_log` must be a folder, since a bucket cannot be added to.")
        self._folder = Path(folder).expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(
                f"`usage_log`: the folder cannot be made. {summary(error)}"
            ) from None
        self._id = uuid.uuid4().hex[:8]
        self._report = report
        self._lines = deque[bytes]()
        self._lost = 0
        self._is_failing = False
        self._closed = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="usage", daemon=True)
        self._writer.start()

    def add(self, record: Record) -> None:
        if not (record.start and record.prompt_tokens + record.completion_tokens):
            return
        if len(self._lines) >= _MOST_UNWRITTEN:
            self._lost += 1
            return
        line = {
            "format": FORMAT,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": record.request_id,
            "key": record.key or None,
            "model": record.start.model,
            "version": record.start.version,
            "prompt_tokens": record.prompt_tokens,
            "completion_tokens": record.completion_tokens,
            "outcome": record.outcome,
        }
        self._lines.append(json.dumps(line).encode() + b"\n")

    def close(self) -> None:
        self._closed.set()
        self._writer.join(timeout=10)
        if self._lines or self._lost:
            logger.error("%d records of `usage_log` are lost.", len(self._lines) + self._lost)

    def _keep_writing(self) -> None:
        while not self._closed.wait(_WRITE_EVERY_S):
            self._try_to_write()
        self._try_to_write()

    def _try_to_write(self) -> None:
        lines = list(self._lines)
        if not lines:
            return
        try:
            self._append(b"".join(lines))
        except OSError as error:
            if not self._is_failing:
                logger.error("`usage_log` cannot be written, so its records wait. %s", error)
            self._is_failing = True
            self._report(len(lines) + self._lost)
            return
        for _ in lines:
            self._lines.popleft()
        if self._is_failing:
            logger.warning("`usage_log` is written again. %d records were lost.", self._lost)
        self._is_failing = False
        self._report(self._lost)

    def _append(self, content: bytes) -> None:
        """All of it or nothing, so that a full disk leaves no half line and counts none twice."""
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"usage-{datetime.now(UTC):%Y-%m-%d}-{self._id}.jsonl"
        with path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while content:
                    content = content[file.write(content) :]
            except OSError:
                file.truncate(size)
                raise
