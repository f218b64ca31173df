"""The full model that adapters sit on: loading it, and sharing its weights."""
