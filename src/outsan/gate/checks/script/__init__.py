"""The script's own lines, and how it ends."""
