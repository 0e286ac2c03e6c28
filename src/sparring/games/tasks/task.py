"""`Task`, a game made from prompts, tools and a reward, and the state of its episodes."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt, ValidationError, field_validator, model_validator
from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import Outage, SparringError, unknown
from sparring.core.io import read_text
from sparring.games.base import AGENT, GameCrash, Outcome, View
from sparring.games.messages import Message, read_move
from sparring.games.tasks.dataset import Splits
from sparring.games.tasks.functions import is_async
from sparring.games.tasks.references import recall, refer
from sparring.games.tasks.rewards import Parts, Rewards, check_weights, joined
from sparring.games.tasks.rows import Row, read_prompt, spelling
from sparring.games.tasks.tools import Toolbox
from sparring.games.tasks.views import (
    JUDGE,
    USER,
    chat_view,
    fill,
    fill_system,
    judge_view,
    read_user,
    system_fields,
    user_view,
)
from sparring.tables.schema import plain

_REWARDS = ("reward", "turn_reward", "group_reward", "metrics")
_ASYNC_CONCURRENCY = 16


class TaskState:
    """One episode: the agent talks and calls tools, the user answers, and at the end the judge scores."""

    def __init__(self, game: "Task", task: str, row: Row) -> None:
        self.task, self._game, self._row = task, game, row
        opening = game.opening(row)
        briefing = [
            fill_system(game.system, row),
            *(message.content for message in opening if message.role == "system"),
        ]
        self._rules = "\n\n".join(filter(None, briefing))
        self._messages = [message for message in opening if message.role != "system"]
        self._instructions = fill("instructions", game.instructions, row)
        self._rubric = fill("rubric", game.rubric, row)
        self._next: str | None = AGENT if self._messages else USER
        self._reply, self._turns, self._paid = "", 0, 0.0
        self.forfeited = False
        self._counts: Parts = {"tool_calls": 0, "tool_errors": 0} if game.toolbox.tools else {}
        self._turn_parts: Parts = {}
        self._end_parts: Parts = {}
        self._state = game.toolbox.open(row)

    def to_act(self) -> Sequence[str]:
        return [self._next] if self._next else []

    def view(self, agent: str) -> View:
        if agent == USER:
            return user_view(self._instructions, self._messages)
        if agent == JUDGE:
            briefing = [Message("system", self._rules)] if self._rules else []
            return judge_view(self._rubric, self._game.scores, briefing + self._messages)
        return chat_view(self._rules, self._messages, self._game.toolbox.tools)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        if self._next == JUDGE:
            return self._end({JUDGE: self._game.scores[actions[JUDGE]]})
        if self._next == USER:
            return self._user_says(*read_user(actions[USER]))
        action = read_move(actions[AGENT], self._game.toolbox.tools)
        self._agent_acts(action)
        if self._turns >= self._game.turns or not (action.calls or USER in self._game.cast):
            return self.wind_up()
        self._next = AGENT if action.calls else USER
        return self._outcome()

    def wind_up(self) -> Outcome:
        """End the conversation, and go on to the judge if there is one."""
        if JUDGE not in self._game.cast:
            return self._end({})
        self._next = JUDGE
        return self._outcome()

    def forfeit(self, agents: Sequence[str]) -> Outcome:
        """End in a forfeit, which pays the penalties of an empty reply and the judge's worst score.

        The runner then lowers the return to the task's `worst_return`, also if a reward raises here.
        """
        self._messages.append(Message("assistant", ""))
        self._reply, self._next, self.forfeited = "", None, True
        self._add_turn_parts(self.penalties(self._score("turn_reward")))
        worst = min(self._game.scores.values(), key=lambda score: score * self._game.weights.get(JUDGE, 1.0))
        verdict = {JUDGE: worst} if JUDGE in self._game.cast else {}
        self._end_parts = self.penalties(self._score("reward")) | verdict
        with suppress(GameCrash, Outage):
            self._counts |= self._score("metrics")
        return self._outcome()

    def penalties(self, parts: Parts) -> Parts:
        """The parts, with 0 for each that would be a gain."""
        return {name: x if x * self._game.weights.get(name, 1.0) <= 0 else 0.0 for name, x in parts.items()}

    def close(self) -> None:
        self._game.toolbox.close(self._state)

    def facts(self) -> dict[str, Any]:
        """What a reward can ask for, beside the row's fields."""
        return {"reply": self._reply, "messages": list(self._messages), "state": self._state, "row": self._row}

    def complete(self, parts: Parts) -> Outcome:
        """What the group's reward adds to the ended episode. This state stays as it is."""
        whole = joined([self._turn_parts, self._end_parts, parts])
        self._check_weights(whole)
        return Outcome(rewards={AGENT: self._weighted(parts)}, terminated=True, metrics=self._metrics(whole))

    def _agent_acts(self, action: Message) -> None:
        answers = self._game.toolbox.run(action.calls, self._state)
        self._messages += [action, *(Message("tool", answer.text) for answer in answers)]
        self._reply, self._turns = "" if action.calls else action.content, self._turns + 1
        if answers:
            self._counts["tool_calls"] += len(answers)
            self._counts["tool_errors"] += sum(answer.failed for answer in answers)
        self._add_turn_parts(self._score("turn_reward"))

    def _user_says(self, said: str, leaving: bool) -> Outcome:
        if not self._turns and not said:
            raise Outage("The user opened the conversation with no words.")
        if said or not leaving:
            self._messages.append(Message("user", said))
        if leaving and self._turns:  # the agent always gets its say
            return self.wind_up()
        self._next = AGENT
        return self._outcome()

    def _end(self, verdict: Parts) -> Outcome:
        self._next, self._end_parts = None, joined([self._score("reward"), verdict])
        self._counts = joined([self._counts, self._own_metrics()])
        if not self._game.group_reward:
            self._check_weights(self._turn_parts | self._end_parts)
        return self._outcome()

    def _own_metrics(self) -> Parts:
        """The user's metrics. They are only shown, so one that crashes leaves the score as it is."""
        try:
            return self._score("metrics")
        except GameCrash as crash:
            if not self._game.warned_of_metrics:
                self._game.warned_of_metrics = True
                logging.getLogger("sparring").warning("%s Such episodes keep their score, and have no metrics.", crash)
            return {}

    def _score(self, setting: str) -> Parts:
        return self._game.rewards[setting].score(self.facts(), self.task)

    def _add_turn_parts(self, parts: Parts) -> None:
        for name, value in parts.items():
            self._turn_parts[name] = self._turn_parts.get(name, 0.0) + value

    def _check_weights(self, parts: Parts) -> None:
        if self._turns and not self.forfeited:
            check_weights(self._game.weights, parts)

    def _weighted(self, parts: Parts) -> float:
        return sum(self._game.weights.get(name, 1.0) * value for name, value in parts.items())

    def _metrics(self, parts: Parts) -> Parts:
        shown = {f"reward/{name}": value for name, value in parts.items() if name != "reward" or len(parts) > 1}
        return self._counts | shown

    def _outcome(self) -> Outcome:
        """An outcome that pays what has been earned since the last one."""
        parts = joined([self._turn_parts, self._end_parts])
        before, self._paid = self._paid, self._weighted(parts)
        return Outcome(rewards={AGENT: self._paid - before}, terminated=not self._next, metrics=self._metrics(parts))


@dataclass(config=registry.STRICT, eq=False, repr=False)
class Task:
    """Your own task: prompts, a reward function, and perhaps tools, a simulated user and a judge.

    A function is given as itself, or as `file.py:name`. A reward asks by the names of its parameters for `reply`,
    `messages`, `state`, `row`, or any field of the row.

    Attributes:
        data: A file, list or frame of rows, or a function that makes a row from a seed.
        reward: Paid at the end. A function, a list of them, or a table that names each.
        tools: Functions, and at most one class, which is made for each episode and whose public methods are tools.
        system: The agent's system prompt, in which `{field}` stands for a field of the row.
        prompt: The field that holds the prompt.
        test: The rows of the test split, or the fraction of `data` to hold out.
        turns: The episode ends after this many actions of the agent.
        turn_reward: Paid after each action of the agent.
        group_reward: Paid once a group has ended. It gets and returns lists, with an entry for each episode.
        weights: Of the reward's parts, by name. The others have weight 1.
        metrics: Like `reward`, but only shown.
        user, instructions: The policy that plays the user, and what only it is told.
        judge, rubric, scores: The policy that judges, what it goes by, and what it picks from.
        max_result: A tool's result is cut after this many characters.
        concurrency: How many episodes may be in a tool or reward at once: 16 if all of these are async, or else 1.
        checksum: Of the rows. A run records it, so that a resume notices a change.
        worst_return: The lowest return, which a forfeit gets. By default the lowest that is seen in play.
        safe_to_repeat: Its tools change nothing outside their own episode, so a search may run them in every branch.
    """

    internal = ("checksum",)
    data: Any
    reward: Any = None
    tools: Any = ()
    system: str = ""
    prompt: str = "prompt"
    test: Any = None
    split: str = "train"
    turns: PositiveInt = 10
    turn_reward: Any = None
    group_reward: Any = None
    weights: dict[str, float] = dataclasses.field(default_factory=dict)
    metrics: Any = None
    user: Any = None
    instructions: str = ""
    judge: Any = None
    rubric: str = ""
    scores: dict[str, float] = dataclasses.field(default_factory=lambda: {"fail": 0.0, "pass": 1.0})
    max_result: PositiveInt = 4000
    concurrency: PositiveInt | None = None
    name: str = "task"
    checksum: str | None = None
    worst_return: float | None = None
    safe_to_repeat: bool | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _explained(cls, settings: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return validate(settings)
        except ValidationError as error:
            raise SparringError(f"Bad task setting: {registry.explain(error)}") from error

    @field_validator("system", "instructions", "rubric", mode="before")
    @classmethod
    def _from_file(cls, text: Any) -> Any:
        named = isinstance(text, str) and text.endswith(".txt") and (Path(text).is_absolute() or " " not in text)
        return read_text(Path(text)).strip() if named or isinstance(text, Path) else text

    def __post_init__(self) -> None:
        self._check_settings()
        self.cast = {
            agent: recall(spec) for agent, spec in ((USER, self.user), (JUDGE, self.judge)) if spec is not None
        }
        self.agents = (AGENT, *self.cast)
        self.toolbox = Toolbox(self.tools or (), self.max_result)
        ours = ["reply", "messages", "row", *(["state"] if self.toolbox.maker else [])]
        self.rewards = {key: Rewards(key, getattr(self, key), ours, plural=key == "group_reward") for key in _REWARDS}
        scoring = [function for rewards in self.rewards.values() for function in rewards.functions]
        self._row_functions = [*scoring, self.toolbox.maker] if self.toolbox.maker else scoring
        fields = [name for function in self._row_functions for name in function.fields]
        self.warned_of_metrics = False
        self._system_fields: set[str] | None = None
        self._splits = Splits(self.data, self.test, self.prompt, fields, self._check_row)
        self.splits = self._splits.names
        self._check_split(self.split)
        if self.checksum not in (None, self._splits.table.get("checksum")):
            sources = " or ".join(str(spec) for spec in (self.data, self.test) if isinstance(spec, str | Path))
            raise SparringError(
                f"The rows in {sources or 'data'} have changed since the run began. Put the old ones back to resume "
                "it, or start a new run, without the setting `checksum`."
            )
        functions = [*self.toolbox.functions.values(), *(reward.function for reward in scoring)]
        if self.concurrency is None:
            self.concurrency = _ASYNC_CONCURRENCY if functions and all(map(is_async, functions)) else 1
        # Named at once, so that making the task again is enough to resume a run on it.
        code = [key for key in (*_REWARDS, "tools", USER, JUDGE) if getattr(self, key) is not None]
        self._names = {key: refer(getattr(self, key)) for key in code} | self._splits.table
        if self.group_reward:
            self.score_group = self._score_group

    def __repr__(self) -> str:
        return f"Task(name={self.name!r}, split={self.split!r}, task_count={self.task_count})"

    @property
    def task_count(self) -> int | None:
        return self._splits.count(self.split)

    @property
    def task_keys(self) -> list[str] | None:
        """The text by which equal tasks are known, for each task of a fixed list."""
        return self._splits.keys(self.split)

    @property
    def side_effects(self) -> bool:
        return bool(self.toolbox.tools) and not self.safe_to_repeat

    def for_split(self, name: str) -> Self:
        self._check_split(name)
        other = copy.copy(self)
        other.split = name
        return other

    def start(self, seed: int) -> TaskState:
        return TaskState(self, *self._splits.pose(self.split, seed))

    def as_table(self) -> dict[str, Any]:
        table = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)} | self._names
        return {key: value for key, value in table.items() if value is not None}

    def opening(self, row: Row) -> list[Message]:
        """The row's prompt. Without one, the simulated user speaks first."""
        key = spelling(row, self.prompt)
        if USER in self.cast and (key is None or row[key] in (None, "")):
            return []
        if key is None:
            problem = unknown("field", self.prompt, map(str, row))
            raise SparringError(f"{problem} The setting `prompt` names the field that holds the prompt.")
        return read_prompt(row[key])

    def _score_group(self, states: Sequence[TaskState]) -> list[Outcome]:
        """Pay `group_reward`. A forfeit has no reply to compare, so it gets the worst of each part, and no gain."""
        replied = [state for state in states if not state.forfeited]
        facts, rewards = [state.facts() for state in replied], self.rewards["group_reward"]
        scored = dict(zip(replied, rewards.score_together(facts, states[0].task) if replied else [], strict=True))
        worst: Parts = {}
        for parts in scored.values():
            for name, value in states[0].penalties(parts).items():
                worst[name] = max(worst.get(name, 0.0), value, key=abs)
        return [state.complete(scored.get(state, worst)) for state in states]

    def _check_row(self, row: Row) -> str:
        opening = self.opening(row)
        for function in self._row_functions:
            function.check(row, self.prompt)
        fill("rubric", self.rubric, row)
        self._check_system(row)
        said = [fill("instructions", self.instructions, row), *(message.content for message in opening)]
        return " ".join(" ".join(said).split())

    def _check_system(self, row: Row) -> None:
        named = system_fields(self.system, row)
        if self._system_fields is None:
            self._system_fields = named
            asked = {plain(name) for rewards in self.rewards.values() for x in rewards.functions for name in x.fields}
            for name in sorted(name for name in named if plain(name) in asked):
                logging.getLogger("sparring").warning(
                    "`system` shows the agent the field %r, which a reward reads. For plain text, write {{%s}}.",
                    name,
                    name,
                )
        if uneven := named ^ self._system_fields:
            raise SparringError(f"system: only some rows have the field {min(uneven)!r}.")

    def _check_split(self, name: str) -> None:
        if name not in self.splits:
            raise SparringError(f"{unknown('split', name, self.splits)} The setting `test` makes a test split.")

    def _check_settings(self) -> None:
        if not (self.reward or self.turn_reward or self.group_reward) and self.judge is None:
            raise SparringError("A task needs a `reward`, as in reward = 'file.py:name', or a `judge`.")
        if (self.judge is None) != (not self.rubric):
            raise SparringError("A `judge` and a `rubric` go together. Give both.")
        if self.instructions and self.user is None:
            raise SparringError("`instructions` are for a simulated `user`. The agent's own go in `system`.")
        if len(self.scores) < 2:
            raise SparringError("The judge needs two `scores` or more, as in {fail = 0, pass = 1}.")


class Generated:
    """The base of our games on generated tasks: a dataclass that builds a `Task` from its settings, such as `split`."""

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
