"""One prompt on its way to one answer. A row is only state: `finish` is what advances it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from serve_app.adapters.adapter import Adapter
from serve_app.engine.tasks.detokenize import Detokenizer, StopScanner, Vocabulary
from serve_app.engine.tasks.sampling import Sampler
from serve_app.messages import Options, Start, Token, Update


class TurnParser(Protocol):
    """Takes a chat's reasoning and tool calls out of its text."""

    def parse(self, update: Update) -> Update: ...


@dataclass(eq=False)
class Row:
    id: str
    adapter: Adapter
    prompt: list[int]
    options: Options
    start: Start
    """Sent with the first token."""
    sampler: Sampler
    eos_ids: frozenset[int]
    vocabulary: Vocabulary
    detokenizer: Detokenizer
    stops: StopScanner
    parser: TurnParser | None = None
    group: str = ""
    """The same for all rows of one request. Requests share an engine fairly."""
    answer: list[int] = field(default_factory=list)
    prompt_scores: list[Token] = field(default_factory=list)
    finished: bool = False
    cancelled: bool = False
    """Set from another thread. The engine ends the row at its next step."""

    @property
    def tokens_left(self) -> int:
        return (self.options.max_new_tokens or 1) - len(self.answer)

    @property
    def unscored(self) -> range:
        """The places in the prompt whose log probabilities are still wanted."""
        first = self.options.score_from or len(self.prompt)
        return range(first + len(self.prompt_scores), len(self.prompt))

    def token(
        self, token_id: int, logprob: float | None, likeliest: Sequence[tuple[int, float]]
    ) -> Token:
        alternatives = [self.vocabulary.token(*pair) for pair in likeliest]
        return self.vocabulary.token(token_id, logprob, alternatives)
