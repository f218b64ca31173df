"""Tensor parallelism: weights of which each rank holds a shard."""
