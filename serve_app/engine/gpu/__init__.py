"""The tuned path on a GPU: Triton kernels, replayed from CUDA graphs."""
