"""The test harness of `check`: plays an episode with every call of the game timed, and every answer checked."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from traceback import extract_tb
from typing import Any, NoReturn, Self

import numpy as np

from sparring.arena.checks import contracts
from sparring.arena.checks.contracts import JointAction, Problem
from sparring.core.errors import CRASH, Outage, SparringError, cause_of, place_of, users_frames
from sparring.core.seeding import derive
from sparring.games import Game, Outcome, View
from sparring.games.base import StateInfo, brief, contrast, is_finite, name_of
from sparring.games.hooks import Info
from sparring.play.timeout import Timeout
from sparring.policies import Request
from sparring.policies.baselines import Uniform

_FIXES = {
    "step": "Every listed action must work, and so must any text where none are listed. If a service is down, raise "
    "sparring.Outage.",
    "view": "view() must work for every agent at any time, also after the end: a critic and a person both ask for it.",
}


class Stuck(Exception):
    """The game hangs. That ends the check, as every further episode might wait as long."""


@dataclass
class Harness:
    """A game under test, and what has been found so far."""

    game: Game
    timeout: float
    timer: Timeout
    problems: dict[tuple[str, str], Problem] = field(default_factory=dict)  # by kind and fix
    notes: dict[str, str] = field(default_factory=dict)  # by topic
    outages: list[str] = field(default_factory=list)

    def add(self, problem: Problem) -> None:
        """Problems of one kind with one fix are the same, and the shortest way to it is kept."""
        known = self.problems.get((problem.kind, problem.fix))
        if known is None or len(problem.moves) < len(known.moves):
            self.problems[problem.kind, problem.fix] = problem

    def note_misspellings(self, info: Info) -> None:
        self.notes |= {sentence: sentence for sentence in info.misspellings()}

    def found(self, kind: str) -> bool:
        return any(problem.kind == kind for problem in self.problems.values())


@contextmanager
def harness_for(game: Game, timeout: float) -> Iterator[Harness]:
    """A new harness. A check seeds the global generators, so the caller gets them back as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with closing(Timeout(timeout)) as timer:
            yield Harness(game, timeout, timer)
    except Stuck:
        pass
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def random_actions(views: dict[str, View], *path: int | str) -> JointAction:
    requests = [Request(view=view, agent=agent, seed=derive(agent, *path)) for agent, view in views.items()]
    return {agent: decision.action for agent, decision in zip(views, Uniform().act(requests), strict=True)}


@dataclass(frozen=True)
class Moment:
    """What the start or a step brought. `views` are those of the acting agents, or at the end those of all agents."""

    rewards: dict[str, float]
    acting: tuple[str, ...]
    views: dict[str, View]

    def contrast(self, other: "Moment") -> str:
        """The first way in which the other differs, or "" if none does. Metrics may hold timings, and are not kept."""
        if self.acting != other.acting:
            return f"to_act() gave {list(self.acting)}, and then {list(other.acting)}"
        if self.rewards != other.rewards:
            return f"the rewards were {brief(self.rewards)}, and then {brief(other.rewards)}"
        return next(filter(None, (contrast(agent, self.views[agent], other.views[agent]) for agent in self.views)), "")


@dataclass
class Trace:
    """What an episode showed. `actions[i]` leads from `moments[i]` to `moments[i + 1]`, unless it crashed."""

    seed: int
    moments: list[Moment] = field(default_factory=list)
    actions: list[JointAction] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return bool(self.moments) and not self.moments[-1].acting

    @property
    def steps(self) -> int:
        """How many went well."""
        return len(self.moments) - 1

    def total(self, agent: str) -> float:
        return sum(moment.rewards.get(agent, 0.0) for moment in self.moments)

    def some_steps(self) -> list[int]:
        """The first, the last and one more: each costs a replay."""
        return sorted({0, derive(self.seed) % self.steps, self.steps - 1}) if self.steps > 0 else []


class Stop(Exception):
    """This episode cannot go on. Why has been reported."""


class Walk:
    """One episode under test. It is used in a `with` block, which a `Stop` leaves and which closes the state.

    Attributes:
        blame: While this is set, the episode is a replay, and whatever newly goes wrong is put down to this fault.
        global_seed: Picks what the global generators hold before each call.
        all_views: Ask for every agent's view twice, in the other order. Else ask as in real play.
    """

    def __init__(
        self, harness: Harness, seed: int, blame: Problem | None = None, global_seed: int = 0, all_views: bool = False
    ) -> None:
        self.harness, self.record = harness, Trace(seed)
        self.blame, self.global_seed, self.all_views = blame, global_seed, all_views
        self.state: Any = None
        self.metrics: dict[str, Any] = {}
        self.bonus: dict[str, float] = {}  # from `score_group`
        self._agents, self._seen, self._doing = harness.game.agents, dict[str, View](), "start()"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> bool:
        close = StateInfo(self.state).close
        if close and kind is not Stuck:
            with suppress(Stop):
                self.call("close()", close)
        return kind is Stop

    @property
    def now(self) -> Moment:
        return self.record.moments[-1]

    def start(self, make: Callable[[], Any] | None = None) -> None:
        def work() -> None:
            state = make() if make else self.harness.game.start(self.record.seed)
            self.require(contracts.of_state(state))
            self.state = state
            self.harness.note_misspellings(StateInfo(state))
            self._look({}, self._acting())

        self.call("branch()" if make else "start()", work)

    def step(self, actions: JointAction) -> None:
        def work() -> None:
            outcome = self.state.step(dict(actions))
            rewards, acting = self.rewards_of(outcome, "step()"), self._acting()
            self.report(*contracts.of_flags(outcome, acting))
            self._look(rewards, () if outcome.terminated or outcome.truncated else acting)

        self.record.actions.append(actions)
        self.call("step()", work)

    def cut_short(self, method: str, *arguments: Any) -> None:
        """Call `forfeit`, which ends the episode whatever it says, or `wind_up`, after which non-players may act."""

        def work() -> None:
            outcome = getattr(self.state, method)(*arguments)
            rewards = self.rewards_of(outcome, f"{method}()")
            over = method == "forfeit" or outcome.terminated or outcome.truncated
            self._look(rewards, () if over else self._acting())

        self.call(f"{method}()", work)

    def follow(self, record: Trace, upto: int) -> None:
        """Replay as far as a moment of the record. With a `blame`, every moment must be as it was."""
        for index in range(len(self.record.moments), upto + 1):
            if index:
                self.step(record.actions[index - 1])
            else:
                self.start()
            if difference := record.moments[index].contrast(self.now):
                if self.blame:
                    self.stop(Problem("", difference, ""))
                raise Stop

    def rewards_of(self, outcome: Outcome, source: str) -> dict[str, float]:
        self.require(contracts.of_outcome(outcome, source))
        self.report(*contracts.of_numbers(outcome, source, self._agents))
        self.metrics |= {name: x for name, x in outcome.metrics.items() if is_finite(x)}
        return {agent: float(x) for agent, x in outcome.rewards.items() if is_finite(x) and x}

    def call(self, doing: str, work: Callable[[], Any]) -> Any:
        results: list[Any] = []
        self._doing, pinned = doing, derive(self.record.seed, self.global_seed, len(self.record.actions))
        random.seed(pinned)
        np.random.seed(pinned % 2**32)
        try:
            stuck = list(self.harness.timer.run([(0, lambda: results.append(work()))]))
        except Stop:
            raise
        except Outage as outage:
            self.harness.outages.append(cause_of(outage))
            raise Stop from None
        except CRASH as error:
            self._crashed(error)
        if stuck:
            [(_, cause)] = stuck
            fix = "Bound the loop or the wait. If it is only slow, raise `timeout`."
            self.report(Problem("hang", f"In {self._doing}, {cause}", fix), own=True)
            raise Stuck
        return results[0]

    def report(self, *faults: Problem, own: bool = False) -> None:
        """With `own`, they stand as they are even in a replay."""
        for fault in faults:
            if self.blame and not own and (fault.kind, fault.fix) not in self.harness.problems:
                fault = replace(self.blame, message=f"{self.blame.message}: {fault.message.rstrip('.')}.")
            self.harness.add(replace(fault, seed=self.record.seed, moves=list(self.record.actions)))

    def stop(self, *faults: Problem, own: bool = False) -> NoReturn:
        self.report(*faults, own=own)
        raise Stop

    def require(self, faults: Iterable[Problem], *, own: bool = False) -> None:
        if found := list(faults):
            self.stop(*found, own=own)

    def _crashed(self, error: BaseException) -> NoReturn:
        """The fix names the place, so that each place is told once."""
        method, frames = self._doing.partition("(")[0], users_frames(extract_tb(error.__traceback__))
        message, advice = f"{self._doing} raised {cause_of(error)}.", _FIXES.get(method, "")
        if frames:
            fix = f"Mend {place_of(frames[-1])}. {advice}"
        elif isinstance(error, SparringError) and ". " in str(error):  # ours give the cause, and then the fix
            cause, _, fix = str(error).partition(". ")
            message = f"{self._doing} failed: {cause}."
        else:
            fix = f"Mend what {name_of(self.harness.game)} does or returns there. {advice}"
        self.stop(Problem("crash", message, fix.strip()), own=self.all_views and method == "view")

    def _acting(self) -> tuple[str, ...]:
        self._doing = "to_act()"
        acting = self.state.to_act()
        self.require(contracts.of_acting(acting, self._agents))
        return tuple(acting)

    def _look(self, rewards: dict[str, float], acting: tuple[str, ...]) -> None:
        wanted = acting or tuple(self._agents)
        views = {agent: self._view(agent, acting) for agent in (self._agents[::-1] if self.all_views else wanted)}
        self.record.moments.append(Moment(rewards, acting, {agent: views[agent] for agent in wanted}))

    def _view(self, agent: str, acting: tuple[str, ...]) -> View:
        self._doing = f"view({agent!r})"
        if agent not in acting:
            self._doing += " out of turn" if acting else " after the end"
        view = self.state.view(agent)
        self.require(contracts.of_view(view, agent, to_act=agent in acting), own=self.all_views)
        if self.all_views and (difference := contrast(agent, view, self.state.view(agent))):
            fix = "Let view() only read. Draw random numbers, count and clear what was new in step()."
            self.stop(Problem("view", f"A view changed when it was asked for twice: {difference}.", fix), own=True)
        self.report(*contracts.of_messages(self._seen.get(agent, view), view, agent), own=self.all_views)
        self._seen[agent] = view
        return view
