"""Linux's Landlock, with which an unprivileged process gives up the right to write outside chosen folders."""

import os
import struct
import sys
from collections.abc import Iterable

from ..common.syscalls import OwnSyscalls

_SYS_CREATE_RULESET, _SYS_ADD_RULE, _SYS_RESTRICT_SELF = 444, 445, 446
_CREATE_RULESET_VERSION, _RULE_PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
_RESTRICT_SELF_TSYNC = (
    1 << 3
)  # From ABI 8, this flag applies the rules to the threads that already exist too.
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = (1 << 13) - (1 << 4)  # The bits from LANDLOCK_ACCESS_FS_REMOVE_DIR to ..._FS_MAKE_SYM.


def _abi() -> int:
    if sys.platform != "linux":
        return 0
    return OwnSyscalls()("syscall", _SYS_CREATE_RULESET, 0, 0, _CREATE_RULESET_VERSION)


def is_available() -> bool:
    return _abi() > 0


def restrict_writes(folders: Iterable[str], existing_files_in: Iterable[str]) -> None:
    """Allow any change in `folders`, writes to the files that exist in `existing_files_in`, and no other.

    The rules are permanent, and bind every thread and process that starts later. A missing folder is skipped.
    """
    call, abi = OwnSyscalls(), _abi()

    def checked(result: int) -> int:
        if result < 0:
            raise OSError(-result, f"Landlock could not be applied: {os.strerror(-result)}")
        return result

    writes = _WRITE_FILE | (_TRUNCATE if abi >= 3 else 0)
    every = writes | _REMOVE_AND_MAKE | (_REFER if abi >= 2 else 0)
    ruleset = checked(call("syscall", _SYS_CREATE_RULESET, struct.pack("Q", every), 8, 0))
    for path, rights in {**dict.fromkeys(existing_files_in, writes), **dict.fromkeys(folders, every)}.items():
        if os.path.isdir(path):
            folder = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", rights, folder)  # struct landlock_path_beneath_attr
            checked(call("syscall", _SYS_ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0))
            os.close(folder)
    checked(call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    checked(call("syscall", _SYS_RESTRICT_SELF, ruleset, _RESTRICT_SELF_TSYNC if abi >= 8 else 0))
    os.close(ruleset)
