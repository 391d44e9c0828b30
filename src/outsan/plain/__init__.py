"""Converts any output to plain nested tensors."""
