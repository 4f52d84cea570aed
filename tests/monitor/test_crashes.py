"""What the monitor sees of a crash, on each Python that is there to test."""

import os
import platform
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from ipytriage import Report

from ..support.confinement import python_without_ptrace
from ..support.limits import ROOT, cap_resources
from ..support.needs import PYTHONS
from ..support.processes import compile_library, ipytriage, run_program
from ..support.scripts import names, watch
from ..support.text import dedented

NATIVE = """
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static sigjmp_buf escape;
static void recover(int number) { siglongjmp(escape, 1); }
int survive(void) {
    signal(SIGSEGV, recover);
    return sigsetjmp(escape, 1) ? 7 : *(volatile int *)8;
}
int descend(int depth) { volatile char room[200]; room[0] = depth; return descend(depth + 1) + room[0]; }
void smash(void) { char room[8]; memset(room, 0x41, 200); __asm__ volatile("" :: "r"(room) : "memory"); }
void free_twice(void) { void *volatile block = malloc(40); free(block); free(block); }
static volatile int handling, waiting;
static void linger(int number) { handling = 1; for (;;) pause(); }
int fault_first(void) { signal(SIGSEGV, linger); return *(volatile int *)16; }
void abort_next(void) { while (!handling); abort(); }
int fault_together(void) { __sync_fetch_and_add(&waiting, 1); while (waiting < 2); return *(volatile int *)24; }
int call_back(int (*function)(void)) { return function() + 1; }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = compile_library(
        tmp_path_factory.mktemp("native"), "native", NATIVE, "-w", "-fno-stack-protector", "-U_FORTIFY_SOURCE"
    )
    return f"import ctypes, threading\nlib = ctypes.CDLL({str(path)!r})\n"


@pytest.fixture(params=PYTHONS, ids=lambda path: Path(path).parent.parent.name)
def python(request):
    return request.param


@pytest.mark.quick
def test_frames_are_merged_in_call_order_with_locals(tmp_path, library, python):
    source = dedented("""
        def größe(step, items):
            ctypes.string_at(8)
        lib.call_back(ctypes.CFUNCTYPE(ctypes.c_int)(lambda: größe(3, [1, 'a'])))
        """)
    done, report = watch(tmp_path, library + source, python=python)
    assert done.returncode == -signal.SIGSEGV
    order = [frame.function for frame in report.culprit.frames if frame.user or frame.function == "call_back"]
    assert order == ["größe", "<lambda>", "call_back", "<module>"]
    assert (report.user_frame.line, report.user_frame.locals) == (4, {"step": "3", "items": "[1, 'a']"})
    assert (report.fault.kind, report.fault.address, report.notices) == ("null", 8, ())
    native = next(frame for frame in report.culprit.frames if frame.function == "call_back")
    assert native.library.endswith("libnative.so") and native.offset and len(native.build_id) == 40


def test_a_stack_overflow_in_a_thread(tmp_path, library, python):
    source = dedented("""
        def work():
            lib.descend(0)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        """)
    _, report = watch(tmp_path, library + source, python=python)
    assert (report.fault.kind, report.user_frame.source) == ("guard-page", "lib.descend(0)")
    assert max(frame.repeats for frame in report.culprit.frames) > 1000
    assert len(report.culprit.frames) < 60
    assert report.diagnoses[0].family == "stack-overflow"


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.quick
def test_a_workers_own_line(tmp_path, library, python, method):
    source = f"""
import concurrent.futures, multiprocessing
def work(key):
    lib.free_twice()
if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
        pool.submit(work, 5).result()
"""
    done, report = watch(tmp_path, library + source, python=python)
    assert (done.returncode, report.outcome, report.signal, report.culprit.role) == (
        1,
        "raised",
        "SIGABRT",
        "worker",
    )
    assert report.user_frame.source == "lib.free_twice()"
    assert "double free" in report.message
    assert "free_twice" in names(report.culprit, "native") or "free" in names(report.culprit, "native")


def test_a_fault_that_a_runtime_handles_is_no_crash(tmp_path, library):
    done, report = watch(tmp_path, library + "print([lib.survive() for _ in range(200)][-1])")
    assert (done.stdout, done.stderr, report.outcome) == ("7\n", "", "finished")


HIDE_HANDLERS = """
#define _GNU_SOURCE
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
ssize_t read(int fd, void *buffer, size_t size) {
    ssize_t count = syscall(SYS_read, fd, buffer, size);
    char *label = count > 0 ? memmem(buffer, count, "\\nSigCgt:", 8) : NULL;
    if (label) label[1] = 'X';
    return count;
}
"""


@pytest.fixture(scope="module")
def like_gvisor(tmp_path_factory):
    """An environment in which no process finds SigCgt in /proc/PID/status."""
    if platform.machine() != "x86_64":
        pytest.skip("only an x86-64 thread can be asked for its handlers")
    return {"LD_PRELOAD": str(compile_library(tmp_path_factory.mktemp("hide"), "hide", HIDE_HANDLERS))}


def test_without_sigcgt_a_handled_fault_is_not_blamed(tmp_path, library, like_gvisor):
    source = dedented("""
        print('SigCgt' in open('/proc/self/status').read(), [lib.survive() for _ in range(20)][-1], flush=True)
        lib.free_twice()
        """)
    done, report = watch(tmp_path, library + source, **like_gvisor)
    assert (done.stdout, report.signal, report.user_frame.source) == (
        "False 7\n",
        "SIGABRT",
        "lib.free_twice()",
    )
    _, report = watch(tmp_path, library + "lib.survive()\nimport os\nos._exit(3)", **like_gvisor)
    assert (report.signal, report.exit_code, report.fault) == (None, 3, None)


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ("ctypes.string_at(8)", "null"),
        ("__import__('faulthandler').disable(); ctypes.string_at(8)", "null"),
        ("lib.descend(0)", "guard-page"),
    ],
)
def test_without_sigcgt_a_fatal_fault_has_its_whole_report(tmp_path, library, like_gvisor, call, kind):
    done, report = watch(tmp_path, f"{library}def work(step):\n    {call}\nwork(3)", **like_gvisor)
    assert (done.returncode, report.fault.kind, report.notices) == (-signal.SIGSEGV, kind, ())
    assert (report.user_frame.line, report.user_frame.locals["step"]) == (4, "3")


def test_without_sigcgt_a_waiting_thread_still_gives_its_locals(tmp_path, library, like_gvisor):
    source = dedented("""
        def work(step):
            threading.Event().wait()
        work(3)
        """)
    _, report = watch(tmp_path, library + source, "--hang", "0.5", **like_gvisor)
    assert (report.outcome, report.user_frame.locals) == ("hung", {"step": "3"})


@pytest.mark.parametrize("hidden", [False, True])
def test_a_signal_that_a_worker_survives_does_not_hide_its_crash(tmp_path, library, like_gvisor, hidden):
    source = """
import multiprocessing, signal
def work():
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGPIPE)
    ctypes.string_at(8)
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
raise RuntimeError("The worker died.")
"""
    _, report = watch(tmp_path, library + source, **(like_gvisor if hidden else {}))
    assert (report.signal, report.user_frame.source) == ("SIGSEGV", "ctypes.string_at(8)")


def test_rust_names_are_demangled(tmp_path):
    source = """
    int inner(int *p) __asm__("_RNvNtCs1a2b_5tiles5cache3get");
    int outer(int *p) __asm__("_ZN5tiles14Cache$LT$T$GT$4load17h0123456789abcdefE");
    int inner(int *p) { return *p; }
    int outer(int *p) { return inner(p) + 1; }
    int go(void) { return outer(0) + 1; }
    """
    path = compile_library(tmp_path, "tiles", source)
    _, report = watch(tmp_path, f"import ctypes\nctypes.CDLL({str(path)!r}).go()")
    assert names(report.culprit, "native")[:2] == ["tiles::cache::get", "tiles::Cache<T>::load"]


def test_the_first_thread_to_fault_is_the_culprit(tmp_path, library):
    _, report = watch(
        tmp_path, library + "threading.Thread(target=lib.fault_first).start()\nlib.abort_next()"
    )
    assert (report.culprit.frames[0].function, report.signal, report.fault.address) == (
        "fault_first",
        "SIGSEGV",
        16,
    )


def test_threads_that_fault_at_once(kernel, library):
    """One thread removes faulthandler's handler while the other's fault is on its way to that handler."""
    kernel.ok(library)
    cell = dedented("""
        for _ in 'ab':
            threading.Thread(target=lib.fault_together).start()
        threading.Event().wait()
        """)
    for _ in range(20):
        kernel.run(f"%%isolate\n{cell}")
        report = Report.from_dict(kernel.report())
        assert (report.culprit.frames[0].function, report.fault.address) == ("fault_together", 24)


def test_a_smashed_stack_still_has_its_python_line(tmp_path, library):
    _, report = watch(tmp_path, library + "lib.smash()")
    assert (report.outcome, report.user_frame.source) == ("crashed", "lib.smash()")


def test_a_deleted_library_is_still_unwound(tmp_path):
    path = compile_library(tmp_path, "gone", "int inner(int *p) { return *p; }")
    _, report = watch(
        tmp_path,
        dedented(f"""
            import ctypes, os
            lib = ctypes.CDLL({str(path)!r})
            os.remove({str(path)!r})
            lib.inner(None)
            """),
    )
    assert report.culprit.frames[0].library == str(path)
    assert "ffi_call" in names(report.culprit, "native")


@pytest.mark.quick
def test_an_uncaught_cpp_exception(tmp_path):
    code = dedented("""
        #include <stdexcept>
        namespace shop { void pay(int) { throw std::domain_error("no <money>"); } }
        extern "C" void go() { shop::pay(1); }
        """)
    path = compile_library(tmp_path, "shop", code, suffix="cpp")
    _, report = watch(tmp_path, f"import ctypes\nctypes.CDLL({str(path)!r}).go()")
    assert (report.native_exception.type, report.native_exception.message) == (
        "std::domain_error",
        "no <money>",
    )
    assert any((name or "").startswith("shop::pay(int)") for name in names(report.culprit, "native"))


def test_without_tracing_faulthandler_gives_the_line(tmp_path, library, python):
    _, report = watch(tmp_path, library + "ctypes.string_at(8)", "--no-trace", python=python)
    assert (report.signal, report.user_frame.line, names(report.culprit, "native")) == ("SIGSEGV", 3, [])
    assert [notice.code for notice in report.notices] == ["no-trace"]


def test_where_seccomp_forbids_ptrace(tmp_path):
    (tmp_path / "s.py").write_text("import ctypes\nctypes.string_at(8)")
    done = run_program(python_without_ptrace(tmp_path), "-m", "ipytriage", "run", "s.py", folder=tmp_path)
    assert "line 2 of s.py" in done.stderr
    assert "SYS_PTRACE" in done.stderr


def test_doctor_tries_each_capability(python):
    report = ipytriage("doctor", python=python).stdout
    for line in (
        "a crash showed its line",
        "named C functions",
        "a worker's crash was seen",
        "a wait showed its line",
        "a standby took over after a crash",
    ):
        assert line in report


def test_as_a_user_who_is_not_root():
    if os.geteuid():
        pytest.skip("all the other tests already run without root")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copytree(ROOT / "ipytriage", Path(folder, "ipytriage"))
        Path(folder, "s.py").write_text(
            dedented("""
                import ctypes
                def f(n):
                    ctypes.string_at(8)
                f(4)
                """)
        )
        command = ["/usr/bin/python3", "-m", "ipytriage", "run", "s.py"]
        options = {
            "env": {},
            "preexec_fn": cap_resources,
            "capture_output": True,
            "text": True,
            "timeout": 60,
        }
        report = subprocess.run(command, cwd=folder, user=65534, group=65534, **options).stderr
    assert "line 3 of s.py" in report and "libffi" in report and "n = 4" in report
