"""The evaluation loop, its metrics, and generation."""
