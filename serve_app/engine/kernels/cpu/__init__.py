"""Kernels that Numba compiles for the CPU at hand. Importing `kernels` compiles them."""
