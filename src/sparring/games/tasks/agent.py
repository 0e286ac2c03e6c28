"""A task's outside agent: what its function or program is given for a row, and how its episode is scored."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from sparring.core.errors import SparringError
from sparring.core.redaction import holds_secret
from sparring.core.specs import program_of, split_command
from sparring.games.base import GameCrash, Outcome, View, is_finite
from sparring.games.messages import Message
from sparring.games.tasks.functions import RowFunction
from sparring.games.tasks.references import resolve
from sparring.games.tasks.rewards import Parts
from sparring.games.tasks.rows import Row, spelling
from sparring.games.tasks.state import TaskSetup, TaskState
from sparring.games.tasks.views import JUDGE, fields_named, fill_system, placeholders
from sparring.tables.cells import decoded
from sparring.tables.messages import is_chat

CALLS = "calls"  # the part of the reward that the agent attaches to single calls
_SUPPLIED = ("base_url", "api_key", "client", "reward_call", "prompt", "row")
_FUNCTIONS_AT_ONCE, _PROGRAMS_AT_ONCE = 64, 16


class OutsideAgent:
    """The settings `agent` or `agent_command`, checked. `play.agent_episode` runs it.

    Attributes:
        fields: Those of the row that it asks for.
    """

    def __init__(self, function: Any, command: str | list[str] | None, concurrency: int | None) -> None:
        if function and command:
            raise SparringError("A task has an `agent` or an `agent_command`, not both.")
        self.function = _function(function) if function else None
        self.command = _command(command) if command else []
        self.concurrency = concurrency or (_FUNCTIONS_AT_ONCE if self.function else _PROGRAMS_AT_ONCE)
        self.fields = self.function.fields if self.function else placeholders(" ".join(self.command))

    @property
    def needs_prompt(self) -> bool:
        return "prompt" in self.function.parameters if self.function else not self.fields

    def check(self, row: Row) -> None:
        if self.function:
            self.function.check(row, "prompt")
        fields_named("agent_command", " ".join(self.command), row)

    def question(self, row: Row) -> str:
        """What tells the tasks apart if the rows have no prompt: the fields that the agent gets."""
        keys = [key for name in self.fields if (key := spelling(row, name))] or list(row)
        return "\n".join(str(row[key]) for key in keys)

    def command_for(self, row: Row) -> list[str]:
        """No shell reads it, so a field is one argument whatever it holds."""
        return [fill_system(word, row) for word in self.command]


class AgentState(TaskState):
    """Scores the episode of an outside agent. It is told of each call and of the end, and only a judge is asked to act.

    Attributes:
        prompt: As the agent gets it: text, a list of messages, or "" if the task has none.
        scores_answers: The task has a reward or a judge. If not, the agent gives its own reward.
    """

    def __init__(self, game: TaskSetup, task: str, row: Row, agent: OutsideAgent) -> None:
        super().__init__(game, task, row)
        self._printed = bool(agent.command)
        self.row, self.prompt = row, _prompt_of(row, game.prompt)
        self.scores_answers = bool(game.rewards["reward"].functions or game.group_reward or JUDGE in game.cast)
        self._role, self._running, self._calls_paid = game.players[0], True, False
        self._own_parts: Parts = {}
        if CALLS in game.weights:  # a part with a weight must be there in every episode
            self._add_turn_parts({CALLS: 0.0})

    def to_act(self) -> Sequence[str]:
        if self._running:
            raise SparringError(
                f"{self._game.name} is played by its own agent, so it cannot be stepped. It works in check, play, eval "
                "and train, with a language model."
            )
        return super().to_act()

    def step(self, actions: Mapping[str, str]) -> Outcome:
        self.to_act()
        return super().step(actions)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"role": self._role}

    def replied(self, role: str, view: View, reply: Message) -> float:
        """Take in a call and its reply, and return what `turn_reward` pays for it."""
        self._rules, self._messages, self._role = view.rules, [*view.messages, reply], role
        self._reply, self._turns = "" if reply.calls else reply.content, self._turns + 1
        return self.pay_call(self._score("turn_reward"))

    def pay_call(self, parts: Parts) -> float:
        """Count these parts of one call's reward, which the other roles do not share. Returns their weighted sum."""
        self._add_turn_parts(parts)
        self._calls_paid |= bool(parts)
        self._paid += self._weighted(parts)
        return self._weighted(parts)

    def conclude(self, result: Any) -> Outcome:
        """Score what the agent has returned. If that is None, the model's last reply is its answer."""
        self._running = False
        if not self.scores_answers:
            self._own_parts = self._own_reward(result)
        elif result is not None:
            if str(result) != self._reply:  # a judge reads the messages
                self._messages.append(Message("assistant", str(result)))
            self._reply = result
        return super().wind_up()

    def wind_up(self) -> Outcome:
        """The agent was stopped before it gave an answer."""
        self._running, self._reply = False, ""
        return super().wind_up()

    def forfeit(self, agents: Sequence[str]) -> Outcome:
        self._running = False
        return super().forfeit(agents)

    def _end(self, verdict: Parts) -> Outcome:
        return super()._end(verdict | self._own_parts)

    def _own_reward(self, result: Any) -> Parts:
        if self._printed:  # a function's text is no reward, or the answer "42" would pay 42
            with suppress(ValueError):
                result = json.loads(result.rpartition("\n")[2])
        parts = result if isinstance(result, Mapping) else {"reward": result}
        if all(map(is_finite, parts.values())):
            return {str(name): float(value) for name, value in parts.items()}
        if self._calls_paid and (result is None or isinstance(result, str)):
            return {}
        raise GameCrash(
            f"The agent gave {result!r:.80} on task {self.task}. The task has no `reward`, so the agent must give its "
            "own: a finite number, or a dict of them."
        )


def _prompt_of(row: Row, setting: str) -> Any:
    key = spelling(row, setting)
    if key is None:
        return fill_system(setting, row) if placeholders(setting) else ""
    written = decoded(row[key])  # a cell of a CSV file holds messages as text
    return written if is_chat(written) else row[key]


def _function(spec: Any) -> RowFunction:
    given = resolve(spec)
    if not callable(given):
        raise SparringError(f"`agent` is a function, or a name such as 'agent.py:run', not {spec!r:.80}.")
    function = RowFunction(given, _SUPPLIED)
    if not (function.asks_for("base_url") or function.asks_for("client")):
        raise SparringError(
            f"The agent {function.name}{function.place} must ask for `base_url` or `client`, or its calls would go to "
            "some other server. For a program that reads OPENAI_BASE_URL, use `agent_command`."
        )
    return function


def _command(command: str | list[str]) -> list[str]:
    words = program_of(split_command(command) if isinstance(command, str) else command)
    if any(map(holds_secret, words)):
        raise SparringError(
            "agent_command holds a secret, and a run would record it. The program gets your environment."
        )
    if not (words and shutil.which(words[0])):
        raise SparringError(f"agent_command: there is no program {(words or [''])[0]!r}. No shell reads the command.")
    return words
