"""Checks that replay an episode: as it was, for determinism, or with a detour such as a forfeit or a branch."""

import os
import pickle
import re
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sparring.arena.checks.findings import Fault, Moves, Problem
from sparring.arena.checks.walk import Bench, Stop, Trace, Walk, bench_for, random_actions
from sparring.core.errors import SparringError
from sparring.games import View, load_game
from sparring.games.base import GameInfo, StateInfo, brief, contrast, npcs_of, players_of, scoring_of

_AGAIN = Fault(
    "seed",
    "The same seed and actions gave another episode",
    "Draw only from random.Random(seed), read no clock, and keep nothing from one episode to the next on the "
    "game object, its class or its module.",
)
_GLOBAL = Fault(
    "global-generator",
    "The episode depends on the global generator of `random` or `numpy.random`",
    "Keep a random.Random(seed) or numpy.random.default_rng(seed) on the state, and draw from that. Seeding the "
    "global one is not enough, as episodes run side by side.",
)
_SHARED = Fault(
    "shared-state",
    "An episode changed when another ran beside it",
    "Return a new object from start(), and keep all that changes on it: not on the game, a class or a module.",
)
_ASKING = Fault(
    "view-order",
    "The episode changed when the agents' views were asked for in another order, or out of turn",
    "Let view() only read, so that nothing passes from one agent's view to another's.",
)
_HASH = Fault(
    "hash-seed",
    "The same seed and actions gave another episode in a new process",
    "Python hashes strings anew in each process. Sort a set before you use its order, seed nothing from hash(), and "
    "draw no random numbers when the game is imported or made.",
)

_NEW_ACTIONS = 10  # tried for each episode
_FOLDS = 100  # actions, among which one is sought that pays what a forfeit does
_ROUNDING = 1e-9
_ONWARD = 30  # steps of a branch, or of non-player agents after a truncation
_SHARING = Fault(
    "branch",
    "Playing on in a branch changed the episode that it came from",
    "Copy all that a step changes, the generator too, as copy.deepcopy does.",
)

_KIND = "simultaneous"
_FIX = "Name all who act at once in to_act(), and show no action until step() has had them all."
_SAYS_SO = re.compile(r"simultaneous|at the same time|at once|sealed|secretly", re.IGNORECASE)
_TRIES = 3  # other actions for each place, and rounds for each episode


def run_all(bench: Bench, records: Sequence[Trace], spec: Any) -> None:
    _replay(bench, records[::-1], _AGAIN)  # going backwards gives each episode another one before it
    if bench.found(_AGAIN.kind):
        bench.notes["skipped"] = "The checks that replay an episode were skipped. Check again once a seed repeats."
        return
    _replay(bench, records, _GLOBAL, global_seed=1)
    side_by_side(bench, records)
    _replay(bench, records, _ASKING, nosy=True)
    unplayed_actions(bench, records)
    forfeits(bench, records)
    truncations(bench, records)
    if not any(map(bench.found, ("view", "view-order", "shared-state"))):  # or `branch` would be blamed for those
        branches(bench, records)
    simultaneous_actions(bench, records)
    if records and isinstance(spec, str | Path):
        in_new_processes(bench, records, str(spec))


def side_by_side(bench: Bench, records: Sequence[Trace]) -> None:
    for pair in zip(records, [*records[1:], *records[:1]], strict=True):
        with Walk(bench, pair[0].seed, _SHARED) as first, Walk(bench, pair[1].seed, _SHARED) as second:
            for moment in range(min(record.steps for record in pair) + 1):
                first.follow(pair[0], moment)
                second.follow(pair[1], moment)


def in_new_processes(bench: Bench, records: Sequence[Trace], spec: str) -> None:
    """Two of them, with hash seeds of their own. They load the game by its name."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()", spec]
    unable = {"hash": "The episodes could not be replayed in a new process."}
    try:
        packed = pickle.dumps((bench.timeout, bench.problems, records))
    except (pickle.PicklingError, AttributeError, TypeError):  # a view holds an object of the game's own
        bench.notes |= unable
        return
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        (job := Path(scratch, "job")).write_bytes(packed)
        children = {}
        for hash_seed in "12":
            env = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": os.pathsep.join(sys.path)}
            answer, mute = Path(scratch, hash_seed), subprocess.DEVNULL
            child = subprocess.Popen([*command, job, answer], env=env, stdin=mute, stdout=mute, stderr=mute)
            children[answer] = stack.enter_context(child)
            stack.callback(child.kill)
        for answer, child in children.items():
            child.wait()
            if not answer.exists():
                bench.notes |= unable
            elif problem := pickle.loads(answer.read_bytes()):
                bench.problems.setdefault((problem.kind, problem.fix), problem)


def _serve() -> None:
    spec, job, answer = sys.argv[1:]
    game = load_game(spec)  # first, as the records may name its classes
    timeout, known, records = pickle.loads(Path(job).read_bytes())
    with bench_for(game, timeout) as bench:
        bench.problems |= known  # or each would be blamed on the new process
        _replay(bench, records, _HASH)
    Path(answer).write_bytes(pickle.dumps(bench.problems.get((_HASH.kind, _HASH.fix))))


def _replay(bench: Bench, records: Sequence[Trace], blame: Fault, **manner: Any) -> None:
    for record in records:
        with Walk(bench, record.seed, blame, **manner) as walk:
            walk.follow(record, record.steps)


def detour(bench: Bench, record: Trace, step: int, *actions: Moves) -> Trace | None:
    """The episode with other actions from this step on, or None if they could not all be played."""
    with Walk(bench, record.seed) as walk:
        walk.follow(record, step)
        for action in actions:
            if action.keys() != set(walk.now.movers):
                return None
            walk.step(action)
        return walk.record
    return None


def unplayed_actions(bench: Bench, records: Sequence[Trace]) -> None:
    played = {action for record in records for actions in record.moves for action in actions.values()}
    for record in records:
        fresh = (
            (step, agent, action)
            for step in range(record.steps)
            for agent, view in record.moments[step].views.items()
            for action in view.actions or ()
            if action not in played
        )
        for step, agent, action in islice(fresh, _NEW_ACTIONS):
            played.add(action)
            detour(bench, record, step, record.moves[step] | {agent: action})


def forfeits(bench: Bench, records: Sequence[Trace]) -> None:
    """A forfeit may pay more than the episode went on to pay only if a legal action, such as a fold, does at once."""
    game = bench.game
    for record, step in _places(records):
        for offender in (agent for agent in record.moments[step].movers if agent not in npcs_of(game)):
            with Walk(bench, record.seed) as walk:
                walk.follow(record, step)
                if not StateInfo(walk.state).forfeit:
                    bench.notes["forfeit"] = (
                        "The state has no forfeit(agents), so an invalid action stops a run. Add one before a model "
                        "that writes plays it" + (", or set invalid=random." if _lists_actions(record) else ".")
                    )
                    return
                walk.cut_short("forfeit", [offender])
            if walk.record.ended and record.ended and not (GameInfo(game).score_group or bench.found("forfeit")):
                _weigh_forfeit(walk, record, step, offender)


def truncations(bench: Bench, records: Sequence[Trace]) -> None:
    for record, step in _places(records):
        with Walk(bench, record.seed) as walk:
            walk.follow(record, step)
            if not StateInfo(walk.state).wind_up:
                return
            if set(walk.now.movers) - npcs_of(bench.game).keys():
                walk.cut_short("wind_up")
                _play_on(walk, npcs_of(bench.game))


def branches(bench: Bench, records: Sequence[Trace]) -> None:
    for record, step in _places(records):
        with Walk(bench, record.seed) as parent:
            parent.follow(record, step)
            if not StateInfo(parent.state).branch or "branch" in bench.notes:
                return
            child = Walk(bench, record.seed)
            with suppress(Stop):  # nobody closes a branch in real play either
                child.record.moves += record.moves[:step]
                agent = parent.now.movers[step % len(parent.now.movers)]
                child.start(partial(_branch, parent, agent))
                seen = child.now.views.get(agent) if agent in child.now.movers else None
                difference = contrast(agent, parent.now.views[agent], seen) if seen else f"{agent} is not to act"
                if difference:
                    fix = "Redraw only what the agent cannot see."
                    child.stop(Fault("branch", f"branch() changed what its agent knows: {difference}.", fix))
                _play_on(child, bench.game.agents)
            parent.blame = _SHARING
            parent.follow(record, record.steps)


def _branch(parent: Walk, agent: str) -> object:
    try:
        return parent.state.branch(agent, parent.record.seed + 1)
    except SparringError as refusal:
        parent.bench.notes["branch"] = str(refusal)
        raise Stop from None


def _weigh_forfeit(walk: Walk, record: Trace, step: int, offender: str) -> None:
    bench = walk.bench
    for agent in players_of(bench.game) if scoring_of(bench.game) == "team" else [offender]:
        paid, legal = walk.record.total(agent), record.total(agent)
        if paid <= legal + _ROUNDING:
            continue
        actions = (record.moments[step].views[offender].actions or ("",))[:_FOLDS]
        ends = (_ending(bench, record, step, record.moves[step] | {offender: action}) for action in actions)
        if not any(end.ended and end.total(agent) >= paid - _ROUNDING for end in ends):
            message = (
                f"A forfeit by {offender} leaves {agent} with {paid:g}, and legal play from there left it with "
                f"{legal:g}. A policy would learn to take invalid actions."
            )
            walk.report(Fault("forfeit", message, "Pay the game's worst return for a forfeit, or what a fold pays."))


def _ending(bench: Bench, record: Trace, step: int, actions: Moves) -> Trace:
    """Where these actions lead without another by a player."""
    with Walk(bench, record.seed) as walk:
        walk.follow(record, step)
        walk.step(actions)
        _play_on(walk, npcs_of(bench.game))
    return walk.record


def _play_on(walk: Walk, agents: Collection[str]) -> None:
    """At random, for as long as only these agents are to act."""
    for step in range(_ONWARD):
        if walk.now.movers and all(agent in agents for agent in walk.now.movers):
            walk.step(random_actions(walk.now.views, walk.record.seed, step))


def _places(records: Sequence[Trace]) -> list[tuple[Trace, int]]:
    return [(record, step) for record in records for step in record.some_steps()]


def _lists_actions(record: Trace) -> bool:
    return all(view.actions is not None for view in record.moments[0].views.values())


def simultaneous_actions(bench: Bench, records: Sequence[Trace]) -> None:
    """No view may change with an action that is taken at the same time.

    Where `to_act` names several agents, their views are taken before any action. That leaves two ways to leak one,
    besides a `view` that writes: the game asks for such actions one at a time, or its `step` also takes them so.
    """
    together = [(r, step) for r in records for step in r.some_steps() if len(r.moments[step].movers) > 1]
    for record, step in together:
        _pending(bench, record, step)
    if any(len(moment.movers) > 1 for record in records for moment in record.moments):
        return
    declared = GameInfo(bench.game).simultaneous
    hinted = any(_SAYS_SO.search(view.rules) for record in records for view in record.moments[0].views.values())
    if declared or (declared is None and hinted):
        leak = next((leak for record in records for leak in _leaks_in_rounds(bench, record)), None)
        if leak and declared:
            bench.problems[_KIND, _FIX] = leak
        elif leak:
            bench.notes[_KIND] = (
                f"The rules speak of actions at the same time. {leak.message} If that is a leak, name both in "
                "to_act(). If not, set simultaneous = False on the game."
            )


def _leaks_in_rounds(bench: Bench, record: Trace) -> Iterator[Problem]:
    for steps in islice(_rounds(record, bench.game.agents), _TRIES):
        for step in steps[:-1]:
            [(agent, action)] = record.moves[step].items()
            for other in _other_actions(record, step, agent):
                for later in range(step + 1, steps.stop):
                    changed = detour(bench, record, step, {agent: other}, *record.moves[step + 1 : later])
                    [(next_agent, view)] = record.moments[later].views.items()
                    if not changed or changed.moments[-1].movers != (next_agent,):
                        break
                    if difference := contrast(next_agent, view, changed.moments[-1].views[next_agent]):
                        yield Problem(_KIND, _told(agent, action, other, difference), _FIX, record.seed, changed.moves)
                        return


def _rounds(record: Trace, agents: Sequence[str]) -> Iterator[range]:
    """For as long as each agent acts once in each round."""
    for first in range(0, record.steps - len(agents) + 1, len(agents)):
        steps = range(first, first + len(agents))
        if {record.moments[step].movers[0] for step in steps} != set(agents):
            return
        yield steps


def _pending(bench: Bench, record: Trace, step: int) -> None:
    """An action is pending only if giving it first, and the others after it, is the same as giving all together."""
    actions = record.moves[step]
    agent, *rest = actions
    views = _after_one(bench, record, step, {agent: actions[agent]}, then={name: actions[name] for name in rest})
    for other in _other_actions(record, step, agent) if views else ():
        for name, view in _after_one(bench, record, step, {agent: other}).items():
            if difference := contrast(name, views[name], view):
                fault = Fault(_KIND, _told(agent, actions[agent], other, difference), _FIX)
                problem = Problem(*fault, record.seed, [*record.moves[:step], {agent: other}])
                bench.problems.setdefault((_KIND, _FIX), problem)


def _after_one(bench: Bench, record: Trace, step: int, action: Moves, then: Moves | None = None) -> dict[str, View]:
    """The views of those who have yet to act, after a step with one action. None, if the game takes no such step."""
    rest, after = record.moves[step].keys() - action.keys(), record.moments[step + 1]

    def attempt() -> dict[str, View]:
        with suppress(Exception):  # the game is within its rights to refuse
            walk.state.step(action)
            if waiting := set(walk.state.to_act()):
                views = {name: walk.state.view(name) for name in rest}
                if not then:
                    return views if waiting == rest else {}
                if waiting == rest:
                    rewards = {name: x for name, x in walk.state.step(then).rewards.items() if x}
                    same = rewards == after.rewards and tuple(walk.state.to_act()) == after.movers
                    return views if same and all(walk.state.view(a) == v for a, v in after.views.items()) else {}
        return {}

    with Walk(bench, record.seed) as walk:
        walk.follow(record, step)
        return walk.call("step() with one of several actions", attempt)
    return {}


def _other_actions(record: Trace, step: int, agent: str) -> list[str]:
    view = record.moments[step].views[agent]
    drawn = (random_actions({agent: view}, record.seed, step, attempt)[agent] for attempt in range(4 * _TRIES))
    return [action for action in dict.fromkeys(drawn) if action != record.moves[step][agent]][:_TRIES]


def _told(agent: str, action: str, other: str, difference: str) -> str:
    return f"A view changes when {agent} plays {brief(other)} for {brief(action)} in the same round: {difference}."
