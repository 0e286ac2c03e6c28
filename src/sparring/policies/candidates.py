"""Several tries of one policy at the same decision, and what they cost."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparring.games import View
from sparring.policies.dispatch import decide
from sparring.policies.interface import Decision, Policy, Request
from sparring.seeds import derive

_SUMMED = ("cached_tokens", "reasoning_tokens", "cost", "seconds", "scorer_calls")


def propose(policies: Sequence[Policy], requests: Sequence[Request], n: int) -> list[list[Decision]]:
    """All in one batch. The first try has the request's own seed, so it is what the policy would have done."""
    tries = [replace(r, seed=derive(r.seed, "candidate", k) if k else r.seed) for r in requests for k in range(n)]
    decisions = decide([policy for policy in policies for _ in range(n)], tries)
    return [decisions[start : start + n] for start in range(0, len(decisions), n)]


def usable(candidates: Sequence[Decision], view: View) -> list[Decision]:
    """The legal ones. Without any, the least bad stands: an invalid reply, a full context, or last an outage."""
    answered = [x for x in candidates if x.error is None and x.truncated is None]
    legal = [replace(x, action=move) for x in answered if (move := view.accepted(x.action)) is not None]
    return legal or (answered or [x for x in candidates if x.error is None] or list(candidates))[:1]


def distinct(candidates: Iterable[Decision]) -> list[Decision]:
    """The first that makes each move."""
    firsts: dict[Any, Decision] = {}
    for candidate in candidates:
        firsts.setdefault(str(candidate.action), candidate)
    return list(firsts.values())


def spent(calls: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """The columns that sum up these decisions' columns. A local model's have the tokens, and an API's their numbers."""
    totals = dict[str, float](calls=0, input_tokens=0, output_tokens=0)
    for columns in calls:
        totals["calls"] += columns.get("calls", 1)
        totals["input_tokens"] += len(columns.get("prompt_tokens", ())) or columns.get("input_tokens") or 0
        totals["output_tokens"] += len(columns.get("tokens", ())) or columns.get("output_tokens") or 0
        totals |= {name: totals.get(name, 0) + columns[name] for name in _SUMMED if columns.get(name) is not None}
    return totals
