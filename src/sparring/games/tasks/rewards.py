"""Reward functions, and the named parts that they give."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from sparring.core.errors import CRASH, Fatal, Outage, SparringError, cause_of, unknown
from sparring.games.base import GameCrash, is_finite
from sparring.games.tasks.functions import RowFunction, run_sync
from sparring.games.tasks.references import resolve
from sparring.games.tasks.rows import Row

Parts = dict[str, float]
Facts = Mapping[str, Any]  # what an episode supplies by name, its `row` among them


class Rewards:
    """The reward or metric functions of one setting: one, a list, or a table that names each.

    A function gives one part under its own name, or a dict of parts.
    """

    def __init__(self, setting: str, specs: Any, ours: Collection[str], *, plural: bool = False) -> None:
        self._setting = setting
        specs = resolve(specs)
        if not isinstance(specs, Mapping | list | tuple):
            specs = [] if specs is None else [specs]
        self.functions: list[RowFunction] = []
        for name, spec in specs.items() if isinstance(specs, Mapping) else ((None, spec) for spec in specs):
            given = resolve(spec)
            if not callable(given):
                raise SparringError(f"`{setting}` takes functions, or names such as 'file.py:name', not {spec!r:.80}.")
            function = RowFunction(given, ours, plural=plural)
            function.name = name or (setting if function.name == "lambda" else function.name)
            self.functions.append(function)

    def score(self, facts: Facts, task: str) -> Parts:
        where = f"on task {task}, with the reply {facts['reply']!r:.80}"
        results = [(f, self._call(f, f.arguments(facts["row"], facts), where)) for f in self.functions]
        return joined(self._parts(function, result, where) for function, result in results)

    def score_together(self, group: Sequence[Facts], task: str) -> list[Parts]:
        """Each function gets a list for each parameter, and gives a list."""
        where, columns = f"on task {task}", []
        for function in self.functions:
            each = [function.arguments(facts["row"], facts) for facts in group]
            results = self._call(function, {name: [own[name] for own in each] for name in each[0]}, where)
            if isinstance(results, Mapping | str) or not isinstance(results, Iterable):
                raise SparringError(
                    f"{function.name} must return a list, with a reward for each episode: {results!r:.60}"
                )
            columns.append([self._parts(function, result, where) for result in results])
            if len(columns[-1]) != len(group):
                raise SparringError(f"{function.name} returned {len(columns[-1])} rewards for {len(group)} episodes.")
        return [joined(parts) for parts in zip(*columns, strict=True)]

    def _call(self, function: RowFunction, arguments: Row, where: str) -> Any:
        try:
            return run_sync(partial(function, arguments))
        except (Outage, Fatal):
            raise
        except CRASH as error:
            raise GameCrash(
                f"The {self._setting} function {function.name} crashed {where}: {cause_of(error)}. "
                "If something that it needs is down, let it raise sparring.Outage."
            ) from error

    def _parts(self, function: RowFunction, result: Any, where: str) -> Parts:
        parts = result if isinstance(result, Mapping) else {function.name: result}
        if not all(map(is_finite, parts.values())):
            raise GameCrash(
                f"The {self._setting} function {function.name}{function.place} returned {result!r:.80} {where}. "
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
