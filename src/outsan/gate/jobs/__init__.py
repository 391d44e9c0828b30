"""The kinds of job behind one protocol, and the one way to take a step and to undo it."""
