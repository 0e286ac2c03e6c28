"""The state of a task's episode: the conversation, and the parts of the reward that it has earned."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from sparring.core.errors import Outage
from sparring.games.base import AGENT, GameCrash, Outcome, View
from sparring.games.messages import Message, read_move
from sparring.games.tasks.rewards import Parts, Rewards, check_weights, joined
from sparring.games.tasks.rows import Row
from sparring.games.tasks.tools import Toolbox
from sparring.games.tasks.views import JUDGE, USER, chat_view, fill, fill_system, judge_view, read_user, user_view


class TaskSetup(Protocol):
    """What an episode reads of its `Task`."""

    name: str
    prompt: str
    system: str
    instructions: str
    rubric: str
    scores: dict[str, float]
    weights: dict[str, float]
    group_reward: Any
    players: tuple[str, ...]
    cast: dict[str, Any]
    toolbox: Toolbox
    rewards: dict[str, Rewards]
    turn_limit: int
    warned_of_metrics: bool

    def opening(self, row: Row) -> list[Message]: ...


class TaskState:
    """One episode: the agent talks and calls tools, the user answers, and at the end the judge scores."""

    def __init__(self, game: TaskSetup, task: str, row: Row) -> None:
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

    @property
    def task_fields(self) -> Row:
        return self._row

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
        if self._turns >= self._game.turn_limit or not (action.calls or USER in self._game.cast):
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
        return Outcome(rewards=self._for_all(self._weighted(parts)), terminated=True, metrics=self._metrics(whole))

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
        return Outcome(
            rewards=self._for_all(self._paid - before), terminated=not self._next, metrics=self._metrics(parts)
        )

    def _for_all(self, reward: float) -> dict[str, float]:
        return dict.fromkeys(self._game.players, reward)
