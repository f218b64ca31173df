"""The model's layers, written once for every device against the kernels."""
