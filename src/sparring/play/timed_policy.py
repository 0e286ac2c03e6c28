"""The time limit on a user's own policy."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from sparring.play.timeout import Timeout, can_signal
from sparring.policies import Decision, Policy, Request
from sparring.policies.dispatch import decide
from sparring.policies.function import FunctionPolicy, is_users


@dataclass(frozen=True)
class TimedPolicy:
    """Gives a policy so many `seconds` for each request. A hang stops the command, as a crash in a policy does."""

    policy: Policy
    seconds: float

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        if isinstance(self.policy, FunctionPolicy):
            seconds, calls = self.seconds, [partial(self.policy.act, [request]) for request in requests]
        else:
            seconds, calls = self.seconds * len(requests), [partial(decide, [self.policy] * len(requests), requests)]
        with closing(Timeout(seconds)) as timeout:
            return [decision for batch in timeout.insist(calls, "A policy") for decision in batch]


def timed(policy: Policy, seconds: float) -> Policy:
    """A person may think for any time, and no policy is moved to another thread for the sake of a limit."""
    limited = seconds and is_users(policy) and can_signal() and not hasattr(policy, "ended")
    return TimedPolicy(policy, seconds) if limited else policy
