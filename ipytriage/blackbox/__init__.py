"""The black box is a record on disk that explains the death of a kernel which had no standby.

`recorder` writes it in the kernel, `server` adds the exit status, and `record` makes a report of it.
"""

from .recorder import descriptors, disown, install, kept_in_forks, take_over, uninstall

__all__ = ["descriptors", "disown", "install", "kept_in_forks", "take_over", "uninstall"]
