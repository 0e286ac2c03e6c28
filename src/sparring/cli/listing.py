"""The `list` command."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any

import typer

import sparring
from sparring.cli import display
from sparring.cli.options import Json
from sparring.core.problems import OTHER, PROBLEMS, START
from sparring.core.registry import by_problem

_Entries = Sequence[Mapping[str, Any]]
_Row = tuple[str, str, str]
_KINDS = "games, policies, estimators, losses, learners, transforms, scorers, ratings, schedules or recipes"
_PROBLEMS = ", ".join(key for key in PROBLEMS if key != OTHER)
_HINT = "For summaries and settings, name a problem or a kind: sparring list teacher"


def list_(
    kind: Annotated[str | None, typer.Argument(help=f"{_KINDS}; or a problem: {_PROBLEMS}.")] = None,
    as_json: Json = False,
) -> None:
    """Show the catalogue by problem, or one problem or kind with its parameters."""
    catalogue = sparring.list(kind)
    if as_json:
        display.print_json(catalogue)
        return
    sections = {
        f"{key}: {PROBLEMS[key].title}": list(_in_full(own) if kind else _in_brief(own, summaries=key == START))
        for key, own in by_problem(catalogue).items()
        if kind not in PROBLEMS or key == kind
    }
    for plural, entries in catalogue.items():
        if rest := [entry for entry in entries if not entry["problems"]]:
            sections[plural] = [*_in_full(rest)] if kind else [("", _names(rest), "")]
    display.print_sections((sections or {"Nothing is in this group.": []}) if kind else sections | {_HINT: []})


def _in_brief(entries: _Entries, *, summaries: bool) -> Iterator[_Row]:
    first, more = ([entry for entry in entries if entry["first"] == wanted] for wanted in (True, False))
    if summaries:
        yield from map(_summary, first)
    elif first:
        yield "first", _by_kind(first), ""
    if more:
        yield "more", _by_kind(more), "dim"


def _by_kind(entries: _Entries) -> str:
    return "; ".join(f"{kind}: {_names([*own])}" for kind, own in groupby(entries, lambda entry: entry["kind"]))


def _in_full(entries: _Entries) -> Iterator[_Row]:
    for entry in entries:
        yield _summary(entry)
        if settings := [f"{key}={json.dumps(x, default=str)}" for key, x in entry["parameters"].items()]:
            yield "", ", ".join(settings).replace('"', ""), "dim"


def _summary(entry: Mapping[str, Any]) -> _Row:
    return entry["name"], f"({entry['kind']}) {entry['summary']}" if "kind" in entry else entry["summary"], ""


def _names(entries: _Entries) -> str:
    return ", ".join(entry["name"] for entry in entries)
