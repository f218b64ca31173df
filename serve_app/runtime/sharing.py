"""Which rows may reuse each other's prefixes.

A reused prefix makes an answer come sooner, which tells that someone has sent the same tokens.
So a request that names no scope shares only what tells it nothing: the operator's text, the rows
of the same request, and a whole earlier turn that it continues. API keys share nothing.
"""

import hashlib
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cachetools import LRUCache

from serve_app.engine.cache.blocks import Sharing
from serve_app.engine.tasks.row import Row
from serve_app.events import Update
from serve_app.messages import Chat, RowSpec, images_of, text_of
from serve_app.text.truncation import shared_length

_REMEMBERED_TOKENS = 2_000_000
_LEAST_TOKENS_COUNTED = 1000  # which bounds the number of turns that a lookup goes through


@dataclass(frozen=True)
class _Turn:
    tokens: Sequence[int]
    """Those of the prompt, and of the answer if the transcript has all of it."""
    sharing: Sharing
    size: int


class Scopes:
    def __init__(self, prefix_cache: bool | Literal["scoped"]) -> None:
        self.is_scoped = prefix_cache == "scoped"
        self._turns = LRUCache[str, _Turn](_REMEMBERED_TOKENS, lambda turn: turn.size)
        self._lock = threading.Lock()

    def sharing(self, spec: RowSpec, ids: list[int], opening: Sequence[int]) -> Sharing:
        """`opening` is the operator's text, as tokens."""
        caller = spec.caller
        key = caller.access.key
        if not self.is_scoped:
            return Sharing(_named("salt", key, caller.cache_salt) or f"key {key}")
        operators = ((shared_length(ids, opening), f"operator {key}"),)
        scope = (
            _named("salt", key, caller.cache_salt)
            or _named("cache key", key, caller.cache_key)
            or _named("user", key, caller.user)
        )
        if scope:
            return Sharing(scope, operators)
        inherited = self._inherited(spec, ids) or operators
        return Sharing(f"request {spec.request_id or spec.id}", inherited, outlives_request=False)

    def remember(self, spec: RowSpec, row: Row, updates: Sequence[Update]) -> None:
        """Let a later request that repeats this whole turn reuse its tokens."""
        sharing = row.sharing
        answer = "".join(update.text for update in updates)
        if sharing.outlives_request or not (answer or isinstance(spec.prompt, Chat)):
            return
        tokens = row.prompt
        if not any(update.reasoning or update.tool_calls for update in updates):
            tokens = tokens + [update.token.id for update in updates]
        transcript = _transcript(spec, answer)
        size = max(len(tokens), len(transcript) // 4, _LEAST_TOKENS_COUNTED)
        if transcript and size <= _REMEMBERED_TOKENS:
            with self._lock:
                self._turns[transcript] = _Turn(array("i", tokens), sharing, size)

    def _inherited(self, spec: RowSpec, ids: list[int]) -> tuple[tuple[int, str], ...]:
        """The scopes of the longest turn that it continues, as far as their tokens agree."""
        transcript = _transcript(spec)
        with self._lock:
            continued = max(filter(transcript.startswith, self._turns), key=len, default=None)
            if continued is None:
                return ()
            turn = self._turns[continued]
        reach = shared_length(ids, turn.tokens)
        earlier = ((min(end, reach), scope) for end, scope in turn.sharing.inherited)
        return (*earlier, (reach, turn.sharing.scope))


def _named(kind: str, key: str, value: str | None) -> str | None:
    return f"{kind} {hashlib.sha256(ascii((key, value)).encode()).hexdigest()}" if value else None


def _transcript(spec: RowSpec, answer: str | None = None) -> str:
    """A text with which the transcript of any continuation begins. Token ids have none."""
    prompt = spec.prompt
    key = spec.caller.access.key
    if isinstance(prompt, str):
        return f"{key}\0text\0{prompt}{(answer or '').rstrip()}"
    if not isinstance(prompt, Chat):
        return ""
    # All that can reach the prompt is in it, or one who knew only the words could probe the rest.
    parts = [key, repr((prompt.tools and prompt.tools.definitions, prompt.template_arguments))]
    for message in prompt.messages:
        rest = {key: value for key, value in message.items() if key != "content"}
        rest["images"] = images_of(message["content"])
        parts += [message["role"], text_of(message["content"]).strip(), repr(rest)]
    if answer is not None:
        parts += ["assistant", answer.strip()]
    return "".join(f"{part!r}\0" for part in parts)
