"""An isolated cell that finishes behaves as if it had run in place. Each test also runs in a plain kernel."""

import pytest

from ..support.frontend import Frontend, widget_updates
from ..support.kernel import ANSI
from ..support.needs import program
from ..support.processes import compile_library
from ..support.text import dedented

pytestmark = pytest.mark.quick

LIBC = """
import ctypes
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.free.argtypes = [ctypes.c_void_p]
"""
BUFFER = """
freed = []
class Buffer:
    def __init__(self, number):
        self.number, self.pointer = number, libc.malloc(1 << 20)
        ctypes.c_long.from_address(self.pointer).value = number
    def __hash__(self):
        return ctypes.c_long.from_address(self.pointer).value
    def __del__(self):
        libc.free(self.pointer)
        freed.append(self.number)
"""
# Each function returns 0 once it is woken in the proper way, and otherwise the errno.
WAITS = """
#include <errno.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/time.h>

int in_epoll_wait(int descriptor) {
    struct epoll_event event = {.events = EPOLLIN};
    int poller = epoll_create1(0);
    epoll_ctl(poller, EPOLL_CTL_ADD, descriptor, &event);
    return epoll_wait(poller, &event, 1, 200000) == 1 ? 0 : errno;
}

int in_sigtimedwait(int descriptor) {
    struct timespec limit = {200, 0};
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR2);
    return sigtimedwait(&wanted, 0, &limit) == SIGUSR2 ? 0 : errno;
}

int in_recv(int descriptor) {
    struct timeval limit = {200, 0};
    char byte;
    setsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    return recv(descriptor, &byte, 1, 0) == 1 ? 0 : errno;
}
"""


@pytest.fixture(scope="module", params=["plain", "isolated"])
def _shared(request, start_lasting_kernel):
    return Frontend(start_lasting_kernel(load=False), request.param)


@pytest.fixture
def front(_shared):
    return _shared.renew()


def test_a_class_that_frees_in_del_can_be_made_twice(front):
    front.ok(LIBC + BUFFER)
    front.ok("buffer = Buffer(1)")
    front.ok("buffer = Buffer(2)")
    assert front.evaluate("freed") == [1]
    front.ok("del buffer")
    assert front.evaluate("freed") == [1, 2]


def test_a_hash_may_read_a_pointer(front):
    front.ok(LIBC + BUFFER)
    front.ok("table = {Buffer(41): 'first'}")
    front.ok("table[Buffer(42)] = 'second'")
    assert front.evaluate("[(hash(key), table[key]) for key in table]") == [(41, "first"), (42, "second")]
    front.ok("del table")


def test_a_module_is_imported_only_once(front):
    (front.folder / "only_once.py").write_text(
        dedented("""
            import os
            if os.path.exists('was-imported'):
                os.abort()
            open('was-imported', 'w').close()
            calls = []

            """)
    )
    front.ok("""
        import importlib
        importlib.invalidate_caches()
        import only_once
        only_once.calls.append(1)
        """)
    front.ok("import only_once\nonly_once.calls.append(2)")
    assert front.evaluate("only_once.calls") == [1, 2]


@pytest.mark.parametrize(
    ("body", "options", "outcome"),
    [("ctypes.string_at(8)", "", "crashed"), ("threading.Event().wait()", "--timeout 1", "hung")],
    ids=["crashing", "blocking"],
)
def test_a_bad_del_is_reported(kernel, body, options, outcome):
    kernel.ok(
        dedented(f"""
            %%isolate
            import ctypes, threading
            class Handle:
                def __del__(self):
                    {body}
            handle, step = Handle(), 1
            """)
    )
    assert (
        kernel.run(f"""
            %%isolate {options}
            step = 2
            handle = None
            """).error
        == "CellCrashed"
    )
    report = kernel.report()
    assert report["outcome"] == outcome
    assert "'function': '__del__'" in repr(report)
    assert kernel.evaluate("step, type(handle).__name__") == (1, "Handle")


def test_interact_follows_its_slider(front):
    front.ok("""
        import ipywidgets
        @ipywidgets.interact(k=(0, 9))
        def show(k=3):
            print("square", k * k)
    """)
    slider = front.evaluate("show.widget.children[0].model_id")
    assert front.set_widget(slider, value=7).stdout == "square 49\n"
    assert widget_updates(front.ok("show.widget.children[0].value = 2"), slider) == [{"value": 2}]


def test_a_button_updates_a_label(front):
    front.ok("""
        import ipywidgets
        button, label, clicks = ipywidgets.Button(), ipywidgets.Label(), []
        @button.on_click
        def count(_):
            clicks.append(1)
            label.value = f"{len(clicks)} clicks"
    """)
    button, label = front.evaluate("button.model_id, label.model_id")
    assert widget_updates(front.click(button), label) == [{"value": "1 clicks"}]
    assert front.evaluate("clicks") == [1]
    assert widget_updates(front.click(button), label) == [{"value": "2 clicks"}]


def test_closing_an_earlier_pipe_ends_its_reader(front):
    front.ok("""
        import subprocess
        sorter = subprocess.Popen("sort; exit 4", shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        sorter.stdin.write(b"b\\na\\n")
    """)
    assert front.evaluate("sorter.communicate(timeout=30)[0], sorter.returncode") == (b"a\nb\n", 4)


def test_closing_an_earlier_listener_frees_its_port(front):
    front.ok("import socket\nlistener = socket.create_server(('127.0.0.1', 0))")
    front.ok("""
        address = listener.getsockname()
        listener.close()
        socket.create_server(address).close()
    """)


def test_closing_an_earlier_h5py_file_frees_its_lock(front):
    front.ok("""
        import h5py
        store = h5py.File('store.h5', 'w')
        store['a'] = [1, 2]
        """)
    result = front.ok("""
        store.close()
        with h5py.File("store.h5", "a") as again:
            again["b"] = [3]
            print(list(again), again["a"][:].tolist())
    """)
    assert result.stdout == "['a', 'b'] [1, 2]\n"


def test_debug_opens_the_frames_of_an_ordinary_exception(front):
    failed = front.run("""
        def normalise(rows):
            total = sum(rows)
            return rows[0] / total
        normalise([5, -5])
    """)
    assert failed.error == "ZeroDivisionError"
    request = front.submit("%debug")
    front.answer(request, "p ('seen', total, rows)", "q")
    assert "('seen', 0, [5, -5])" in ANSI.sub("", front.result(request).stdout)


def test_torch_compiles_once(front):
    front.ok("""
        import torch
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward
        double = torch.compile(lambda x: x * 2, backend=backend)
    """)
    for _ in range(3):
        assert front.evaluate("double(torch.ones(2)).tolist(), len(graphs)") == ([2.0, 2.0], 1)


def test_numba_compiles_once(front):
    front.ok("""
        import numba
        from numba.core.event import install_recorder
        @numba.njit
        def triple(x):
            return 3 * x
    """)
    cell = """
        with install_recorder("numba:compile") as recorder:
            print(triple(2), bool(recorder.buffer))
    """
    assert [front.ok(cell).stdout for _ in range(2)] == ["6 True\n", "6 False\n"]


def test_forward_in_one_cell_and_backward_in_the_next(front):
    front.ok("import torch\nweight = torch.tensor([1.0, 2.0], requires_grad=True)")
    front.ok("loss = (weight * weight).sum()")
    front.ok("loss.backward()")
    assert front.evaluate("weight.grad.tolist()") == [2.0, 4.0]


def test_a_thread_outlives_its_cell(front):
    front.ok("""
        import queue, threading
        questions, replies = queue.Queue(), queue.Queue()
        def serve():
            for number in iter(questions.get, None):
                replies.put(number + 1)
        server = threading.Thread(target=serve)
        server.start()
    """)
    assert front.evaluate("questions.put(1) or replies.get(timeout=30)") == 2
    assert front.evaluate("questions.put(None) or server.join(30) or server.is_alive()") is False


def test_a_task_outlives_its_cell(front):
    front.ok("""
        import asyncio
        inbox = asyncio.Queue()
        async def add_one():
            return await inbox.get() + 1
        task = asyncio.ensure_future(add_one())
    """)
    front.ok("inbox.put_nowait(1)")
    assert front.ok("await asyncio.wait_for(task, 30)").value == "2"


@pytest.mark.parametrize("call", ["epoll_wait", "sigtimedwait", "recv"])
def test_a_native_wait_is_not_interrupted(front, tmp_path, call):
    program("cc")
    library = compile_library(tmp_path, "waits", WAITS)
    front.ok(f"""
        import ctypes, pathlib, signal, socket, threading, time
        wait_natively = ctypes.CDLL({str(library)!r}).in_{call}
        near, far = socket.socketpair()
        errors = []
        def wait():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
            errors.append(wait_natively(near.fileno()))
        waiter = threading.Thread(target=wait, daemon=True)
        waiter.start()
        # The thread has reached its call once it sleeps anywhere but on the GIL.
        place = pathlib.Path(f"/proc/self/task/{{waiter.native_id}}/wchan")
        while (name := place.read_text()) == "0" or "futex" in name:
            time.sleep(0.01)
    """)
    for _ in range(3):
        assert front.evaluate("errors") == []
    wake = "signal.pthread_kill(waiter.ident, signal.SIGUSR2)" if call == "sigtimedwait" else "far.send(b'x')"
    front.ok(f"{wake}\nwaiter.join(30)")
    assert front.evaluate("errors") == [0]
