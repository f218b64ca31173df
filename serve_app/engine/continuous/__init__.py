"""The engine with one running batch, which rows join and leave at every step."""
