from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import Decision, Request
from sparring.steer.scorer import Query, load_scorer
from sparring.steer.veto import Veto
from tests.helpers import Script

GAME = sparring.load_game("trap")
PAYOFFS = np.array([[5, -20, -20], [-20, 10, -20], [-20, -20, 20]])
REQUESTS = [Request(view=GAME.start(0).view(agent), agent=agent) for agent in GAME.agents]
PAIRS = [*product(range(3), range(3)), (0, 2), (0, 2), (1, 1)]  # uneven, so that the order matters


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The critics of a log with those pairs of actions, in each order."""
    folder, base = tmp_path_factory.mktemp("read"), {"updates": 8, "evaluate.every": 0, "data.episodes": len(PAIRS)}

    def train(order):
        team = Script(*("ABC"[move] for pair in PAIRS for move in pair))
        return sparring.train(
            "trap-read", out=folder / order[0], settings=base | {"data.policy": team, "learner.order": order}
        )

    return [str(train(order).path) for order in (GAME.agents, GAME.agents[::-1])]


class Talker(Script):
    """Leaves the column by which a language model is known. None is an outage."""

    def act(self, requests):
        made = super().act(requests)
        return [Decision(x.action, columns={"messages": []}, error=None if x.action else "down") for x in made]


def steered(run, base, requests=REQUESTS, **settings):
    made = Veto(base=base, scorer=run, game=GAME, **settings).act(requests)
    return "".join(x.action or "-" for x in made), [x.columns["calls"] for x in made]


def test_the_advantages_add_up_to_the_joint_one_in_either_order(runs):
    mean = np.mean([PAYOFFS[pair] for pair in PAIRS])
    for first, run in enumerate(runs):
        critic, seats = load_scorer(run, GAME).scorer, [(r.agent, r.view) for r in REQUESTS]
        for pair in PAIRS:
            query = Query((seats[first], seats[1 - first]), ("ABC"[pair[first]], "ABC"[pair[1 - first]]))
            advantages = np.diff(critic.predict([query.first(count) for count in range(3)]))
            alike = np.mean([PAYOFFS[other] for other in PAIRS if other[first] == pair[first]])
            assert_allclose([advantages[0], advantages.sum()], [alike - mean, PAYOFFS[pair] - mean], atol=0.1)


def test_each_agent_is_asked_again_in_turn_and_a_language_model_is_told_why(runs):
    base = Talker(*"ACAC")
    assert steered(runs[0], base) == ("CC", [2, 2])
    first, second, third, fourth = (request.view.rules.removeprefix(GAME.rules) for request in base.requests)
    assert first == third == ""
    assert "rejected: player_0 plays A (score -5.4" in second
    assert "decided: player_0 plays C. A critic has rejected: player_1 plays A (score -13.3)" in fourth
    assert base.requests[0].seed == REQUESTS[0].seed != base.requests[1].seed


def test_a_local_model_reads_the_objection(runs, tiny):
    veto = Veto(base=f"hf:{tiny()}", scorer=runs[0], game=GAME, threshold=99, n=2)
    plain = len(veto.policy.prompt_tokens(REQUESTS[0].view))
    assert veto.act(REQUESTS)[0].columns["input_tokens"] > 2 * plain


def test_another_base_sees_the_same_view_again(runs):
    assert steered(runs[0], base := Script(*"ACC")) == ("CC", [2, 1])
    assert base.requests[1].view == REQUESTS[0].view


def test_the_critics_order_is_the_order_of_asking(runs):
    steered(runs[1], base := Script(*"BB"))
    assert [request.agent for request in base.requests] == ["player_1", "player_0"]


def test_a_joint_plan_is_rejected_as_a_whole(runs):
    assert steered(runs[0], Script(*"CBAA"), mode="joint") == ("AA", [2, 2])
    assert steered(runs[0], Script(*"AACCBB"), mode="joint", threshold=99, n=3) == ("CC", [3, 3])


def test_a_failed_or_invalid_try_costs_only_itself(runs):
    assert steered(runs[0], Talker(None, "Z", "C", None, "C")) == ("CC", [3, 2])
    assert steered(runs[0], Talker("A", None, "B", "C"), mode="joint", n=2) == ("BC", [2, 2])
    assert steered(runs[0], Talker(None, None, "A"), n=2) == ("-A", [2, 1])


def test_the_same_requests_twice_are_two_teams(runs):
    assert steered(runs[0], Script(*"BCBC"), [REQUESTS[0], *REQUESTS, REQUESTS[1]]) == ("BCBC", [1] * 4)


def test_the_recipe_improves_a_random_team(tmp_path):
    settings = {"updates": 5, "data.episodes": 300, "evaluate.episodes": 60}
    first, *_, last = sparring.train("trap-read", out=tmp_path / "run", settings=settings).history
    assert first["score"] < 0 < 5 < last["score"]
