"""What turns a row's hidden states into labels, a score or a vector."""
