"""Closing the rollout thread ends it, whatever its call is doing."""

import threading
from concurrent.futures import Future

import pytest

from sparring.core.event_loops import result_of
from sparring.play.background import RolloutThread


def test_a_call_that_is_starting_threads_is_ended():
    """Before Python 3.12, an exception that is injected from outside can land in the new thread, and hang both."""

    def start_threads():
        while True:
            ran = Future()
            threading.Thread(target=ran.set_result, args=[None]).start()
            started.set()
            result_of(ran)
            if closing.is_set():
                result_of(Future())

    for _ in range(50):
        started, closing, thread = threading.Event(), threading.Event(), RolloutThread()
        call = thread.submit(start_threads)
        assert started.wait(60)
        closing.set()
        thread.close()
        assert not thread.is_alive()
        assert isinstance(call.exception(0), KeyboardInterrupt)


def test_an_interrupted_call_can_still_wait_for_what_it_closes():
    waiting, closed, thread = threading.Event(), Future(), RolloutThread()

    def play():
        try:
            waiting.set()
            result_of(Future())
        finally:
            threading.Timer(0.05, closed.set_result, ["closed"]).start()
            ends.append(result_of(closed))

    ends = []
    first, second = thread.submit(play), thread.submit(lambda: None)
    assert waiting.wait(60)
    thread.close()
    assert ends == ["closed"]
    with pytest.raises(KeyboardInterrupt):
        first.result(0)
    assert not second.done()
