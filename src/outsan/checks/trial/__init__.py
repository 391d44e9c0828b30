"""Running a model or trainer on a few batches, recording what happens, and leaving no trace."""
