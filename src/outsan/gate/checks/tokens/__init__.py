"""What the model is trained to predict, and from what."""
