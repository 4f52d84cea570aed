"""What a report shows of a cell that is stuck, and that a busy cell is not taken for one.

These tests have a kernel of their own, because a spare must import every library that its kernel has.
"""

from ..support.processes import when_printed
from ..support.stuck import stuck_library
from ..support.text import dedented

DEADLOCK = """
import linecache, os, sys, threading, time
accounts, audit, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
def check():
    with audit:
        both.wait()
        with accounts:
            pass
def announce():
    def is_stuck(ident, tid):
        line = linecache.getline((top := sys._current_frames()[ident]).f_code.co_filename, top.f_lineno)
        call = open(f'/proc/self/task/{tid}/syscall').read().split()
        return line.strip().startswith('with a') and call[0] in ('202', '98') and call[4] == '0x0'  # It is in futex(), with no timeout.
    while not (is_stuck(main, os.getpid()) and is_stuck(auditor.ident, auditor.native_id)):
        time.sleep(0.01)
    print('ready', flush=True)
main, auditor = threading.get_ident(), threading.Thread(target=check, name='auditor')
with accounts:
    auditor.start()
    threading.Thread(target=announce).start()
    both.wait()
    with audit:
        pass
"""


def test_stop_on_a_deadlock_names_the_threads_and_their_locks(shared_kernel, backend):
    stop = when_printed("ready", lambda _: shared_kernel.interrupt())
    result = shared_kernel.run(f"%%isolate --backend {backend}{DEADLOCK}", on_message=stop)
    threads = {thread["name"]: thread for thread in shared_kernel.report()["threads"]}
    main, other = threads["MainThread"], threads["auditor"]
    assert (main["wait"], other["wait"]) == (
        {"kind": "lock", "detail": "audit", "tid": other["tid"]},
        {"kind": "lock", "detail": "accounts", "tid": main["tid"]},
    )
    assert (result.error, "Exception ignored" in result.stderr) == ("KeyboardInterrupt", False)
    assert shared_kernel.report()["diagnoses"][0]["code"] == "lock-cycle"


def test_a_stop_that_native_code_has_left_pending_costs_no_locals(shared_kernel, backend, tmp_path):
    cell = dedented(f"""
        import ctypes
        def spin(rounds):
            ctypes.PyDLL({stuck_library(tmp_path)!r}).spin()
        spin(7)
        """)
    stop = when_printed("stuck", lambda _: shared_kernel.interrupt())
    result = shared_kernel.run(f"%%isolate --backend {backend}\n{cell}", on_message=stop)
    assert shared_kernel.evaluate("__import__('ipytriage').last().user_frame.locals['rounds']") == "7"
    assert "Exception ignored" not in result.stderr
    shared_kernel.ok("%triage keep rounds")
    assert shared_kernel.evaluate("rounds") == 7


def test_a_helper_thread_that_works_in_a_library_is_no_hang(shared_kernel):
    shared_kernel.ok(
        """
        import hashlib, time
        from concurrent.futures import ThreadPoolExecutor
        began = time.process_time()
        hashlib.pbkdf2_hmac('sha256', b'', b'', 10**5)
        rounds = int(2e5 / (time.process_time() - began))  # These take 2 s.
        """
    )
    shared_kernel.ok(
        """
        %%isolate --hang 0.7
        ThreadPoolExecutor(1).submit(hashlib.pbkdf2_hmac, 'sha256', b'', b'', rounds).result()
        """
    )
