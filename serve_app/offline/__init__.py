"""Work that needs the model and no server: `check`, `eval` and `batch`."""
