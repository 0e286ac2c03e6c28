"""Setting up a new arena, or one that goes on. Nothing here writes, so bad input costs nothing."""

from collections.abc import Mapping, Sequence
from math import comb
from typing import Any

from sparring.arena.tournament.entrants import Entrants, game_entry, recall_game
from sparring.arena.tournament.fixtures import games_played, has_rivals
from sparring.errors import SparringError
from sparring.games import Game, load_game
from sparring.games.interface import name_of, on_split, players_of
from sparring.runs.arena import Manifest
from sparring.specs import split_commas
from sparring.tables import Results

_PATIENCE = ("timeout", "at_once")  # the rules that a resume may change


def open_new(
    game: Any, policies: Sequence[Any], budget: int | None, seed: int, split: str | None, *, stored: bool
) -> tuple[Manifest, list[Game], Entrants]:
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


def check_unchanged(manifest: Manifest, given: Mapping[str, Any]) -> None:
    stored = {"seed": manifest.seed, "split": manifest.split, **manifest.referee}
    for key, value in given.items():
        if value not in (None, stored.get(key)) and key not in _PATIENCE:
            raise SparringError(f"This arena's {key} is {stored.get(key)!r}, and a resume cannot change it.")


def reopen(
    manifest: Manifest, past: Results | None, add: Sequence[Any], budget: int | None
) -> tuple[list[Game], Entrants, list[str]]:
    games = [on_split(recall_game(entry), manifest.split) for entry in manifest.games]
    entrants, before, played = Entrants(manifest.entrants, games), len(manifest.entrants), games_played(past)
    notes = [*filter(None, [entrants.enter(spec) for spec in add]), *entrants.recall()]
    if budget is not None and budget < played + (len(manifest.entrants) > before):
        raise SparringError(f"The budget counts all games, and {played:,} have been played. Give a higher one.")
    if budget is None:
        able, seats = len(entrants.policies), 2 if any(map(has_rivals, games)) else 1
        new = comb(able, seats) - comb(able - (len(manifest.entrants) - before), seats)
        budget = manifest.budget + round(manifest.budget * new / comb(before, seats))
    manifest.budget = budget
    if len(entrants.policies) < 2 and played < budget - 1:
        raise SparringError(" ".join(["Fewer than two entrants can still play.", *notes]))
    return games, entrants, notes


def on_scoring(games: Sequence[Game]) -> list[str]:
    return [
        f"{name_of(game)} does not say how it is scored, so each seat's own return counts. If its seats are rivals, "
        'give it scoring = "win-loss" or "margin".'
        for game in games
        if len(players_of(game)) > 1 and not hasattr(game, "scoring")
    ]
