"""The `crossplay` command: every policy paired with every policy, itself included, on the same tasks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from sparring.arena.lineup import greedy_or_noted, loaders_of, pose
from sparring.arena.pairings import Pairings, Returns
from sparring.core.errors import Quit, SparringError, listed, unknown
from sparring.games import Game, load_game
from sparring.games.base import name_of, players_of, sides_of
from sparring.play.command import PlayOptions, budget_and_workers, rollout_config_of, takes_play_options
from sparring.play.runner import run
from sparring.play.tabulation import Played
from sparring.policies import Policy
from sparring.policies.loading import NamedPolicy, checkpoint_of, expand, load_npcs
from sparring.results import Chart, HeatMap, Result, Rows, columns_of
from sparring.tables import Results, Steps
from sparring.tables.io import output_table
from sparring.tables.results import cut_notes

_Pairing = tuple[str, str]  # the policies of a row and a column


@dataclass(frozen=True, kw_only=True)
class CrossPlay(Returns, Result):
    """What `crossplay` found: the `Returns` of the agents that the row plays.

    Attributes:
        column_agents: The players that the column plays.
        column_returns: Theirs, in the same rows and columns. None where they follow from the row's, as in a team or a
            zero-sum game.
        outcomes, failures: How many episodes ended in each way, and how many failed for each cause.
        unplayed: By row and column, why a pairing could not be played to the end.
        usage: Tokens and cost, in total.
        steps, results: Of all pairings, which `row` and `column` name. `group` numbers the tasks. A saved result has
            neither.
    """

    game: str
    split: str | None
    tasks: int
    repeats: int
    greedy: bool
    column_agents: list[str]
    column_returns: Returns | None
    outcomes: dict[str, int]
    failures: dict[str, int]
    invalid_rate: float
    unplayed: dict[str, dict[str, str]]
    usage: dict[str, float]
    notes: list[str]
    steps: Any = field(default=None, repr=False)
    results: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for matrix in (self.matrix, (self.column_returns or self).matrix):
            if len(matrix) < 2 or {tuple(matrix), *map(tuple, matrix.values())} != {tuple(self.matrix)}:
                raise ValueError("a matrix needs the same policies in its rows and its columns")

    def _facts(self) -> Mapping[str, Any]:
        figures = {name: getattr(self, name) for name in ("self_play", "cross_play", "gap")}
        return {"game": self.game, "policies": len(self.matrix), **figures}

    def _rows(self) -> Rows:
        other = self.column_returns
        return [
            {"row": row, "column": column, **columns_of(self.matrix[row][column], "return")}
            | (columns_of(other.matrix[row][column], "column_return") if other else {})
            for row, column in product(self.matrix, repeat=2)
        ]

    def _charts(self) -> Mapping[str, Chart]:
        return {
            name: HeatMap(
                title=f"Cross-play in {self.game}",
                x_label=f"plays {listed(self.column_agents, 3)}",
                y_label=f"plays {listed(self.agents, 3)}",
                legend=f"mean return of {listed(own.agents, 3)}",
                cells={
                    row: {column: x.mean if x else None for column, x in cells.items()}
                    for row, cells in own.matrix.items()
                },
            )
            for name, own in {"returns": self, "column_returns": self.column_returns}.items()
            if own
        }


@takes_play_options
def crossplay(
    game: Any,
    *policies: Any,
    row: Sequence[str] = (),
    split: str | None = None,
    repeats: int = 1,
    tasks: int | None = None,
    greedy: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    force: bool = False,
    progress: Callable[[int, int], None] = lambda episodes, total: None,
    **options: Unpack[PlayOptions],
) -> CrossPlay:
    """Pair every policy with every policy, and set self-play against cross-play. Other arguments are those of `play`.

    Args:
        game: One with two players or more. Its non-player agents keep their own policies.
        policies: Two or more: names such as `RUN@best`, policies, or functions of a view. A run with several roles
            gives each agent the role that was trained for it.
        row: The agents that a row's policy plays, while the column's plays all other players. By default the first
            player, or in a game between teams, the first team.
        split: Which of the game's sets of tasks, as in `eval`.
        repeats: How often each pairing plays each task.
        tasks: How many. By default all of a fixed list, or else 100 seeds.
        greedy: The policies play their likeliest action, as in `eval`.
        seed: Every pairing gets the same tasks and the same random draws, whichever policies are listed.
        progress: Told how many more episodes have finished, and how many there are in all.
    """
    rollout_config = rollout_config_of(options)
    if len(policies) < 2 or repeats < 1:
        raise SparringError("Give at least two policies, and `repeats` of 1 or more.")
    with output_table(out, force=force) as target:
        game, split, tasks, specs, notes = pose(load_game(game), policies, split, tasks, repeats, seed)
        own, others = _row_and_column(game, [row] if isinstance(row, str) else row)
        npcs, loaders = load_npcs(game), loaders_of(policies, game)
        total = len(specs) * len(loaders) ** 2

        def play(first: NamedPolicy, second: NamedPolicy) -> Played:
            if greedy:
                first, second = ((name, greedy_or_noted(name, policy, notes)) for name, policy in (first, second))
            seating = dict.fromkeys(own, first) | dict.fromkeys(others, second) | npcs
            seated = [spec._replace(policies=seating) for spec in specs]
            return run(seated, rollout_config, lambda done: progress(done, total))

        with budget_and_workers(options):
            played, unplayed = _play_each(loaders, play)
    for place, pairing in enumerate(played):
        played[pairing] = _labelled(played[pairing], pairing, place * len(specs))
    steps, results = (
        Steps.joined([x.steps for x in played.values()]),
        Results.joined([x.results for x in played.values()]),
    )
    if target:
        steps.write(target, force=force)
    pairings = Pairings({pairing: x.results for pairing, x in played.items()}, list(loaders), tasks, repeats)
    alike, opposed = _relation(results, own, others)
    notes += [*_notes_on_roles(dict(zip(loaders, policies, strict=True))), *cut_notes(results.cut_replies())]
    if opposed and not alike:
        notes.append(
            "The two sides' returns have a constant sum. The gap is then no measure of strength: above 0, the row's "
            "side does better against the opponent of its own policy than against others."
        )
    return CrossPlay(
        **vars(pairings.returns(own)),
        game=name_of(game),
        split=split,
        tasks=tasks,
        repeats=repeats,
        greedy=greedy,
        column_agents=others,
        column_returns=None if alike or opposed else pairings.returns(others),
        outcomes=results.outcomes(),
        failures=results.reasons("failed"),
        invalid_rate=results.take(np.isin(results["agent"], own + others)).invalid_rate(),
        unplayed={first: {b: why for (a, b), why in unplayed.items() if a == first} for first, _ in unplayed},
        usage=results.usage(),
        notes=list(dict.fromkeys(notes)),
        steps=steps,
        results=results,
    )


def _row_and_column(game: Game, row: Sequence[str]) -> tuple[list[str], list[str]]:
    """The players that each of the two plays."""
    players, sides = players_of(game), sides_of(game)
    if len(players) < 2:
        raise SparringError(f"{name_of(game)} has one player, so nobody can be paired. Compare policies with `eval`.")
    for agent in row:
        if agent not in players:
            raise unknown(f"player of {name_of(game)},", agent, players)
    row = row or (sides[0] if len(sides) > 1 else players[:1])
    if set(row) == set(players):
        raise SparringError("`row` names every player, which leaves none for the column. Leave one out.")
    return [agent for agent in players if agent in row], [agent for agent in players if agent not in row]


def _play_each(
    loaders: Mapping[str, Callable[[], Policy]], play: Callable[[NamedPolicy, NamedPolicy], Played]
) -> tuple[dict[_Pairing, Played], dict[_Pairing, str]]:
    """What each pairing played, and for any that could not be played to the end, the cause.

    Only two policies are in memory at a time. All pairings of the first policies come before any of a later one.
    """
    played: dict[_Pairing, Played] = {}
    errors: dict[_Pairing, str] = {}
    loaded: dict[str, Policy] = {}
    names, stopped = list(loaders), ""
    for pairing in sorted(product(names, names), key=lambda x: sorted(map(names.index, x), reverse=True)):
        if stopped:
            errors[pairing] = stopped
            continue
        try:
            loaded = {name: policy for name, policy in loaded.items() if name in pairing}
            loaded |= {name: loaders[name]() for name in dict.fromkeys(pairing) if name not in loaded}
            played[pairing] = play(*((name, loaded[name]) for name in pairing))
        except SparringError as error:  # what the others have played, and perhaps paid for, is kept
            errors[pairing] = str(error)
            stopped = str(error) if isinstance(error, Quit) else ""
            if not played and (stopped or len(errors) == len(names) ** 2):
                raise
    return {x: played[x] for x in product(names, names) if x in played}, errors


def _labelled(played: Played, pairing: _Pairing, first_episode: int) -> Played:
    """With episode numbers of its own. All pairings play under the same ones, which give the same random draws."""

    def labelled(table: Any) -> Any:
        if not len(table):
            return table
        names = {side: [name] * len(table) for side, name in zip(("row", "column"), pairing, strict=True)}
        return table.with_columns({"episode": table["episode"] + first_episode, **names})

    return Played(labelled(played.steps), labelled(played.results))


def _relation(results: Results, own: Sequence[str], others: Sequence[str]) -> tuple[bool, bool]:
    """Whether the two sides earned the same in every episode, and whether their returns always had the same sum."""
    sound = results.sound()
    row, column = (
        np.bincount(sound.ids("episode"), sound["return"] * np.isin(sound["agent"], x)) for x in (own, others)
    )
    return bool(np.allclose(row / len(own), column / len(others))), bool(np.allclose(row + column, (row + column)[0]))


def _notes_on_roles(policies: Mapping[str, Any]) -> Iterator[str]:
    for name, spec in policies.items():
        checkpoint = checkpoint_of(spec)
        if checkpoint and checkpoint.config.get("roles") and expand(spec)["kind"] != "roles":
            yield f"{name} is a single role of its run. Here it also plays agents that it may never have played."
