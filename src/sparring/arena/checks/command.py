"""`check`: play a game, replay it in other ways, and say what it gets wrong."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from sparring.arena.checks import contracts, replays
from sparring.arena.checks.agent import check_agent
from sparring.arena.checks.contracts import Problem
from sparring.arena.checks.harness import Harness, Stop, Walk, harness_for, random_actions
from sparring.core.errors import SparringError, cause_of
from sparring.core.seeding import derive
from sparring.core.user_code import is_ours
from sparring.exact.graph import BrokenGame, GameGraph, NotEnumerable
from sparring.exact.horizon import EffectiveHorizon, horizon_of
from sparring.games.base import GameInfo, StateInfo, build_game, name_of, npcs_of, players_of
from sparring.play.config import EpisodeSpec, RolloutConfig, episode_specs
from sparring.policies import Policy, Request
from sparring.policies.base import PolicyInfo
from sparring.policies.dispatch import decide
from sparring.policies.loading import build_policy
from sparring.results import Result, Rows

_ONCE_ENDLESS = 50  # steps that are still played and replayed of each episode
_MOST_STATES = 10_000  # of a game that is enumerated
_MOST_LEVELS = 200  # of one whose effective horizon is found, which takes the square of its length


@dataclass(frozen=True)
class Checked(Result):
    """What `check` found in `episodes` episodes. `notes` are worth knowing, but break no contract.

    `effective_horizon` is there for a small game of one agent that can be enumerated, and hides nothing.
    """

    game: str
    episodes: int
    problems: list[Problem]
    notes: list[str]
    effective_horizon: EffectiveHorizon | None = None

    def _facts(self) -> dict[str, Any]:
        return {"game": self.game, "episodes": self.episodes, "problems": [problem.kind for problem in self.problems]}

    def _rows(self) -> Rows:
        return [{"kind": problem.kind, "message": problem.message, "seed": problem.seed} for problem in self.problems]


def check(
    game: Any,
    *,
    episodes: int = 20,
    seed: int = 0,
    timeout: float = 30.0,
    max_turns: int = 2000,
    policy: Any = "random",
    progress: Callable[[int], None] = lambda episodes: None,
) -> Checked:
    """Play a game, and report each contract that it breaks.

    Args:
        game: A name such as `nim.py:Nim`, or a game. One that is given by name is also replayed in new processes.
        episodes: How many to play. Each is replayed some 20 times, in whole or in part.
        seed: The same seed gives the same episodes.
        timeout: A call that takes more seconds hangs. 0 waits for ever, and runs the game on the caller's thread.
        max_turns: An episode with more decisions never ends.
        policy: What plays, where random actions do not get far. Non-player agents are always played by `random`.
        progress: Told how many more episodes have been played.
    """
    config = RolloutConfig.of(timeout=timeout, max_turns=max_turns)
    if episodes < 1:
        raise SparringError(f"episodes must be 1 or more, not {episodes}.")
    try:
        spec, game = game, build_game(game)
        faults = list(contracts.of_game(game))
    except SparringError:
        raise
    except Exception as error:
        problem = Problem("crash", f"Making the game raised {cause_of(error)}.", "Mend that line.")
        return Checked(getattr(game, "__name__", str(game)), 0, [problem], [])
    if faults:
        return Checked(name_of(game), 0, faults, [])
    player = build_policy(policy, game)  # `load_policy` would warn of the misspellings, which are notes here
    if check_game := PolicyInfo(player).check_game:
        check_game(game)
    if GameInfo(game).outside_agent:
        return Checked(name_of(game), episodes, *check_agent(game, player, episodes, seed, config, progress))
    size = 2 if GameInfo(game).score_group else 1
    specs = episode_specs([(game, {})], episodes + episodes % size, size, derive(seed, "check"))
    walks: list[Walk] = []
    horizon = None  # a hang leaves the block early
    with harness_for(game, timeout) as harness:
        harness.note_misspellings(GameInfo(game))
        harness.note_misspellings(PolicyInfo(player))
        for _, group in groupby(specs, lambda planned: planned.group):
            walks += _play_group(harness, list(group), player, max_turns)
            progress(size)
        _take_notes(harness, walks)
        replays.run_all(harness, [walk.record for walk in walks if walk.record.moments], spec)
        wanted = GameInfo(game).starts and (len(game.agents) == 1 or not is_ours(game))
        if wanted and not harness.problems:  # it would be blamed for those
            horizon = _enumerate(harness)
    return Checked(name_of(game), len(walks), list(harness.problems.values()), list(harness.notes.values()), horizon)


def _play_group(harness: Harness, specs: Sequence[EpisodeSpec], player: Policy, max_turns: int) -> list[Walk]:
    walks = [Walk(harness, spec.group_seed) for spec in specs]
    with ExitStack() as stack:
        for walk, spec in zip(walks, specs, strict=True):
            _play(stack.enter_context(walk), spec.episode, player, max_turns)
        score_group = GameInfo(harness.game).score_group
        if score_group and all(walk.record.ended for walk in walks):
            _score(walks, score_group)
    return walks


def _play(walk: Walk, episode: int, player: Policy, max_turns: int) -> None:
    record, memory, turns = walk.record, dict[str, Any](), Counter[bool]()
    walk.start()
    while walk.now.acting:
        endless = max(turns.values(), default=0) >= max_turns
        if endless:
            fix = "End it at a limit of its own, with Outcome(truncated=True). If it is only long, raise --max-turns."
            walk.report(Problem("endless", f"An episode had not ended after {max_turns:,} decisions.", fix))
        if endless or (walk.harness.found("endless") and record.steps >= _ONCE_ENDLESS):
            del record.moments[_ONCE_ENDLESS + 1 :], record.actions[_ONCE_ENDLESS:]
            return
        actions = random_actions(walk.now.views, record.seed, episode, record.steps)
        turns.update(agent in npcs_of(walk.harness.game) for agent in actions)
        walk.step(actions | _ask(walk, player, episode, memory))


def _ask(walk: Walk, player: Policy, episode: int, memory: dict[str, Any]) -> dict[str, Any]:
    """The policy's actions. It is the game that is checked, so an invalid one is just left out."""
    actions, branch = {}, StateInfo(walk.state).branch
    for agent, view in walk.now.views.items():
        if agent not in npcs_of(walk.harness.game):
            seed = derive(walk.record.seed, episode, agent, walk.record.steps)
            request = Request(view=view, agent=agent, episode=episode, seed=seed, memory=memory.get(agent))
            request.branch = partial(branch, agent) if branch else None
            [decision] = decide([player], [request])
            if decision.error is not None:
                walk.harness.outages.append(decision.error)
                raise Stop
            memory[agent] = decision.memory
            if view.accepted(decision.action) is not None:
                actions[agent] = decision.action
    return actions


def _score(walks: list[Walk], score_group: Callable[..., Any]) -> None:
    first = walks[0]
    outcomes = first.call("score_group()", lambda: list(score_group([walk.state for walk in walks])))
    if len(outcomes) != len(walks):
        message = f"score_group() gave {len(outcomes)} outcomes for {len(walks)} states."
        first.stop(Problem("type", message, "Return one Outcome for each state, in order."))
    for walk, outcome in zip(walks, outcomes, strict=True):
        walk.bonus = walk.rewards_of(outcome, "score_group()")


def _take_notes(harness: Harness, walks: Sequence[Walk]) -> None:
    ended = [walk for walk in walks if walk.record.ended]
    if harness.outages:
        [(cause, _)] = Counter(harness.outages).most_common(1)
        said = f"An outage stopped {len(harness.outages)} of {len(walks)} episodes: {cause.rstrip('.')}."
        if not (ended or harness.problems or npcs_of(harness.game)):  # a random judge may be all that is wrong
            raise SparringError(f"Nothing could be checked. {said}")
        harness.notes["outage"] = said
    players = players_of(harness.game)
    returns = {tuple(walk.record.total(agent) + walk.bonus.get(agent, 0) for agent in players) for walk in ended}
    if len(ended) > 1 and len(returns) == 1 and not harness.found("reward"):
        harness.notes["flat"] = (
            f"Every episode gave the same return ({', '.join(f'{x:g}' for x in returns.pop())}), so a policy that "
            "plays like this has nothing to learn from. Check with a better `policy` that more can be earned."
        )
    calls, errors = (sum(walk.metrics.get(name, 0) for walk in walks) for name in ("tool_calls", "tool_errors"))
    if calls and errors >= calls:
        harness.notes["tools"] = (
            f"All {calls:g} tool calls gave an error. If the arguments are not to blame, a tool is broken: "
            "`sparring play` with -o saves what they answered."
        )


def _enumerate(harness: Harness) -> EffectiveHorizon | None:
    try:
        graph = GameGraph(harness.game, _MOST_STATES)
    except BrokenGame as broken:
        harness.add(Problem("enumeration", broken.fault, broken.fix))
    except NotEnumerable as reason:
        cause = str(reason).partition(". ")[0].rstrip(".")
        if not is_ours(harness.game):
            harness.notes["enumeration"] = f"{cause}. So it was not checked in full; `sparring exploit` goes further."
    else:
        with suppress(NotEnumerable):
            return horizon_of(graph) if len(graph.levels) <= _MOST_LEVELS else None
    return None
