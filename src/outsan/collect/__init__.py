"""Joining batches, on one process or across ranks."""
