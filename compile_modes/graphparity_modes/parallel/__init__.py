"""Tensor parallelism: real processes, each with its own shard of the weights."""
