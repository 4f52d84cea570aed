"""From raw frames to the threads of a report."""
