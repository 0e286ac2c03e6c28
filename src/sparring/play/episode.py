"""One episode's bookkeeping: whose turn it is, who is owed what, and what an invalid move or an outage costs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from sparring.errors import Outage, SparringError, cause_of
from sparring.games import Outcome, State, View
from sparring.games.interface import Action, any_move, cast_of, is_finite, name_of
from sparring.play.plans import Plan, Referee, turn_limit_reached
from sparring.play.replay import Replay
from sparring.play.views import news
from sparring.policies import Decision, Request
from sparring.seeds import derive

PAUSED = "paused"  # an outcome that only a search sees
_BOOKS = ("about", "rows", "columns", "outcome", "reason", "returns", "earned", "metrics")
_CAST_TURNS = 10_000  # beyond the limit on the players' turns


class Episode:
    """`advance`, ask `requests`, `record` each decision, and so on until `outcome` is set.

    Only `advance` and `close` call the game, so only they can get stuck.

    Attributes:
        rows, columns: Each row, and what its policy added to it.
        returns: What the game has paid each agent.
        earned: The same by the plan's own `rewards`. It is what the agent's rows sum to.
        asked: If it is traced, the request of each row.
        reason: Why it was truncated, or failed.
        crash: The exception that made it fail, if there was one.
        last_views: Of a truncated episode, or one with a policy that is to be told how it ended.
    """

    def __init__(self, plan: Plan, referee: Referee) -> None:
        self.plan, self._referee, self._cast = plan, referee, cast_of(plan.game)
        self.about: dict[str, Any] = {"game": name_of(plan.game), "group": plan.group, "episode": plan.episode}
        self.state: Any = None
        self.rows: list[dict[str, Any]] = []
        self.columns: list[Mapping[str, Any]] = []
        self.outcome: str | None = None
        self.reason: str | None = None
        self.crash: Exception | None = None
        self.returns = dict.fromkeys(plan.game.agents, 0.0)
        self.earned = dict(self.returns)
        self.metrics: dict[str, float] = {}
        self.latest: dict[str, dict[str, Any]] = {}
        self.memory = dict(plan.memories)
        self.asked: list[Request] = []
        self.last_views: dict[str, View] = {}
        self.memories: list[Any] = []  # after each row
        self._tick = self._turns = 0
        self._prefixes: dict[str, Sequence[int]] = {}
        self._wound_up = self._closed = False
        self._global: tuple[float, ...] = ()
        self._shown: dict[str, View] = {}

    @property
    def failed(self) -> bool:
        return self.outcome == "failed"

    def fork(self, turn: int, episode: int, prefix: Sequence[int] = ()) -> Plan:
        """An episode with the same deal and the same moves before `turn`, and with new seeds from there on."""
        moves = zip(self.rows[:turn], self.columns, self.memories, strict=False)
        opening = [
            (row["agent"], row["observation"], Decision(row["action"], columns=said, memory=memory))
            for row, said, memory in moves
        ]
        forced = (self.rows[turn]["agent"], prefix) if prefix else None
        return self.plan._replace(episode=episode, opening=opening, prefix=forced, pause=None)

    def requests(self) -> list[Request]:
        return [
            Request(
                view=self._views[agent],
                agent=agent,
                episode=self.plan.episode,
                seed=derive(self.plan.group_seed, self.plan.episode, agent, self._tick, tries),
                memory=self.memory.get(agent),
                branch=self._branch(agent),
                prefix=self._prefixes.pop(agent, ()),
            )
            for agent, tries in self._waiting.items()
        ]

    def record(self, request: Request, decision: Decision) -> None:
        agent, action = request.agent, decision.action
        if isinstance(action, str) and not action.isascii():  # no table can hold half a character
            action = action.encode(errors="replace").decode()
        if decision.truncated is not None and agent not in self._cast:
            self.reason = self.reason or decision.truncated
            return
        error = decision.truncated if decision.error is None else decision.error
        action = request.view.accepted(action)
        invalid = error is None and action is None
        if invalid and self._waiting[agent] < self._referee.retries:
            self._waiting[agent] += 1
            action = None
        else:
            del self._waiting[agent]
            if invalid and agent in self._cast:  # no player is to blame, and a guess would be a made-up score
                action, error = None, f"The {agent} gave no valid reply."
            elif invalid:
                substitute = self._referee.invalid == "random"
                action = any_move(request.view, request.seed, "substitute") if substitute else None
            self._actions[agent] = action
        self._add_row(request, decision, action, invalid=invalid)
        if error is not None or self.failed:
            self.fail(error or self.reason or "An outage.")

    def advance(self) -> None:
        """Start the game, or play the moves once every agent that is to move has one."""
        if not self.outcome:
            self.guarded(self._start if self.state is None else self._play)
        if self.outcome and (self.failed or not hasattr(self.plan.game, "score_group")):
            self.close()

    def close(self) -> None:
        if not self._closed and hasattr(self.state, "close"):
            self._closed = True
            self.guarded(self.state.close)

    def guarded(self, work: Callable[[], None]) -> None:
        """A crash in the game costs this episode only. A broken contract would cost them all, and is raised."""
        try:
            work()
        except SparringError:
            raise
        except Exception as error:
            if not self.failed:
                self.fail(cause_of(error), None if isinstance(error, Outage) else error)

    def fail(self, cause: str, crash: Exception | None = None) -> None:
        self.outcome, self.reason, self.crash = "failed", cause, crash
        for row in self.rows:
            row.update(failed=True, error=cause, terminated=False, truncated=False)

    def abandoned(self, cause: str) -> "Episode":
        """A failed copy, which whatever is stuck in this episode can no longer change."""
        twin = copy.copy(self)
        twin.rows, twin.columns = [dict(row) for row in self.rows], list(self.columns)
        twin.returns, twin.metrics = dict(self.returns), dict(self.metrics)
        twin.fail(self.reason if self.failed and self.reason else cause)
        return twin

    def books(self, *, forkable: bool) -> "Episode":
        """An ended episode without its plan, its game or its policies, so that it can go to another process."""
        books = object.__new__(Episode)
        vars(books).update({name: getattr(self, name) for name in _BOOKS}, crash=None)
        if forkable:
            books.memories = self.memories
        return books

    def pay(self, outcome: Outcome) -> None:
        if not isinstance(outcome, Outcome):
            raise SparringError(f"{self.about['game']} returned {outcome!r:.60} where an Outcome is needed.")
        for agent, reward in outcome.rewards.items():
            if agent not in self.returns or not is_finite(reward):
                raise SparringError(
                    f"{self.about['game']} gave {agent!r} the reward {reward} in episode {self.plan.episode}. "
                    f"Rewards must be finite, and go to {' or '.join(self.returns)}."
                )
            self.returns[agent] += float(reward)
            if agent not in self.plan.rewards:
                self._credit(agent, float(reward))
        for name, value in outcome.metrics.items():
            if not is_finite(value):
                raise SparringError(f"{self.about['game']} gave the metric {name!r} as {value!r}, not a finite number.")
            self.metrics[name] = float(value)
        for agent, weights in self.plan.rewards.items():
            if agent in self.returns:
                totals = self.metrics | self.returns
                self._credit(agent, sum(w * totals.get(key, 0.0) for key, w in weights.items()) - self.earned[agent])

    def _branch(self, agent: str) -> Callable[[int], State] | None:
        if branch := getattr(self.state, "branch", None):
            return partial(branch, agent)
        return Replay(self.plan.game, self.rows, self._views[agent]) if len(self.returns) == 1 else None

    def _credit(self, agent: str, reward: float) -> None:
        self.earned[agent] += reward
        if agent in self.latest:
            self.latest[agent]["reward"] += reward

    def _add_row(self, request: Request, decision: Decision, action: Action | None, *, invalid: bool) -> None:
        agent = request.agent
        row = {
            **self.about,
            "agent": agent,
            "turn": len(self.rows),
            "tick": self._tick,
            "policy": self.plan.seats[agent][0],
            "observation": request.view.observation,
            "action": action,
            "reward": 0.0 if agent in self.latest else self.earned[agent],
            "terminated": False,
            "truncated": False,
            "invalid": invalid,
            "failed": False,
        }
        if self._round is not None:
            row["round"] = self._round
        self.rows.append(row)
        if self.plan.traced:
            self.asked.append(request)
        said = {"response": str(decision.action)} if invalid and decision.action is not None else None
        if self.plan.features:
            said = (said or {}) | self._seen(agent, request.view)
            if not invalid:  # a table that is rid of its invalid rows must lose nothing else
                self._shown[agent] = request.view
        self.columns.append(said | dict(decision.columns) if said else decision.columns)
        self.latest[agent], self.memory[agent] = row, decision.memory
        self.memories.append(decision.memory)
        self._turns += agent not in self._cast

    def _seen(self, agent: str, view: View) -> dict[str, Any]:
        """What another policy needs to learn from a row."""
        told = news(view, self._shown.get(agent))
        columns = {"features": view.features, "legal": view.actions, "global_features": view.features and self._global}
        return {name: value for name, value in (columns | {"view": told}).items() if value}

    def _look(self) -> None:
        if self.plan.features and hasattr(self.state, "global_features"):
            self._global = tuple(map(float, self.state.global_features()))

    def _start(self) -> None:
        self.state = self.plan.game.start(self.plan.group_seed)
        if isinstance(task := getattr(self.state, "task", None), str | int):
            self.about["task"] = str(task)
        self._open_tick()
        for agent, observation, decision in self.plan.opening:
            asked = [] if self.outcome else [request for request in self.requests() if request.agent == agent]
            if not asked or asked[0].view.observation != observation:
                raise Outage("A branch did not repeat the episode that it came from.")
            self.record(asked[0], decision)
            if self.failed:
                return
            self._play()
        self._prefixes.update([self.plan.prefix] if self.plan.prefix else [])

    def _play(self) -> None:
        if self.reason and not self._wound_up:
            self._truncate(self.reason)
        elif not self._waiting:
            moves = {agent: action for agent, action in self._actions.items() if action is not None}
            if offenders := [agent for agent in self._actions if agent not in moves]:
                self.pay(self._forfeit(offenders))
                self._finish("forfeit")
            else:
                self._go_on(self.state.step(moves))

    def _go_on(self, outcome: Outcome) -> None:
        self.pay(outcome)
        self._tick += 1
        if outcome.terminated or outcome.truncated:
            self._finish("finished" if outcome.terminated else "truncated")
        else:
            self._open_tick()

    def _open_tick(self) -> None:
        self._waiting = dict.fromkeys(self.state.to_act(), 0)  # with the tries that each has used
        self._actions: dict[str, Action | None] = {}
        if not self._waiting.keys() <= self.returns.keys():
            raise SparringError(
                f"to_act() of {self.about['game']} gave {self.state.to_act()!r}. "
                f"It must give a list of these agents: {', '.join(self.returns)}."
            )
        if not self._waiting:
            self._finish("finished")
        elif (self._wound_up or self._turns >= self._referee.max_turns) and self._waiting.keys() - self._cast.keys():
            self._truncate(self.reason or turn_limit_reached(self.about["game"], self._referee.max_turns))
        elif len(self.rows) - self._turns > self._referee.max_turns + _CAST_TURNS:
            raise Outage("The game's cast goes on without an end.")
        else:
            self._views = {agent: self.state.view(agent) for agent in self._waiting}
            self._look()
            self._round = number if type(number := getattr(self.state, "round", None)) is int else None
            if (pause := self.plan.pause) and pause[0] in self._waiting and len(self.rows) >= pause[1]:
                self.outcome = PAUSED

    def _truncate(self, reason: str) -> None:
        self.reason, again, self._wound_up = self.reason or reason, self._wound_up, True
        if again or not hasattr(self.state, "wind_up"):
            self._finish("truncated")
        else:
            self._go_on(self.state.wind_up())

    def _forfeit(self, offenders: list[str]) -> Outcome:
        if not hasattr(self.state, "forfeit"):
            raise SparringError(
                f"{offenders[0]} made an invalid move, and {self.about['game']} does not say what that costs. "
                "Give its state a `forfeit(agents)` method, or set invalid=random."
            )
        return self.state.forfeit(offenders)

    def _finish(self, outcome: str) -> None:
        self.outcome = "truncated" if self._wound_up else outcome
        if cut := self.outcome == "truncated":
            self._look()
        for agent, (_, policy) in self.plan.seats.items():
            if (cut and agent in self.latest) or hasattr(policy, "ended"):
                self.last_views[agent] = self.state.view(agent)
        for agent, row in self.latest.items():
            row["truncated" if cut else "terminated"] = True
            if cut:  # a critic must be able to value the state that no row saw
                row["next_observation"] = self.last_views[agent].observation
                if self.plan.features:
                    row |= {f"next_{name}": x for name, x in self._seen(agent, self.last_views[agent]).items()}
