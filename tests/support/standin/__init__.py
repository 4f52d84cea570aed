"""A stand-in CUDA device for a CPU build of torch: `start_kernel(**Device(tmp_path).environment)`.

Tensors are really on "cuda", and `torch.cuda` is torch's own code. What a GPU makes hard is hard here too:

- All processes share one capacity. A process's share is freed when the last descriptor and the last mapping of
  its device file, FOLDER/dev/nvidiaN, have gone, so a fork keeps it.
- The host cannot read a device address. A fork has no device, pinned or managed memory, and cannot use CUDA.
- An index out of range is a device-side assert. The next call fails, and so does every later one.

It has no real streams, events, graphs, cuDNN or NVML, and its allocator never splits a segment.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from ..limits import ROOT
from ..needs import program

MIB = 2**20
HERE = Path(__file__).parent
ASSERT = "torch.ones(3, device='cuda')[torch.tensor([7], device='cuda')].cpu()"
_SLOTS, _SLOT, _FLOCK = 64, 2**44, "hhqqi4x"  # As in driver.cpp.


def build():
    """The folder of the two libraries. They are compiled once for each version of torch and of their source."""
    spec = importlib.util.find_spec("torch")
    if spec is None:
        pytest.skip("torch is not installed")
    torch = Path(spec.origin).parent
    if (torch / "lib/libtorch_cuda.so").exists():
        pytest.skip("the stand-in device needs a CPU build of torch")
    driver, backend = HERE / "driver.cpp", HERE / "backend.cpp"
    key = driver.read_bytes() + backend.read_bytes() + importlib.metadata.version("torch").encode()
    folder = Path(tempfile.gettempdir(), f"standin-{os.getuid()}-{hashlib.sha256(key).hexdigest()[:16]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libstandin.so").exists():
            compiler = [program("g++"), "-shared", "-fPIC", "-std=c++20"]
            cuda, partial = folder / "libcuda.so.1", folder / "partial"
            subprocess.run([*compiler, driver, "-Wl,-soname,libcuda.so.1", "-o", cuda], check=True)
            linked = [cuda, f"-L{torch}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run([*compiler, f"-I{torch}/include", backend, *linked, "-o", partial], check=True)
            partial.rename(folder / "libstandin.so")
    return folder


class Device:
    """`count` devices of `capacity` bytes each, of which every process that uses one takes `context` bytes."""

    def __init__(self, folder, capacity=256 * MIB, count=1, context=4 * MIB):
        self.capacity, self.context = capacity, context
        self.files = [Path(folder, "dev", f"nvidia{index}") for index in range(count)]
        self.files[0].parent.mkdir(parents=True, exist_ok=True)
        for file in self.files:
            file.write_bytes(bytes(4096))
        libraries = build()
        self.environment = {
            "PYTHONPATH": os.pathsep.join([str(HERE / "site"), str(ROOT)]),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(libraries), os.getenv("LD_LIBRARY_PATH")])),
            "STANDIN_LIBRARIES": str(libraries),
            "STANDIN_FOLDER": str(folder),
            "STANDIN_CAPACITY": str(capacity),
            "STANDIN_CONTEXT": str(context),
            "STANDIN_DEVICES": str(count),
        }

    def shares(self, index=0):
        """The bytes that each context holds, as nvidia-smi would list them."""
        with open(self.files[index], "r+b") as file:
            questions = (struct.pack(_FLOCK, fcntl.F_WRLCK, 0, slot * _SLOT, 1, 0) for slot in range(_SLOTS))
            answers = [struct.unpack(_FLOCK, fcntl.fcntl(file, fcntl.F_OFD_GETLK, one)) for one in questions]
        return [length - 1 for kind, _, _, length, _ in answers if kind != fcntl.F_UNLCK]

    def used(self, index=0):
        return sum(self.shares(index))
