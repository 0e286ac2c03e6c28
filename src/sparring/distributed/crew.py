"""Hands orders to whichever worker is free, and to another if that one is lost."""

import pickle
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sparring.core.errors import SparringError
from sparring.distributed.cluster import live_nodes, share
from sparring.distributed.parcels import Order, Packer, Parcel
from sparring.distributed.worker import Driver, Errand, Post, Worker

_TRIES = 3  # of one order, or to start one worker
_POLL, _PATIENCE, _GRACE = 0.2, 60, 5  # seconds
_NO_ROOM = "Waiting for a worker to start. Each needs {num_cpus} free CPUs and {num_gpus} free GPUs on one node."


@dataclass(eq=False)
class _Hand:
    """A worker, as the driver sees it.

    Attributes:
        awaited: Its next answer. It is free without one.
        number: Of the order that it has. None while it starts, or shows that it lives.
        shelf: The parcels that it is known to have.
    """

    actor: Any
    awaited: Any
    number: int | None = None
    shelf: set[str] = field(default_factory=set)
    false_starts: int = 0


class Crew:
    """Each order is answered exactly once: an answer counts when it has arrived whole, and never before."""

    def __init__(self, count: int, packer: Packer, say: Callable[[str], None], *, apart: bool) -> None:
        self._share = share(live_nodes(), count)
        self._actor = ray.remote(scheduling_strategy="SPREAD", **self._share)(Worker)
        self._driver = Driver(version("sparring"), str(Path.cwd()), sys.path, apart)
        self._packer, self._say = packer, say
        self._hands = [self._hire() for _ in range(count)]

    def work(
        self, count: int, order: Callable[[int], Order], hear: Callable[[int, Any], None] | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Yields each order's number with its answer. `hear` gets what the workers say meanwhile, before their answers.

        An order is made whenever it is handed out, so work that was lost need not start from the beginning.
        """
        waiting, losses, since = deque(range(count)), Counter[int](), time.monotonic()
        try:
            while waiting or self._busy():
                for hand in self._hands:
                    if waiting and hand.awaited is None:
                        self._hand_out(hand, number := waiting.popleft(), order(number), heard=bool(hear))
                if self._busy():
                    since = time.monotonic()
                elif time.monotonic() - since > _PATIENCE:
                    self._say(_NO_ROOM.format(**self._share))
                done = self._next_done()
                if hear:
                    for message in ray.get(self._post.collect.remote()):
                        hear(*message)
                if done:
                    yield from self._take_answer(done, waiting, losses)
        finally:
            self._call_off()

    def dismiss(self) -> None:
        self._call_off()
        started = [hand.actor.leave.remote() for hand in self._hands if hand.awaited is None]
        ray.wait(started, num_returns=len(started), timeout=_GRACE)
        for hand in self._hands:
            ray.kill(hand.actor)
        if "_post" in vars(self):
            ray.kill(self._post)

    @cached_property
    def _post(self) -> Any:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        return ray.remote(num_cpus=0, scheduling_strategy=here)(Post).remote()

    def _hire(self, false_starts: int = 0) -> _Hand:
        actor = self._actor.remote()
        return _Hand(actor, actor.settle.remote(self._driver), false_starts=false_starts)

    def _busy(self) -> list[_Hand]:
        return [hand for hand in self._hands if hand.number is not None]

    def _hand_out(self, hand: _Hand, number: int, order: Order, *, heard: bool) -> None:
        needed, alive = order.parcels(), set(self._packer.alive)
        enclosed = [parcel for key, parcel in needed.items() if key not in hand.shelf]
        weights = [(model.key, own.key if own else "") for model, own in order.models]
        post = (self._post, number) if heard else None
        errand = Errand(order.call.key, weights, [parcel.key for parcel in enclosed], alive, post)
        hand.awaited = hand.actor.run.remote(errand, *map(_stored, enclosed))
        hand.number, hand.shelf = number, hand.shelf & alive | needed.keys()

    def _next_done(self) -> _Hand | None:
        """It waits only briefly, so that signals and messages are seen to."""
        awaited = {hand.awaited: hand for hand in self._hands if hand.awaited is not None}
        done, _ = ray.wait(list(awaited), timeout=_POLL)
        return awaited[done[0]] if done else None

    def _take_answer(self, hand: _Hand, waiting: deque[int], losses: Counter[int]) -> Iterator[tuple[int, Any]]:
        awaited, number, hand.awaited, hand.number = hand.awaited, hand.number, None, None
        try:
            pickled, notices = ray.get(awaited)
        except RayError as error:
            if number is not None:
                losses[number] += 1
                waiting.appendleft(number)
                self._call_the_roll()
            self._replace(hand, error, 0 if number is None else losses[number])
            return
        hand.false_starts = 0
        for notice in notices:
            self._say(notice)
        if isinstance(answer := pickle.loads(pickled), BaseException):
            hand.shelf = set()  # it may not have opened them all
        if isinstance(answer, SparringError):
            raise answer
        if number is not None:
            yield number, answer

    def _call_the_roll(self) -> None:
        """Idle workers may have been lost with the same node, and an order is not to be blamed for them."""
        for hand in self._hands:
            hand.awaited = hand.awaited or hand.actor.answer_roll.remote()

    def _replace(self, hand: _Hand, error: Exception, losses: int) -> None:
        """`losses` counts the workers that its order has cost, and is 0 if it never started."""
        false_starts = 0 if losses else hand.false_starts + 1
        ray.kill(hand.actor)
        self._hands[self._hands.index(hand)] = self._hire(false_starts)
        if false_starts >= _TRIES:
            raise SparringError(
                "A worker cannot start. Each node needs the same Python, Ray and Sparring as this one. "
                f"Ray says: {str(error).strip().splitlines()[-1]}"
            ) from error
        if losses >= _TRIES:
            raise SparringError(
                f"{losses} workers in a row died over the same work. Perhaps it takes more memory than they have, or "
                "crashes the process. Try fewer workers, a lower at_once, or no workers to see the cause."
            ) from error
        if losses:
            self._say("A worker was lost. Its work in progress goes to another.")

    def _call_off(self) -> None:
        """A worker stops at its next step. Whatever it is sent next waits behind that."""
        for hand in self._busy():
            ray.cancel(hand.awaited)
            hand.awaited, hand.number, hand.shelf = None, None, set()


def _stored(parcel: Parcel) -> Any:
    """From Ray's store it goes to each node once, and only from there, so it outlives any worker."""
    if isinstance(parcel.content, bytes):
        parcel.content = ray.put(parcel.content)
    return parcel.content
