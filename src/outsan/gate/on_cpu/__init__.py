"""Tiny twins, and what stands in for GPUs and sharding on a CPU."""
