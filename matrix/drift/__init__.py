"""The comparison of every architecture between neighbouring versions, which docs/drift.md reports."""
