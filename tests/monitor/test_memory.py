"""The timeline, and the limits that it enforces."""

import random
import subprocess
import sys

import pytest

from ipytriage.monitor import Ceiling, Limits, Monitor, Timeline, parse_size
from ipytriage.report import Sample

from ..support.scripts import watch
from ..support.text import dedented

MIB = 2**20


def test_a_short_spike_shows_with_its_line(tmp_path):
    _, report = watch(
        tmp_path,
        dedented("""
            import time
            time.sleep(2.3)
            block = b'x' * (300 * 2**20)
            time.sleep(0.2)
            del block
            time.sleep(0.3)
            """),
    )
    peak = max(report.memory.samples, key=lambda sample: sample.host)
    assert peak.host - report.memory.samples[-1].host == pytest.approx(300 * MIB, rel=0.1)
    assert peak.line in (3, 4) and peak.gpu is None


def test_a_sample_has_its_line_before_the_monitor_hears_of_the_start(tmp_path):
    script = tmp_path / "early.py"
    script.write_text("import os\nos.write(1, b'\\n') and os.read(0, 1)")
    monitor = Monitor()
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            watching = monitor.watch(Limits(trace=False))
            watching.attach(child.pid)
            report = watching.finish(0, True, None, ())
        finally:
            monitor.close()
    last = report.memory.samples[-1]
    assert (last.file, last.line) == (str(script), 2)


def test_pages_shared_with_workers_count_once(tmp_path):
    source = dedented("""
        import os, time
        block = b'x' * (300 * 2**20)
        for _ in range(3):
            if os.fork() == 0:
                time.sleep(1.5)
                os._exit(0)
        os.wait()
        """)
    _, report = watch(tmp_path, source)
    assert max(len(sample.workers) for sample in report.memory.samples) == 3
    assert 280 * MIB < max(sample.host for sample in report.memory.samples) < 380 * MIB


def test_the_limit_stops_a_cell_and_shows_where(shared_kernel, backend):
    shared_kernel.run(f"""
        %%isolate --backend {backend} --memory-limit 200M
        import time
        kept = []
        for _ in range(400):
            kept.append(b'x' * 2**22)
            time.sleep(0.005)
        """)
    report = shared_kernel.report()
    assert (report["outcome"], report["stopped_by"], report["memory"]["limit"]) == (
        "killed",
        "memory-limit",
        200 * MIB,
    )
    assert report["diagnoses"][0]["code"] == "host-steady-growth"
    sources = {frame["source"] for frame in report["threads"][0]["frames"]}
    assert sources & {"kept.append(b'x' * 2**22)", "time.sleep(0.005)"}


def test_ten_hours_keep_few_samples_and_every_peak():
    timeline, rng = Timeline(), random.Random(0)
    for step in range(72_000):
        timeline.add(Sample(step / 2, 10**9 if step == 31_337 else rng.randrange(10**6)))
    assert len(timeline.samples()) < 500
    assert Sample(31_337 / 2, 10**9) in timeline.samples()


@pytest.mark.parametrize(
    ("text", "size"), [("700M", 700 * MIB), ("4G", 4096 * MIB), ("4GiB", 4096 * MIB), ("1.5 gb", 1536 * MIB)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1G", "4X", "200%", "700", "1e9"])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="700M"):
        parse_size(text)


CGROUPS = {
    "v2": (
        "0::/pod/box",
        "cgroup2 none rw",
        "memory.max",
        "memory.current",
        "inactive_file",
        "memory.events",
    ),
    "v1": (
        "5:memory:/pod/box",
        "cgroup none rw,memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
        "memory.oom_control",
    ),
}


@pytest.mark.parametrize("version", CGROUPS)
def test_the_tightest_cgroup_applies(tmp_path, version):
    membership, filesystem, limit, usage, cache, events = CGROUPS[version]
    files = {
        "proc/meminfo": "MemTotal: 67108864 kB\nMemAvailable: 60000000 kB\n",
        "proc/self/cgroup": f"{membership}\n",
        "proc/self/mountinfo": f"1 0 0:1 / {tmp_path}/cg rw - {filesystem}\n",
        f"cg/pod/{limit}": str(1000 * MIB),
        f"cg/pod/{usage}": str(900 * MIB),
        "cg/pod/memory.stat": f"{cache} {50 * MIB}\n",
        f"cg/pod/box/{limit}": "max",
        f"cg/pod/box/{events}": "oom_kill 2\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    ceiling = Ceiling.find(str(tmp_path / "proc"))
    assert (ceiling.limit, ceiling.source, ceiling.room(), ceiling.oom_kills()) == (
        1000 * MIB,
        "cgroup",
        150 * MIB,
        2,
    )
