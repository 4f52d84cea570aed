"""The kernel's loop while a child lives. It relays the child's messages, passes on Stop, and notices its end."""

import errno
import os
import select
import signal
import time
from dataclasses import dataclass
from typing import Protocol

from ..common.logs import log, suppress
from ..monitor import Progress, Stalled, Watch
from ..monitor.limits import ANSWER_SECONDS, HANDLING_STOP
from ..report import Phase, Sample, Thread
from ..state import PackedMessage
from . import messages
from .interrupts import Interrupts
from .launch.process import Child, ChildDescriptors
from .relay import Relay
from .scope import cache_sources
from .streams import Streams

TICK = 0.25


class ProgressDisplay(Protocol):
    """Shows a running cell's progress."""

    def memory(self, sample: Sample, limit: int | None) -> None: ...
    def stalled(self, seconds: float, threads: tuple[Thread, ...]) -> None: ...
    def status(self, text: str) -> None: ...


@dataclass
class ChildResult:
    """All that the child has handed over. Whoever reads it has to close it."""

    phase: Phase = "receiving"
    returncode: int | None = None
    ended: messages.Ended | None = None
    packed: PackedMessage | None = None
    checkpoint: PackedMessage | None = None
    position: messages.Position | None = None
    checkpoints: int = 0
    failure: str | None = None
    stopped: bool = False  # The child was killed because it did not answer Stop.

    def close(self) -> None:
        for packed in (self.packed, self.checkpoint):
            if packed:
                packed.close()
        self.packed = self.checkpoint = None


@dataclass
class Supervisor:
    child: Child
    ends: ChildDescriptors
    watch: Watch
    streams: Streams
    relay: Relay
    interrupts: Interrupts
    observer: ProgressDisplay | None
    job: messages.Job
    job_descriptors: tuple[int, ...]
    result: ChildResult
    _attached: bool = False
    _sending_since: float | None = None
    _handled_interrupts: int = 0
    _deadline: float | None = None  # The time by which the child has to answer Stop.

    def run(self) -> None:
        while not self.child.has_ended():
            self._wait()
            if self.streams.pump():
                self.watch.touch()
            self._take_message()
            self._take_events()
            self._take_interrupts()
        while self._take_message():
            pass
        self.result.returncode = self.child.returncode
        log(
            "the child has ended in the phase %r, with return code %s",
            self.result.phase,
            self.child.returncode,
        )

    def _wait(self) -> None:
        # Where no descriptor signals the child's end, its closed channel says that the end is near.
        imminent = self.ends.channel.ended and self.child.fileno() is None
        channel = None if self.ends.channel.ended else self.ends.channel.fileno()
        poller = select.poll()
        sources = [channel, self.child.fileno(), self.watch.fileno(), self.interrupts.fileno()]
        for descriptor in [*sources, *self.streams.open]:
            if descriptor is not None and descriptor >= 0:
                poller.register(descriptor, select.POLLIN)
        poller.poll(2 if imminent else TICK * 1000)

    def _take_message(self) -> bool:
        received = self.ends.channel.poll()
        if received is None:
            return False
        (number, message), descriptors = received
        self.streams.pump()
        reply = messages.Reply(number)
        match message:
            case messages.Armed():
                self.watch.attach(self.child.pid)
                self._attached = True
                self.ends.channel.send(self.job, self.job_descriptors)
                return True
            case messages.Running():
                self.result.phase = "running"
                self.watch.start()
            case messages.Input():
                reply = self._ask(number, message)
            case messages.ReadAnswer():
                reply = messages.Reply(number, self.relay.read_answer())
            case messages.Checkpoint(data, position):
                if packed := self._fetch(PackedMessage(data, descriptors)):
                    self.result.close()
                    self.result.checkpoint, self.result.position = packed, position
                    self.result.checkpoints += 1
            case messages.Sending():
                self.watch.lift_limits()
                self.result.phase = "sending"
                self._sending_since = time.monotonic()
            case messages.Ended():
                self._sending_since = None
                self.result.packed = (
                    self._fetch(PackedMessage(message.packed, descriptors)) if message.packed else None
                )
                if self.result.packed or not message.packed:
                    self.watch.expect_exit()
                    self.result.phase, self.result.ended = "exiting", message
            case messages.Failed(reason):
                self.result.failure = reason
            case messages.Source(file, text):
                cache_sources({file: text})
            case messages.Sync():
                pass
            case _:
                self.streams.flush()
                self.watch.touch()
                self.relay.show(message)
        self.ends.channel.send(reply)
        return True

    def _fetch(self, packed: PackedMessage) -> PackedMessage | None:
        """Copy a message's large blocks from the child. Return None if it died meanwhile, or there is no room."""
        self.watch.pause(True)  # The child waits meanwhile, which must not count as a hang.
        try:
            packed.fetch(self.observer.status if self.observer else None)
        except OSError as error:
            packed.close()
            if error.errno == errno.ENOMEM:
                self.result.failure = "There is no room for a copy of the cell's data."
            self.child.kill()
            return None
        finally:
            self.watch.pause(False)
        return packed

    def _ask(self, number: int, question: messages.Input) -> messages.Reply:
        self.streams.flush()
        self.watch.pause(True)
        try:
            with self.interrupts.raising():
                return messages.Reply(number, self.relay.ask(question))
        except KeyboardInterrupt:
            self._handled_interrupts = self.interrupts.count
            return messages.Reply(number, error=KeyboardInterrupt("Interrupted by user"))
        except (EOFError, NotImplementedError) as error:  # The front end has no stdin.
            return messages.Reply(number, error=error)
        finally:
            self.watch.pause(False)

    def _take_events(self) -> None:
        if self.observer and self._sending_since and time.monotonic() - self._sending_since > 1:
            self.observer.status("Collecting the cell's changes")
        for event in self.watch.events():
            if self.observer and isinstance(event, Progress):
                self.observer.memory(event.sample, event.limit)
            elif self.observer and isinstance(event, Stalled):
                self.observer.stalled(event.seconds, event.threads)

    def _take_interrupts(self) -> None:
        self.interrupts.clear()
        if self.interrupts.count > self._handled_interrupts:
            first = self._handled_interrupts == 0 and self.interrupts.count == 1
            self._handled_interrupts = self.interrupts.count
            if first and self.result.phase != "receiving":
                self._forward_interrupt()
            else:
                self._stop()
        elif self._deadline is not None and time.monotonic() > self._deadline:
            self._deadline = None
            if not self.ends.take_answer():
                self._stop()
            elif self.observer:
                self.observer.status(HANDLING_STOP)

    def _forward_interrupt(self) -> None:
        self._deadline = time.monotonic() + ANSWER_SECONDS
        if self.result.phase == "running":
            self.watch.snapshot()
            with suppress(ProcessLookupError):
                # Python answers SIGURG as soon as it can run any handler, whatever the cell does about SIGINT.
                os.kill(self.child.pid, signal.SIGURG)
                os.killpg(self.child.pid, signal.SIGINT)

    def _stop(self) -> None:
        self._deadline = None
        self.result.stopped = True
        if self._attached:
            self.watch.stop("interrupt")
        self.child.kill()
