"""Each test here runs on the stand-in device, and on a real GPU if there is one."""

import contextlib
import functools
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import pytest

from ..support import kernel as kernel_module
from ..support.kernel import Kernel
from ..support.limits import ROOT
from ..support.standin import MIB, Device

# It leaves the tests 6 GiB, so that filling most of the device takes as long on any GPU.
BALLAST = """
import torch
held = torch.empty(max(torch.cuda.mem_get_info()[0] - 6 * 2**30, 0), dtype=torch.uint8, device="cuda")
print("ready", flush=True)
input()
"""


@dataclass(frozen=True)
class Gpu:
    environment: dict
    is_real: bool

    @contextlib.contextmanager
    def kernel(self):
        """With ipytriage loaded and torch imported, and CUDA not yet initialised."""
        # The kernel's sockets live in this folder, and pytest's own paths are too long for a socket.
        folder = tempfile.mkdtemp(prefix="kernel")
        with pytest.MonkeyPatch.context() as patch:
            if self.is_real:  # CUDA reserves far more than it uses, so memory cannot be capped.
                no_cores = functools.partial(resource.setrlimit, resource.RLIMIT_CORE, (0, 0))
                patch.setattr(kernel_module, "cap_resources", no_cores)
            started = Kernel(folder, **self.environment)
        try:
            started.ok("%load_ext ipytriage\nimport os, ipytriage, torch")
            yield started
        finally:
            started.close()
            shutil.rmtree(folder)


@pytest.fixture(scope="module", params=["stand-in", "real"])
def gpu(request, tmp_path_factory):
    if request.param == "stand-in":
        device = Device(tmp_path_factory.mktemp("device"), capacity=128 * MIB)
        # The stand-in computes on the CPU, where OpenMP's threads are slow on a busy machine.
        yield Gpu(device.environment | {"OMP_NUM_THREADS": "1"}, is_real=False)
        return
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", BALLAST], text=True, **pipes) as ballast:
        if ballast.stdout.readline() != "ready\n":
            # With a driver, a skip would let a run that has proved nothing pass.
            give_up = pytest.fail if os.path.exists("/dev/nvidiactl") else pytest.skip
            give_up(f"torch cannot use a GPU ({ballast.stderr.read().strip().splitlines()[-1:]})")
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        yield Gpu({"PYTHONPATH": path}, is_real=True)


@pytest.fixture
def new_kernel(gpu):
    with gpu.kernel() as started:
        yield started


@pytest.fixture(scope="module")
def _lasting_kernel(gpu):
    with gpu.kernel() as started:
        yield started


@pytest.fixture
def kernel(_lasting_kernel):
    """One for a whole file, with a CUDA context and no variables left from the last test."""
    _lasting_kernel.ok("""
        %isolate off
        %reset -f
        %config TriageMagics.gpu_copy_limit = '1G'
        %config TriageMagics.protect = True
        import gc, os, ipytriage, torch
        gc.collect()
        torch.ones(1, device='cuda')
        torch.cuda.empty_cache()
        """)
    return _lasting_kernel
