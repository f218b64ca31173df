"""What an encoder reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Source:
    tokens: list[int]
    token_types: Sequence[int] | None = None
    """Which text of a pair each token belongs to."""
    features: Tensor | None = None
    """Of speech: [mel bins, frames]. Then `tokens` only hold the places of its states."""
