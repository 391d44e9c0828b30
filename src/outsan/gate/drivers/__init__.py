"""What runs the stages in order: in the caller's process, or on both sides of a script's child."""
