"""Rows in, tokens out. Runs with only torch, triton, transformers and peft installed."""
