"""The API keys: who a request is from, and how many tokens that key has left."""

import hashlib
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

from serve_app.errors import Fault, RequestError
from serve_app.messages import Access
from serve_app.settings.server import KEY_VARIABLE, KeySettings, ServerSettings


def digest_of(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def key_digest(settings: ServerSettings) -> str | None:
    """That of the key with all rights. Only hashes are kept, since Ray shows its arguments."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    return settings.api_key_sha256 or (digest_of(os.fsencode(key)) if key else None)


def needs_a_key(settings: ServerSettings) -> bool:
    return bool(settings.keys or key_digest(settings))


class TokenBudget:
    """It refills evenly. A request is paid for when it ends, and may leave a debt."""

    def __init__(self, per_minute: int, replicas: int) -> None:
        self.per_minute = per_minute
        self._replicas = replicas
        self._left = float(per_minute)
        self._counted_at = time.monotonic()

    def spend(self, tokens: int) -> None:
        """Each ingress replica sees an equal part of the requests, so it counts for all."""
        self._left = self._refilled() - tokens * self._replicas

    def refuse_if_spent(self) -> None:
        if self._refilled() < 1:
            message = f"This key has used its {self.per_minute} tokens per minute. Try again later."
            raise RequestError(message, Fault.RATE_LIMITED, code="rate_limit_exceeded")

    def headers(self) -> dict[str, str]:
        left = self._refilled()
        headers = {
            "x-ratelimit-limit-tokens": str(self.per_minute),
            "x-ratelimit-remaining-tokens": str(max(0, int(left))),
            "x-ratelimit-reset-tokens": f"{self._seconds_for(self.per_minute - left)}s",
        }
        if left < 1:
            headers["retry-after"] = str(self._seconds_for(1 - left))
        return headers

    def _seconds_for(self, tokens: float) -> int:
        return math.ceil(60 * tokens / self.per_minute)

    def _refilled(self) -> float:
        now = time.monotonic()
        gained = (now - self._counted_at) / 60 * self.per_minute
        self._left = min(self._left + gained, self.per_minute)
        self._counted_at = now
        return self._left


@dataclass(frozen=True)
class Key:
    name: str = ""
    patterns: tuple[str, ...] = ("*",)
    priority: int | None = None
    is_admin: bool = True
    budget: TokenBudget | None = None

    def access(self, base: str) -> Access:
        return Access(self.name, self.patterns, base)

    def granted(self, priority: int | None) -> int | None:
        return max((each for each in (priority, self.priority) if each is not None), default=None)

    def headers(self) -> dict[str, str]:
        return self.budget.headers() if self.budget else {}


ALL_RIGHTS = Key()
"""That of PEFT_SERVE_API_KEY, of a Serve handle, and of anyone where there are no keys."""


class Keyring:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.is_locked = False
        self._by_digest: dict[str, Key] = {}
        self.replace(settings.keys)

    def replace(self, named: Mapping[str, KeySettings], locks: bool = False) -> None:
        """Revoking the last key opens nothing, and rotating one keeps what it has spent."""
        budgets = {key.name: key.budget for key in self._by_digest.values()}
        digest = key_digest(self._settings)
        self._by_digest = {digest: ALL_RIGHTS} if digest else {}
        for name, each in named.items():
            budget = self._budget(each.tokens_per_minute, budgets.get(name))
            key = Key(name, tuple(each.models), each.priority, each.admin, budget)
            self._by_digest |= dict.fromkeys(each.sha256, key)
        self.is_locked |= locks or bool(self._by_digest)

    def identify(self, given: str | None) -> Key:
        if not self.is_locked:
            return ALL_RIGHTS
        key = self._by_digest.get(digest_of((given or "").strip().encode("latin-1")))
        if key is None:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise RequestError(message, Fault.UNAUTHORIZED)
        return key

    def _budget(self, per_minute: int | None, earlier: TokenBudget | None) -> TokenBudget | None:
        if earlier and earlier.per_minute == per_minute:
            return earlier
        return TokenBudget(per_minute, self._settings.ingress_replicas) if per_minute else None
