"""Reads Python frames, and turns raw frames into the threads of a report."""
