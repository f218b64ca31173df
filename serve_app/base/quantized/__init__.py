"""Quantized weights: one form for all of them, and a file for each format that becomes it."""
