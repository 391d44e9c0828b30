"""Checkpoints, the best model, the final save, the reload and the resume."""
