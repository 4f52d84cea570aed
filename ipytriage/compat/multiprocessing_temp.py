"""Moves the folder in which `multiprocessing` makes its sockets and other temporary files."""

import multiprocessing.util

from .checks import UnsupportedVersionError, private, require


def set_temp_dir(folder: str) -> None:
    """`multiprocessing` chooses its folder once, and forks inherit it, so a later TMPDIR has no effect."""
    require("Python", multiprocessing.util, "get_temp_dir")
    multiprocessing.util.get_temp_dir = lambda: folder


def self_test() -> None:
    from multiprocessing import connection

    original = private("Python", multiprocessing.util, "get_temp_dir")
    try:
        set_temp_dir("/chosen")
        address = private("Python", connection, "arbitrary_address")("AF_UNIX")
    finally:
        multiprocessing.util.get_temp_dir = original
    # Some releases of Python 3.10 use abstract sockets, which are in no folder.
    if not address.startswith(("/chosen/", "\0")):
        raise UnsupportedVersionError.of(
            "Python", "`multiprocessing` does not ask `get_temp_dir` for its folder"
        )
