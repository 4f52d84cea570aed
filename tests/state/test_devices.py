"""The fresh back end does no harm on a GPU. The device is the stand-in."""

import subprocess
import sys

import pytest

from ..support.limits import user_environment
from ..support.processes import CRASH
from ..support.standin import ASSERT, MIB, Device
from ..support.text import dedented

FRESH = "%%isolate --backend fresh"
HELPERS = """
import gc, os, torch
from ipytriage.state import cuda as _cuda, offloading as _offloading
_cuda.PATIENCE, _offloading.CONTEXT = 0, 2**20
def filled(mib, value=1, device='cuda'):
    return torch.full((mib * 2**18,), float(value), device=device)
def build(mib, value=1):
    return torch.nn.ParameterList(filled(5, value) for _ in range(mib // 5))
def summary(tensors):
    return {(t.device.type, str(t.dtype), t.numel() // 2**18, t.detach().min().item()) for t in tensors}
gc.collect()
torch.cuda.init()
torch.cuda.empty_cache()
"""
# Another program. For each line that it reads, it takes all but that many MiB of the device.
RIVAL = """
import ctypes, sys
driver, size = ctypes.CDLL('libcuda.so.1'), ctypes.c_size_t
driver.cuInit(0)
held, free = size(), size()
for line in sys.stdin:
    driver.cuMemFree_v2(held)
    driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(size()))
    driver.cuMemAlloc_v2(ctypes.byref(held), size(max(free.value - int(line) * 2**20, 0)))
    print(flush=True)
"""


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    return Device(tmp_path_factory.mktemp("device"), capacity=100 * MIB, count=2, context=MIB)


@pytest.fixture(scope="module")
def _kernel(start_lasting_kernel, device):
    kernel = start_lasting_kernel(**device.environment)
    # Each test collects the last one's tensors, which is quick if torch's own objects are frozen.
    kernel.ok("""
        import gc, torch, torch._dynamo
        gc.freeze()
        """)
    return kernel


@pytest.fixture
def kernel(_kernel):
    _kernel.ok("%reset -f")
    _kernel.ok(HELPERS)
    return _kernel


@pytest.fixture
def leave_free(device):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", RIVAL], env=user_environment(**device.environment), **options
    ) as rival:

        def leave(mib):
            print(mib, file=rival.stdin, flush=True)
            rival.stdout.readline()

        yield leave


def at_input(action):
    """Options for `run`: do this while the cell waits in input()."""
    return {"answers": [""], "on_message": lambda sent: sent["msg_type"] == "input_request" and action()}


def refusal(result):
    assert result.error == "IsolationError", result.traceback + result.added_text
    return result.reply["evalue"]


def test_a_model_of_more_than_half_of_the_device_is_rolled_back_and_changed(kernel):
    kernel.ok("""
        model = build(70)
        view = model[0].detach()[:2]
        _cuda.PATIENCE = 120
        """)
    # The loader's workers are forks, which keep the dead child's memory until they have ended too.
    crash = f"for batch in torch.utils.data.DataLoader(range(99), num_workers=2): {CRASH}"
    result = kernel.run(f"""
        {FRESH}
        model[0].data.add_(1)
        {crash}
        """)
    assert result.error == "CellCrashed"
    assert kernel.evaluate("summary(model)") == {("cuda", "torch.float32", 5, 1)}
    kernel.ok(f"{FRESH}\nfor p in model: p.data.add_(2)")
    assert kernel.evaluate("summary(model), view.tolist()") == ({("cuda", "torch.float32", 5, 3)}, [3, 3])


REBUILD = """
del model
model = build(60, 2)
"""
WITH_GRADIENTS = """
model = build(40)
for p in model:
    p.grad = torch.ones_like(p)
"""
NEW_GRADIENTS = """
model.zero_grad()
for p in model:
    p.grad = torch.zeros_like(p)
"""


@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        ("model = build(60)", REBUILD),
        ("model = build(75)", "model.bfloat16()"),
        (WITH_GRADIENTS, NEW_GRADIENTS),
    ],
    ids=["rebuilt", "cast", "gradients"],
)
def test_a_cell_that_fits_only_without_the_tensors_it_replaced_changes_nothing(kernel, setup, cell):
    state = "summary(model), summary(p.grad for p in model if p.grad is not None), [p.grad is None for p in model]"
    kernel.ok(setup)
    before = kernel.evaluate(state)
    result = kernel.run(f"{FRESH}\n{cell}")
    assert (result.error, kernel.report()["state"]) == ("OutOfMemoryError", "rolled-back")
    assert "tensors that it had replaced" in " ".join(result.added_text.split())
    assert kernel.evaluate(state) == before
    kernel.ok(f"{FRESH} --discard\n{cell}")  # Nothing is kept for the way back, so it fits.


def test_training_on_a_crowded_device_equals_the_plain_run_through_a_retry(kernel):
    kernel.ok("""
        import ipytriage
        def start():
            torch.manual_seed(0)
            model = build(20)
            return model, torch.optim.Adam(model, foreach=False)
        def step():
            for p in model:
                p.grad = torch.randn(1, device='cuda').expand_as(p).clone()
                opt.step()
                p.grad = None
        model, opt = start()
        for _ in range(4):
            step()
        """)
    state = "[(p[0].item(), opt.state[p]['exp_avg'][-1].item()) for p in model]"
    expected = kernel.evaluate(state)
    kernel.ok("""
        del model, opt
        gc.collect()
        model, opt = start()
        step()
        """)
    kernel.ok(f"""
        {FRESH} --retry 1
        for turn in ipytriage.resumable(range(3)):
            if turn == 1 and not os.path.exists('died'):
                open('died', 'x').close()
                {ASSERT}
            step()
        """)
    assert (len(kernel.report()["attempts"]), kernel.evaluate(state)) == (1, expected)


def test_a_cells_own_out_of_memory_error_is_an_ordinary_exception(kernel):
    kernel.ok("small = filled(1)")
    result = kernel.run(f"""
        {FRESH}
        small = small + 1
        filled(500)
        """)
    assert result.error == "OutOfMemoryError"
    assert kernel.evaluate("small[0].item()") == 2


@pytest.mark.parametrize("grow", ["new = filled(30)", "old.resize_(30 * 2**18)"])
def test_changes_that_do_not_fit_in_the_kernel_are_not_applied_at_all(kernel, leave_free, grow):
    kernel.ok("""
        old = filled(1)
        log = []
        """)
    cell = dedented(f"""
        {FRESH}
        old += 1
        log.append(1)
        {grow}
        last = torch.ones(1, device='cuda')
        """)
    leave_free(50)
    kernel.ok("_real = _offloading.Offloader.restore")
    # The rival would have to win a race with the kernel, so the kernel itself takes what the child has left.
    kernel.ok("_offloading.Offloader.restore = lambda *a: (_real(*a), globals().update(hog=filled(25)))[0]")
    result = kernel.run(cell)
    kernel.ok("_offloading.Offloader.restore = _real")
    assert "No variable was changed" in refusal(result)
    assert kernel.evaluate("old[0].item(), log, 'new' in dir(), 'last' in dir()") == (1, [], False, False)
    assert kernel.evaluate("old.untyped_storage().nbytes()") == MIB


def test_a_cell_does_not_run_if_the_child_cannot_have_its_tensors(kernel, leave_free):
    kernel.ok("weights = filled(30)")
    leave_free(0)
    assert "out of memory" in refusal(kernel.run(f"{FRESH}\ntorch.save(weights, 'weights.pt')"))
    assert kernel.evaluate("os.path.exists('weights.pt'), weights.cpu().min().item()") == (False, 1)


def test_tensors_are_not_offloaded_under_a_thread(kernel):
    kernel.ok("""
        import threading
        big, sizes, done = filled(60), set(), threading.Event()
        def watch():
            while not done.wait(0.001): sizes.add(big.untyped_storage().nbytes())
        thread = threading.Thread(target=watch, name='watcher')
        thread.start()
        """)
    result = kernel.run(f"{FRESH}\nbig += 1")
    kernel.ok("""
        done.set()
        thread.join()
        """)
    assert "'watcher'" in refusal(result)
    assert kernel.evaluate("sizes, big[0].item()") == ({60 * MIB}, 1)


def test_a_restore_waits_for_the_memory_of_processes_that_are_ending(kernel, leave_free):
    kernel.ok("""
        big = filled(60)
        _cuda.PATIENCE = 120
        """)

    def act(sent):
        if sent["msg_type"] == "input_request":
            leave_free(0)
        elif "Waiting for memory on cuda:0" in str(sent["content"]):
            leave_free(100)

    cell = dedented(f"""
        {FRESH} --discard
        del big
        torch.cuda.empty_cache()
        input()
        {CRASH}
        """)
    assert kernel.run(cell, answers=[""], on_message=act).error == "CellCrashed"
    assert kernel.evaluate("summary([big])") == {("cuda", "torch.float32", 60, 1)}


@pytest.mark.parametrize("end", ["pass", CRASH])
def test_tensors_that_cannot_go_back_keep_their_values_on_the_cpu(kernel, leave_free, end):
    kernel.ok("""
        model = build(60)
        model[0].grad = filled(5, 7)
        views = [p.detach()[:2] for p in model]
        """)
    cell = f"""
        {FRESH} --discard
        del model
        gc.collect()
        torch.cuda.empty_cache()
        input()
        {end}
        """
    result = kernel.run(cell, **at_input(lambda: leave_free(20)))
    assert "are now on the CPU" in " ".join(result.added_text.split())
    assert kernel.evaluate("summary(model)") == {(place, "torch.float32", 5, 1) for place in ("cpu", "cuda")}
    assert kernel.evaluate("model[0].grad[0].item(), {tuple(v.tolist()) for v in views}") == (7, {(1, 1)})
    leave_free(100)
    assert kernel.evaluate("summary(model.cuda())") == {("cuda", "torch.float32", 5, 1)}


@pytest.mark.parametrize(
    ("room", "cell", "fits"),
    [(50, "big += 1", False), (80, "big[0] = 2", True), (1, "new = filled(8, device='cpu')", False)],
)
def test_the_host_is_asked_for_room_and_holds_one_copy(kernel, room, cell, fits):
    kernel.ok("""
        from ipytriage.state import memory as _memory
        big = filled(60)
        _real = _memory.Host.room
        """)
    kernel.ok(f"""
        _rooms = iter([{room * MIB}])
        _memory.Host.room = lambda: next(_rooms, 20 * 2**20)
        """)
    result = kernel.run(f"{FRESH}\n{cell}")
    kernel.ok("_memory.Host.room = _real")
    assert result.error is None if fits else "no room" in refusal(result)
    assert kernel.evaluate("big[0].item(), 'new' in dir()") == (2 if fits else 1, False)


def test_only_a_context_that_fails_again_is_dead(kernel):
    kernel.ok("x = filled(1)")
    result = kernel.run(f"""
        {FRESH}
        x += 1
        filled(1, device='cuda:5')
        """)
    assert result.error == "AcceleratorError"
    result = kernel.run(f"""
        {FRESH}
        x += 1
        try:
            {ASSERT}
        except RuntimeError:
            pass
        """)
    assert result.error == "CellCrashed"
    assert kernel.report()["diagnoses"][0]["family"] == "cuda-assert"
    assert kernel.evaluate("x[0].item()") == 2


def test_switches_travel_both_ways(kernel):
    state = (
        "b.fp32_precision, b.cuda.matmul.fp32_precision, b.cudnn.conv.fp32_precision, b.cudnn.rnn.fp32_precision, "
        "b.cuda.cudnn_sdp_enabled(), b.cuda.matmul.allow_fp16_accumulation, "
        "b.cuda.fp16_bf16_reduction_math_sdp_allowed(), torch.cuda.get_per_process_memory_fraction(0)"
    )
    kernel.ok("""
        b = torch.backends
        def change(precision, convolutions, fraction, on):
            b.fp32_precision, b.cudnn.conv.fp32_precision = precision, convolutions
            b.cuda.enable_cudnn_sdp(not on)
            b.cuda.matmul.allow_fp16_accumulation = on
            b.cuda.allow_fp16_bf16_reduction_math_sdp(on)
            torch.cuda.set_per_process_memory_fraction(fraction, 0)
        change('tf32', 'ieee', 0.9, on=True)
        """)
    before = kernel.evaluate(state)
    kernel.ok(f"""
        {FRESH}
        seen = {state}
        change('none', 'tf32', 1.0, on=False)
        left = {state}
        """)
    assert kernel.evaluate(f"seen, left == ({state}), left == seen") == (before, True, False)
    assert kernel.report()["notices"] == []


def test_the_older_precision_switches_stay_consistent_with_the_newer(kernel):
    kernel.ok("""
        torch.set_float32_matmul_precision('high')
        matmul = torch.backends.cuda.matmul
        """)
    kernel.ok(f"""
        {FRESH}
        seen = matmul.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = False
        """)
    assert kernel.evaluate("seen, matmul.allow_tf32, matmul.fp32_precision") == (True, False, "ieee")
    kernel.ok("torch.set_float32_matmul_precision('highest')")


def test_a_child_that_sees_one_of_two_devices(kernel):
    one = f"{FRESH} --env CUDA_VISIBLE_DEVICES=1"
    kernel.ok("""
        near, far = filled(1), filled(1, device='cuda:1')
        state = torch.cuda.get_rng_state(1)
        """)
    kernel.ok(f"{one}\nnear += torch.cuda.device_count()")
    assert kernel.evaluate("near[0].item(), torch.cuda.get_rng_state(1).equal(state)") == (2, True)
    assert "CUDA_VISIBLE_DEVICES" in refusal(kernel.run(f"{one}\nfar += 1"))
    assert kernel.evaluate("far[0].item()") == 1


def test_managed_memory_is_not_rebuilt_as_plain_memory(kernel):
    paged = """
        import ctypes
        def paged():
            torch.cuda.init()
            address = ctypes.c_size_t()
            ctypes.CDLL('libcuda.so.1').cuMemAllocManaged(ctypes.byref(address), ctypes.c_size_t(16), 1)
            return torch.frombuffer((ctypes.c_char * 16).from_address(address.value), dtype=torch.float32)
        """
    kernel.ok(paged)
    kernel.ok("""
        state = {'moment': paged()}
        steps = []
        """)
    result = kernel.run(f"""
        {FRESH}
        steps.append(1)
        state['moment'] += 1
        """)
    assert "managed memory" in refusal(result)
    assert kernel.evaluate("steps") == []
    assert (
        "`made` holds a tensor in CUDA's managed memory" in kernel.ok(f"{FRESH}\nmade = paged()").added_text
    )


def test_random_numbers_go_on_in_a_kernel_without_a_context_and_a_dead_one_is_named(start_kernel, device):
    kernel = start_kernel(**device.environment)
    draw = "drawn.append(torch.rand(2, device='cuda').tolist())"
    cells = [draw, draw, "torch.manual_seed(0)", draw, "torch.cuda.manual_seed(5)", draw, draw]
    kernel.ok("""
        import torch
        torch.manual_seed(0)
        drawn = []
        """)
    for cell in cells:
        kernel.ok(f"{FRESH}\n{cell}")
    assert kernel.evaluate("torch.cuda.is_initialized()") is False
    kernel.ok(f"""
        {draw}
        isolated, drawn = drawn, []
        torch.manual_seed(0)
        """)
    kernel.ok("\n".join([*cells, draw]))
    assert kernel.evaluate("isolated") == kernel.evaluate("drawn")

    kernel.ok("%config TriageMagics.protect = False")
    kernel.ok("x = torch.ones(3, device='cuda')")
    kernel.run(ASSERT)
    result = kernel.run(f"{FRESH}\nx += 1")
    assert "%triage restart" in refusal(result) and len(result.traceback.splitlines()) == 1
    kernel.ok(f"{FRESH}\ntotal = torch.ones(3, device='cuda').sum().item()")
