"""Self-consistency that stops sampling once it has enough."""

from math import log

import pytest
from scipy.stats import beta

import sparring
from sparring import Decision, SparringError
from sparring.steer.scorer import Ballot, load_scorer
from sparring.steer.scorers import consistency
from tests.helpers import Script
from tests.steer.test_best_of_n import Fixed, requests, steered


class Replies:
    def __init__(self, *decisions):
        self.decisions = iter(decisions)

    def act(self, requests):
        return [next(self.decisions) for _ in requests]


def sure(action, *chances):
    return Decision(action, columns={"token_logprobs": [*map(log, chances)]})


@pytest.mark.parametrize(("votes", "calls"), [("aaaabbbbbb", 4), ("baaaaaaccc", 7), ("abababcaba", 10)])
def test_a_vote_stops_at_a_clear_lead_or_at_n(votes, calls):
    [decision] = steered(Script(*votes), "majority(confidence=0.95)", 10).act(requests(1))
    assert (decision.action, decision.columns["calls"]) == ("a", calls)


@pytest.mark.parametrize(("first", "second"), [(1, 0), (3, 2), (7, 1), (12, 6)])
def test_the_lead_is_the_tail_of_a_beta_distribution(first, second):
    ballot = Ballot(requests(1)[0], [*map(Decision, "b" * second + "c" * (second > 0) + "a" * first)])
    tail = beta.sf(0.5, first + 1, second + 1)
    scorers = [load_scorer({"kind": "majority", "confidence": tail + gap}, None).scorer for gap in (-1e-9, 1e-9)]
    assert [scorer.enough([ballot]) for scorer in scorers] == [[True], [False]]


def test_the_lowest_token_probabilities_add_up_and_the_aggregate_chooses():
    failing = [Decision(None), Decision(None, error="Down."), Decision("no move")]  # which add nothing
    tries = [*failing, sure("a", 0.5, 0.5), sure("b", 0.2, 0.99), sure("c", 0.4, 0.4), sure("d", 0.99)]
    [decision] = steered(Replies(*tries), "soft-self-consistency(threshold=1)", 7).act(requests(1))
    assert (decision.action, decision.columns["calls"], decision.columns["failed_calls"]) == ("b", 6, 1)


def test_each_decision_is_that_of_plain_best_of_n_with_as_many_tries():
    asked = requests(40)
    decisions = steered(Fixed(), "majority(confidence=0.8)", 9).act(asked)
    assert len({decision.columns["calls"] for decision in decisions}) > 3
    for request, decision in zip(asked, decisions, strict=True):
        assert steered(Fixed(), "majority", decision.columns["calls"]).act([request]) == [decision]


def test_a_scoring_model_reads_each_candidate_once(monkeypatch):
    read, plain = [], consistency.token_logprobs
    monkeypatch.setattr(consistency, "token_logprobs", lambda model, new: read.extend(new) or plain(model, new))
    scorer = {"kind": "soft-self-consistency", "model": "trainable-table", "threshold": 0.9}
    [decision] = steered(Script(*"abacd"), scorer, 5).act(requests(1))
    assert (decision.columns["calls"], [x.action for x in read]) == (4, [*"abc"])  # each has 1/4


def test_the_setting_is_recorded_and_a_search_refuses_it():
    for spec, key in [
        ("majority(confidence=0.9)", "confidence"),
        ("soft-self-consistency(threshold=0.9)", "threshold"),
    ]:
        assert steered("random", spec, 2).as_table()["scorer"][key] == 0.9
        with pytest.raises(SparringError, match="Only best-of-n"):
            sparring.load_policy({"kind": "tree-search", "base": "random", "scorer": spec}, "maze")
