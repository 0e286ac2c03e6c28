"""The function `rate`: read a source, fit a rating method, and rank the agents."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.rate import readers
from sparring.rate.data import MAX_MATCHES
from sparring.rate.findings import Rated
from sparring.rate.ranking import rank
from sparring.rate.readers.leaderboard import Choice


def rate(
    source: Any,
    method: str | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    outcomes: Mapping[Any, str] | None = None,
    ignore: Sequence[str] = (),
    only: Sequence[str] = (),
    higher: Sequence[str] = (),
    lower: Sequence[str] = (),
    anchor: str | None = None,
    max_agents: int = 10_000,
    max_matches: int = MAX_MATCHES,
) -> Rated:
    """Rank agents from matches, votes, scores on tasks, a payoff table, or Sparring's own results.

    Args:
        source: A file, the folder of an arena or a run, a pandas or Polars frame, a list of rows, or what `play`
            or `eval` returned.
        method: A name from `sparring.list("ratings")`. By default `bradley-terry`, or for payoffs `nash-averaging`.
        settings: The method's parameters.
        columns: Our column names to the source's, such as `{"a": "challenger"}`.
        outcomes: What values of the outcome mean: `a`, `b`, `draw` or `skip`.
        ignore: Columns to leave out.
        only: In a table of scores, the columns or tasks to rate. Here and in the next two, `*` stands for any text.
        higher: Those that are scores in which higher is better.
        lower: Those in which lower is better. A name with a downward arrow says so itself.
        anchor: `NAME` or `NAME=RATING`. That agent gets this rating, by default 1000, and intervals are for gaps to it.
        max_agents: More are refused, as memory grows with their square.
        max_matches: The most that are made from scores or votes, or taken one by one from counts.
    """
    ignore, only, higher, lower = ([x] if isinstance(x, str) else x for x in (ignore, only, higher, lower))
    reading = readers.read(source, columns or {}, outcomes or {}, ignore, Choice(only, higher, lower))
    evidence = reading.evidence
    if len(evidence.names) < 2:
        raise SparringError(
            f"A ranking needs two agents or more, and there is only {evidence.names[0]!r}. Read as: {reading.format}."
        )
    if len(evidence.names) > max_agents:
        raise SparringError(
            f"There are {len(evidence.names):,} agents, and the limit is {max_agents:,}. Raise it with --max-agents."
        )
    default = "nash-averaging" if evidence.kind == "payoffs" else "bradley-terry"
    built = registry.build("rating", registry.changed("rating", method or default, settings))
    reading = reading._replace(evidence=replace(evidence, max_matches=max_matches))
    return rank(reading, built, registry.name_of("rating", type(built)), anchor)
