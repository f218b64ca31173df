"""Which experts a step's tokens go to, sorted on the device, so that the host need not wait."""

import torch
from torch import Tensor

from serve_app.engine.model.batch import Batch


class Routing:
    """One line for each token and each of its experts, by expert and then by token.

    So the lines of an expert lie together, and among them those of a segment.
    """

    def __init__(self, chosen: Tensor, experts: int, batch: Batch) -> None:
        """`chosen` is [tokens, experts for each token]."""
        by_expert, self.choices = chosen.flatten().long().sort(stable=True)
        """Each line's place in the flattened `chosen`."""
        self.lines = self.choices.argsort()
        """The inverse: each choice's line."""
        self.tokens = self.choices // chosen.shape[1]
        self.adapter_tables = batch.adapter_tables[self.tokens]
        self.starts = torch.searchsorted(by_expert, torch.arange(experts + 1, device=chosen.device))
        """Each expert's first line, and then the number of lines."""
