"""Plays one episode under test: every call of the game is timed, and every answer is looked over."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from traceback import extract_tb
from typing import Any, NoReturn, Self

import numpy as np

from sparring.arena.checks import shapes
from sparring.arena.checks.findings import Fault, Moves, Problem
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
class Bench:
    """A game under test, and what has been found so far."""

    game: Game
    timeout: float
    timer: Timeout
    problems: dict[tuple[str, str], Problem] = field(default_factory=dict)  # by kind and fix
    notes: dict[str, str] = field(default_factory=dict)  # by topic
    outages: list[str] = field(default_factory=list)

    def note_misspellings(self, info: Info) -> None:
        self.notes |= {sentence: sentence for sentence in info.misspellings()}

    def found(self, kind: str) -> bool:
        return any(problem.kind == kind for problem in self.problems.values())


@contextmanager
def bench_for(game: Game, timeout: float) -> Iterator[Bench]:
    """A new bench. A check seeds the global generators, so the caller gets them back as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with closing(Timeout(timeout)) as timer:
            yield Bench(game, timeout, timer)
    except Stuck:
        pass
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def random_actions(views: dict[str, View], *path: int | str) -> Moves:
    requests = [Request(view=view, agent=agent, seed=derive(agent, *path)) for agent, view in views.items()]
    return {agent: decision.action for agent, decision in zip(views, Uniform().act(requests), strict=True)}


@dataclass(frozen=True)
class Moment:
    """What the start or a step brought. `views` are those of the movers, or at the end those of all agents."""

    rewards: dict[str, float]
    movers: tuple[str, ...]
    views: dict[str, View]

    def contrast(self, other: "Moment") -> str:
        """The first way in which the other differs, or "" if none does. Metrics may hold timings, and are not kept."""
        if self.movers != other.movers:
            return f"to_act() gave {list(self.movers)}, and then {list(other.movers)}"
        if self.rewards != other.rewards:
            return f"the rewards were {brief(self.rewards)}, and then {brief(other.rewards)}"
        return next(filter(None, (contrast(agent, self.views[agent], other.views[agent]) for agent in self.views)), "")


@dataclass
class Trace:
    """What an episode showed. `moves[i]` leads from `moments[i]` to `moments[i + 1]`, unless it crashed."""

    seed: int
    moments: list[Moment] = field(default_factory=list)
    moves: list[Moves] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return bool(self.moments) and not self.moments[-1].movers

    @property
    def steps(self) -> int:
        """How many went well."""
        return len(self.moments) - 1

    def total(self, agent: str) -> float:
        return sum(moment.rewards.get(agent, 0.0) for moment in self.moments)

    def some_steps(self) -> Iterator[int]:
        """The first, the last and one more: each costs a replay."""
        yield from sorted({0, derive(self.seed) % self.steps, self.steps - 1} if self.steps > 0 else ())


class Stop(Exception):
    """This episode cannot go on. Why has been reported."""


class Walk:
    """One episode under test. It is used in a `with` block, which a `Stop` leaves and which closes the state.

    Attributes:
        blame: While this is set, the episode is a replay, and whatever newly goes wrong is put down to this fault.
        global_seed: Picks what the global generators hold before each call.
        nosy: Ask for every agent's view twice, in the other order. Else ask as in real play.
    """

    def __init__(
        self, bench: Bench, seed: int, blame: Fault | None = None, global_seed: int = 0, nosy: bool = False
    ) -> None:
        self.bench, self.record = bench, Trace(seed)
        self.blame, self.global_seed, self.nosy = blame, global_seed, nosy
        self.state: Any = None
        self.metrics: dict[str, Any] = {}
        self.bonus: dict[str, float] = {}  # from `score_group`
        self._agents, self._seen, self._doing = bench.game.agents, dict[str, View](), "start()"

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
            state = make() if make else self.bench.game.start(self.record.seed)
            self.require(shapes.of_state(state))
            self.state = state
            self.bench.note_misspellings(StateInfo(state))
            self._look({}, self._movers())

        self.call("branch()" if make else "start()", work)

    def step(self, actions: Moves) -> None:
        def work() -> None:
            outcome = self.state.step(dict(actions))
            rewards, movers = self.paid(outcome, "step()"), self._movers()
            self.report(*shapes.of_flags(outcome, movers))
            self._look(rewards, () if outcome.terminated or outcome.truncated else movers)

        self.record.moves.append(actions)
        self.call("step()", work)

    def cut_short(self, method: str, *arguments: Any) -> None:
        """Call `forfeit`, which ends the episode whatever it says, or `wind_up`, after which non-players may act."""

        def work() -> None:
            outcome = getattr(self.state, method)(*arguments)
            rewards = self.paid(outcome, f"{method}()")
            self._look(rewards, () if arguments or outcome.terminated or outcome.truncated else self._movers())

        self.call(f"{method}()", work)

    def follow(self, record: Trace, upto: int) -> None:
        """Replay as far as a moment of the record. With a `blame`, every moment must be as it was."""
        while (index := len(self.record.moments)) <= upto:
            if index:
                self.step(record.moves[index - 1])
            else:
                self.start()
            if difference := record.moments[index].contrast(self.now):
                if self.blame:
                    self.stop(Fault("", difference, ""))
                raise Stop

    def paid(self, outcome: Outcome, source: str) -> dict[str, float]:
        self.require(shapes.of_outcome(outcome, source))
        self.report(*shapes.of_numbers(outcome, source, self._agents))
        self.metrics |= {name: x for name, x in outcome.metrics.items() if is_finite(x)}
        return {agent: float(x) for agent, x in outcome.rewards.items() if is_finite(x) and x}

    def call(self, doing: str, work: Callable[[], Any]) -> Any:
        results: list[Any] = []
        self._doing, pinned = doing, derive(self.record.seed, self.global_seed, len(self.record.moves))
        random.seed(pinned)
        np.random.seed(pinned % 2**32)
        try:
            stuck = list(self.bench.timer.run([(0, lambda: results.append(work()))]))
        except Stop:
            raise
        except Outage as outage:
            self.bench.outages.append(cause_of(outage))
            raise Stop from None
        except CRASH as error:
            self._crashed(error)
        if stuck:
            [(_, cause)] = stuck
            fix = "Bound the loop or the wait. If it is only slow, raise `timeout`."
            self.report(Fault("hang", f"In {self._doing}, {cause}", fix), own=True)
            raise Stuck
        return results[0]

    def report(self, *faults: Fault, own: bool = False) -> None:
        problems = self.bench.problems
        for kind, message, fix in faults:
            if self.blame and not own and (kind, fix) not in problems:
                kind, message, fix = self.blame._replace(message=f"{self.blame.message}: {message.rstrip('.')}.")
            problem = Problem(kind, message, fix, self.record.seed, list(self.record.moves))
            if len(problem.moves) < len(problems.setdefault((kind, fix), problem).moves):
                problems[kind, fix] = problem  # the shortest way to it

    def stop(self, *faults: Fault, own: bool = False) -> NoReturn:
        self.report(*faults, own=own)
        raise Stop

    def require(self, faults: Iterable[Fault], *, own: bool = False) -> None:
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
            fix = f"Mend what {name_of(self.bench.game)} does or returns there. {advice}"
        self.stop(Fault("crash", message, fix.strip()), own=self.nosy and method == "view")

    def _movers(self) -> tuple[str, ...]:
        self._doing = "to_act()"
        movers = self.state.to_act()
        self.require(shapes.of_movers(movers, self._agents))
        return tuple(movers)

    def _look(self, rewards: dict[str, float], movers: tuple[str, ...]) -> None:
        wanted = movers or tuple(self._agents)
        views = {agent: self._view(agent, movers) for agent in (self._agents[::-1] if self.nosy else wanted)}
        self.record.moments.append(Moment(rewards, movers, {agent: views[agent] for agent in wanted}))

    def _view(self, agent: str, movers: tuple[str, ...]) -> View:
        self._doing = f"view({agent!r})"
        if agent not in movers:
            self._doing += " out of turn" if movers else " after the end"
        view = self.state.view(agent)
        self.require(shapes.of_view(view, agent, to_act=agent in movers), own=self.nosy)
        if self.nosy and (difference := contrast(agent, view, self.state.view(agent))):
            fix = "Let view() only read. Draw random numbers, count and clear what was new in step()."
            self.stop(Fault("view", f"A view changed when it was asked for twice: {difference}.", fix), own=True)
        self.report(*shapes.of_messages(self._seen.get(agent, view), view, agent), own=self.nosy)
        self._seen[agent] = view
        return view
