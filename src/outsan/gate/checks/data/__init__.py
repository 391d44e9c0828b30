"""The rows of the datasets."""
