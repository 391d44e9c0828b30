"""What goes wrong only on several ranks."""
