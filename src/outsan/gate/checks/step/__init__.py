"""A training step, the optimizer and the callbacks."""
