"""An arena's entrants and games, and the files that they stand on. A changed policy is another entrant."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from sparring.arena.tournament import fingerprints
from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.specs import texts_in
from sparring.games import Game, load_game
from sparring.games.base import name_of
from sparring.policies import Policy, load_policy
from sparring.policies.loading import describe_policy, load_named_policy
from sparring.runs.arena import Entry
from sparring.runs.contents import source_hash
from sparring.runs.inputs import source_files
from sparring.runs.workspace import Damaged

_VOUCHED_FOR = "unchanged"  # a user writes it in place of an object's fingerprint that cannot be checked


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
        """Add a policy, and return a note. One that is there takes its old place, unless it is entered `again`."""
        name, policy = load_named_policy(spec, self._games[0])
        policies = [policy, *(load_policy(spec, game) for game in self._games[1:])]
        new = _policy_entry(name, policy, spec)
        for place, old in enumerate(() if again else self.entries):
            if _is_same(old, new):
                self.entries[place], self.policies[place] = new.model_copy(update={"name": old.name}), policies
                return f"{name} was already in this arena" + (f", as {old.name}." if old.name != name else ".")
        namesake = next((entry for entry in self.entries if entry.name == name), None)
        new.name = next(x for x in chain([name], (f"{name} #{n}" for n in count(2))) if x not in self.names)
        self.policies[len(self.entries)] = policies
        self.entries.append(new)
        if again or not namesake:
            return None
        if _is_checkable(namesake) and _is_checkable(new):
            return f"This {name} differs from the earlier one, and is entered as {new.name}."
        return (
            f"This {name} is entered as {new.name}. It cannot be compared with the earlier one, as that is from an "
            "earlier release, or one of them has no source file or does not pickle."
        )

    def recall(self) -> Iterator[str]:
        """Load the stored entrants, and yield a note for each that cannot play any more."""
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


class OutputFiles:
    """A file that changes during play is one that the code writes, such as its log, and no part of an entry."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._stamps = {name: _stamp(name) for entry in entries for name in entry.files}

    def forget(self) -> None:
        """Drop them from their entries. Only a file that was touched is read."""
        for entry in self._entries:
            touched = [name for name in entry.files if _stamp(name) != self._stamps[name]]
            for name in touched:
                if _has_changed(name, entry.files[name]):
                    del entry.files[name]


def game_entry(game: Game, spec: Any, *, stored: bool) -> Entry:
    table = fingerprints.with_absolute_paths(registry.describe("game", game, spec)) if stored else {}
    files = fingerprints.further_files(table)
    return Entry(name=name_of(game), table=table, fingerprint=fingerprints.of_table(table), files=files)


def recall_game(entry: Entry) -> Game:
    if fingerprints.of_table(entry.table or {}) != entry.fingerprint or _files_changed(entry):
        raise SparringError(
            f"The files of the game {entry.name} have changed or are gone, so new results would not match the old. "
            "Restore them, or start a new arena."
        )
    return load_game(entry.table)


def inputs_of(entries: Iterable[Entry]) -> Iterator[Path]:
    """The user's files that these need."""
    for entry in entries:
        yield from source_files(entry.table).values()
        yield from (Path(text) for text in [*entry.files, *texts_in(entry.table)] if Path(text).is_absolute())


def _policy_entry(name: str, policy: Policy, spec: Any) -> Entry:
    if isinstance(spec, str | Path | Mapping):
        table = fingerprints.with_absolute_paths(describe_policy(policy, spec), type(policy))
        return Entry(name=name, table=table, fingerprint=_fingerprint(table), files=fingerprints.further_files(table))
    fingerprint, files = fingerprints.of_object(spec)
    return Entry(name=name, table=None, fingerprint=fingerprint, files=files)


def _is_same(old: Entry, new: Entry) -> bool:
    if old.fingerprint == _VOUCHED_FOR:
        return old.name == new.name
    return _is_checkable(new) and old.fingerprint == new.fingerprint and {*old.files.values()} <= {*new.files.values()}


def _is_checkable(entry: Entry) -> bool:
    return entry.table is not None or entry.fingerprint.startswith(fingerprints.OBJECT)


def _is_unchanged(entry: Entry, table: Mapping[str, Any]) -> bool:
    """A run of release 0.1.0 may have taken its copies only after it was entered."""
    try:
        same = any(_fingerprint(table, copies=copies) == entry.fingerprint for copies in (True, False))
        return same and not _files_changed(entry)
    except Damaged:  # it has lost the model that it stands on
        return False


def _fingerprint(table: Mapping[str, Any], *, copies: bool = True) -> str:
    built_in = registry.names("policy").get(table["kind"])
    incidental = fingerprints.incidental_settings(registry.load_object(built_in)) if built_in else ()
    return fingerprints.of_table(table, incidental, copies=copies)


def _files_changed(entry: Entry) -> bool:
    return any(_has_changed(name, sha256) for name, sha256 in entry.files.items())


def _has_changed(name: str, sha256: str) -> bool:
    return not Path(name).is_file() or source_hash(Path(name)) != sha256


def _stamp(name: str) -> tuple[int, int] | None:
    file = Path(name)
    return (file.stat().st_size, file.stat().st_mtime_ns) if file.is_file() else None
