"""The record of an episode: its rows, each agent's rewards, and how it ended."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from sparring.core.errors import SparringError
from sparring.games import Outcome
from sparring.games.base import GameCrash, GameInfo, is_finite, name_of
from sparring.play.config import EpisodeSpec
from sparring.policies import Decision
from sparring.tables.schema import own_cell

_PORTABLE = (
    *("about", "rows", "columns", "memories", "latest", "unanswered", "returns", "earned", "metrics"),
    *("outcome", "reason", "fault", "unpriced", "text_players", "undecided", "task_fields"),
)


class EpisodeRecord:
    """The data of an episode. It never calls the game or a policy.

    Attributes:
        about: The columns that all its rows share.
        task_fields: The fields of its task as JSON, from before it began.
        rows, columns: Each row, and what its policy added to it.
        memories: That policy's memory after each row, if the episode is to be forked.
        latest: Each agent's last row.
        unanswered: The row that each agent would have had, if its context was full at its first turn.
        returns: What the game has paid each agent.
        earned: The same by the spec's own `rewards`. It is what the agent's rows sum to.
        reason: Why it was truncated or failed, or what other than an invalid action made it a forfeit.
        fault: The same, if the game or a non-player agent broke down after a player's reply.
        crash: The exception behind a failure or a fault, if there was one.
        unpriced: The agents whose forfeit or stalling the game has not priced. `Forfeits` does.
        text_players: The players that have acted in free text.
        undecided: The limit on turns cut rivals off before any was paid, so that one who trails may have stalled.
    """

    def __init__(self, spec: EpisodeSpec) -> None:
        self.spec = spec
        self.about: dict[str, Any] = {"game": name_of(spec.game), "group": spec.group, "episode": spec.episode}
        self.task_fields: str | None = None
        self.rows: list[dict[str, Any]] = []
        self.columns: list[Mapping[str, Any]] = []
        self.memories: list[Any] = []
        self.latest: dict[str, dict[str, Any]] = {}
        self.unanswered: list[dict[str, Any]] = []
        self.returns = dict.fromkeys(spec.game.agents, 0.0)
        self.earned = dict(self.returns)
        self.metrics: dict[str, float] = {}
        self.outcome: str | None = None
        self.reason: str | None = None
        self.fault: str | None = None
        self.crash: BaseException | None = None
        self.unpriced: list[str] = []
        self.text_players: set[str] = set()
        self.undecided = False

    @property
    def failed(self) -> bool:
        return self.outcome == "failed"

    def pay(self, outcome: Outcome) -> None:
        if not isinstance(outcome, Outcome):
            raise SparringError(f"{self.about['game']} returned {outcome!r:.60} where an Outcome is needed.")
        for agent, reward in outcome.rewards.items():
            if agent not in self.returns or not is_finite(reward):
                raise (GameCrash if agent in self.returns else SparringError)(
                    f"{self.about['game']} gave {agent!r} the reward {reward} in episode {self.spec.episode}. "
                    f"Rewards must be finite, and go to {' or '.join(self.returns)}."
                )
            self.returns[agent] += float(reward)
            if agent not in self.spec.rewards:
                self.credit(agent, float(reward))
        for name, value in outcome.metrics.items():
            if not is_finite(value):
                raise GameCrash(f"{self.about['game']} gave the metric {name!r} as {value!r}, not a finite number.")
            self.metrics[name] = float(value)
        if outcome.columns:
            self._describe(outcome.columns)
        for agent, weights in self.spec.rewards.items():
            if agent in self.returns:
                totals = self.metrics | self.returns
                self.credit(agent, sum(w * totals.get(key, 0.0) for key, w in weights.items()) - self.earned[agent])

    def credit(self, agent: str, reward: float) -> None:
        """Add to the agent's rows, and not to its return."""
        self.earned[agent] += reward
        if agent in self.latest:
            self.latest[agent]["reward"] += reward

    def fail(self, cause: str, crash: BaseException | None = None) -> None:
        self.outcome, self.reason, self.crash = "failed", cause, crash
        self.fault, self.unpriced = None, []
        for row in [*self.rows, *self.unanswered]:
            row.update(failed=True, error=cause, terminated=False, truncated=False)

    def fork(self, turn: int, episode: int, prefix: Sequence[int] = ()) -> EpisodeSpec:
        """The spec of a branch: the same task and the same actions before `turn`, and new seeds from there on."""
        actions = zip(self.rows[:turn], self.columns[:turn], self.memories[:turn], strict=True)
        opening = [
            (row["agent"], row["observation"], Decision(row["action"], columns=said, memory=memory))
            for row, said, memory in actions
        ]
        forced = (self.rows[turn]["agent"], prefix) if prefix else None
        return self.spec._replace(episode=episode, opening=opening, prefix=forced, pause=None)

    def portable(self) -> Self:
        """A copy of an ended episode without its spec, game or policies, so that it can go to another process."""
        copy = object.__new__(type(self))
        vars(copy).update({name: getattr(self, name) for name in _PORTABLE}, crash=None)
        return copy

    def _describe(self, columns: Mapping[str, Mapping[str, Any]]) -> None:
        """Put a game's own columns on each agent's latest row."""
        game, listed = self.about["game"], GameInfo(self.spec.game).columns
        for agent, own in columns.items():
            if agent not in self.latest or not isinstance(own, Mapping):
                raise SparringError(
                    f"{game} gave columns={dict(columns)!r:.60}. Give a dict for each agent that has acted, as in "
                    "columns={agent: {'switch': True}}."
                )
            for name, value in own.items():
                if name not in listed:
                    raise SparringError(f"{game} gave the column {name!r}. List that name in the game's `columns`.")
                self.latest[agent][name] = own_cell(name, value, game)

    def _mark_end(self, outcome: str) -> None:
        self.outcome, cut = outcome, outcome == "truncated"
        for row in self.latest.values():
            row["terminated"], row["truncated"] = not cut, cut
