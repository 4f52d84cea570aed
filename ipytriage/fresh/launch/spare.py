"""The kernel's side of its spares: interpreters that have imported what it has, and fork a child for each cell."""

import os
import secrets
import select
import signal
import subprocess
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...common.channel import Channel
from ...common.debugger import not_followed
from ...common.logs import log, suppress
from ...common.maps import read_maps
from ...compat.cpython import interpreter_flags
from ...compat.ipython_shell import autoreload_times
from ...options import Options
from ...state.origins import is_users
from ..interrupts import Interrupts
from ..messages import Prepare, Start
from ..settings import is_notebook, search_path
from .process import Child

PACKAGE_PARENT = str(Path(__file__).parents[3])
BOOT = "import sys; sys.path[:] = sys.argv[3:]; from ipytriage.fresh.launch.spare_main import main; main()"
# A spare does not import these. They run or debug the kernel itself, or act when they are imported.
NOT_IMPORTED = frozenset(
    {"__main__", "__mp_main__", "antigravity", "this", "ipykernel_launcher", "colab_kernel_launcher"}
    | {"debugpy", "pydevd", "pydev_ipython", "IPython", "ipykernel", "ipytriage", "jedi", "parso"}
    | {"prompt_toolkit", "jupyter_client", "tornado", "zmq", "readline", "rlcompleter"}
)
MALLOC_DEBUG = "libc_malloc_debug.so.0"  # From glibc 2.34, MALLOC_CHECK_ acts only with this preloaded.


class SpareChild(Child):
    """A child of the spare, which reports its end."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self._channel = channel
        super().__init__(pid)

    def _open_end(self) -> int:
        return os.dup(self._channel.fileno())

    def _reap(self, wait: bool) -> bool:
        with suppress(EOFError):
            if received := self._channel.receive_with_descriptors() if wait else self._channel.poll():
                self.returncode = received[0].returncode
                return True
        if self._channel.ended:  # The spare was killed, and took the child with it.
            self.returncode = -signal.SIGKILL
        return self._channel.ended


class Spare:
    def __init__(
        self, shell: Any, variables: dict[str, str], hash_seed: str, preload: bool, large: set[str]
    ) -> None:
        """`large` are the user's packages that no spare imports. This one adds those that it finds."""
        self.variables = variables
        self._shell, self._preload, self._large = shell, preload, large
        self._specs: dict[str, object] = {}
        self._times: dict[str, float] = {}
        self.channel, theirs = Channel.pair()
        kind = "notebook" if is_notebook(shell) else "terminal"
        arguments = ["-c", BOOT, str(theirs.fileno()), kind, *search_path(), PACKAGE_PARENT]
        try:
            with not_followed():
                self._process = subprocess.Popen(
                    [sys.executable, *interpreter_flags(), *arguments],
                    env={"PYTHONHASHSEED": hash_seed, **os.environ, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        except OSError:
            self.channel.close()
            raise
        finally:
            theirs.close()
        self.pid = self._process.pid

    def is_usable(self) -> bool:
        """Whether the spare is alive, and holds no module that the kernel has since reloaded or dropped."""
        # After a takeover the spare has been ended, and is no child of this process. `poll` covers that too.
        if self.channel.ended or self._process.poll() is not None:
            return False
        # autoreload may swap in new code and keep the module's spec.
        specs, times = _module_specs(), autoreload_times(self._shell)
        if any(times.get(name, time) != time for name, time in self._times.items()):
            return False
        return all(specs.get(name) is spec for name, spec in self._specs.items())

    def prepare(self, idle: bool) -> None:
        """Have the spare import what is new. While `idle`, it skips the user's modules, which may load a model."""
        specs = _module_specs() if self._preload else {}
        new = [name for name in specs if name not in self._specs]
        loaded = sorted(self._shell.extension_manager.loaded - {"ipytriage"}) if self._preload else []
        own = frozenset(_package(name) for name in new + loaded if is_users(sys.modules.get(name)))
        left_out = self._large | own if idle else self._large
        modules, extensions = (
            [name for name in names if _package(name) not in left_out] for names in (new, loaded)
        )
        self._specs |= {name: specs[name] for name in modules}
        self._times = autoreload_times(self._shell)
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            directory = None
        self.channel.send(
            Prepare({**os.environ, **self.variables}, search_path(), directory, modules, extensions, own)
        )

    def start(self, ticket: object, descriptors: Sequence[int], interrupts: Interrupts) -> Child:
        """Start a child. This raises EOFError if the spare dies first."""
        self.prepare(idle=False)
        self.channel.send(Start(ticket), descriptors)
        poller = select.poll()
        poller.register(self.channel, select.POLLIN)
        poller.register(interrupts, select.POLLIN)
        while not (received := self.channel.poll()):
            if self.channel.ended:
                raise EOFError
            interrupts.check()
            poller.poll()
        if received[0].pid != self.pid:
            return SpareChild(received[0].pid, self.channel)
        self._large |= received[0].large
        self._process.returncode = 0  # The Child reaps it, so Popen must not.
        return Child(self.pid)

    def close(self) -> None:
        self.channel.close()
        if self._process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()


class Spares:
    """One spare for ordinary cells, and one for the latest `--env` or `--guard` while it is in use."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._spares: dict[bool, Spare] = {}  # The key says whether the spare has its own environment.
        self._large: set[str] = set()
        # The kernel's own seed cannot be passed on. With this one, at least all fresh children order sets alike.
        self._hash_seed = str(1 + secrets.randbelow(2**32 - 1))

    @property
    def pids(self) -> list[int]:
        return [spare.pid for spare in self._spares.values()]

    def start(self, options: Options, ticket: object, fds: Sequence[int], interrupts: Interrupts) -> Child:
        variables = (guard_variables() if options.guard else {}) | dict(options.env)
        special = bool(variables)
        held = self._spares.get(True)
        if held and held.variables != variables:
            self._drop(True)
        # If an import kills the spare, the child is left to import, where the monitor sees why.
        for preload in (True, True, False) if special in self._spares else (True, False):
            if special in self._spares and not self._spares[special].is_usable():
                self._drop(special)
            if special not in self._spares:
                self._spares[special] = Spare(self._shell, variables, self._hash_seed, preload, self._large)
            try:
                return self._spares[special].start(ticket, fds, interrupts)
            except EOFError:
                log("the spare ended before it had started a child")
                self._drop(special)
            except BaseException:
                self._drop(special)
                raise
        hint = (
            f" with {', '.join(variables)} set. Check those values" if special else ". Try `%triage doctor`"
        )
        raise ChildProcessError(f"a new Python interpreter ended as it started{hint}")

    def catch_up(self) -> None:
        """After a cell, let the ordinary spare import in the background what the cell brought in."""
        spare = self._spares.get(False)
        if spare is None:
            return
        if not spare.is_usable():
            self._drop(False)
            spare = self._spares[False] = Spare(self._shell, {}, self._hash_seed, True, self._large)
        spare.prepare(idle=True)

    def close(self) -> None:
        for special in list(self._spares):
            self._drop(special)

    def _drop(self, special: bool) -> None:
        self._spares.pop(special).close()


def _package(module: str) -> str:
    return module.partition(".")[0]


def _module_specs() -> dict[str, object]:
    """Return the specs of the modules that are worth importing, in the kernel's order. A reload makes a new spec."""
    specs = {}
    for name, module in sys.modules.copy().items():
        top = _package(name)
        if top in NOT_IMPORTED or top.startswith(("_pydev", "pydevd_")):
            continue
        if issubclass(type(module), types.ModuleType):
            # A lazy module would load itself on any ordinary attribute access.
            spec = object.__getattribute__(module, "__dict__").get("__spec__")
            if spec is not None:
                specs[name] = spec
    return specs


def guard_variables() -> dict[str, str]:
    """Return the environment of `--guard`: allocators that check themselves, and synchronous CUDA errors."""
    variables = {"PYTHONMALLOC": "malloc_debug", "CUDA_LAUNCH_BLOCKING": "1"}
    if sys.platform == "darwin":
        return variables | {"MallocScribble": "1", "MallocGuardEdges": "1"}
    # The per-thread cache hands blocks out again without checking or perturbing them.
    tunables = _appended("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    variables |= {"MALLOC_CHECK_": "3", "MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": tunables}
    if _has_malloc_debug():
        variables["LD_PRELOAD"] = _appended("LD_PRELOAD", MALLOC_DEBUG)
    return variables


def _appended(name: str, item: str) -> str:
    return ":".join(filter(None, [os.environ.get(name), item]))


def _has_malloc_debug() -> bool:
    """Whether that library lies beside the C library. Loading it to find out would change the kernel's allocator."""
    libraries = map(Path, read_maps(os.getpid()).libraries())
    return any(path.with_name(MALLOC_DEBUG).exists() for path in libraries if path.name == "libc.so.6")
