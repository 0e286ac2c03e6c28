"""The task of the distillation recipes: two sums in a chat, of which the second goes on from the first."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

from sparring.core.seeding import derive, uniform
from sparring.games import Message, Outcome, View
from sparring.games.base import AGENT
from sparring.games.tasks.views import chat_view

_TEST_SHARE = 0.2


class Sums:
    """Each reply whose last number is the true total pays a half."""

    def __init__(self, first: int, second: int, third: int) -> None:
        self.task = f"{first}+{second}+{third}"
        self._totals = [first + second, first + second + third]
        self._questions = [f"{first} + {second} =", f"Add {third} to that."]
        self._messages, self._turn = [Message("user", self._questions[0])], 0

    def to_act(self) -> Sequence[str]:
        return [AGENT] if self._turn < len(self._totals) else []

    def view(self, agent: str) -> View:
        return chat_view("Answer with just the number.", self._messages)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        right = re.findall(r"\d+", actions[AGENT])[-1:] == [str(self._totals[self._turn])]
        self._turn += 1
        asked = [Message("user", question) for question in self._questions[self._turn : self._turn + 1]]
        self._messages += [Message("assistant", actions[AGENT]), *asked]
        return Outcome(rewards={AGENT: right / 2}, terminated=not asked)

    def forfeit(self, agents: Sequence[str]) -> Outcome:
        self._turn = len(self._totals)
        return Outcome(terminated=True)

    def facts(self) -> dict[str, Any]:
        return {"row": dict(zip(("first_total", "second_total"), self._totals, strict=True))}


@dataclass(frozen=True)
class RunningTotal:
    """Add a digit to a number from 10 to 59, and then another. No first sum is in both splits."""

    name = "running-total"
    agents = (AGENT,)
    splits = ("train", "test")
    split: Literal["train", "test"] = "train"

    @cached_property
    def _tasks(self) -> list[tuple[int, int, int]]:
        sums = [(first, second) for first in range(10, 60) for second in range(2, 10)]
        own = [pair for pair in sums if (uniform(*pair) < _TEST_SHARE) == (self.split == "test")]
        return [(*pair, 2 + derive("third", *pair) % 8) for pair in own]

    @property
    def task_count(self) -> int:
        return len(self._tasks)

    def for_split(self, name: Any) -> Self:
        return replace(self, split=name)

    def start(self, seed: int) -> Sums:
        return Sums(*self._tasks[seed % len(self._tasks)])
