"""Messages arrive whole and in order, each with its own descriptors."""

import contextlib
import os
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipytriage.common.channel import READ_SIZE, Channel

pytestmark = pytest.mark.quick


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 8 * READ_SIZE), st.integers(0, 3)), min_size=1, max_size=6))
def test_messages_of_any_size_keep_their_descriptors(plan):
    with contextlib.ExitStack() as stack:
        sender, receiver = (stack.enter_context(contextlib.closing(end)) for end in Channel.pair())
        messages = [
            (os.urandom(size), [os.memfd_create("sent") for _ in range(count)]) for size, count in plan
        ]
        writer = threading.Thread(target=lambda: [sender.send(*message) for message in messages])
        writer.start()
        for data, sent in messages:
            got, descriptors = receiver.receive_with_descriptors(timeout=60)
            for descriptor in (*sent, *descriptors):
                stack.callback(os.close, descriptor)
            assert got == data
            assert [os.fstat(one).st_ino for one in descriptors] == [os.fstat(one).st_ino for one in sent]
        writer.join()
        assert receiver.poll() is None


def test_silence_and_the_end_are_told_apart():
    ours, theirs = Channel.pair()
    with contextlib.closing(ours):
        with pytest.raises(TimeoutError):
            ours.receive(timeout=0)
        theirs.send("last")
        theirs.close()
        ours.send("unheard")
        assert ours.ended and ours.receive() == "last"
        with pytest.raises(EOFError):
            ours.receive()
