"""What layers keep between steps, keys and values or a state, and which row owns each part."""
