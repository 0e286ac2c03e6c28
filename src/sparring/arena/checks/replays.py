"""Checks that replay an episode: as it was, for determinism, or with a change such as a forfeit or a branch."""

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

from sparring.arena.checks.contracts import JointAction, Problem
from sparring.arena.checks.harness import Harness, Stop, Trace, Walk, harness_for, random_actions
from sparring.core.errors import SparringError
from sparring.games import View, load_game
from sparring.games.base import GameInfo, StateInfo, brief, contrast, npcs_of, players_of, scoring_of

_AGAIN = Problem(
    "seed",
    "The same seed and actions gave another episode",
    "Draw only from random.Random(seed), read no clock, and keep nothing from one episode to the next on the "
    "game object, its class or its module.",
)
_GLOBAL = Problem(
    "global-generator",
    "The episode depends on the global generator of `random` or `numpy.random`",
    "Keep a random.Random(seed) or numpy.random.default_rng(seed) on the state, and draw from that. Seeding the "
    "global one is not enough, as episodes run side by side.",
)
_SHARED = Problem(
    "shared-state",
    "An episode changed when another ran beside it",
    "Return a new object from start(), and keep all that changes on it: not on the game, a class or a module.",
)
_ASKING = Problem(
    "view-order",
    "The episode changed when the agents' views were asked for in another order, or out of turn",
    "Let view() only read, so that nothing passes from one agent's view to another's.",
)
_HASH = Problem(
    "hash-seed",
    "The same seed and actions gave another episode in a new process",
    "Python hashes strings anew in each process. Sort a set before you use its order, seed nothing from hash(), and "
    "draw no random numbers when the game is imported or made.",
)
_SHARING = Problem(
    "branch",
    "Playing on in a branch changed the episode that it came from",
    "Copy all that a step changes, the generator too, as copy.deepcopy does.",
)
_SAYS_SIMULTANEOUS = re.compile(r"simultaneous|at the same time|at once|sealed|secretly", re.IGNORECASE)
_NEW_ACTIONS = 10  # tried for each episode
_FOLDS = 100  # actions, among which one is sought that pays what a forfeit does
_ROUNDING = 1e-9
_ONWARD = 30  # steps of a branch, or of non-player agents after a truncation
_TRIES = 3  # other actions for each place, and rounds for each episode


def run_all(harness: Harness, records: Sequence[Trace], spec: Any) -> None:
    _replay(harness, records[::-1], _AGAIN)  # going backwards gives each episode another one before it
    if harness.found(_AGAIN.kind):
        harness.notes["skipped"] = "The checks that replay an episode were skipped. Check again once a seed repeats."
        return
    _replay(harness, records, _GLOBAL, global_seed=1)
    side_by_side(harness, records)
    _replay(harness, records, _ASKING, all_views=True)
    unplayed_actions(harness, records)
    forfeits(harness, records)
    truncations(harness, records)
    if not any(map(harness.found, ("view", "view-order", "shared-state"))):  # or `branch` would be blamed for those
        branches(harness, records)
    simultaneous_actions(harness, records)
    if records and isinstance(spec, str | Path):
        in_new_processes(harness, records, str(spec))


def side_by_side(harness: Harness, records: Sequence[Trace]) -> None:
    for pair in zip(records, [*records[1:], *records[:1]], strict=True):
        with Walk(harness, pair[0].seed, _SHARED) as first, Walk(harness, pair[1].seed, _SHARED) as second:
            for moment in range(min(record.steps for record in pair) + 1):
                first.follow(pair[0], moment)
                second.follow(pair[1], moment)


def in_new_processes(harness: Harness, records: Sequence[Trace], spec: str) -> None:
    """Two of them, with hash seeds of their own. They load the game by its name."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()", spec]
    unable = {"hash": "The episodes could not be replayed in a new process."}
    try:
        packed = pickle.dumps((harness.timeout, harness.problems, records))
    except (pickle.PicklingError, AttributeError, TypeError):  # a view holds an object of the game's own
        harness.notes |= unable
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
                harness.notes |= unable
            elif problem := pickle.loads(answer.read_bytes()):
                harness.add(problem)


def _serve() -> None:
    spec, job, answer = sys.argv[1:]
    game = load_game(spec)  # first, as the records may name its classes
    timeout, known, records = pickle.loads(Path(job).read_bytes())
    with harness_for(game, timeout) as harness:
        harness.problems |= known  # or each would be blamed on the new process
        _replay(harness, records, _HASH)
    Path(answer).write_bytes(pickle.dumps(harness.problems.get((_HASH.kind, _HASH.fix))))


def _replay(harness: Harness, records: Sequence[Trace], blame: Problem, **manner: Any) -> None:
    for record in records:
        with Walk(harness, record.seed, blame, **manner) as walk:
            walk.follow(record, record.steps)


def _deviate(harness: Harness, record: Trace, step: int, *actions: JointAction) -> Trace | None:
    """The episode with other actions from this step on, or None if they could not all be played."""
    with Walk(harness, record.seed) as walk:
        walk.follow(record, step)
        for action in actions:
            if action.keys() != set(walk.now.acting):
                return None
            walk.step(action)
        return walk.record
    return None


def unplayed_actions(harness: Harness, records: Sequence[Trace]) -> None:
    played = {action for record in records for actions in record.actions for action in actions.values()}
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
            _deviate(harness, record, step, record.actions[step] | {agent: action})


def forfeits(harness: Harness, records: Sequence[Trace]) -> None:
    """A forfeit may pay more than the episode went on to pay only if a legal action, such as a fold, does at once."""
    game = harness.game
    for record, step in _sampled_steps(records):
        for offender in (agent for agent in record.moments[step].acting if agent not in npcs_of(game)):
            with Walk(harness, record.seed) as walk:
                walk.follow(record, step)
                if not StateInfo(walk.state).forfeit:
                    harness.notes["forfeit"] = (
                        "The state has no forfeit(agents), so an invalid action stops a run. Add one before a model "
                        "that writes plays it" + (", or set invalid=random." if _lists_actions(record) else ".")
                    )
                    return
                walk.cut_short("forfeit", [offender])
            if walk.record.ended and record.ended and not (GameInfo(game).score_group or harness.found("forfeit")):
                _weigh_forfeit(walk, record, step, offender)


def truncations(harness: Harness, records: Sequence[Trace]) -> None:
    for record, step in _sampled_steps(records):
        with Walk(harness, record.seed) as walk:
            walk.follow(record, step)
            if not StateInfo(walk.state).wind_up:
                return
            if set(walk.now.acting) - npcs_of(harness.game).keys():
                walk.cut_short("wind_up")
                _play_on(walk, npcs_of(harness.game))


def branches(harness: Harness, records: Sequence[Trace]) -> None:
    for record, step in _sampled_steps(records):
        with Walk(harness, record.seed) as parent:
            parent.follow(record, step)
            if not StateInfo(parent.state).branch or "branch" in harness.notes:
                return
            child = Walk(harness, record.seed)
            with suppress(Stop):  # nobody closes a branch in real play either
                child.record.actions += record.actions[:step]
                agent = parent.now.acting[step % len(parent.now.acting)]
                child.start(partial(_branch, parent, agent))
                seen = child.now.views.get(agent) if agent in child.now.acting else None
                difference = contrast(agent, parent.now.views[agent], seen) if seen else f"{agent} is not to act"
                if difference:
                    fix = "Redraw only what the agent cannot see."
                    child.stop(Problem("branch", f"branch() changed what its agent knows: {difference}.", fix))
                _play_on(child, harness.game.agents)
            parent.blame = _SHARING
            parent.follow(record, record.steps)


def _branch(parent: Walk, agent: str) -> object:
    try:
        return parent.state.branch(agent, parent.record.seed + 1)
    except SparringError as refusal:
        parent.harness.notes["branch"] = str(refusal)
        raise Stop from None


def _weigh_forfeit(walk: Walk, record: Trace, step: int, offender: str) -> None:
    harness = walk.harness
    for agent in players_of(harness.game) if scoring_of(harness.game) == "team" else [offender]:
        paid, legal = walk.record.total(agent), record.total(agent)
        if paid <= legal + _ROUNDING:
            continue
        actions = (record.moments[step].views[offender].actions or ("",))[:_FOLDS]
        ends = (_ending(harness, record, step, record.actions[step] | {offender: action}) for action in actions)
        if not any(end.ended and end.total(agent) >= paid - _ROUNDING for end in ends):
            message = (
                f"A forfeit by {offender} leaves {agent} with {paid:g}, and legal play from there left it with "
                f"{legal:g}. A policy would learn to take invalid actions."
            )
            walk.report(Problem("forfeit", message, "Pay the game's worst return for a forfeit, or what a fold pays."))


def _ending(harness: Harness, record: Trace, step: int, actions: JointAction) -> Trace:
    """Where these actions lead without another by a player."""
    with Walk(harness, record.seed) as walk:
        walk.follow(record, step)
        walk.step(actions)
        _play_on(walk, npcs_of(harness.game))
    return walk.record


def _play_on(walk: Walk, agents: Collection[str]) -> None:
    """At random, for as long as only these agents are to act."""
    for step in range(_ONWARD):
        if walk.now.acting and all(agent in agents for agent in walk.now.acting):
            walk.step(random_actions(walk.now.views, walk.record.seed, step))


def _sampled_steps(records: Sequence[Trace]) -> list[tuple[Trace, int]]:
    return [(record, step) for record in records for step in record.some_steps()]


def _lists_actions(record: Trace) -> bool:
    return all(view.actions is not None for view in record.moments[0].views.values())


def simultaneous_actions(harness: Harness, records: Sequence[Trace]) -> None:
    """No view may change with an action that is taken at the same time.

    Where `to_act` names several agents, their views are taken before any action. That leaves two ways to leak one,
    besides a `view` that writes: the game asks for such actions one at a time, or its `step` also takes them so.
    """
    for record, step in _sampled_steps(records):
        if len(record.moments[step].acting) > 1:
            _pending(harness, record, step)
    if any(len(moment.acting) > 1 for record in records for moment in record.moments):
        return
    declared = GameInfo(harness.game).simultaneous
    rules = (view.rules for record in records for view in record.moments[0].views.values())
    if declared or (declared is None and any(map(_SAYS_SIMULTANEOUS.search, rules))):
        leak = next((leak for record in records for leak in _leaks_in_rounds(harness, record)), None)
        if leak and declared:
            harness.add(leak)
        elif leak:
            harness.notes[leak.kind] = (
                f"The rules speak of actions at the same time. {leak.message} If that is a leak, name both in "
                "to_act(). If not, set simultaneous = False on the game."
            )


def _leaks_in_rounds(harness: Harness, record: Trace) -> Iterator[Problem]:
    for steps in islice(_rounds(record, harness.game.agents), _TRIES):
        for step in steps[:-1]:
            [agent] = record.actions[step]
            for other in _other_actions(record, step, agent):
                for later in range(step + 1, steps.stop):
                    changed = _deviate(harness, record, step, {agent: other}, *record.actions[step + 1 : later])
                    [(next_agent, view)] = record.moments[later].views.items()
                    if not changed or changed.moments[-1].acting != (next_agent,):
                        break
                    if difference := contrast(next_agent, view, changed.moments[-1].views[next_agent]):
                        yield _leak(record, step, agent, difference, changed.actions)
                        return


def _rounds(record: Trace, agents: Sequence[str]) -> Iterator[range]:
    """For as long as each agent acts once in each round."""
    for first in range(0, record.steps - len(agents) + 1, len(agents)):
        steps = range(first, first + len(agents))
        if {record.moments[step].acting[0] for step in steps} != set(agents):
            return
        yield steps


def _pending(harness: Harness, record: Trace, step: int) -> None:
    """An action is pending only if giving it first, and the others after it, is the same as giving all together."""
    actions = record.actions[step]
    agent, *rest = actions
    views = _after_one(harness, record, step, {agent: actions[agent]}, then={name: actions[name] for name in rest})
    for other in _other_actions(record, step, agent) if views else ():
        for name, view in _after_one(harness, record, step, {agent: other}, then={}).items():
            if difference := contrast(name, views[name], view):
                harness.add(_leak(record, step, agent, difference, [*record.actions[:step], {agent: other}]))


def _after_one(harness: Harness, record: Trace, step: int, first: JointAction, then: JointAction) -> dict[str, View]:
    """The views of those who have yet to act, after a step with one action. Empty if the game takes no such step."""
    rest, after = record.actions[step].keys() - first.keys(), record.moments[step + 1]

    def attempt() -> dict[str, View]:
        with suppress(Exception):  # the game is within its rights to refuse
            walk.state.step(first)
            if set(walk.state.to_act()) != rest:
                return {}
            views = {name: walk.state.view(name) for name in rest}
            if not then:
                return views
            rewards = {name: x for name, x in walk.state.step(then).rewards.items() if x}
            same = rewards == after.rewards and tuple(walk.state.to_act()) == after.acting
            return views if same and all(walk.state.view(a) == v for a, v in after.views.items()) else {}
        return {}

    with Walk(harness, record.seed) as walk:
        walk.follow(record, step)
        return walk.call("step() with one of several actions", attempt)
    return {}


def _other_actions(record: Trace, step: int, agent: str) -> list[str]:
    view = record.moments[step].views[agent]
    drawn = (random_actions({agent: view}, record.seed, step, attempt)[agent] for attempt in range(4 * _TRIES))
    return [action for action in dict.fromkeys(drawn) if action != record.actions[step][agent]][:_TRIES]


def _leak(record: Trace, step: int, agent: str, difference: str, actions: list[JointAction]) -> Problem:
    """The problem that another's view changes if the agent acts at this step as in `actions`, and not as recorded."""
    new, old = brief(actions[step][agent]), brief(record.actions[step][agent])
    message = f"A view changes when {agent} plays {new} for {old} in the same round: {difference}."
    fix = "Name all who act at once in to_act(), and show no action until step() has had them all."
    return Problem("simultaneous", message, fix, record.seed, actions)
