from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from sparring.core.errors import Outage, SparringError, cause_of
from sparring.core.redaction import redact
from sparring.core.user_code import user_code
from sparring.policies.base import Decision, Policy, Request
from sparring.policies.baselines import is_users


def decide(policies: Sequence[Policy], requests: Sequence[Request]) -> list[Decision]:
    """Ask each policy once, and return the decisions in the order of the requests. Servers all work at once."""
    batches: dict[int, tuple[Policy, list[Request]]] = {}
    for policy, request in zip(policies, requests, strict=True):
        batches.setdefault(id(policy), (policy, []))[1].append(request)
    with ExitStack() as stack:
        asked = {key: _ask(*batch, stack) for key, batch in batches.items()}
        answers = {key: iter(_answers(*batch, asked[key])) for key, batch in batches.items()}
    return [next(answers[id(policy)]) for policy in policies]


def _ask(policy: Policy, batch: list[Request], stack: ExitStack) -> Callable[[], Sequence[Decision]]:
    """Only the class's own `act_meanwhile` counts: a wrapper or a subclass may have changed `act`."""
    if "act_meanwhile" in vars(type(policy)):
        return stack.enter_context(policy.act_meanwhile(batch))  # type: ignore[attr-defined]
    return partial(policy.act, batch)


def _answers(policy: Policy, batch: list[Request], wait: Callable[[], Sequence[Decision]]) -> list[Decision]:
    try:
        with user_code("A policy") if is_users(policy) else nullcontext():
            decisions = list(wait())
    except Outage as outage:
        return [Decision(None, error=cause_of(outage))] * len(batch)
    if len(decisions) != len(batch) or not all(isinstance(decision, Decision) for decision in decisions):
        raise SparringError(f"{type(policy).__name__}.act must return one Decision for each request.")
    return [replace(x, error=redact(x.error)) if x.error else x for x in decisions]
