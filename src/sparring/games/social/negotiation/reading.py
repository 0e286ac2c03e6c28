"""A user's score table: JSON with a list of `parties`, or a sheet with a row for each party."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np

from sparring.core.errors import SparringError, unknown
from sparring.core.io import read_json
from sparring.games.social.negotiation.table import Agenda, Deal, ScoreTable
from sparring.tables import cells, io, records
from sparring.tables.schema import Raw, plain
from sparring.tables.summaries import is_summary_name

_SPELLINGS = {"party": ("party", "name"), "role": ("role",), "threshold": ("threshold",)}
_HEADER = re.compile(r"([^\W\d_]+)\s*(\d+)\b")
_ROLES = ("p1", "p2", "player")


def read_table(path: Path) -> ScoreTable:
    if path.suffix.lower() != ".json":
        raw = io.read_raw(path, [name for names in _SPELLINGS.values() for name in names])
        with io.naming(path):
            return _table(raw, None)
    content = read_json(path)
    with io.naming(path):
        keyed = {plain(key): x for key, x in content.items()} if isinstance(content, dict) else {"parties": content}
        parties = keyed.get("parties")
        if not isinstance(parties, list):
            raise SparringError("It needs a list of `parties`, each with a name, role, threshold and scores.")
        return _table(Raw(records.from_records(map(_row, parties))), keyed.get("initial_deal"))


def _row(party: Any) -> Any:
    """With a cell for each option, as a sheet has it."""
    if not isinstance(party, dict):
        return party
    row = {}
    for key, value in party.items():
        if plain(key) != "scores":
            row[key] = value
        elif isinstance(value, dict):
            for issue, scores in value.items():
                if not (issue.isalpha() and isinstance(scores, list)):
                    raise SparringError(f'An issue is letters and a list, as in "A": [5, 0], not {issue!r}: {scores}.')
                row |= {f"{issue}{number}": score for number, score in enumerate(scores, 1)}
    return row


def _table(raw: Raw, initial_deal: Any) -> ScoreTable:
    while len(raw.table) and is_summary_name(_texts(raw, "party")[-1]) and not _texts(raw, "role")[-1]:
        raw = replace(raw, table=raw.table.slice(0, len(raw.table) - 1))  # a spreadsheet's row of totals
    if len(raw.table) < 2:
        raise SparringError(f"A negotiation needs two parties or more, but the table has {len(raw.table)}.")
    parties = _names(raw)
    agenda, columns = _agenda(raw)
    scores = np.array([_numbers(raw, column, parties) for column in columns]).T
    thresholds = np.array(_numbers(raw, _column(raw, "threshold"), parties))
    best = np.sum([scores[:, span].max(axis=1) for span in agenda.spans.values()], axis=0)
    out_of_reach = thresholds > np.round(best, 9)
    if out_of_reach.any():
        row = out_of_reach.argmax()
        raise SparringError(
            f"Row {row + 1} ({parties[row]}) has the threshold {thresholds[row]:g}, but its best deal scores only "
            f"{best[row]:g}. Lower it."
        )
    proposer, veto = _roles(raw, parties)
    return ScoreTable(agenda, parties, scores, thresholds, proposer, veto, _opening(agenda, initial_deal))


def _column(raw: Raw, ours: str) -> str:
    for spelling in _SPELLINGS[ours]:
        found = [name for name in raw.table.column_names if plain(name) == spelling]
        if len(found) > 1:
            raise SparringError(f"There are two columns named {spelling!r}. Rename one.")
        if found:
            return found[0]
    raise SparringError(f"There is no column {ours!r}. A score table has party, role, threshold, A1, A2, B1 and so on.")


def _texts(raw: Raw, ours: str) -> list[str]:
    return ["" if cell is None else " ".join(str(cell).split()) for cell in raw.table[_column(raw, ours)].to_pylist()]


def _names(raw: Raw) -> tuple[str, ...]:
    names = _texts(raw, "party")
    for row, name in enumerate(names):
        if not name:
            raise SparringError(f"Row {row + 1} has no party name. Fill it in.")
        if name in names[:row]:
            raise SparringError(f"Rows {names.index(name) + 1} and {row + 1} both have the party {name!r}. Rename one.")
    return tuple(names)


def _roles(raw: Raw, parties: tuple[str, ...]) -> tuple[int, int]:
    roles = [role.casefold() or "player" for role in _texts(raw, "role")]
    for row, role in enumerate(roles):
        if role not in _ROLES:
            raise SparringError(f"Row {row + 1} ({parties[row]}): {unknown('role', role, _ROLES)}")
        if role != "player" and role in roles[:row]:
            raise SparringError(f"Rows {roles.index(role) + 1} and {row + 1} both have the role {role}. Change one.")
    for role, meaning in {"p1": "makes the final proposal", "p2": "has the other veto"}.items():
        if role not in roles:
            raise SparringError(f"No row has the role {role}. Give it to the party that {meaning}.")
    return roles.index("p1"), roles.index("p2")


def _agenda(raw: Raw) -> tuple[Agenda, list[str]]:
    """With the column of each option. A header may go on after the option's name, as in "A1 (tunnel)"."""
    issues: dict[str, dict[int, str]] = {}
    for name in raw.table.column_names:
        if option := _HEADER.match(name.strip()):
            issue = next((known for known in issues if known.casefold() == option[1].casefold()), option[1])
            if int(option[2]) in issues.setdefault(issue, {}):
                raise SparringError(f"There are two columns for the option {option[0]}. Rename one.")
            issues[issue][int(option[2])] = name
        elif name.strip()[-1:].isdigit() and not name.startswith("column_"):
            raise SparringError(
                f"The column {name!r} looks like an option. Name it by one word and a number, as in A3."
            )
    if not issues:
        raise SparringError("There are no scores. Name each option by its issue and number: A1, A2, B1 and so on.")
    for issue, options in issues.items():
        if gaps := {*range(1, max(len(options), 2) + 1)} - options.keys():
            raise SparringError(f"There is no {issue}{min(gaps)}. An issue has two options or more, numbered from 1.")
    columns = [options[number] for options in issues.values() for number in sorted(options)]
    return Agenda({issue: len(options) for issue, options in issues.items()}), columns


def _numbers(raw: Raw, column: str, parties: tuple[str, ...]) -> list[float]:
    values = cells.numbers(column, raw.table[column], raw.decimal).to_pylist()
    for row, value in enumerate(values):
        if value is None or isinstance(value, bool) or not (isfinite(value) and value >= 0):
            found = f"no {column}" if value is None else f"the {column} {value}"
            raise SparringError(f"Row {row + 1} ({parties[row]}) has {found}. Give a number that is 0 or more.")
    return list(map(float, values))


def _opening(agenda: Agenda, written: Any) -> Deal | None:
    if written is None:
        return None
    deal = None if isinstance(written, Mapping) else agenda.read(str(written))
    if not deal:
        raise SparringError(f"The initial_deal {written} must name an option of each issue, from {agenda.options}.")
    return deal
