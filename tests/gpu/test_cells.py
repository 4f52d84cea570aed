"""Cells in a kernel that uses CUDA. Each death costs a new interpreter, so a test checks all that one can show."""

import os

import pytest

from ..support.standin import ASSERT, MIB
from ..support.text import dedented

CRASH = "import ctypes; ctypes.string_at(8)"
MODEL = (
    "torch.manual_seed(0); model = torch.nn.Linear(4, 2).cuda(); opt = torch.optim.Adam(model.parameters())"
)
STEP = """
def step():
    opt.zero_grad()
    loss = model(torch.randn(8, 4, device='cuda')).square().sum()
    loss.backward()
    opt.step()
    return loss.item()
"""
STATE = "model.weight.tolist(), str(model.weight.device), torch.rand(2, device='cuda').tolist()"
WORKS = "(torch.ones(2, device='cuda') * 3).tolist() == [3, 3]"
# More than half of what is free on the device, so that it cannot be there twice.
BIG = """
size = int(torch.cuda.mem_get_info()[0] * 0.55)
big = torch.zeros(size, dtype=torch.uint8, device='cuda')
big[-1] = 5
"""


def codes(report):
    return [notice["code"] for notice in report["notices"]]


def dies(kernel, cell):
    result = kernel.run(cell, timeout=280)
    assert result.error == "CellCrashed", result.traceback + result.stderr + result.added_text
    return kernel.report()


def test_a_cell_that_finishes_runs_in_place(kernel):
    kernel.ok(f"{MODEL}\n{STEP}\nrows = (n for n in range(5))")
    place = kernel.evaluate("os.getpid(), model.weight.data_ptr()")
    result = kernel.ok("""
        %%isolate
        step()
        next(rows)
        ipytriage.checkpoint()
        inside = os.getpid(), model.weight.data_ptr()
        """)
    assert (kernel.report()["backend"], result.added) == ("fork", [])
    assert kernel.evaluate("inside, next(rows)") == (place, 1)


def test_the_saved_copy_is_not_counted_as_the_cells_memory(kernel):
    kernel.ok(f"%config TriageMagics.gpu_copy_limit = '0'\n{BIG}")
    kernel.ok("%%isolate --memory-limit 48M\npass")
    assert max(sample["host"] for sample in kernel.report()["memory"]["samples"]) < 48 * MIB


def test_an_error_that_does_not_stick_is_an_ordinary_one(kernel):
    pid = kernel.evaluate("os.getpid()")
    assert kernel.run("""
        %%isolate
        kept = 1
        torch.ones(1, device='cuda:99')
        """).error not in (
        None,
        "CellCrashed",
    )
    assert kernel.run("torch.empty(2**42, device='cuda')").error == "OutOfMemoryError"
    assert kernel.evaluate("os.getpid(), kept") == (pid, 1)


def test_after_an_assert_in_an_isolated_cell_training_goes_on_as_if_it_had_not_run(kernel):
    kernel.ok(f"{MODEL}\n{STEP}\nstep(); step()")
    expected = kernel.evaluate(STATE)
    kernel.ok(
        dedented(f"""
            %config TriageMagics.gpu_copy_limit = '0'
            {BIG}
            {MODEL}
            step()
            """)
    )
    kernel.ok("""
        row, pinned, rows = model.bias.detach()[1:], torch.arange(4.).pin_memory(), (n for n in range(5))
        own = torch.Generator('cuda').manual_seed(3)
        torch.rand(9, device='cuda', generator=own)
        own_state = own.get_state().tolist()
        """)
    report = dies(
        kernel,
        dedented(f"""
            %%isolate
            step(); big[-1] = 9; pinned += 1; own.manual_seed(4); new = 1
            {ASSERT}
            """),
    )
    assert (report["state"], report["diagnoses"][0]["family"]) == ("rolled-back", "cuda-assert")
    assert "restarted" in codes(report) and "line 3 of this cell" in kernel.evaluate(
        "str(ipytriage.CellCrashed(ipytriage.last()))"
    )
    assert [notice["names"] for notice in report["notices"] if notice["names"]] == [["rows"]]
    kernel.ok("step()")
    assert kernel.evaluate(STATE) == expected
    assert kernel.evaluate("big[-1].item(), pinned.tolist(), 'new' in globals()") == (5, [0, 1, 2, 3], False)
    assert kernel.evaluate("row.item() == model.bias[1].item(), own.get_state().tolist() == own_state") == (
        True,
        True,
    )


def test_after_an_assert_in_an_ordinary_cell_only_current_copies_come_back(kernel):
    kernel.ok("%config TriageMagics.gpu_copy_limit = '1M'")
    kernel.ok("""
        frozen, trained = (torch.ones(3 * 2**20, device='cuda') for _ in 'ab')
        small = torch.ones(2, device='cuda')
        """)
    kernel.ok("%%isolate\npass")
    kernel.ok("""
        trained += 1
        small += 1
        unsaved = {'tensor': torch.ones(2**20, device='cuda'), 'count': 7}
        """)
    # The cell ends without an error, since the device reports it late and the cell has swallowed it.
    report = dies(
        kernel,
        dedented(f"""
            small += 1
            try: {ASSERT}
            except RuntimeError: pass
            """),
    )
    assert {name for notice in report["notices"] for name in notice["names"]} == {
        "trained",
        "unsaved",
    }
    assert kernel.evaluate(f"{WORKS}, frozen[-1].item(), small.tolist(), unsaved['count']") == (
        True,
        1,
        [2, 2],
        7,
    )
    used = kernel.run("trained.sum()")
    assert used.error == "LeftBehindError" and "gpu_copy_limit" in used.reply["evalue"]


def test_a_crash_beside_a_worker_frees_the_device_and_keeps_the_checkpoint(kernel):
    kernel.ok(BIG)
    kernel.ok("""
        class Foreign:
            __cuda_array_interface__ = {}
            def __reduce__(self): os.abort()
        foreign = Foreign()
        """)
    cell = f"""%%isolate
import signal
if not os.fork():
    signal.pause()
big[0] = 1
with torch.no_grad():
    ipytriage.checkpoint()
    big[0] = 2
    {CRASH}
"""
    report = dies(kernel, cell)
    assert (report["state"], report["signal"]) == ("checkpoint", "SIGSEGV")
    assert ["foreign"] in [notice["names"] for notice in report["notices"]]
    assert kernel.evaluate("big[0].item(), big[-1].item(), torch.is_grad_enabled()") == (1, 5, True)


def test_a_retry_ends_as_a_run_that_never_died(kernel, tmp_path):
    loop = """
starts.append(1)
losses = []
for epoch in ipytriage.resumable(range(2)):
    for batch in ipytriage.resumable(range(3)):
        losses.append(step())
        if (epoch, batch) == (1, 1) and not os.path.exists({mark!r}):
            open({mark!r}, 'x').close()
            {failure}
"""
    mark = str(tmp_path / "died")
    kernel.ok(f"{MODEL}\n{STEP}\nstarts = []\n{loop.format(mark=str(tmp_path), failure='pass')}")
    expected = kernel.evaluate(f"starts, losses, {STATE}")
    kernel.ok(f"{MODEL}\nstarts = []")
    kernel.ok(f"%%isolate --retry 2\n{loop.format(mark=mark, failure=ASSERT)}", timeout=280)
    report = kernel.report()
    assert [attempt["checkpoints"] for attempt in report["attempts"]] == [5]
    assert (report["backend"], "resumed-inexactly" in codes(report)) == ("fork", False)
    assert kernel.evaluate(f"starts, losses, {STATE}") == expected


def test_a_thread_that_kills_the_context_between_cells_costs_no_variable(kernel, tmp_path):
    os.mkfifo(go := tmp_path / "go")
    os.mkfifo(done := tmp_path / "done")
    kernel.ok(f"""
import threading
x = torch.ones(2, device='cuda')
def work():
    open({str(go)!r}).close()
    try:
        {ASSERT}
    except RuntimeError:
        open({str(done)!r}, 'w').close()
threading.Thread(target=work).start()
""")
    kernel.evaluate("0")
    open(go, "w").close()
    open(done).close()
    result = kernel.run("%%isolate\nx += 1", timeout=280)
    assert result.error == "CellCrashed" and "before this cell began" in result.added_text
    assert kernel.evaluate("x.tolist()") == [1, 1]


def test_if_the_move_crashes_the_variables_stay_and_a_restart_brings_the_gpu_back(kernel):
    kernel.ok("""
        import itertools
        class Bomb(itertools.count):
            def __reduce__(self): os.abort()
        bomb, x, count = Bomb(), torch.ones(2, device='cuda'), 7
        """)
    assert "no-gpu" in codes(dies(kernel, f"x += 1; count = 8\n{ASSERT}"))
    assert kernel.evaluate("count") == 7
    kernel.ok("del bomb, Bomb\n%triage restart", timeout=280)
    assert kernel.evaluate("x.tolist(), count") == ([1, 1], 7)


def test_without_room_on_the_host_the_cell_runs_after_a_notice(kernel):
    kernel.ok("""
        %config TriageMagics.gpu_copy_limit = '0'
        x = torch.ones(2**22, device='cuda')
        """)
    kernel.ok("""
        from unittest import mock
        full = mock.patch('ipytriage.monitor.memory.ceiling.Ceiling.room', lambda _: 2**20)
        full.start()
        """)
    result = kernel.run("%%isolate\nprint('ran')")
    refused = kernel.run("%triage restart")
    kernel.ok("full.stop()")
    shown = [message for message in result.messages if message["msg_type"] in ("stream", "display_data")]
    assert "will not be rolled back" in str(shown[0]["content"]) and result.stdout == "ran\n"
    assert "would be lost" in refused.stderr + refused.traceback
    assert kernel.evaluate("x[-1].item()") == 1


def test_a_discarded_cell_runs_in_a_fresh_interpreter(kernel, gpu):
    kernel.ok("x = torch.ones(3, device='cuda')")
    held = "held = torch.zeros(32 * 2**20, dtype=torch.uint8, device='cuda'); import time; time.sleep(0.5)"
    result = kernel.run(
        f"%%isolate --discard\nx += 1; print(x.tolist())\n{held}\ntorch.empty(2**42, device='cuda')"
    )
    report = kernel.report()
    assert (result.stdout, report["backend"], kernel.evaluate("x.tolist()")) == (
        "[2.0, 2.0, 2.0]\n",
        "fresh",
        [1, 1, 1],
    )
    assert (report["diagnoses"][0]["family"], report["memory"]["tensors"][0]["name"]) == ("cuda-oom", "held")
    if gpu.is_real:  # The stand-in has no NVML.
        uses = [use for sample in report["memory"]["samples"] for use in (sample["gpu"] or {}).values()]
        assert max(use["allocated"] or 0 for use in uses) == pytest.approx(32 * MIB, rel=0.1)
        assert max(use["used"] or 0 for use in uses) > 32 * MIB


def test_restart_frees_leaked_memory_and_keeps_what_fills_most_of_the_device(kernel):
    kernel.ok(
        dedented(f"""
            {BIG}
            import ctypes
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.ones(2**22, device='cuda')))
            """)
    )
    pid = kernel.evaluate("os.getpid()")
    kernel.ok("%triage restart", timeout=280)
    assert kernel.evaluate("os.getpid()") != pid
    assert kernel.evaluate("big[-1].item(), torch.cuda.memory_allocated() - size < 2**22") == (5, True)


def test_restart_with_a_dead_context_gives_no_stale_tensor(kernel):
    kernel.ok("""
        %config TriageMagics.protect = False
        x, count = torch.ones(3, device='cuda'), 7
        """)
    kernel.ok("%%isolate\npass")
    assert kernel.run(f"x += 1\n{ASSERT}").error not in (None, "CellCrashed")
    refused = kernel.run("%%isolate\ncount = 8")
    assert refused.error == "IsolationError" and "%triage restart" in refused.traceback
    kernel.ok("%triage restart")
    assert kernel.evaluate(f"{WORKS}, count") == (True, 7)
    assert kernel.run("x.tolist()").error == "LeftBehindError"


@pytest.mark.parametrize("start", ["", "torch.cuda.is_available()"], ids=["untouched", "driver-only"])
def test_the_first_cell_to_use_the_gpu(new_kernel, start):
    """Before the driver is initialised a standby takes over as it is, so even a generator comes back."""
    new_kernel.ok(f"rows, count = (n for n in range(5)), 7\n{start}")
    new_kernel.ok("%%isolate\npass")
    assert new_kernel.evaluate("torch.cuda.is_initialized()") is False
    report = dies(new_kernel, f"count = 8\n{ASSERT}")
    assert ("restarted" in codes(report)) == bool(start)
    assert new_kernel.evaluate(f"{WORKS}, count") == (True, 7)
    assert new_kernel.run("next(rows)").error == ("LeftBehindError" if start else None)


def test_keep_takes_gpu_tensors_from_a_timeout_and_refuses_them_after_a_fault(kernel):
    kernel.ok(f"{MODEL}\n{STEP}\nimport time\nstep(); count = 0")
    cell = dedented("""
        step(); count = 1
        print(model.weight.tolist(), flush=True)
        while True: time.sleep(0.01)
        """)
    result = kernel.run(f"%%isolate --timeout 2\n{cell}", timeout=280)
    assert (result.error, "model" in kernel.report()["keepable"]) == ("CellCrashed", True), result.added_text
    assert f"{kernel.evaluate('model.weight.tolist()')}\n" != result.stdout
    kernel.ok("%triage keep model opt")
    assert f"{kernel.evaluate('model.weight.tolist()')}\n" == result.stdout
    assert kernel.evaluate("model.weight.is_cuda, opt.param_groups[0]['params'][0] is model.weight") == (
        True,
        True,
    )

    dies(
        kernel,
        dedented(f"""
            %%isolate
            step(); count = 2
            {CRASH}
            """),
    )
    told = " ".join(kernel.ok("%triage keep model count").added_text.split())
    assert "`model` held tensors on the GPU, so it was not kept" in told
    assert (kernel.evaluate("count"), f"{kernel.evaluate('model.weight.tolist()')}\n") == (2, result.stdout)


def test_running_out_of_gpu_memory_is_blamed_on_the_line_that_fills_it(kernel):
    cell = """%%isolate
weight = torch.ones(torch.cuda.mem_get_info()[0] // 200, device='cuda', requires_grad=True)
total = 0
for _ in range(200):
    total += weight.exp().sum()
    scratch = [weight.detach() * n for n in range(4)]
"""
    assert kernel.run(cell).error == "OutOfMemoryError"
    report = kernel.report()
    assert (report["cause"]["kind"], report["cause"]["source"]) == ("memory", "total += weight.exp().sum()")
    assert (report["diagnoses"][0]["code"], report["memory"]["holders"][0]["name"]) == (
        "gpu-graph-kept",
        "total",
    )
    kernel.run("1 / 0")  # IPython holds the last exception's frames.


def test_locate_finds_the_line_of_a_device_side_assert(kernel):
    dies(
        kernel,
        dedented(f"""
            %%isolate
            before = torch.ones(2, device='cuda')
            {ASSERT}
            after = before * 2
            """),
    )
    kernel.ok("%triage locate --yes", timeout=280)
    cause = kernel.report()["cause"]
    assert (cause["source"], "device-side assert" in cause["detail"]) == (ASSERT, True)
