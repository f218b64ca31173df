"""The operations that differ between devices. `contract.Kernels` defines them."""
