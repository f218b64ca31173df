"""The Model deployment."""
