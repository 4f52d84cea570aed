"""What differs between processors: the registers, by their DWARF numbers, and the numbers of the system calls."""

from __future__ import annotations

import platform
from dataclasses import dataclass

PC = -1  # Not every processor gives the program counter a DWARF number.

# The system calls that show what a thread is waiting for, by the kind of wait.
_KINDS = {
    "futex": "futex",
    "io": "read write readv writev connect accept accept4 sendto recvfrom sendmsg recvmsg",
    "poll": "poll ppoll select pselect6 epoll_wait epoll_pwait epoll_pwait2",
    "sleep": "pause nanosleep clock_nanosleep rt_sigsuspend",
    "process": "wait4 waitid",
    "exit": "exit_group",
    "restart": "restart_syscall",
}
_KIND_BY_NAME = {name: kind for kind, names in _KINDS.items() for name in names.split()}
# The numbers come from <asm/unistd_64.h> and <asm-generic/unistd.h>. Calls are injected only on x86-64.
_X86_64_CALLS = {
    "read": 0, "write": 1, "close": 3, "poll": 7, "lseek": 8, "mmap": 9, "rt_sigaction": 13, "ioctl": 16,
    "readv": 19, "writev": 20, "select": 23, "pause": 34, "nanosleep": 35, "connect": 42, "accept": 43,
    "sendto": 44, "recvfrom": 45, "sendmsg": 46, "recvmsg": 47, "getsockname": 51, "getpeername": 52,
    "socketpair": 53, "getsockopt": 55, "clone": 56, "exit": 60, "wait4": 61, "semop": 65, "fcntl": 72,
    "flock": 73, "ftruncate": 77, "rt_sigtimedwait": 128, "rt_sigsuspend": 130, "sigaltstack": 131,
    "prctl": 157, "futex": 202, "io_getevents": 208, "restart_syscall": 219, "semtimedop": 220,
    "clock_nanosleep": 230, "exit_group": 231, "epoll_wait": 232, "epoll_ctl": 233, "tgkill": 234,
    "waitid": 247, "openat": 257, "pselect6": 270, "ppoll": 271, "set_robust_list": 273,
    "get_robust_list": 274, "tee": 276, "epoll_pwait": 281, "accept4": 288, "eventfd2": 290,
    "epoll_create1": 291, "dup3": 292, "pipe2": 293, "recvmmsg": 299, "sendmmsg": 307, "memfd_create": 319,
    "rseq": 334, "io_uring_enter": 426, "epoll_pwait2": 441,
}  # fmt: skip
_AARCH64_CALLS = {
    "epoll_pwait": 22, "read": 63, "write": 64, "readv": 65, "writev": 66, "pselect6": 72, "ppoll": 73,
    "exit_group": 94, "waitid": 95, "futex": 98, "nanosleep": 101, "clock_nanosleep": 115,
    "restart_syscall": 128, "tgkill": 131, "rt_sigsuspend": 133, "accept": 202, "connect": 203, "sendto": 206,
    "recvfrom": 207, "sendmsg": 211, "recvmsg": 212, "clone": 220, "accept4": 242, "wait4": 260,
    "epoll_pwait2": 441,
}  # fmt: skip


@dataclass(frozen=True)
class Machine:
    places: dict[int, int]  # Each register's index among the words of NT_PRSTATUS.
    sp: int
    fp: int
    link: int | None  # The register in which a call leaves its return address.
    address_mask: int  # Pointer authentication sets the other bits of a return address.
    calls: dict[str, int]

    @property
    def clone(self) -> int:
        return self.calls["clone"]

    def call_name(self, number: int | None) -> str:
        return next((name for name, own in self.calls.items() if own == number), "")

    def call_kind(self, number: int | None) -> str | None:
        return _KIND_BY_NAME.get(self.call_name(number))


X86_64 = Machine(
    places={**dict(enumerate((10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0))), PC: 16},
    sp=7,
    fp=6,
    link=None,
    address_mask=2**64 - 1,
    calls=_X86_64_CALLS,
)
AARCH64 = Machine(
    places={**{number: number for number in range(32)}, PC: 32},
    sp=31,
    fp=29,
    link=30,
    address_mask=2**48 - 1,
    calls=_AARCH64_CALLS,
)
THIS = {"x86_64": X86_64, "aarch64": AARCH64}.get(platform.machine())
