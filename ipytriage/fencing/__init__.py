"""Makes a copy of a process consistent with what lies outside it: descriptors, shared memory and other processes.

It works through system calls alone, so the monitor can do it to a standby before any of its threads runs.
"""
