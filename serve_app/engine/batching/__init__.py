"""Which tokens of which rows run in each step. There are no tensors here."""
