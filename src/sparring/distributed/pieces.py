"""The one place where a batch of episodes is cut up for the workers, and put together again."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from math import ceil
from typing import Any, TypeVar

from sparring.distributed.scope import WORKERS, Workers, say_kept_here, without_workers
from sparring.play.config import EpisodeSpec
from sparring.policies.wrappers import PERSON, DriverOnly

T = TypeVar("T")
Progress = Callable[[int], None]
Play = Callable[[Sequence[EpisodeSpec], Progress], list[T]]  # gives one result for each plan
Piece = list[int]  # places in a batch


def spread(specs: Sequence[EpisodeSpec], progress: Progress, here: Play[T], away: Play[T] | None = None) -> list[T]:
    """What `here(plans, progress)` gives, but from the workers if there are any. They call `away`, if it is given."""
    if not (workers := WORKERS.get()):
        return here(specs, progress)
    results = _from_workers(workers, specs, progress, away or here)
    if left := [place for place in range(len(specs)) if place not in results]:
        with without_workers():  # a policy that searches plays episodes of its own
            results |= zip(left, here([specs[place] for place in left], progress), strict=True)
    return [results[place] for place in range(len(specs))]


def cut(groups: Sequence[Piece], workers: int, *, evenly: bool) -> Iterator[Piece]:
    """One piece for each worker; or ever smaller ones, so that all end together however long each episode takes."""
    start, number = 0, 0
    while left := len(groups) - start:
        size = ceil(left / (workers - number if evenly else 2 * workers))
        yield sorted(place for group in groups[start : start + size] for place in group)
        start, number = start + size, number + 1


def _from_workers(workers: Workers, specs: Sequence[EpisodeSpec], progress: Progress, play: Play[T]) -> dict[int, T]:
    """By their places. What has to stay here is left out."""
    packer, results = workers.packer, dict[int, T]()
    with packer.round():
        groups = [group for group in _groups(specs) if _can_travel(workers, [specs[place] for place in group])]
        evenly = any(_gains_from_batches(specs[group[0]]) for group in groups)
        pieces, orders = [], []
        for piece in cut(groups, workers.count, evenly=evenly):
            try:
                orders.append(packer.order(play, [specs[place] for place in piece]))
                pieces.append(piece)
            except DriverOnly as reason:
                say_kept_here(str(reason))
    for number, answer in workers.crew.work(len(orders), orders.__getitem__) if orders else ():
        if isinstance(answer, DriverOnly):
            say_kept_here(str(answer))
        else:
            results |= zip(pieces[number], answer, strict=True)
            progress(len(answer))
    return results


def _groups(specs: Sequence[EpisodeSpec]) -> list[Piece]:
    """A game may score a group as a whole, and a model computes what its episodes share only once."""
    groups: dict[Hashable, Piece] = {}
    for place, spec in enumerate(specs):
        groups.setdefault((spec.group, spec.group_seed), []).append(place)
    return list(groups.values())


def _can_travel(workers: Workers, group: Sequence[EpisodeSpec]) -> bool:
    try:
        for spec in group:
            if spec.traced or spec.pause:
                raise DriverOnly("a search keeps its episodes open")
            for thing in [spec.game, *_policies(spec)]:
                workers.packer.pack(thing)
            if any(hasattr(policy, "ended") for policy in _policies(spec)):
                raise DriverOnly(PERSON)
    except DriverOnly as reason:
        say_kept_here(str(reason))
        return False
    return True


def _gains_from_batches(spec: EpisodeSpec) -> bool:
    """A model's rounding depends on its batch too, so its pieces must not depend on anything but their number."""
    models = any(hasattr(policy, "weights") or getattr(policy, "together", 1) > 1 for policy in _policies(spec))
    return models or getattr(spec.game, "concurrency", 1) > 1


def _policies(spec: EpisodeSpec) -> list[Any]:
    return [policy for _, policy in spec.seats.values()]
