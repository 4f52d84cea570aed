"""The NVML binding, against a stand-in library that nvidia-ml-py reads too."""

import ast
import sys
from pathlib import Path

import pytest

from ipytriage.monitor.memory.nvml import Nvml, NvmlError

from ..support.processes import compile_library, run_program
from ..support.scripts import watch

SOURCE = (Path(__file__).parent / "nvml.c").read_text()
GIB = 2**30
ABORTS_SOON = """
import os, time
time.sleep(0.3)
os.abort()
"""
THEIRS = """
import pynvml as n
n.nvmlInit()
handles = [n.nvmlDeviceGetHandleByIndex(i) for i in range(n.nvmlDeviceGetCount())]
memory = lambda h: n.nvmlDeviceGetMemoryInfo(h, n.nvmlMemory_v2)
held = lambda h: {p.pid: p.usedGpuMemory for p in n.nvmlDeviceGetComputeRunningProcesses(h)}
print([(n.nvmlDeviceGetName(h), n.nvmlDeviceGetUUID(h), memory(h).total, memory(h).used, held(h)) for h in handles])
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_library(tmp_path_factory.mktemp("nvml"), "libnvidia-ml.so.1", SOURCE)


def test_nvidias_binding_reads_the_same_numbers(library):
    nvml = Nvml(str(library))
    ours = [
        (g.name, g.uuid, nvml.memory(g).total, nvml.memory(g).used, nvml.processes(g)) for g in nvml.gpus()
    ]
    assert ours == ast.literal_eval(
        run_program(sys.executable, "-c", THEIRS, LD_LIBRARY_PATH=library.parent).stdout
    )
    assert (ours[1][3], ours[1][4][5000000]) == (3 * GIB, None)


def test_an_old_driver_lacks_symbols(tmp_path):
    nvml = Nvml(str(compile_library(tmp_path, "old", SOURCE, "-DOLD")))
    first = nvml.gpus()[0]
    assert (nvml.memory(first).used, nvml.processes(first)[5000039]) == (3 * GIB, 39_000)


def test_mig_slices_stand_for_their_device(library, monkeypatch):
    monkeypatch.setenv("MIG", "1")
    assert [gpu.index for gpu in Nvml(str(library)).gpus()] == ["0", "1/0", "1/2"]


@pytest.mark.parametrize("code", [3, 999])
def test_a_known_and_an_unknown_error_code(library, monkeypatch, code):
    nvml = Nvml(str(library))
    monkeypatch.setenv("FAIL", f"nvmlDeviceGetMemoryInfo:{code}")
    with pytest.raises(NvmlError, match=f"code {code}"):
        nvml.memory(nvml.gpus()[0])


def test_the_monitor_samples_the_visible_devices(library, tmp_path):
    _, report = watch(
        tmp_path, "import time\ntime.sleep(0.5)", LD_LIBRARY_PATH=library.parent, CUDA_VISIBLE_DEVICES=1
    )
    (use,) = report.memory.samples[-1].gpu.values()
    assert (use.used, use.process, report.environment["driver"]) == (3 * GIB, None, "555.1")
    assert [(device.id, device.total) for device in report.memory.devices] == [("1", 16 * GIB)]


def test_the_visible_devices_may_be_chosen_after_loading(library, start_kernel):
    kernel = start_kernel(LD_LIBRARY_PATH=library.parent)
    for backend, visible in (("fork", "1"), ("fresh", "0")):
        kernel.ok(f"%env CUDA_VISIBLE_DEVICES={visible}")
        kernel.ok(f"""
            %%isolate --backend {backend}
            import time
            time.sleep(0.5)
            """)
        assert [device["id"] for device in kernel.report()["memory"]["devices"]] == [visible]


def test_a_broken_driver_gives_a_notice_and_no_data(library, tmp_path):
    _, report = watch(
        tmp_path,
        ABORTS_SOON,
        LD_LIBRARY_PATH=library.parent,
        FAIL="nvmlInit:18",
    )
    assert [notice.code for notice in report.notices] == ["no-gpu-timeline"]
    assert {sample.gpu for sample in report.memory.samples} == {None}
