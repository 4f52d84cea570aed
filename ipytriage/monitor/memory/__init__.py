"""The memory timeline and the limits on it."""
