"""A takeover in miniature, for `ipytriage doctor`. It needs only the standard library.

This process plays the proxy. Its child takes a standby, changes a variable and crashes. The process prints
nothing and exits with 0 only if the standby then has the old value and a working thread.
"""

from __future__ import annotations

import ctypes
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from ..common.packets import PacketLink
from ..common.protocol import Reaped
from ..monitor.agent.arming import allow_tracing
from ..monitor.limits import Limits
from ..monitor.watch import Monitor
from .monitor_line import MonitorLine
from .succession import Succession, adopt_orphans


def main(_: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    adopt_orphans(True)
    to_proxy, to_monitor = PacketLink.pair()
    line = MonitorLine(Monitor(), to_proxy)
    monitor = line.connect()
    succession = Succession(os.fork() or _run_cell(line, monitor or 0, to_monitor))
    while True:
        pid, status = os.wait()
        for message in to_monitor.waiting():
            succession.note(message)
        returncode = os.waitstatus_to_exitcode(status)
        if pid == succession.kernel and returncode < 0:
            succession.is_vacant = True
            to_monitor.send(Reaped(pid, returncode))
        if pid == monitor or (succession.is_vacant and not succession.standbys):
            sys.exit("no standby took over")
        if pid == succession.kernel and returncode >= 0:
            sys.exit(returncode)


def _run_cell(line: MonitorLine, monitor: int, proxy_link: PacketLink) -> NoReturn:
    problem = "the trial failed"
    try:
        proxy_link.close()
        allow_tracing(monitor)
        state, pool = ["before"], ThreadPoolExecutor(1)
        pool.submit(int).result()
        line.tell("begin", os.getpid(), Limits(trace=False), (), ())
        if line.ask_for_copy("snapshot", {"kept": frozenset({0, 1, 2, *line.descriptors})}, True) is None:
            state[0] = "after"
            ctypes.string_at(8)
        problem = "" if pool.submit(state.pop).result(10) == "before" else "the variable did not go back"
    except OSError as error:
        problem = error.strerror or str(error) or "its thread did not answer"
    finally:
        os.write(2, problem.encode())
        os._exit(bool(problem))
