"""End a model's reasoning once it has used the tokens that the request allows for it."""

import torch
from torch import Tensor

from serve_app.text.turns.parser import ChatTurnParser


class ThinkingBudget:
    """A logits processor that makes the model write its closing mark."""

    def __init__(self, parser: ChatTurnParser, last_place: int, closing: list[int]) -> None:
        """`last_place` counts the prompt's tokens and the budget."""
        self._parser = parser
        self._last_place = last_place
        self._closing = closing

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        written = ids.shape[1] - self._last_place
        if not (self._parser.is_in_reasoning and 0 <= written < len(self._closing)):
            return logits
        forced = torch.full_like(logits, -torch.inf)
        forced[:, self._closing[written]] = 0
        return forced
