"""What loading finds, and the one policy that refuses or allows it."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from serve_app.errors import LoadError

logger = logging.getLogger(__name__)


class Code(StrEnum):
    """The names that the setting `allow` takes. docs/models.md explains each."""

    OTHER_BASE = auto()
    OTHER_CONFIG = auto()
    RESCALED_BASE = auto()
    NO_EFFECT = auto()
    LOST_TENSORS = auto()
    UNKNOWN_TENSORS = auto()
    UNUSED_WEIGHTS = auto()
    VALUE_HEAD = auto()
    INNER_ADAPTER = auto()
    ZEROED_END = auto()
    GENERATION_CONFIG = auto()
    BROKEN_CHECKPOINT = auto()
    UNPINNED_REVISION = auto()

    CACHED_REVISION = auto()
    STALE_FILE = auto()
    UNQUANTIZED_EXPERTS = auto()
    SHORT_CONTEXT = auto()
    NO_IMAGES = auto()
    UNVERIFIED_BASE = auto()


NOTES = frozenset(
    {
        Code.CACHED_REVISION,
        Code.STALE_FILE,
        Code.UNQUANTIZED_EXPERTS,
        Code.SHORT_CONTEXT,
        Code.NO_IMAGES,
        Code.UNVERIFIED_BASE,
    }
)
"""Worth knowing, but the answers are those of the weights that were meant."""


@dataclass(frozen=True)
class Finding:
    code: Code
    message: str
    """The cause and the remedy. Clients can read it, so it holds no server path."""

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"

    def is_refused(self, allow: Collection[Code]) -> bool:
        return self.code not in NOTES and self.code not in allow


class RefusedError(LoadError):
    """Findings that can change an answer, and are not allowed."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(findings)  # so that it survives pickling
        self.findings = findings

    def __str__(self) -> str:
        causes = " ".join(finding.message for finding in self.findings)
        codes = ", ".join(dict.fromkeys(finding.code for finding in self.findings))
        return f"{causes} To go on all the same, set `allow: [{codes}]`."


def refuse_unless_allowed(findings: Iterable[Finding], allow: Collection[Code]) -> None:
    refused = [finding for finding in findings if finding.is_refused(allow)]
    if refused:
        raise RefusedError(refused)


def enforce(findings: Collection[Finding], allow: Collection[Code]) -> None:
    """Refuse the findings, or else log them."""
    refuse_unless_allowed(findings, allow)
    for finding in findings:
        logger.warning("%s", finding)
