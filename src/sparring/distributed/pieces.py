"""The one place where a batch of episodes is cut up for the workers, and put together again."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from math import ceil
from typing import Any, TypeVar

from sparring.distributed.scope import WORKERS, Workers, say_kept_here, without_workers
from sparring.play.config import Plan
from sparring.policies.wrappers import PERSON, Homebound

T = TypeVar("T")
Progress = Callable[[int], None]
Play = Callable[[Sequence[Plan], Progress], list[T]]  # gives one result for each plan
Piece = list[int]  # places in a batch


def spread(plans: Sequence[Plan], progress: Progress, here: Play[T], away: Play[T] | None = None) -> list[T]:
    """What `here(plans, progress)` gives, but from the workers if there are any. They call `away`, if it is given."""
    if not (workers := WORKERS.get()):
        return here(plans, progress)
    results = _from_workers(workers, plans, progress, away or here)
    if left := [place for place in range(len(plans)) if place not in results]:
        with without_workers():  # a policy that searches plays episodes of its own
            results |= zip(left, here([plans[place] for place in left], progress), strict=True)
    return [results[place] for place in range(len(plans))]


def cut(groups: Sequence[Piece], workers: int, *, evenly: bool) -> Iterator[Piece]:
    """One piece for each worker; or ever smaller ones, so that all end together however long each episode takes."""
    start, number = 0, 0
    while left := len(groups) - start:
        size = ceil(left / (workers - number if evenly else 2 * workers))
        yield sorted(place for group in groups[start : start + size] for place in group)
        start, number = start + size, number + 1


def _from_workers(workers: Workers, plans: Sequence[Plan], progress: Progress, play: Play[T]) -> dict[int, T]:
    """By their places. What has to stay here is left out."""
    packer, results = workers.packer, dict[int, T]()
    with packer.round():
        groups = [group for group in _groups(plans) if _can_travel(workers, [plans[place] for place in group])]
        evenly = any(_gains_from_batches(plans[group[0]]) for group in groups)
        pieces, orders = [], []
        for piece in cut(groups, workers.count, evenly=evenly):
            try:
                orders.append(packer.order(play, [plans[place] for place in piece]))
                pieces.append(piece)
            except Homebound as reason:
                say_kept_here(str(reason))
    for number, answer in workers.crew.work(len(orders), orders.__getitem__) if orders else ():
        if isinstance(answer, Homebound):
            say_kept_here(str(answer))
        else:
            results |= zip(pieces[number], answer, strict=True)
            progress(len(answer))
    return results


def _groups(plans: Sequence[Plan]) -> list[Piece]:
    """A game may score a group as a whole, and a model computes what its episodes share only once."""
    groups: dict[Hashable, Piece] = {}
    for place, plan in enumerate(plans):
        groups.setdefault((plan.group, plan.group_seed), []).append(place)
    return list(groups.values())


def _can_travel(workers: Workers, group: Sequence[Plan]) -> bool:
    try:
        for plan in group:
            if plan.traced or plan.pause:
                raise Homebound("a search keeps its episodes open")
            for thing in [plan.game, *_policies(plan)]:
                workers.packer.pack(thing)
            if any(hasattr(policy, "ended") for policy in _policies(plan)):
                raise Homebound(PERSON)
    except Homebound as reason:
        say_kept_here(str(reason))
        return False
    return True


def _gains_from_batches(plan: Plan) -> bool:
    """A model's rounding depends on its batch too, so its pieces must not depend on anything but their number."""
    models = any(hasattr(policy, "weights") or getattr(policy, "together", 1) > 1 for policy in _policies(plan))
    return models or getattr(plan.game, "concurrency", 1) > 1


def _policies(plan: Plan) -> list[Any]:
    return [policy for _, policy in plan.seats.values()]
