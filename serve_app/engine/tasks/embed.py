"""The task of turning a text into a vector."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import normalize

from serve_app.adapters.heads.kinds import Embedder, Reads
from serve_app.engine.tasks.row import Row, require_finite
from serve_app.errors import RequestError
from serve_app.messages import Embedded, Event


@dataclass(frozen=True, kw_only=True)
class Embed:
    head: Embedder
    prompt_tokens: int
    """How many tokens the model's own prompt takes, before the text."""
    dimensions: int | None
    normalizes: bool

    @property
    def reads(self) -> Reads:
        return self.head.reads

    def finish(self, row: Row, states: Tensor) -> Event:
        vector = require_finite(self.head(states, self.prompt_tokens))
        if self.dimensions and self.dimensions > len(vector):
            message = f"dimensions: this model's vectors have {len(vector)}."
            raise RequestError(message, field="dimensions")
        vector = vector[: self.dimensions or self.head.dimensions]
        if self.normalizes:
            vector = normalize(vector, dim=0)
        return Embedded(row.id, row.start, vector.cpu().numpy().tobytes(), self.head.similarity)
