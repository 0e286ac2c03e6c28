from collections.abc import Sequence

from sparring.errors import Outage, SparringError, cause_of
from sparring.policies.interface import Decision, Policy, Request


def decide(policies: Sequence[Policy], requests: Sequence[Request]) -> list[Decision]:
    """Ask each policy once, and return the decisions in the order of the requests."""
    answers = {}
    for key, policy in {id(policy): policy for policy in policies}.items():
        batch = [request for request, other in zip(requests, policies, strict=True) if other is policy]
        try:
            decisions = list(policy.act(batch))
        except Outage as outage:
            decisions = [Decision(None, error=cause_of(outage))] * len(batch)
        if len(decisions) != len(batch) or not all(isinstance(decision, Decision) for decision in decisions):
            raise SparringError(f"{type(policy).__name__}.act must return one Decision for each request.")
        answers[key] = iter(decisions)
    return [next(answers[id(policy)]) for policy in policies]
