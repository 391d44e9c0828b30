"""Commands and launchers, the child that runs them, and how it ends."""
