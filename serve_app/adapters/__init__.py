"""From an adapter's files to the tensors that the kernels read."""
