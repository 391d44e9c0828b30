"""Everything that knows how a model is trained."""
