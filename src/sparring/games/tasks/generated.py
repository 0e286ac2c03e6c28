"""What our own games on generated tasks have in common."""

import dataclasses
from functools import cached_property
from typing import Any, Self

from sparring.games.tasks.task import Task, TaskState


class Generated:
    """A dataclass with a few settings of its own, `split` among them, from which it builds a task."""

    splits = ("train", "test")

    def build(self) -> Task:
        raise NotImplementedError

    @cached_property
    def _task(self) -> Task:
        return self.build()

    @property
    def agents(self) -> tuple[str, ...]:
        return self._task.agents

    @property
    def cast(self) -> dict[str, Any]:
        return self._task.cast

    def start(self, seed: int) -> TaskState:
        return self._task.start(seed)

    def for_split(self, name: str) -> Self:
        return dataclasses.replace(self, split=name)  # type: ignore[type-var]
