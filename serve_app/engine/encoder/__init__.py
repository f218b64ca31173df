"""The continuous engine of an encoder. A row takes one step, and needs no cache."""
