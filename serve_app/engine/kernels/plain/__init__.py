"""The kernels in plain PyTorch. They run on any device, and are the reference."""
