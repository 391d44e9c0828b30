"""`patch`: evaluation, the exact loss and checkpoints for a transformers Trainer. Also `ddp_safe`."""
