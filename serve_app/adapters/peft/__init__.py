"""Load an adapter with PEFT itself, and describe what it changed."""
