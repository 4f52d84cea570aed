"""The stand-in device is as hard to live with as a real one. Other tests rely on each of these."""

import os
import select
import subprocess
import sys

from ..support.limits import cap_resources, user_environment
from ..support.standin import MIB, Device

SCRIPT = """
import os, pytest, signal, sys, torch
held = torch.ones(40 * 2**20, dtype=torch.uint8, device='cuda')
with pytest.raises(torch.OutOfMemoryError):
    held.clone()
pinned = torch.ones(3).pin_memory()
if not os.fork():
    pinned.sum()
    os._exit(0)
assert os.WTERMSIG(os.wait()[1]) == signal.SIGSEGV
held[torch.tensor([2**30], device='cuda')]
for call in (torch.cuda.synchronize, held.cpu, torch.cuda.mem_get_info):
    with pytest.raises(RuntimeError, match='device-side assert triggered'):
        call()
if not os.fork():
    with pytest.raises(RuntimeError, match='Cannot re-initialize CUDA'):
        torch.cuda.synchronize()
    print(os.getpid(), flush=True)
    sys.stdin.read()
os._exit(0)
"""


def test_errors_stick_and_a_fork_keeps_memory_that_it_cannot_use(tmp_path):
    device = Device(tmp_path, capacity=64 * MIB)
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        env=user_environment(**device.environment),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=cap_resources,
    ) as process:
        fork = os.pidfd_open(int(process.stdout.readline()))
        assert process.wait() == 0
        assert device.used() // MIB == 44
        process.stdin.close()
        select.select([fork], [], [])
        os.close(fork)
    assert device.used() == 0
