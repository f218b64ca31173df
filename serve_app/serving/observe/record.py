"""What is known of a request once it has ended. It holds none of the user's text."""

from collections.abc import Sequence
from dataclasses import dataclass

from serve_app.events import Result, Start


@dataclass(frozen=True, kw_only=True)
class Record:
    request_id: str
    key: str
    base: str
    outcome: str
    seconds: float
    start: Start | None = None
    """None unless it has reached its adapter."""
    results: Sequence[Result] = ()
    first_token_s: float = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
