"""The code that runs inside the watched process, and answers the monitor."""
