"""The `eval` command: several policies on the same held-out tasks, with confidence intervals and paired tests."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import Any, TypeVar, Unpack

from sparring.arena.costs import Costs, costs_of
from sparring.arena.lineup import greedy_or_noted, loaders_of, pose
from sparring.arena.scoreboard import Difference, Score, Scoreboard
from sparring.arena.slices import Slice, fields_of_tasks, posed_fields, slices_of, spelt
from sparring.arena.stored import EvaluatedWith, with_results
from sparring.core.errors import SparringError
from sparring.games import Game, load_game
from sparring.games.base import name_of, players_of, scoring_of
from sparring.play.command import PlayOptions, budget_and_workers, rollout_config_of, takes_play_options
from sparring.play.config import each_seating
from sparring.play.runner import run_from_each_seat
from sparring.play.tabulation import Played
from sparring.policies import Policy
from sparring.policies.loading import load_named_policy, load_npcs
from sparring.results import Chart, Intervals, Result, Rows, Scatter, columns_of
from sparring.stats import Figure
from sparring.tables import Results, Steps
from sparring.tables.io import output_table
from sparring.tables.results import cut_notes

_Table = TypeVar("_Table", Steps, Results)


@dataclass(frozen=True)
class Evaluated(Result):
    """What `eval` found.

    Attributes:
        split: The set of tasks, if the game has such sets.
        slices: For each field in `by`, each policy on the tasks with each value of it. The weakest come first.
        costs: The cost of a pass, and the frontier of cost against score. None if nothing was spent.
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
    slices: list[Slice] = field(default_factory=list)
    greedy: bool = False
    costs: Costs | None = None

    def _rows(self) -> Rows:
        """Each policy on all tasks, and then each slice."""
        whole = {"field": None, "value": None} if self.slices else {}
        rows: list[dict[str, Any]] = []
        costs = {own.policy: own for own in self.costs.policies} if self.costs else {}
        for score in self.policies:
            row = {"policy": score.policy, **whole, **_mean_columns(score.mean_return)}
            for k in sorted({1, self.repeats}):
                row |= columns_of(score.pass_k.get(k), f"pass^{k}")
            if spent := costs.get(score.policy):
                row |= columns_of(spent.cost, "cost") | columns_of(spent.cost_of_pass, "cost_of_pass")
                row |= {"cost_unit": self.costs and self.costs.unit, "on_frontier": spent.on_frontier}
            row |= {"invalid_rate": score.invalid_rate, **score.outcomes}
            rows.append(row | {f"game/{name}": mean for name, mean in score.metrics.items()})
        for own in self.slices:
            row = {"policy": own.policy, "field": own.field, "value": own.value, **_mean_columns(own.mean_return)}
            rows.append(row | {"stands_out": own.stands_out})
        return rows

    def _charts(self) -> Mapping[str, Chart]:
        label, means = (
            "mean return, with 95% interval",
            {x.policy: x.mean_return for x in self.policies if x.mean_return},
        )
        overall = Intervals(title=self.game, x_label=label, y_label="policy", series={"all tasks": means})
        charts: dict[str, Chart] = {"policies": overall}
        for name in dict.fromkeys(own.field for own in self.slices):
            series: dict[str, dict[str, Figure]] = defaultdict(dict)
            for own in self.slices:
                if own.field == name and own.mean_return:
                    series[own.policy][own.value] = own.mean_return
            chart = Intervals(title=f"{self.game}, by {name}", x_label=label, y_label=name, series=dict(series))
            charts[f"by {name}"] = chart
        if self.costs:
            charts["cost"] = Scatter(
                title=f"{self.game}, cost against score",
                x_label=f"cost of an episode, in {self.costs.unit}",
                y_label="mean return",
                points={own.policy: (own.cost, own.mean_return) for own in self.costs.policies},
                joined=[own.policy for own in self.costs.policies if own.on_frontier],
            )
        return charts

    def _facts(self) -> Mapping[str, Any]:
        facts = {"game": self.game, "tasks": self.tasks, "returns": {x.policy: x.mean_return for x in self.policies}}
        return facts | ({"weakest": self.slices[0].name} if self.slices and self.slices[0].stands_out else {})

    def _notes(self) -> Sequence[str]:
        unscored = [f"{name} was not scored. {cause}" for name, cause in self.unscored.items()]
        return [*unscored, *(pair.verdict for pair in self.differences), *self.notes]


def _mean_columns(mean: Figure | None) -> dict[str, Any]:
    return {"tasks": mean.samples if mean else 0, **columns_of(mean, "return")}


@takes_play_options
def evaluate(
    game: Any,
    *policies: Any,
    split: str | None = None,
    repeats: int = 1,
    tasks: int | None = None,
    opponent: Any = None,
    pass_at: float = 1.0,
    by: str | Sequence[str] = (),
    greedy: bool = False,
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
        by: Fields of the tasks, such as `category`. Each policy is also scored on the tasks with each of their values.
        greedy: The policies play their likeliest action, and a language model writes at temperature 0.
        seed: The same seed gives the same tasks and the same random draws, whichever policies are listed.
        progress: Told how many more episodes have finished, and how many there are in all.
    """
    rollout_config = rollout_config_of(options)
    if not policies or repeats < 1 or not isfinite(pass_at):
        raise SparringError("Give at least one policy, `repeats` of 1 or more, and a finite `pass_at`.")
    with output_table(out, force=force) as target:
        game, split, tasks, specs, notes = pose(load_game(game), policies, split, tasks, repeats, seed)
        sides, others = _sides_and_others(game, opponent)
        by = spelt([by] if isinstance(by, str) else by, posed_fields(game, [x.group_seed for x in specs[::repeats]]))
        loaders, each = loaders_of(policies, game), len(specs) * len(sides)

        def play(name: str, policy: Policy) -> Played:
            seated = greedy_or_noted(name, policy, notes) if greedy else policy
            seatings = each_seating(dict.fromkeys(game.agents, (name, seated)), others, sides)
            return run_from_each_seat(specs, seatings, rollout_config, lambda done: progress(done, each * len(loaders)))

        with budget_and_workers(options):
            played, unscored = _play_each(loaders, play)
    results, step_tables = {}, []
    for index, (name, own) in enumerate(played.items()):
        results[name] = _labelled(own.results, name, index * each)
        step_tables.append(_labelled(own.steps, name, index * each))
    joined = Results.joined(list(results.values()))
    notes += cut_notes(joined.cut_replies())
    settings = EvaluatedWith(seatings=len(sides), repeats=repeats, pass_at=pass_at, greedy=greedy, by=by)
    steps = with_results(Steps.joined(step_tables), joined, settings, notes)
    if target:
        steps.write(target, force=force)
    scoreboard = Scoreboard(results, len(sides), repeats)
    return Evaluated(
        game=name_of(game),
        split=split,
        tasks=tasks,
        repeats=repeats,
        pass_at=pass_at,
        policies=[scoreboard.score(name, pass_at) for name in results],
        differences=scoreboard.differences(),
        unscored=unscored,
        notes=notes,
        steps=steps,
        results=joined,
        slices=slices_of(scoreboard, fields_of_tasks(joined), by) if by else [],
        greedy=greedy,
        costs=costs_of(scoreboard, pass_at),
    )


def _play_each(
    loaders: dict[str, Callable[[], Policy]], play: Callable[[str, Policy], Played]
) -> tuple[dict[str, Played], dict[str, str]]:
    """What each policy played, and for any that could not be played to the end, the cause."""
    played: dict[str, Played] = {}
    unscored: dict[str, str] = {}
    for place, (name, load) in enumerate(loaders.items()):
        try:
            played[name] = play(name, load())
        except SparringError as error:  # what the others have played, and perhaps paid for, is kept
            if not played and place == len(loaders) - 1:
                raise
            unscored[name] = str(error)
    return played, unscored


def _sides_and_others(game: Game, opponent: Any) -> tuple[list[list[str]], dict[str, Any]]:
    """The agents that the policy plays at a time, and the policies of all the others."""
    players = players_of(game)
    if len(players) == 1 and opponent is not None:
        raise SparringError(f"{name_of(game)} has one player, so leave out `opponent`.")
    if len(players) == 1 or (opponent is None and scoring_of(game) == "team"):
        return [players], load_npcs(game)
    name, policy = load_named_policy("random" if opponent is None else opponent, game)
    return [[agent] for agent in players], dict.fromkeys(players, (f"{name} as opponent", policy)) | load_npcs(game)


def _labelled(table: _Table, name: str, first_episode: int) -> _Table:
    """One policy's table with its name, and with episode numbers of its own.

    All policies play under the same episode numbers, which give them the same random draws.
    """
    if not len(table):
        return table
    return table.with_columns({"episode": table["episode"] + first_episode, "evaluated": [name] * len(table)})
