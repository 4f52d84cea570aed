"""Brings a copy of a process into step with the world: its descriptors, its shared memory and its processes.

It works through system calls alone, so the monitor can do it to a standby before any of its threads runs.
"""
