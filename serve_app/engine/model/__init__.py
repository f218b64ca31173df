"""The forward pass, written once for every device against the kernels."""
