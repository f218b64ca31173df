"""A chat turn's reasoning and tool calls."""
