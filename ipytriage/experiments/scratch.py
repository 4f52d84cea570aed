"""The folder in which one of Minimize's runs works, and the confinement of its writes to that folder."""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from ..common.logs import suppress
from ..compat.multiprocessing_temp import set_temp_dir
from . import landlock

_MOST_ENTRIES, _MOST_BYTES = 400, 64 * 2**20  # Each run gets a copy of this much of the working directory.
_SHARED_MEMORY = "/dev/shm"  # Semaphores and shared tensors are files here, so it has to stay writable.
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


@dataclass(frozen=True)
class Scratch:
    root: str
    original: (
        str | None
    )  # The working directory that `work` is a copy of. With None, the cell runs in the real one.
    confined: bool

    @property
    def work(self) -> str:
        return os.path.join(self.root, "work")

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """Each run starts with the same files under the same names, whatever an earlier run did."""
        # The used folder is moved away first, so that its name is free even if some file cannot be deleted.
        with tempfile.TemporaryDirectory(dir=os.path.dirname(self.root), ignore_cleanup_errors=True) as used:
            try:
                os.makedirs(os.path.join(self.root, "tmp"))
                if self.original:
                    _mirror(self.original, self.work)
                yield
            finally:
                with suppress(FileNotFoundError):
                    os.rename(self.root, os.path.join(used, "run"))

    def enter(self) -> None:
        """Move the calling process into the folder, and confine its writes if that is wanted."""
        temporary = os.path.join(self.root, "tmp")
        set_temp_dir(temporary)
        if self.original:
            os.chdir(self.work)
            os.environ["TMPDIR"] = tempfile.tempdir = temporary
        if self.confined:
            _disconnect_open_files()
            landlock.restrict_writes([self.root, _SHARED_MEMORY], existing_files_in=["/dev", "/proc"])

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.root}/")

    def users_file(self, path: str, shared_before: frozenset[str]) -> str | None:
        """Return the existing file of the user's that this resolved path names, or is the copy of."""
        if self.original and f"{path}/".startswith(f"{self.work}/"):
            path = self.original + path.removeprefix(self.work)
        elif path.startswith(f"{_SHARED_MEMORY}/") and not self.holds(path):
            if path.split("/")[3] not in shared_before:
                return None
        elif self.holds(path) or path.startswith(("/dev/", "/proc/")):
            return None
        return path if os.path.lexists(path) else None


def shared_memory_names() -> frozenset[str]:
    return frozenset(os.listdir(_SHARED_MEMORY) if os.path.isdir(_SHARED_MEMORY) else ())


def _mirror(source: str, target: str) -> None:
    """Copy the nearest folders and their smallest files, and make links to the rest."""
    entries_left, bytes_left, waiting = _MOST_ENTRIES, _MOST_BYTES, deque([(source, target)])
    while waiting:
        folder, copy = waiting.popleft()
        try:
            # Another file system may be slow, or be one like /proc, whose files cannot all be read.
            names = os.listdir(folder) if os.stat(folder).st_dev == os.stat(source).st_dev else None
        except OSError:
            names = None
        is_scratch = os.path.dirname(os.path.dirname(target)) == folder
        if copy != target and (names is None or len(names) > entries_left or is_scratch):
            os.symlink(folder, copy)
            continue
        os.mkdir(copy)
        entries_left -= len(names or ())
        paths = (os.path.join(folder, name) for name in names or ())
        for size, path in sorted((_size(path), path) for path in paths):
            new = os.path.join(copy, os.path.basename(path))
            if os.path.isdir(path) and not os.path.islink(path):
                waiting.append((path, new))
            elif size <= bytes_left and entries_left >= 0 and _copied(path, new):
                bytes_left -= size
            else:
                os.symlink(path, new)


def _size(path: str) -> int:
    try:
        return os.lstat(path).st_size
    except OSError:
        return 0


def _copied(path: str, new: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(path) and not os.path.islink(path):
            shutil.copy2(path, new)
    return os.path.lexists(new)


def _disconnect_open_files() -> None:
    """Landlock checks a file only when it is opened, so replace the files and memory maps that are open already."""
    # These modules can be imported only on Linux.
    from ..common.maps import read_maps
    from ..common.syscalls import OwnSyscalls, memory_file, move_descriptor
    from ..fencing.descriptors import read_table

    call = OwnSyscalls()
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE | _MAP_FIXED
    for mapping in read_maps(call.pid).shared():
        if not mapping.deleted and os.path.isfile(mapping.path):
            with open(mapping.path, "rb") as file:
                result = call(
                    "mmap", mapping.start, mapping.size, access, flags, file.fileno(), mapping.offset
                )
            if result < 0:
                raise OSError(-result, os.strerror(-result), mapping.path)
    for found in read_table(call.pid).values():
        if found.kind == "file" and not found.deleted and found.access != os.O_RDONLY:
            is_log = found.access == os.O_WRONLY
            new = memory_file(call) if is_log else os.open(found.target, os.O_RDONLY)
            os.lseek(new, found.offset, os.SEEK_SET)
            move_descriptor(call, new, found.number, found.inheritable)
