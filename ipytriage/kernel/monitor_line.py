"""The child kernel's connection to the monitor. If the monitor has gone, calls do nothing and return None."""

from __future__ import annotations

import ctypes
import faulthandler
import functools
import mmap
import os
import pickle
import select
import signal
import struct
import threading
import time
from collections.abc import Collection, Mapping
from typing import Any

from ..common.channel import Channel
from ..common.logs import log, suppress
from ..common.packets import PacketLink
from ..common.protocol import MAILBOX_BODY, MAILBOX_SIZE, MAILBOX_SLOTS, REVIVED, SERVE, SnapshotRequest
from ..common.signal_handlers import in_main_thread
from ..compat import cpython
from ..monitor.agent import allocator, query_handler
from ..monitor.agent.arming import allow_tracing
from ..monitor.agent.channels import DUMP_SIGNAL, Sender, open_channels
from ..monitor.watch import Monitor
from ..postmortem.copy import Copier

_TIMEOUT = 120  # Seconds. A monitor that is silent for longer is taken for dead.


class MonitorLine:
    def __init__(self, monitor: Monitor, to_proxy: PacketLink) -> None:
        """`to_proxy` is the monitor's end of its link to the proxy. Each new monitor is given it."""
        self.monitor, self._to_proxy = monitor, to_proxy
        self.channels, self._own_ends, _ = open_channels()
        self._sender = Sender(self._own_ends[1])
        self._link: Channel | None = None
        self.linked_to: int | None = None
        self._armed = False
        self.copier = Copier()
        self._mailbox = mmap.mmap(-1, MAILBOX_SIZE, flags=mmap.MAP_PRIVATE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._mailbox))
        self._poll = ctypes.PyDLL(None)["poll"]
        self._raisers: dict[type[BaseException], list[functools.partial[Any]]] = {}

    @property
    def descriptors(self) -> list[int]:
        own = [self.channels.dump, self.channels.pipe or 0, *self._own_ends, self._to_proxy.fileno()]
        return [*own, *self.monitor.descriptors, *([self._link.fileno()] if self._link else [])]

    @property
    def is_connected(self) -> bool:
        return self._link is not None and self.linked_to == self.monitor.pid

    def connect(self) -> int | None:
        """Start the monitor if need be, and return its pid."""
        if not self.is_connected:
            self.reset()
            with suppress(OSError):
                given = [self.channels.dump, self.channels.pipe or 0, self._to_proxy.fileno()]
                self._link, self.linked_to = self.monitor.connect(SERVE, given), self.monitor.pid
                allow_tracing(self.linked_to or 0)
        return self.linked_to

    def reset(self) -> None:
        if self._link:
            self._link.close()
        self._link = self.linked_to = None

    def arm(self, fatal_dump: bool) -> None:
        """Prepare this process for its own death. With `fatal_dump`, faulthandler writes to the monitor."""
        dump = self._own_ends[0]
        os.ftruncate(dump, 0)
        os.lseek(dump, 0, os.SEEK_SET)
        if fatal_dump:
            faulthandler.enable(dump, all_threads=True)
        # A handler that is there already may be the Go runtime's, which needs it.
        is_free = signal.getsignal(signal.SIGURG) == signal.SIG_DFL
        if in_main_thread() and is_free and not query_handler.has_handler(signal.SIGURG):
            signal.signal(signal.SIGURG, self._answer_between_bytecodes)
        if not self._armed and DUMP_SIGNAL:
            self._armed = True
            faulthandler.register(DUMP_SIGNAL, dump, all_threads=True)
            allocator.start_stream(lambda reading: self._sender.send("allocator", vars(reading)))
            query_handler.install(self._sender, self.copier)

    def _answer_between_bytecodes(self, *_: object) -> None:
        """Tell the monitor that Stop can be handled. At a limit, also save the GPU, which is safe to do here."""
        self._sender.send("stop", None)
        if self._sender.question(peek=True).save_devices:
            try:
                self.copier.save_devices()
            finally:
                self._sender.send("answer", {"is_whole": True})
                while True:  # The monitor asks its last question here, and then ends this process.
                    signal.pause()

    def tell(self, method: str, *arguments: Any, number: int | None = None) -> None:
        if link := self._link:
            try:
                link.send((method, arguments, number))
            except OSError:  # A cell has closed the descriptor.
                link.ended = True
            if link.ended:
                self.reset()

    def ask(self, method: str, *arguments: Any) -> Any:
        number = time.monotonic_ns()
        self.tell(method, *arguments, number=number)
        return self._answer(number)

    def ask_for_copy(
        self,
        method: str,
        facts: Mapping[str, Any],
        *arguments: Any,
        error: type[BaseException] = SystemExit,
    ) -> Any:
        """Have the monitor copy this process. This returns a Revival in the copy, and raises OSError if refused.

        `facts` are the caller's fields of the SnapshotRequest.

        The GIL is held throughout, so that every other thread is at a point where Python can stop. The
        monitor may name threads that must not go on. They get `error` before any bytecode runs.
        """
        if self._link is None:
            raise ConnectionError("there is no monitor")
        source = ctypes.create_string_buffer(struct.pack("ihh", self._link.fileno(), select.POLLIN, 0))
        where = os.getpid(), threading.get_native_id(), ctypes.addressof(source), self._address
        started = (thread for thread in cpython.all_threads() if not cpython.is_foreign(thread))
        pythons = frozenset(thread.native_id or 0 for thread in started)
        request = SnapshotRequest(*where, cpython.runtime_addresses(), pythons, **facts)
        steps = [functools.partial(self._poll, source, 1, 1000 * _TIMEOUT), *self._raise_in_threads(error)]
        number = time.monotonic_ns()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self.tell(method, request, *arguments, number=number)
        polled = -1
        while self._link and polled < 0:
            polled, *_ = map(functools.partial.__call__, steps)
        if self._link and polled == REVIVED:
            return pickle.loads(memoryview(self._mailbox)[MAILBOX_BODY:])
        if os.getpid() != request.pid:  # The monitor died as it made this copy.
            os._exit(1)
        answer = self._answer(number, timeout=0 if polled == 0 else _TIMEOUT)
        if self._link is None:
            # The monitor may have died with our signals blocked.
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            raise ConnectionError("the monitor has ended")
        if isinstance(answer, OSError):
            raise answer
        return answer

    def _raise_in_threads(self, error: type[BaseException]) -> Collection[functools.partial[Any]]:
        count = min(cpython.thread_count(), MAILBOX_SLOTS)
        self._mailbox[: 8 * count] = b"\xff" * (8 * count)
        made = self._raisers.setdefault(error, [])
        slots = (ctypes.c_ulong.from_address(self._address + 8 * slot) for slot in range(len(made), count))
        made += [cpython.raise_in_thread(slot, error) for slot in slots]
        return made[:count]

    def _answer(self, number: int, timeout: float = _TIMEOUT) -> Any:
        try:
            while self._link:
                answered, result = self._link.receive(timeout)
                if answered == number:
                    return result
        except TimeoutError:
            log("the monitor has not answered in time, and is ended")
            self.monitor.kill()
            self.reset()
        except (EOFError, OSError):
            self.reset()
        return None
