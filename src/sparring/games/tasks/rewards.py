"""Reward functions, and the named parts that they give."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from sparring.core.errors import CRASH, Fatal, Outage, SparringError, cause_of, unknown
from sparring.games.base import GameCrash, is_finite
from sparring.games.tasks.functions import Asker, finish
from sparring.games.tasks.references import resolve
from sparring.games.tasks.rows import Row

Parts = dict[str, float]
Facts = Mapping[str, Any]  # what an episode supplies by name, its `row` among them


class Scorers:
    """The reward or metric functions of one setting: one, a list, or a table that names each.

    A function gives one part under its own name, or a dict of parts.
    """

    def __init__(self, setting: str, specs: Any, ours: Collection[str], *, plural: bool = False) -> None:
        self._setting = setting
        specs = resolve(specs)
        if not isinstance(specs, Mapping | list | tuple):
            specs = [] if specs is None else [specs]
        self.askers: list[Asker] = []
        for name, spec in specs.items() if isinstance(specs, Mapping) else ((None, spec) for spec in specs):
            function = resolve(spec)
            if not callable(function):
                raise SparringError(f"`{setting}` takes functions, or names such as 'file.py:name', not {spec!r:.80}.")
            asker = Asker(function, ours, plural=plural)
            asker.name = name or (setting if asker.name == "lambda" else asker.name)
            self.askers.append(asker)

    def score(self, facts: Facts, task: str) -> Parts:
        where = f"on task {task}, with the reply {facts['reply']!r:.80}"
        results = [(asker, self._call(asker, asker.arguments(facts["row"], facts), where)) for asker in self.askers]
        return joined(self._parts(asker, result, where) for asker, result in results)

    def score_together(self, group: Sequence[Facts], task: str) -> list[Parts]:
        """Each function gets a list for each parameter, and gives a list."""
        where, columns = f"on task {task}", []
        for asker in self.askers:
            each = [asker.arguments(facts["row"], facts) for facts in group]
            results = self._call(asker, {name: [own[name] for own in each] for name in each[0]}, where)
            if isinstance(results, Mapping | str) or not isinstance(results, Iterable):
                raise SparringError(f"{asker.name} must return a list, with a reward for each episode: {results!r:.60}")
            columns.append([self._parts(asker, result, where) for result in results])
            if len(columns[-1]) != len(group):
                raise SparringError(f"{asker.name} returned {len(columns[-1])} rewards for {len(group)} episodes.")
        return [joined(parts) for parts in zip(*columns, strict=True)]

    def _call(self, asker: Asker, arguments: Row, where: str) -> Any:
        try:
            return finish(partial(asker, arguments))
        except (Outage, Fatal):
            raise
        except CRASH as error:
            raise GameCrash(
                f"The {self._setting} function {asker.name} crashed {where}: {cause_of(error)}. "
                "If something that it needs is down, let it raise sparring.Outage."
            ) from error

    def _parts(self, asker: Asker, result: Any, where: str) -> Parts:
        parts = result if isinstance(result, Mapping) else {asker.name: result}
        if not all(map(is_finite, parts.values())):
            raise GameCrash(
                f"The {self._setting} function {asker.name}{asker.place} returned {result!r:.80} {where}. "
                "It must return a finite number, or a dict of them."
            )
        return {str(name): float(value) for name, value in parts.items()}


def joined(several: Iterable[Parts]) -> Parts:
    whole: Parts = {}
    for parts in several:
        if twice := whole.keys() & parts.keys():
            raise SparringError(f"Two parts of the reward, or two metrics, are called {min(twice)!r}. Rename one.")
        whole |= parts
    return whole


def check_weights(weights: Mapping[str, float], parts: Parts) -> None:
    if missing := weights.keys() - parts.keys():
        problem = unknown("part of the reward", min(missing), parts)
        raise SparringError(f"weights: {problem} A part that has a weight must be returned in every episode.")
