"""Triton kernels, replayed from CUDA graphs."""
