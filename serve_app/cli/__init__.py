"""The `peft-serve` command."""
