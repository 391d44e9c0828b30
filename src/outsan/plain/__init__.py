"""Turning any output into plain nested tensors."""
