"""Which version each name stands for, and where its files are. It needs no torch."""
