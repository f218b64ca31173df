"""One row: its state, how its next token is chosen, and how that token becomes text."""
