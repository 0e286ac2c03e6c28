"""The `arena` function: open a new tournament or a stored one, play it, and rate the entrants."""

import logging
import shlex
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from math import comb
from pathlib import Path
from typing import Any

from sparring.arena.tournament.entrants import Entrants, game_entry, inputs_of, recall_game
from sparring.arena.tournament.loop import MatchLoop, Progress, games_played, has_rivals
from sparring.core import registry
from sparring.core.errors import Interrupted, SparringError
from sparring.core.specs import split_commas
from sparring.games import Game, load_game
from sparring.games.base import GameInfo, name_of, on_split, players_of
from sparring.play.config import RolloutConfig
from sparring.play.executor import using_workers
from sparring.policies.api.budget import spending_limit
from sparring.rate import Rated, rate
from sparring.rate.api import find_anchor
from sparring.rate.readers.episodes import from_results
from sparring.runs.arena import ArenaFolder, Manifest
from sparring.tables import Results
from sparring.tables.results import cut_notes

_CHANGEABLE = ("timeout", "at_once")  # the rules that a resume may change


def _open_new(
    game: Any, policies: Sequence[Any], budget: int | None, seed: int, split: str | None, *, stored: bool
) -> tuple[Manifest, list[Game], Entrants]:
    """Nothing is written, so bad input costs nothing."""
    if game is None or len(policies) < 2 or budget is None:
        raise SparringError("An arena needs a game, two policies or more, and a --budget of games; or else --resume.")
    specs = [x.strip() for x in split_commas(game)] if isinstance(game, str) else game
    specs = specs if isinstance(specs, list | tuple) else [specs]
    whole = [load_game(spec) for spec in specs]
    if not whole or len({name_of(game) for game in whole}) < len(whole):
        raise SparringError("Name at least one game, and each game once.")
    games = [on_split(game, split) for game in whole]
    least = max(len(players_of(game)) * (1 if has_rivals(game) else 2) for game in games)
    if budget < least:
        raise SparringError(f"Comparing two policies from every seat takes {least} games. Raise the budget.")
    entries = [game_entry(game, spec, stored=stored) for game, spec in zip(whole, specs, strict=True)]
    start = {"schedule": {"kind": "round-robin"}, "referee": {}, "entrants": [], "founders": len(policies)}
    manifest = Manifest.model_validate({"games": entries, "budget": budget, "seed": seed, "split": split, **start})
    entrants = Entrants(manifest.entrants, games)
    for spec in policies:
        entrants.enter(spec, again=True)
    return manifest, games, entrants


def _check_unchanged(manifest: Manifest, given: Mapping[str, Any]) -> None:
    stored = {"seed": manifest.seed, "split": manifest.split, **manifest.referee}
    for key, value in given.items():
        if value not in (None, stored.get(key)) and key not in _CHANGEABLE:
            raise SparringError(f"This arena's {key} is {stored.get(key)!r}, and a resume cannot change it.")


def _reopen(
    manifest: Manifest, past: Results | None, add: Sequence[Any], budget: int | None
) -> tuple[list[Game], Entrants, list[str]]:
    games = [on_split(recall_game(entry), manifest.split) for entry in manifest.games]
    entrants, before, played = Entrants(manifest.entrants, games), len(manifest.entrants), games_played(past)
    notes = [*filter(None, [entrants.enter(spec) for spec in add]), *entrants.recall()]
    if budget is not None and budget < played + (len(manifest.entrants) > before):
        raise SparringError(f"The budget counts all games, and {played:,} have been played. Give a higher one.")
    if budget is None:
        able, sides = len(entrants.policies), 2 if any(map(has_rivals, games)) else 1
        new_pairings = comb(able, sides) - comb(able - (len(manifest.entrants) - before), sides)
        budget = manifest.budget + round(manifest.budget * new_pairings / comb(before, sides))
    manifest.budget = budget
    if len(entrants.policies) < 2 and played < budget - 1:
        raise SparringError(" ".join(["Fewer than two entrants can still play.", *notes]))
    return games, entrants, notes


def _notes_on_scoring(games: Sequence[Game]) -> list[str]:
    return [
        f"{name_of(game)} does not say how it is scored, so each agent's own return counts. If its agents are rivals, "
        'give it scoring = "win-loss" or "margin".'
        for game in games
        if len(players_of(game)) > 1 and GameInfo(game).scoring is None
    ]


@dataclass(frozen=True, kw_only=True)
class Tournament(Rated):
    """The ranking of an arena, with how far it has got.

    Attributes:
        games: How many were played, failed ones too, of the `budget`.
        settled: Whether the schedule stopped it, as it needed no more.
        usage: Tokens by kind and cost, in total.
    """

    games: int
    budget: int
    settled: bool
    usage: dict[str, float]
    path: Path | None
    results: Results = field(repr=False)

    def _facts(self) -> Mapping[str, Any]:
        return {**super()._facts(), "games": self.games, "budget": self.budget}


def arena(
    game: Any = None,
    *policies: Any,
    budget: int | None = None,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    add: Sequence[Any] = (),
    schedule: Any = None,
    split: str | None = None,
    seed: int | None = None,
    method: str | None = None,
    settings: Mapping[str, Any] | None = None,
    anchor: str | None = None,
    invalid: str | None = None,
    retries: int | None = None,
    max_turns: int | None = None,
    timeout: float | None = None,
    at_once: int | None = None,
    max_cost: float | None = None,
    workers: int = 0,
    cluster: str | None = None,
    force: bool = False,
    progress: Callable[[int, int], None] = lambda episodes, total: None,
) -> Tournament:
    """Choose matches, play them with the seats swapped, and rate the policies.

    `method`, `settings` and `anchor` are those of `rate`, and the arguments after them are those of `play`.

    Args:
        game: A name, a game, a list of them, or names with commas between.
        policies: Two or more.
        budget: How many games in all, the earlier ones of a resumed arena among them.
        out: A folder in which it is saved as it goes.
        resume: The folder of an arena to go on with.
        add: Policies that join a resumed arena. Without a new `budget`, it grows enough for them to catch up.
        schedule: A name from `sparring.list("schedules")`, such as `active(top=3)`. By default `round-robin`.
        split: Which of the games' sets of tasks. By default `test`, where there is one.
        max_cost: The most that API policies may spend over the whole arena, resumes included.
        progress: Told how many more games have finished, and the budget.
    """
    rules = {"invalid": invalid, "retries": retries, "max_turns": max_turns, "timeout": timeout, "at_once": at_once}
    rules = {key: value for key, value in rules.items() if value is not None}
    registry.build("rating", registry.changed("rating", method or "bradley-terry", settings))  # before any game
    if budget is not None and budget < 1:
        raise SparringError(f"budget must be 1 or more, not {budget}.")
    if max_cost is not None and not max_cost >= 0:
        raise SparringError(f"max_cost must be 0 or more, not {max_cost}.")
    path = resume or out
    folder = ArenaFolder(path) if path else None
    with using_workers(workers, cluster), ExitStack() as stack:
        if resume and folder:
            if game is not None or policies or out:
                raise SparringError("A resume has its games, policies and folder. To enter a policy, use --add.")
            folder.manifest()  # before the lock, which would make the folder
            stack.enter_context(folder.locked())
            manifest, past = folder.manifest(), folder.results()
            _check_unchanged(manifest, {"seed": seed, "split": split, **rules})
            manifest.move_to(folder.path)
            games, entrants, notes = _reopen(manifest, past, [add] if isinstance(add, str) else add, budget)
        else:
            if folder:
                stack.enter_context(folder.claimed(force=force))
            founders = [*policies, *add]
            manifest, games, entrants = _open_new(game, founders, budget, seed or 0, split, stored=bool(folder))
            past, notes = None, _notes_on_scoring(games)
        scheduler = registry.build("schedule", schedule or manifest.schedule)
        manifest.schedule = registry.describe("schedule", scheduler, schedule or manifest.schedule)
        manifest.referee = RolloutConfig.of(**manifest.referee | rules).model_dump()
        manifest.max_cost = manifest.max_cost if max_cost is None else max_cost
        if anchor is not None:
            find_anchor(anchor, entrants.names)
        loop = MatchLoop(manifest, games, entrants, scheduler, past)
        for note in notes:
            logging.getLogger("sparring").warning("%s", note)
        progress(games_played(past), manifest.budget)
        if folder and not resume:
            _begin(loop, manifest, folder, progress)
        with spending_limit(manifest.max_cost, folder.ledger if folder else None):
            return _finish(loop, manifest, folder, notes, progress, method=method, settings=settings, anchor=anchor)


def _begin(loop: MatchLoop, manifest: Manifest, folder: ArenaFolder, progress: Progress) -> None:
    """A tournament that is in the folder is replaced only once the new one's first batch is saved."""
    folder.refuse_to_replace(inputs_of([*manifest.games, *manifest.entrants]))
    manifest.location = str(folder.path)
    with folder.staged() as stage:
        stage.write_manifest(manifest)
        if folder.started():
            with _if_stopped(f" The tournament in {folder.path} is as it was."):
                with spending_limit(manifest.max_cost, folder.ledger_of_new_work()):
                    loop.run(stage, progress, one_batch=True)
                from_results(_results_of(loop))  # raises if no game can be rated
        folder.commit(stage)


@contextmanager
def _if_stopped(stands: str) -> Iterator[None]:
    """Whatever stops the games says what is left of them."""
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"Stopped.{stands}", signal.SIGINT) from None
    except SparringError as error:
        raise SparringError(f"{error}{stands}") from error


def _results_of(loop: MatchLoop) -> Results:
    if loop.results is None:
        raise SparringError("The budget is too small for one match.")
    return loop.results


def _notes_on_forfeits(results: Results) -> list[str]:
    commonest = list(results.reasons("forfeit").items())[:3]
    return [*(f"{count:,} forfeit: {cause}" for cause, count in commonest), *cut_notes(results.cut_replies())]


def _finish(
    loop: MatchLoop, manifest: Manifest, folder: ArenaFolder | None, notes: list[str], progress: Progress, **rating: Any
) -> Tournament:
    stands = (
        f" What was saved stands; go on with: sparring arena --resume {shlex.quote(str(folder.path))}" if folder else ""
    )
    with _if_stopped(stands):
        if folder:
            folder.write_manifest(manifest)
        try:
            loop.run(folder, progress)
        finally:
            if folder:
                folder.write_manifest(manifest)  # without the files that the players turned out to write
        results = _results_of(loop)
        rated = rate(results, **rating)
    unrated = [f"{x.name} has no game to be rated by." for x in manifest.entrants if x.name not in rated.ratings]
    notes = [*notes, *loop.notes, *_notes_on_forfeits(results), *unrated, *rated.notes]
    return Tournament(
        **vars(replace(rated, notes=notes)),
        games=games_played(results),
        budget=manifest.budget,
        settled=loop.settled,
        usage=results.usage(),
        path=folder.path if folder else None,
        results=results,
    )
