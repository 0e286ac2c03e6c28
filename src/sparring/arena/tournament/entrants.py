"""Who is in an arena. A name stays with one policy for good: any change makes another entrant."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from sparring.arena.tournament import fingerprints, paths
from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.games import Game, load_game
from sparring.games.base import name_of
from sparring.policies import Policy, load_policy
from sparring.policies.loading import describe_policy, load_named_policy
from sparring.runs.arena import Entry
from sparring.runs.contents import Damaged


class Entrants:
    """The entries of a manifest, to which it adds.

    Attributes:
        policies: For each entrant that can play, its policy in each game.
    """

    def __init__(self, entries: list[Entry], games: Sequence[Game]) -> None:
        self.entries, self._games = entries, games
        self.policies: dict[int, list[Policy]] = {}

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    def enter(self, spec: Any, *, again: bool = False) -> str | None:
        """One that is already there takes its old place, unless it is to be entered `again`. Returns a note."""
        name, policy = load_named_policy(spec, self._games[0])
        policies = [policy, *(load_policy(spec, game) for game in self._games[1:])]
        if isinstance(spec, str | Path | Mapping):
            described = describe_policy(policy, spec)
            table = fingerprints.pinned(described, [*_incidental(type(policy)), *getattr(type(policy), "literal", ())])
            fingerprint, files = _fingerprint(table), paths.further_files(table)
        else:
            table, fingerprint, files = None, fingerprints.of_object(spec), paths.further_files(None, spec)
        for place, entry in enumerate(() if again else self.entries):
            if entry.fingerprint == fingerprint and {*entry.files.values()} <= {*files.values()}:
                entry.table, entry.files, self.policies[place] = table or entry.table, files, policies
                return f"{name} was already in this arena" + (f", as {entry.name}." if entry.name != name else ".")
        free = next(x for x in (name if n == 1 else f"{name} #{n}" for n in count(1)) if x not in self.names)
        self.policies[len(self.entries)] = policies
        self.entries.append(Entry(name=free, table=table, fingerprint=fingerprint, files=files))
        return None if again or free == name else f"This {name} differs from the earlier one, and is entered as {free}."

    def recall(self) -> Iterator[str]:
        """Load the stored entrants, and yield a note for each that can no longer play."""
        for place, entry in enumerate(self.entries):
            if place in self.policies:
                continue
            if entry.table is None:
                yield f"{entry.name} was a Python object, which plays on only if it is in `add`. Its games stand."
            elif not _is_unchanged(entry, entry.table):
                yield (
                    f"{entry.name} has changed or is gone. Its games stand, and it plays no more. "
                    "--add enters a changed policy as a new agent, and finds one that was moved."
                )
            else:
                self.policies[place] = [load_policy(entry.table, game) for game in self._games]


def game_entry(game: Game, spec: Any, *, stored: bool) -> Entry:
    table = fingerprints.pinned(registry.describe("game", game, spec)) if stored else {}
    return Entry(
        name=name_of(game), table=table, fingerprint=fingerprints.of_table(table), files=paths.further_files(table)
    )


def recall_game(entry: Entry) -> Game:
    if fingerprints.of_table(entry.table or {}) != entry.fingerprint or paths.changed_files(entry):
        raise SparringError(
            f"The files of the game {entry.name} have changed or are gone, so new results would not match the old. "
            "Restore them, or start a new arena."
        )
    return load_game(entry.table)


def _is_unchanged(entry: Entry, table: Mapping[str, Any]) -> bool:
    """A run of release 0.1.0 may have taken its copies only after it was entered."""
    try:
        same = any(_fingerprint(table, copies=copies) == entry.fingerprint for copies in (True, False))
        return same and not paths.changed_files(entry)
    except Damaged:  # it has lost the model that it stands on
        return False


def _fingerprint(table: Mapping[str, Any], *, copies: bool = True) -> str:
    built_in = registry.names("policy").get(table["kind"])
    return fingerprints.of_table(table, _incidental(built_in and registry.load_object(built_in)), copies=copies)


def _incidental(cls: Any) -> Sequence[str]:
    """The settings that do not change how a policy plays, such as the folder of its cache."""
    return getattr(cls, "incidental", ())
