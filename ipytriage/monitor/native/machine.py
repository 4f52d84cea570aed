"""What differs between processors: the registers, by their DWARF numbers, and the system calls."""

from __future__ import annotations

import platform
from dataclasses import dataclass

PC = -1  # The program counter has no DWARF number everywhere.


@dataclass(frozen=True)
class Machine:
    places: dict[int, int]  # Of each register, in words of what ptrace gives.
    sp: int
    fp: int
    link: int | None  # The register in which a call leaves its return address.
    address_mask: int  # A signed return address has other bits set.
    calls: dict[int, str]  # The system calls that tell what a thread waits for.
    writes: tuple[int, ...]
    tgkill: int
    clone: int


def _calls(**numbers: tuple[int, ...]) -> dict[int, str]:
    return {number: name for name, group in numbers.items() for number in group}


X86_64 = Machine(
    places={**dict(enumerate((10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0))), PC: 16},
    sp=7,
    fp=6,
    link=None,
    address_mask=2**64 - 1,
    calls=_calls(
        futex=(202,),
        io=(0, 1, 19, 20, 42, 43, 44, 45, 46, 47, 288),
        poll=(7, 23, 232, 270, 271, 281, 441),
        sleep=(34, 35, 130, 230),
        process=(61, 247),
        exit=(231,),
        restart=(219,),
    ),
    writes=(1, 20),
    tgkill=234,
    clone=56,
)
AARCH64 = Machine(
    places={**{number: number for number in range(32)}, PC: 32},
    sp=31,
    fp=29,
    link=30,
    address_mask=2**48 - 1,
    calls=_calls(
        futex=(98,),
        io=(63, 64, 65, 66, 202, 203, 206, 207, 211, 212, 242),
        poll=(22, 72, 73, 441),
        sleep=(101, 115, 133),
        process=(95, 260),
        exit=(94,),
        restart=(128,),
    ),
    writes=(64, 66),
    tgkill=131,
    clone=220,
)
THIS = {"x86_64": X86_64, "aarch64": AARCH64}.get(platform.machine())
