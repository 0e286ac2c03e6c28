"""One episode's bookkeeping: whose turn it is, who is owed what, and what an invalid move costs."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import isfinite
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from sparring.catalogue import STRICT
from sparring.errors import SparringError
from sparring.games import Game, Outcome
from sparring.games.interface import name_of
from sparring.policies import Decision, Policy, Request
from sparring.policies.interface import HasStates
from sparring.seeds import derive, pick

Seats = Mapping[str, tuple[str, Policy]]  # each agent's policy, with the label that its rows get


class Referee(BaseModel):
    """The rules that hold in every game.

    Attributes:
        retries: How often an agent may try again after an invalid move. Each try is a row.
        invalid: What follows when no try is left: `forfeit` at the game's worst payoff, or a `random` move.
        max_turns: An episode is truncated after this many decisions.
    """

    model_config = STRICT
    retries: NonNegativeInt = 0
    invalid: Literal["forfeit", "random"] = "forfeit"
    max_turns: PositiveInt = 10_000


class Plan(NamedTuple):
    """An episode to play. The episodes of a group share `group_seed`, and with it the deal.

    A branch first replays its `opening` of agents and decisions. Then `prefix` names an agent, and the tokens that
    its next reply starts with.
    """

    game: Game
    seats: Seats
    group: int
    episode: int
    group_seed: int
    opening: Sequence[tuple[str, Decision]] = ()
    prefix: tuple[str, Sequence[int]] | None = None


class Episode:
    """Ask `requests`, `record` each decision, then `advance`, until `outcome` is set."""

    def __init__(self, plan: Plan, referee: Referee) -> None:
        self.plan, self._referee = plan, referee
        self._state = plan.game.start(plan.group_seed)
        self._about = {"game": name_of(plan.game), "group": plan.group, "episode": plan.episode}
        self.rows: list[dict[str, Any]] = []
        self.columns: list[Mapping[str, Any]] = []  # what the policies added to each row
        self.outcome: str | None = None
        self.returns = dict.fromkeys(plan.game.agents, 0.0)
        self._latest: dict[str, dict[str, Any]] = {}
        self._memory: dict[str, Any] = {}
        self._memories: list[Any] = []  # after each row
        self._metrics: dict[str, float] = {}
        self._tick = 0
        self._prefixes: dict[str, Sequence[int]] = {}
        self._open_tick()
        for agent, decision in plan.opening:
            self.record(next(request for request in self.requests() if request.agent == agent), decision)
            self.advance()
        self._prefixes.update([plan.prefix] if plan.prefix else [])

    def fork(self, turn: int, episode: int, prefix: Sequence[int] = ()) -> Plan:
        """An episode with the same deal and the same moves before `turn`, and with new seeds from there on."""
        moves = zip(self.rows[:turn], self.columns, self._memories, strict=False)
        opening = [(row["agent"], Decision(row["action"], columns=said, memory=memory)) for row, said, memory in moves]
        return self.plan._replace(episode=episode, opening=opening, prefix=(self.rows[turn]["agent"], prefix))

    def requests(self) -> list[Request]:
        branch = getattr(self._state, "branch", None)
        return [
            Request(
                view=self._state.view(agent),
                agent=agent,
                episode=self.plan.episode,
                seed=derive(self.plan.group_seed, self.plan.episode, agent, self._tick, tries),
                memory=self._memory.get(agent),
                branch=branch and partial(branch, agent),
                prefix=self._prefixes.pop(agent, ()),
            )
            for agent, tries in self._waiting.items()
        ]

    def record(self, request: Request, decision: Decision) -> None:
        agent, legal, action = request.agent, request.view.actions, decision.action
        invalid = not isinstance(action, str) or (legal is not None and action not in legal)
        if invalid and self._waiting[agent] < self._referee.retries:
            self._waiting[agent] += 1
            action = None
        else:
            del self._waiting[agent]
            if invalid:
                substitute = self._referee.invalid == "random" and legal
                action = substitute[pick([1] * len(substitute), request.seed, "substitute")] if substitute else None
            self._actions[agent] = action
        row = {
            **self._about,
            "agent": agent,
            "turn": len(self.rows),
            "tick": self._tick,
            "policy": self.plan.seats[agent][0],
            "observation": request.view.observation,
            "action": action,
            "reward": 0.0 if agent in self._latest else self.returns[agent],
            "terminated": False,
            "truncated": False,
            "invalid": invalid,
        }
        self.rows.append(row)
        said = {"response": str(decision.action)} if invalid and decision.action is not None else None
        self.columns.append(said | dict(decision.columns) if said else decision.columns)
        self._latest[agent], self._memory[agent] = row, decision.memory
        self._memories.append(decision.memory)

    def advance(self) -> None:
        """Play the moves once every agent that is to move has one."""
        if self._waiting:
            return
        moves = {agent: action for agent, action in self._actions.items() if action is not None}
        if offenders := [agent for agent in self._actions if agent not in moves]:
            self._pay(self._forfeit(offenders))
            self._finish("forfeit")
            return
        outcome = self._state.step(moves)
        self._pay(outcome)
        self._tick += 1
        if outcome.terminated or outcome.truncated:
            self._finish("finished" if outcome.terminated else "truncated")
        else:
            self._open_tick()

    def results(self) -> list[dict[str, Any]]:
        results = {
            agent: {
                **self._metrics,
                **self._about,
                "seed": self.plan.group_seed,
                "agent": agent,
                "policy": self.plan.seats[agent][0],
                "return": total,
                "outcome": self.outcome,
                "decisions": 0,
                "invalid_moves": 0,
                "prompt_tokens": 0,
                "response_tokens": 0,
            }
            for agent, total in self.returns.items()
        }
        for row, columns in zip(self.rows, self.columns, strict=True):
            result: dict[str, Any] = results[row["agent"]]
            result["decisions"] += 1
            result["invalid_moves"] += row["invalid"]
            result["prompt_tokens"] += len(columns.get("prompt_tokens", ()))
            result["response_tokens"] += len(columns.get("tokens", ()))
        return list(results.values())

    def _open_tick(self) -> None:
        self._waiting = dict.fromkeys(self._state.to_act(), 0)  # with the tries that each has used
        self._actions: dict[str, str | None] = {}
        if not self._waiting:
            self._finish("finished")
        elif len(self.rows) >= self._referee.max_turns:
            self._finish("truncated")

    def _forfeit(self, offenders: list[str]) -> Outcome:
        if not hasattr(self._state, "forfeit"):
            raise SparringError(
                f"{offenders[0]} made an invalid move, and {self._about['game']} does not say what that costs. "
                "Give its state a `forfeit(agents)` method, or set invalid=random."
            )
        return self._state.forfeit(offenders)

    def _pay(self, outcome: Outcome) -> None:
        self._metrics |= outcome.metrics
        for agent, reward in outcome.rewards.items():
            if agent not in self.returns or not isfinite(reward):
                raise SparringError(
                    f"{self._about['game']} gave {agent!r} the reward {reward} in episode {self.plan.episode}. "
                    f"Rewards must be finite, and go to {' or '.join(self.returns)}."
                )
            self.returns[agent] += reward
            if agent in self._latest:
                self._latest[agent]["reward"] += reward

    def _finish(self, outcome: str) -> None:
        self.outcome = outcome
        for row in self._latest.values():
            row["truncated" if outcome == "truncated" else "terminated"] = True
            if outcome == "truncated":  # a critic must be able to value the state that no row saw
                view, policy = self._state.view(row["agent"]), self.plan.seats[row["agent"]][1]
                row["next_observation"] = view.observation
                if isinstance(policy, HasStates):
                    row["next_prompt_tokens"] = policy.prompt_tokens(view)
        if close := getattr(self._state, "close", None):
            close()
