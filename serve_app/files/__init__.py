"""Which files are meant, on disk or on the hub, and whether they are whole. Needs no torch."""
