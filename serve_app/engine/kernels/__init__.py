"""The operations that differ between devices. `plain.Kernels` defines them."""
