"""Advice fits the system, the GPU's vendor, the framework and the launcher."""

import re
from dataclasses import replace

import pytest

from ipytriage import Report, explain, parsing
from ipytriage.common.platform import Platform, recognise
from ipytriage.diagnosis import diagnose
from ipytriage.diagnosis.catalogue import CATALOGUE
from ipytriage.diagnosis.facts import Facts
from ipytriage.report import Memory

from ..support.text import dedented
from .advice import advice

pytestmark = pytest.mark.quick

EXAMPLES = [parsing.read(entry.example) for entry in CATALOGUE if isinstance(entry.example, str)]
FOREIGN = {
    "windows": r"lscpu|dmesg|ulimit|\bldd\b|\bgrep\b|^export |^unset |sudo|/dev/shm|\bLD_|otool|^[^#\n]*-c '",
    "macos": r"lscpu|dmesg|\bldd\b|/dev/shm|\bLD_|nvidia-smi",
    "amd": r"nvidia-smi|compute-sanitizer|CUDA_LAUNCH_BLOCKING|(?i:cudnn)",
    "jax": r"(?i:torch)|DataLoader|num_workers|\.detach\(|\.cpu\(",
    "slurm": r"docker|kubectl",
}


@pytest.mark.parametrize(
    ("text", "traits"),
    [
        ('File "C:\\work\\chat.py", line 6', "windows"),
        ("It works on Ubuntu.\nExitCode: 3221225477", "windows"),
        (
            dedented("""
                OS: macOS 14.2 (arm64)
                ROCM used to build PyTorch: N/A
                MIOpen runtime version: N/A
                """),
            "macos",
        ),
        ("RuntimeError: CUDA error: HIPBLAS_STATUS_INTERNAL_ERROR", "amd torch"),
        (
            dedented("""
                PyTorch version: 2.4.0+cu121
                ROCM used to build PyTorch: N/A
                HIP runtime version: N/A
                """),
            "nvidia torch",
        ),
        ("jaxlib.xla_extension.XlaRuntimeError: CUDA_ERROR_OUT_OF_MEMORY", "nvidia jax"),
        ("$ python -m mlx_lm.generate", "macos apple mlx"),
        ("slurmstepd: error: Detected 1 oom_kill event, in a docker image", "linux slurm"),
        ("Segmentation fault", ""),
    ],
)
def test_the_platform_is_recognised(text, traits):
    assert recognise(text.splitlines()).traits == set(traits.split())


@pytest.mark.parametrize("trait", FOREIGN)
def test_no_entry_gives_advice_for_another_platform(trait, monkeypatch):
    def given(platform):
        monkeypatch.setattr(Facts, "platform", platform)
        whole = "\n".join(advice(found) for report in EXAMPLES for found in diagnose(report).diagnoses)
        return re.sub(r"Search the .*", "", whole)  # That sentence quotes the example.

    foreign = re.compile(FOREIGN[trait], re.MULTILINE)
    assert foreign.search(given(Platform(frozenset({"linux", "nvidia", "torch", "docker"}))))
    assert foreign.findall(given(Platform(frozenset({trait})))) == []


@pytest.mark.parametrize(
    ("text", "present", "absent"),
    [
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", "sbatch --mem=", "docker"),
        ("Reason: OOMKilled", "kubectl", "sbatch"),
        ("Killed", "dmesg", "batch"),
        (
            "RuntimeError: HIP error: an illegal memory access was encountered",
            "AMD_SERIALIZE_KERNEL",
            "CUDA_LAUNCH",
        ),
        (
            'File "C:\\a.py", line 1\nOMP: Error #15: Initializing libiomp5md.dll',
            'set "KMP_DUPLICATE',
            "export",
        ),
        ("Illegal instruction (core dumped)", "lscpu", "ATEN_CPU"),
        ("DataLoader worker (pid 7) is killed by signal: Bus error.", "--shm-size", "kubectl"),
        ("corrupted size vs. prev_size", "--guard", "ThreadPoolExecutor"),
        (
            dedented("""
                torch==2.4.0
                Traceback (most recent call last):
                  File "/env/site-packages/jax/_src/api.py", line 9, in run
                XlaRuntimeError: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered
                """),
            "compute-sanitizer",
            "TORCH",
        ),
    ],
)
def test_the_advice_for_a_platform(text, present, absent):
    given = "\n".join(map(advice, explain(text).diagnoses))
    assert present in given and absent not in given


def test_a_live_report_takes_its_launcher_from_the_environment():
    killed = Report("killed", cell="train()", signal="SIGKILL", memory=Memory(oom_killed=True))
    in_job = replace(killed, environment={"platform": "Linux 6.1", "variables": {"SLURM_JOB_ID": "7"}})
    assert "sbatch" in advice(diagnose(in_job).diagnoses[0])
    assert "sbatch" not in advice(diagnose(killed).diagnoses[0])
