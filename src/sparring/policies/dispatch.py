"""Routing requests to policies, and checking the decisions that come back."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeGuard

from sparring.core.errors import Outage, SparringError, cause_of
from sparring.core.event_loops import result_of
from sparring.core.redaction import redact
from sparring.core.user_code import user_code
from sparring.policies.base import Decision, Policy, PolicyInfo, Request
from sparring.policies.baselines import is_users

Submit = Callable[[Request], Future[Decision]]


class RemotePolicy(Policy, Protocol):
    """The client of a server, which answers each request on its own."""

    def remote_session(self) -> AbstractContextManager[Submit]:
        """A session in which requests can be submitted at any time. An outage is a decision's redacted `error`."""


def is_remote(policy: Policy) -> TypeGuard[RemotePolicy]:
    return PolicyInfo(policy).remote


def decide(policies: Sequence[Policy], requests: Sequence[Request]) -> list[Decision]:
    """Ask each policy once, and return the decisions in the order of the requests. Remote policies all work at once."""
    batches: dict[int, tuple[Policy, list[Request]]] = {}
    for policy, request in zip(policies, requests, strict=True):
        batches.setdefault(id(policy), (policy, []))[1].append(request)
    with ExitStack() as stack:
        asked = {key: _ask(policy, batch, stack) for key, (policy, batch) in batches.items()}
        answers = {key: iter(_checked(policy, len(batch), asked[key])) for key, (policy, batch) in batches.items()}
    return [next(answers[id(policy)]) for policy in policies]


def _ask(policy: Policy, batch: list[Request], stack: ExitStack) -> Callable[[], Sequence[Decision]]:
    """What gives the decisions. A remote policy starts on them now."""
    if not is_remote(policy):
        return partial(policy.act, batch)
    submit = stack.enter_context(policy.remote_session())
    futures = [submit(request) for request in batch]
    return lambda: [result_of(future) for future in futures]


def _checked(policy: Policy, count: int, answer: Callable[[], Sequence[Decision]]) -> list[Decision]:
    try:
        with user_code("A policy") if is_users(policy) else nullcontext():
            decisions = list(answer())
    except Outage as outage:
        return [Decision(None, error=cause_of(outage))] * count
    if len(decisions) != count or not all(isinstance(decision, Decision) for decision in decisions):
        raise SparringError(f"{type(policy).__name__}.act must return one Decision for each request.")
    return [replace(x, error=redact(x.error)) if x.error else x for x in decisions]
