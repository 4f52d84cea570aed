"""Starts a child, from a spare interpreter or as a plain fork."""
