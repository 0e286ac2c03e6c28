"""The `eval` command: several policies on the same held-out tasks, with confidence intervals and paired tests."""

import gc
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from math import inf, isfinite
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeVar, Unpack

from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.games import Game, load_game
from sparring.games.base import GameInfo, name_of, on_split, players_of, scoring_of
from sparring.games.holdout import HOLD_OUT, hold_out
from sparring.games.tasks.task import Task
from sparring.play.command import PlayOptions, budget_and_workers, rollout_config_of, takes_play_options
from sparring.play.config import each_seating, episode_specs
from sparring.play.runner import run_from_each_seat
from sparring.play.tabulation import Played
from sparring.policies import Policy, load_policy
from sparring.policies.base import Trainable
from sparring.policies.loading import NamedPolicy, checkpoint_of, load_named_policy, load_npcs
from sparring.stats import Figure, holm, mean_of, p_value, padded, paired, pass_hat, wilson
from sparring.tables import Results, Steps
from sparring.tables.io import output_table
from sparring.tables.results import cut_notes

_Table = TypeVar("_Table", Steps, Results)
_SEEDS = 100  # the tasks of a game that has no fixed list
_ROUNDING = 1e-9  # ten rewards of 0.1 are a pass at 1
_Tries = dict[int, list[list[float]]]  # the returns by task and seat


@dataclass(frozen=True)
class Score:
    """One policy's figures. A failed episode is in no mean, and each interval allows for it at its worst and best.

    Attributes:
        mean_return: Each task counts equally, and within it each seat. None if no task was completed.
        pass_k: For each k, the chance that k tries at a task all pass.
        outcomes: How many episodes were finished, forfeit, truncated and failed.
        failures: How many failed for each cause.
        forfeits: How many were forfeited for each cause other than an invalid action, such as a full context.
        cut_replies: How many replies reached a token limit, by the setting that holds it.
        usage, others_usage: Tokens and cost: its own, and those of the opponent and non-player agents.
    """

    policy: str
    mean_return: Figure | None
    pass_k: dict[int, Figure]
    metrics: dict[str, float]
    outcomes: dict[str, int]
    failures: dict[str, int]
    invalid_rate: float
    usage: dict[str, float]
    others_usage: dict[str, float]
    forfeits: dict[str, int] = field(default_factory=dict)
    cut_replies: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Difference:
    """The return of `first` minus that of `second`, on the tasks that both completed.

    Attributes:
        better: The one that is ahead beyond chance, if either is. That allows for the number of pairs, and must hold
            however the failed episodes would have ended.
    """

    first: str
    second: str
    difference: Figure | None
    better: str | None
    verdict: str


@dataclass(frozen=True)
class Evaluated:
    """What `eval` found.

    Attributes:
        split: The set of tasks, if the game has such sets.
        unscored: Each policy that could not be played to the end, with the cause.
        steps, results: Of all policies. `group` numbers the tasks, and `evaluated` names the policy under test.
    """

    game: str
    split: str | None
    tasks: int
    repeats: int
    pass_at: float
    policies: list[Score]
    differences: list[Difference]
    unscored: dict[str, str]
    notes: list[str]
    steps: Steps = field(repr=False)
    results: Results = field(repr=False)


@takes_play_options
def evaluate(
    game: Any,
    *policies: Any,
    split: str | None = None,
    repeats: int = 1,
    tasks: int | None = None,
    opponent: Any = None,
    pass_at: float = 1.0,
    seed: int = 0,
    out: str | Path | None = None,
    force: bool = False,
    progress: Callable[[int, int], None] = lambda episodes, total: None,
    **options: Unpack[PlayOptions],
) -> Evaluated:
    """Score policies on the same tasks, and set each against each. The other arguments are those of `play`.

    Args:
        game: A name such as `phantom`, or a game.
        policies: Names such as `RUN@best` or `api:MODEL@URL`, policies, or functions of a view.
        split: Which of the game's sets of tasks. By default `test`, if it has one, or if one of the policies is a
            run that held test tasks out of it.
        repeats: How often each task is played; with several players, from each seat.
        tasks: How many. By default all of a fixed list, or else 100 seeds.
        opponent: Plays the other agents. By default `random`, and in a team game the policy itself.
        pass_at: The least return that is a pass.
        seed: The same seed gives the same tasks and the same random draws, whichever policies are listed.
        progress: Told how many more episodes have finished, and how many there are in all.
    """
    rollout_config = rollout_config_of(options)
    if not policies or repeats < 1 or not isfinite(pass_at):
        raise SparringError("Give at least one policy, `repeats` of 1 or more, and a finite `pass_at`.")
    with output_table(out, force=force) as target:
        game, split, chosen = _choose_tasks(load_game(game), split, policies)
        tasks = _how_many(game, chosen, tasks)
        sides, others = _sides_and_others(game, opponent)
        specs = episode_specs([(game, {})], tasks * repeats, repeats, derive(seed, "eval"), tasks=lambda game: chosen)
        loaders, each = _loaders(policies, game), len(specs) * len(sides)

        def play(policy: NamedPolicy) -> Played:
            seatings = each_seating(dict.fromkeys(game.agents, policy), others, sides)
            return run_from_each_seat(specs, seatings, rollout_config, lambda done: progress(done, each * len(loaders)))

        with budget_and_workers(options):
            played, unscored = _play_each(loaders, play)
    results, step_tables = {}, []
    for index, (name, own) in enumerate(played.items()):
        results[name] = _labelled(own.results, name, index * each)
        step_tables.append(_labelled(own.steps, name, index * each))
    steps = Steps.joined(step_tables)
    if target:
        steps.write(target, force=force)
    scoreboard = _Scoreboard(results, len(sides), repeats)
    scores, joined = [scoreboard.score(name, pass_at) for name in results], Results.joined(list(results.values()))
    notes = cut_notes(joined.cut_replies())
    if split is None and GameInfo(game).task_count:
        notes.append(f"{name_of(game)} has no test split, so these are all its tasks, also any that training saw.")
    return Evaluated(
        name_of(game), split, tasks, repeats, pass_at, scores, scoreboard.differences(), unscored, notes, steps, joined
    )


def _play_each(
    loaders: dict[str, Callable[[], Policy]], play: Callable[[NamedPolicy], Played]
) -> tuple[dict[str, Played], dict[str, str]]:
    """What each policy played, and for any that could not be played to the end, the cause."""
    played: dict[str, Played] = {}
    unscored: dict[str, str] = {}
    for place, (name, load) in enumerate(loaders.items()):
        try:
            played[name] = play((name, load()))
        except SparringError as error:  # what the others have played, and perhaps paid for, is kept
            if not played and place == len(loaders) - 1:
                raise
            unscored[name] = str(error)
    return played, unscored


def _choose_tasks(
    game: Game, split: str | None, policies: Sequence[Any]
) -> tuple[Game, str | None, Sequence[int] | None]:
    """The game on its split, that split's name, and the numbers of its tasks if they are only part of the list."""
    splits = GameInfo(game).splits
    if (split or "test") in splits:
        return on_split(game, split), split or "test", None
    shares = [share for share in (_held_out_by(spec, game) for spec in policies) if share]
    if (split or shares) and (parts := hold_out(game, min(shares, default=HOLD_OUT))):
        chosen = {"test": parts.test, "validation": parts.validation}.get(split or "test")
        if chosen:
            return game, split or "test", chosen
    return on_split(game, split), None, None


def _held_out_by(spec: Any, game: Game) -> float:
    """The share of the game's tasks that this run held out, or 0 if it is no run that was trained on the game."""
    checkpoint = checkpoint_of(spec)
    if not checkpoint:
        return 0.0
    config = checkpoint.manifest.get("config", {})
    trained_on = config["game"] if isinstance(config.get("game"), list) else [config.get("game", "")]
    if not any(_is_game(table if isinstance(table, dict) else {"kind": table}, game) for table in trained_on):
        return 0.0
    return config.get("evaluate", {}).get("hold_out", 0.0)


def _is_game(table: dict[str, Any], game: Game) -> bool:
    """Whether a run's table names this game. A task is known by its rows or their file, any other by its class."""
    if isinstance(game, Task):
        own = game.as_table()
        return any(key in table and table[key] == own.get(key) for key in ("checksum", "data"))
    return table["kind"].rpartition(":")[2] in (type(game).__name__, name_of(game))


def _how_many(game: Game, chosen: Sequence[int] | None, tasks: int | None) -> int:
    listed = len(chosen) if chosen else GameInfo(game).task_count
    if tasks is not None and tasks < 1:
        raise SparringError(f"tasks must be 1 or more, not {tasks}.")
    if tasks and listed and tasks > listed:
        raise SparringError(
            f"{name_of(game)} has {listed} such tasks, not {tasks}. For more episodes, raise `repeats`."
        )
    return tasks or listed or _SEEDS


def _sides_and_others(game: Game, opponent: Any) -> tuple[list[list[str]], dict[str, Any]]:
    """The agents that the policy plays at a time, and the policies of all the others."""
    players = players_of(game)
    if len(players) == 1 and opponent is not None:
        raise SparringError(f"{name_of(game)} has one player, so leave out `opponent`.")
    if len(players) == 1 or (opponent is None and scoring_of(game) == "team"):
        return [players], load_npcs(game)
    name, policy = load_named_policy("random" if opponent is None else opponent, game)
    return [[agent] for agent in players], dict.fromkeys(players, (f"{name} as opponent", policy)) | load_npcs(game)


def _loaders(specs: Sequence[Any], game: Game) -> dict[str, Callable[[], Policy]]:
    """A loader for each policy. All are tried now, to find a bad one early, but of several models none is kept."""
    loaders: dict[str, Callable[[], Policy]] = {}
    for place, spec in enumerate(specs, 1):
        name, policy = load_named_policy(spec, game)
        name = f"{name} #{place}" if name in loaders else name
        if len(specs) > 1 and isinstance(policy, Trainable) and policy is not spec:
            loaders[name] = partial(_load_again, spec, game)
            del policy
            gc.collect()
        else:
            loaders[name] = partial(load_policy, policy)
    return loaders


def _load_again(spec: Any, game: Game) -> Policy:
    gc.collect()  # a model refers to itself, so the last one may still be there
    return load_policy(spec, game)


def _labelled(table: _Table, name: str, first_episode: int) -> _Table:
    """One policy's table with its name, and with episode numbers of its own.

    All policies play under the same episode numbers, which give them the same random draws.
    """
    if not len(table):
        return table
    return table.with_columns({"episode": table["episode"] + first_episode, "evaluated": [name] * len(table)})


class _Gaps(NamedTuple):
    """One policy's return minus another's, on each task that both completed, and on all at their worst and best."""

    completed: list[float]
    worst: list[float]
    best: list[float]


class _Scoreboard:
    """Statistics of each policy's `results`, whose `group` is the task. Each is played from `seatings` seatings."""

    def __init__(self, results: Mapping[str, Results], seatings: int, repeats: int) -> None:
        self._results, self._seatings, self._repeats = results, seatings, repeats
        self._episodes = seatings * repeats
        self._own = {name: rows.take(rows["policy"] == name) for name, rows in results.items()}
        self._span = Results.joined(list(self._own.values())).span()
        # A policy that leaves all its losses unresolved shows what losing costs only in its opponent's rows.
        self._worst, self._best = Results.joined(list(results.values())).limits()
        # Each policy's mean on each task: of its completed episodes, and of all at their worst and at their best.
        self._means = {
            (name, missing): self._task_means(name, missing)
            for name in results
            for missing in (None, self._worst, self._best)
        }

    def score(self, name: str, pass_at: float) -> Score:
        results, own = self._results[name], self._own[name]
        mean, worst, best = (self._mean(name, missing) for missing in (None, self._worst, self._best))
        tries = [self._returns(name, missing) for missing in (None, -inf, inf)]
        pass_k = {k: _widened(*(self._passes(x, k, pass_at) for x in tries)) for k in range(1, self._repeats + 1)}
        return Score(
            policy=name,
            mean_return=_widened(mean, worst, best),
            pass_k={k: figure for k, figure in pass_k.items() if figure},
            metrics=own.metrics(),
            outcomes=dict.fromkeys(("finished", "forfeit", "truncated", "failed"), 0) | own.outcomes(),
            failures=own.reasons("failed"),
            invalid_rate=own.invalid_rate(),
            usage=own.usage(),
            others_usage=results.take(results["policy"] != name).usage(),
            forfeits=own.reasons("forfeit"),
            cut_replies=own.cut_replies(),
        )

    def differences(self) -> list[Difference]:
        gaps = {pair: self._gaps(*pair) for pair in combinations(self._results, 2)}
        clear = holm([self._p_value(pair.worst, pair.best) for pair in gaps.values()])
        return [self._difference(*pair, gaps[pair], clear=own) for pair, own in zip(gaps, clear, strict=True)]

    def _returns(self, name: str, missing: float | None) -> _Tries:
        """Its returns, with `missing` for each failed episode. With None, a task that lacks a seat is left out."""
        own = self._own[name].sound() if missing is None else self._own[name]
        episodes: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
        columns = (own["group"], own["episode"], own["agent"], own.filled(missing or 0.0))
        for task, episode, agent, total in zip(*(column.tolist() for column in columns), strict=True):
            episodes[task, episode][agent] = total
        tasks: dict[int, dict[tuple[str, ...], list[float]]] = defaultdict(lambda: defaultdict(list))
        for (task, _), returns in episodes.items():
            tasks[task][tuple(returns)].append(fmean(returns.values()))
        return {task: list(seats.values()) for task, seats in tasks.items() if len(seats) == self._seatings}

    def _task_means(self, name: str, missing: float | None) -> dict[int, float]:
        return {task: fmean(map(fmean, seats)) for task, seats in self._returns(name, missing).items()}

    def _mean(self, name: str, missing: float | None) -> Figure | None:
        means = list(self._means[name, missing].values())
        low, high = self._span or (-inf, inf)
        within = all(low <= mean <= high for mean in means)
        return mean_of(means, self._episodes, self._span if within else None) if means else None

    def _passes(self, returns: _Tries, k: int, pass_at: float) -> Figure | None:
        chances = [
            fmean(pass_hat(sum(x >= pass_at - _ROUNDING for x in tries), len(tries), k) for tries in seats)
            for seats in returns.values()
            if min(map(len, seats)) >= k
        ]
        return wilson(chances, self._episodes) if chances else None

    def _gaps(self, first: str, second: str) -> _Gaps:
        def between(own: float | None, other: float | None) -> list[float]:
            ours, theirs = self._means[first, own], self._means[second, other]
            return [ours[task] - theirs[task] for task in ours if task in theirs]

        return _Gaps(between(None, None), between(self._worst, self._best), between(self._best, self._worst))

    def _p_value(self, worst: list[float], best: list[float]) -> float:
        """The p-value with the failed episodes at whichever extreme brings the two policies closer."""
        if len(worst) < 2 or fmean(worst) <= 0 <= fmean(best):
            return 1.0
        return p_value(padded(worst if fmean(worst) > 0 else best, self._episodes, self._span))

    def _difference(self, first: str, second: str, gaps: _Gaps, *, clear: bool) -> Difference:
        gap = _widened(*(paired(own, self._episodes, self._span) if own else None for own in gaps))
        if gap is None:
            return Difference(first, second, None, None, f"{first} and {second} completed no task in common.")
        if not any(gaps.worst + gaps.best):
            return Difference(first, second, gap, None, f"{first} and {second} earned the same on every task.")
        if clear:
            ahead, behind = (first, second) if fmean(gaps.worst) > 0 else (second, first)
            return Difference(first, second, gap, ahead, f"{ahead} is better than {behind}.")
        return Difference(first, second, gap, None, f"These tasks cannot tell {first} from {second}.")


def _widened(*figures: Figure | None) -> Figure | None:
    """The completed episodes' figure, widened to cover those with the failed ones at their worst and their best."""
    completed, worst, best = figures
    return completed.widened(worst, best) if completed and worst and best else completed
