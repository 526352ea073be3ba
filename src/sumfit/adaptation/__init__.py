"""Training an encoder on the first task, before it is frozen."""
