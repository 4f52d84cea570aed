"""On a real NVIDIA GPU. They skip without one."""

import subprocess
import sys

import pytest

from ..support import kernel as kernel_module
from ..support.processes import CRASH

MIB = 2**20
TRAIN = "for _ in range(3):\n    opt.zero_grad(); model(torch.randn(8, 4, device='cuda')).sum().backward(); opt.step()"
MODEL = (
    "torch.manual_seed(0); model = torch.nn.Linear(4, 2).cuda(); opt = torch.optim.Adam(model.parameters())"
)
STATE = "model.weight.tolist(), str(model.weight.device), torch.rand(2, device='cuda').tolist()"


@pytest.fixture(scope="module")
def _gpu():
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        pytest.skip("there is no CUDA device")


@pytest.fixture
def kernel(_gpu, start_kernel, monkeypatch):
    monkeypatch.setattr(kernel_module, "cap_resources", None)  # CUDA reserves far more than it uses.
    started = start_kernel()
    started.ok("import resource, time, torch\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))")
    return started


def test_training_equals_the_plain_run(kernel):
    kernel.ok(f"{MODEL}\n{TRAIN}")
    expected = kernel.evaluate(STATE)
    kernel.ok(MODEL)
    kernel.ok(f"%%isolate\n{TRAIN}")
    assert (kernel.report()["backend"], kernel.evaluate(STATE)) == ("fresh", expected)


def test_the_kernel_gets_no_context_on_our_account(kernel):
    kernel.ok("%%isolate --backend fresh\ntotal = torch.ones(3, device='cuda').sum().item()")
    assert kernel.evaluate("total, torch.cuda.is_initialized()") == (3, False)


def test_a_device_side_assert_needs_no_restart(kernel):
    kernel.ok("x = torch.ones(3, device='cuda')")
    assert kernel.run("%%isolate\nx += 1\nx[torch.tensor([7], device='cuda')].cpu()").error == "CellCrashed"
    assert kernel.report()["diagnoses"][0]["family"] == "cuda-assert"
    assert kernel.evaluate("(x * 2).tolist()") == [2, 2, 2]


def test_more_than_half_of_the_device(kernel):
    if kernel.evaluate("torch.cuda.mem_get_info()[0] * 2 > __import__('psutil').virtual_memory().available"):
        pytest.skip("the host has too little memory for two copies")
    kernel.ok("big = torch.zeros(int(torch.cuda.mem_get_info()[0] * 0.55), dtype=torch.uint8, device='cuda')")
    kernel.run(f"%%isolate\nbig[0] = 9\n{CRASH}", timeout=280)
    kernel.ok("%%isolate\nbig[-1] = 5", timeout=280)
    assert kernel.evaluate("big[0].item(), big[-1].item()") == (0, 5)


def test_the_timeline_and_a_real_out_of_memory_error(kernel):
    hold = "torch.zeros(512 * 2**20, dtype=torch.uint8, device='cuda')"
    kernel.run(f"%%isolate --discard\nheld = {hold}; time.sleep(0.5)\ntorch.empty(2**42, device='cuda')")
    report = kernel.report()
    uses = [use for sample in report["memory"]["samples"] for use in (sample["gpu"] or {}).values()]
    assert max(use["allocated"] or 0 for use in uses) == pytest.approx(512 * MIB, rel=0.1)
    assert max(use["used"] or 0 for use in uses) > 512 * MIB
    assert (report["diagnoses"][0]["family"], report["memory"]["tensors"][0]["name"]) == ("cuda-oom", "held")
