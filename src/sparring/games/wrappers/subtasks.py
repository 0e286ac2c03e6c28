"""A game of one agent as a series of subtasks, whose order an adversary picks."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass as plain_dataclass
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.games import GameWrapper, Outcome, StateWrapper, View, check_actions

ADVERSARY = "adversary"


@dataclass(eq=False, config=STRICT)
class Subtasks(GameWrapper):
    """A game of one agent, who has to reach goals in the order that an `adversary` picks. It is zero-sum.

    Each subtask starts where the last one ended. The adversary picks among the goals that are not met there. The game
    ends after `count` subtasks, if all goals are met at once, or when the base game ends, whose rewards are paid too.

    Attributes:
        base: The game.
        goals: By the name of each subtask, the text that the observation has once it is finished.
        count: How many subtasks an episode has.
        first: The subtask to start with. By default the adversary picks that too.
        bonus: What finishing one pays.
    """

    base: Any
    goals: Annotated[dict[str, str], Field(min_length=1)]
    count: PositiveInt = 2
    first: str | None = None
    bonus: float = 1.0

    keeps = ("starts",)
    scoring = "margin"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.game.agents) != 1 or self.first not in (None, *self.goals):
            raise SparringError("subtasks needs a `base` game of one agent, and any `first` must be among its `goals`.")
        self.agents, self.name = (self.game.agents[0], ADVERSARY), f"{self.base_name} in subtasks"

    def wrap(self, state: Any, seed: int) -> "SubtaskState":
        return SubtaskState(self, state, self.first)


@plain_dataclass(eq=False)
class SubtaskState(StateWrapper):
    game: Subtasks
    state: Any
    subtask: str | None  # None while the adversary is to pick
    finished: int = 0

    keeps = ("close",)

    def to_act(self) -> Sequence[str]:
        if self.finished == self.game.count or not self.state.to_act():
            return ()
        return self.game.agents[:1] if self.subtask else (ADVERSARY,) if self._open() else ()

    def view(self, agent: str) -> View:
        game, view = self.game, self.state.view(self.game.agents[0])
        goals = "; ".join(f"{name}: {text!r}" for name, text in game.goals.items())
        rules = f"A subtask pays {game.bonus:g} once its text shows ({goals}). An adversary picks the next."
        now = f"The subtask is {self.subtask}." if self.subtask else "The adversary is to pick."
        marks = [self.finished / game.count, *(float(name == self.subtask) for name in game.goals)]
        return View(
            observation=f"{view.observation}\n{self.finished} of {game.count} are done. {now}",
            actions=view.actions if self.subtask else self._open(),
            box=view.box if self.subtask else None,
            rules=f"{view.rules} {rules}".strip(),
            features=view.features and [*view.features, *marks],
        )

    def step(self, actions: Mapping[str, Any]) -> Outcome:
        if self.subtask and self.to_act():
            return self._paid(self.state.step(actions))
        check_actions(actions, dict.fromkeys(self.to_act(), self._open()))
        self.subtask = actions[ADVERSARY]
        return Outcome()

    def successors(self, actions: Mapping[str, str]) -> Iterator[tuple[float, "SubtaskState", Outcome]]:
        for chance, state, outcome in self.state.successors(actions) if self.subtask else [(1.0, self.state, None)]:
            after = replace(self, state=state)
            yield chance, after, after._paid(outcome) if outcome else after.step(actions)

    def key(self) -> Hashable:
        return self.state.key(), self.subtask, self.finished

    def information_key(self, agent: str) -> Hashable:
        return self.state.information_key(self.game.agents[0]), self.subtask, self.finished

    def _open(self) -> list[str]:
        seen = self.state.view(self.game.agents[0]).observation
        return [name for name, text in self.game.goals.items() if text not in seen]

    def _paid(self, outcome: Outcome) -> Outcome:
        agent, done = self.game.agents[0], self.subtask not in self._open()
        if done:
            self.subtask, self.finished = None, self.finished + 1
        reward = outcome.rewards.get(agent, 0.0) + done * self.game.bonus
        ended = outcome.terminated or self.finished == self.game.count or (done and not self._open())
        return Outcome(
            rewards={agent: reward, ADVERSARY: -reward},
            terminated=ended,
            truncated=outcome.truncated and not ended,
            metrics=outcome.metrics,
        )
