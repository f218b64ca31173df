"""Wire formats, to and from messages. Nothing here imports Ray or torch."""
