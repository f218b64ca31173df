"""One prompt on its way to one answer. A row is only state: `finish` is what advances it."""

from dataclasses import dataclass, field

from serve_app.artifacts.adapter import Adapter
from serve_app.engine.requests.sampling import Sampler
from serve_app.engine.requests.text import Detokenizer, StopScanner, Vocabulary
from serve_app.messages import Options, Start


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
    answer: list[int] = field(default_factory=list)
    finished: bool = False
    cancelled: bool = False
    """Set from another thread. The engine ends the row at its next step."""

    @property
    def tokens_left(self) -> int:
        return (self.options.max_new_tokens or 1) - len(self.answer)
