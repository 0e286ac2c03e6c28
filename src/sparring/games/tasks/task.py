"""`Task`, a game made from prompts, a reward, and tools or an outside agent."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt, ValidationError, field_validator, model_validator
from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import SparringError, unknown
from sparring.core.io import read_text
from sparring.core.specs import anchored
from sparring.games.base import AGENT, Outcome, Scoring
from sparring.games.messages import Message
from sparring.games.tasks.agent import AgentState, OutsideAgent
from sparring.games.tasks.dataset import Splits
from sparring.games.tasks.functions import is_async
from sparring.games.tasks.references import recall, refer
from sparring.games.tasks.rewards import Parts, Rewards
from sparring.games.tasks.rows import Row, read_prompt, spelling
from sparring.games.tasks.state import TaskState
from sparring.games.tasks.tools import Toolbox
from sparring.games.tasks.views import JUDGE, USER, fields_named, fill, fill_prompt, placeholders
from sparring.tables.schema import plain

_REWARDS = ("reward", "turn_reward", "group_reward", "metrics")
_ASYNC_CONCURRENCY = 16
_TURNS, _OUTSIDE_TURNS = 10, 100  # an outside agent has a limit of its own, and ours is only for a runaway


@dataclass(config=registry.STRICT, eq=False, repr=False)
class Task:
    """Your own task: prompts, a reward function, and perhaps tools or your own agent, a simulated user and a judge.

    A function is given as itself, or as `file.py:name`. A reward asks by the names of its parameters for `reply`,
    `messages`, `state`, `row`, or any field of the row.

    Attributes:
        data: A file, list or frame of rows, or a function that makes a row from a seed.
        reward: Paid at the end. A function, a list of them, or a table that names each.
        tools: Functions, OpenAI's schemas, `mcp:` servers, and at most one class, which is made for each episode and
            whose public methods are tools.
        system: The agent's system prompt, in which `{field}` stands for a field of the row.
        prompt: The field that holds the prompt, or a template in which `{field}` stands for a field of the row.
        test: The rows of the test split, or the fraction of `data` to hold out.
        turns: The episode ends after this many actions of the agent, by default 10. Your own agent forfeits if it
            makes more calls, by default 100.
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
        agent: Your own agent: a function that asks for `base_url`, `api_key`, `client`, `reward_call`, `prompt` or
            fields of the row. It returns its answer, or in a task without a reward its own reward.
        agent_command: Or a program, which gets OPENAI_BASE_URL in its environment and the prompt on its standard
            input, and prints the same. In its arguments, `{field}` stands for a field of the row.
        roles: The names that its calls give as `model`, each of which is then an agent of the game.
        agent_concurrency: How many run at once: 64 of a function, and 16 of a program.
    """

    internal = ("checksum",)
    data: Any
    reward: Any = None
    tools: Any = ()
    system: str = ""
    prompt: str = "prompt"
    test: Any = None
    split: str = "train"
    turns: PositiveInt | None = None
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
    agent: Any = None
    agent_command: str | list[str] | None = None
    roles: list[str] | None = None
    agent_concurrency: PositiveInt | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _explained(cls, settings: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return validate(settings)
        except ValidationError as error:
            raise SparringError(f"Bad task setting: {registry.explain(error)}") from error

    @field_validator("system", "prompt", "instructions", "rubric", mode="before")
    @classmethod
    def _from_file(cls, text: Any) -> Any:
        named = isinstance(text, str) and text.endswith(".txt") and (Path(text).is_absolute() or " " not in text)
        return read_text(Path(text)).strip() if named or isinstance(text, Path) else text

    def __post_init__(self) -> None:
        self._check_settings()
        self.cast = {
            agent: recall(spec) for agent, spec in ((USER, self.user), (JUDGE, self.judge)) if spec is not None
        }
        self.players: tuple[str, ...] = tuple(self.roles or [AGENT])
        self.agents = (*self.players, *self.cast)
        self.outside_agent = None
        if self.agent or self.agent_command:
            self.outside_agent = OutsideAgent(self.agent, self.agent_command, self.agent_concurrency)
        self.turn_limit = self.turns = self.turns or (_OUTSIDE_TURNS if self.outside_agent else _TURNS)
        self.toolbox = Toolbox(self.tools or (), self.max_result)
        ours = ["reply", "messages", "row", *(["state"] if self.toolbox.maker else [])]
        of_turn = {"turn_reward": [*ours, "role"]} if self.roles else {}
        self.rewards = {
            key: Rewards(key, getattr(self, key), of_turn.get(key, ours), plural=key == "group_reward")
            for key in _REWARDS
        }
        scoring = [function for rewards in self.rewards.values() for function in rewards.functions]
        self._row_functions = [*scoring, self.toolbox.maker] if self.toolbox.maker else scoring
        fields = [name for function in self._row_functions for name in function.fields]
        self._template_fields = placeholders(self.prompt)
        fields += [*self._template_fields, *(self.outside_agent.fields if self.outside_agent else ())]
        self.warned_of_metrics = False
        self._system_fields: set[str] | None = None
        self._splits = Splits(self.data, self.test, self._prompt_field, fields, self._check_row, self.opening)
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
        code = [key for key in (*_REWARDS, "tools", "agent", USER, JUDGE) if getattr(self, key) is not None]
        self._names = {key: refer(getattr(self, key)) for key in code} | self._splits.table
        self._names |= anchored({"agent_command": self.agent_command}, Path.cwd())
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
    def max_in_progress(self) -> int | None:
        return self.toolbox.at_once

    @property
    def side_effects(self) -> bool:
        return bool(self.toolbox.tools or self.outside_agent) and not self.safe_to_repeat

    @property
    def scoring(self) -> Scoring | None:
        return "team" if len(self.players) > 1 else None

    @property
    def _prompt_field(self) -> str:
        """Where a file of bare texts puts them."""
        return self._template_fields[0] if self._template_fields else self.prompt

    def for_split(self, name: str) -> Self:
        self._check_split(name)
        other = copy.copy(self)
        other.split = name
        return other

    def start(self, seed: int) -> TaskState:
        task, row = self._splits.pose(self.split, seed)
        return AgentState(self, task, row, self.outside_agent) if self.outside_agent else TaskState(self, task, row)

    def row_of(self, seed: int) -> Row:
        """The row that this seed poses. Unlike `start`, it opens no tools."""
        _, row = self._splits.pose(self.split, seed)
        return row

    def as_table(self) -> dict[str, Any]:
        table = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)} | self._names
        return {key: value for key, value in table.items() if value is not None}

    def opening(self, row: Row) -> list[Message]:
        """The row's prompt. Without one, the simulated user speaks first."""
        key = spelling(row, self.prompt)
        if key is None and self._template_fields:
            return [Message("user", fill_prompt(self.prompt, row))]
        if key is None and self.outside_agent and self.prompt == "prompt" and not self.outside_agent.needs_prompt:
            return [Message("user", self.outside_agent.question(row))]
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
        if self.outside_agent:
            self.outside_agent.check(row)
        fill("rubric", self.rubric, row)
        self._check_system(row)
        said = [fill("instructions", self.instructions, row), *(message.content for message in opening)]
        return " ".join(" ".join(said).split())

    def _check_system(self, row: Row) -> None:
        named = fields_named("system", self.system, row)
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
        outside = self.agent or self.agent_command
        if outside and (unused := [setting for setting in ("tools", "system", USER) if getattr(self, setting)]):
            raise SparringError(f"Your own agent writes its own conversation, so `{unused[0]}` would have no effect.")
        if self.roles and len(set(self.roles) - {"", USER, JUDGE}) < len(self.roles):
            raise SparringError(f"`roles` are different names, other than {USER} and {JUDGE}, not {self.roles}.")
        if not outside and (self.roles or self.agent_concurrency):
            raise SparringError("`roles` and `agent_concurrency` are for your own `agent` or `agent_command`.")
        if not (self.reward or self.turn_reward or self.group_reward or outside) and self.judge is None:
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

    def row_of(self, seed: int) -> Row:
        return self._task.row_of(seed)

    def for_split(self, name: str) -> Self:
        return dataclasses.replace(self, split=name)  # type: ignore[type-var]
