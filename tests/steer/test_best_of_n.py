from collections import Counter
from dataclasses import dataclass
from itertools import product
from math import exp, log, prod

import numpy as np
import pytest

import sparring
from sparring import Decision, Outage, Request, SparringError, View
from sparring.core.seeding import uniform
from sparring.policies.distribution import Distribution
from sparring.steer.scorer import Ballot, load_scorer
from sparring.steer.scorers.consistency import consistency
from tests.api.conftest import cache, server  # noqa: F401
from tests.api.faulty import fails, says
from tests.helpers import Script, reference_cases

VIEW = View(observation="Pick.", actions=["a", "b", "c", "d"])
CHANCES = [0.1, 0.2, 0.3, 0.4]


class Fixed(Distribution):
    def distribution(self, agent, view):
        return CHANCES


@dataclass
class Whim(Distribution):
    """Any policy at all."""

    seed: int

    def distribution(self, agent, view):
        odds = [uniform(self.seed, view.observation, move) ** 3 for move in view.actions]
        return [x / sum(odds) for x in odds]


@dataclass
class Liking:
    likes: dict
    by_move = True

    def scores(self, ballots):
        return [[self.likes[x.action] for x in candidates] for _, candidates in ballots]


def steered(base, scorer, n, game=None, **settings):
    return sparring.load_policy({"kind": "best-of-n", "base": base, "scorer": scorer, "n": n, **settings}, game)


def requests(count, view=VIEW):
    return [Request(view=view, agent="a", seed=seed) for seed in range(count)]


@pytest.mark.parametrize("scores", [(3, 1, 4, 2), (1, 2, 2, 0), (5, 5, 5, 5)], ids=["distinct", "tied", "constant"])
@pytest.mark.parametrize("n", [1, 3])
def test_the_distribution_is_that_of_every_way_to_draw(scores, n):
    expected = np.zeros(4)
    for drawn in product(range(4), repeat=n):
        expected[max(drawn, key=scores.__getitem__)] += prod(CHANCES[move] for move in drawn)
    policy = steered(Fixed(), Liking(dict(zip("abcd", scores, strict=True))), n)
    assert policy.probabilities(requests(1))[0] == pytest.approx(expected)
    counts = Counter(decision.action for decision in policy.act(requests(3000)))
    assert [counts[move] / 3000 for move in "abcd"] == pytest.approx(expected, abs=0.03)


def test_the_closed_form():
    policy = steered(Fixed(), Liking({"a": 3, "b": 1, "c": 4, "d": 2}), 5)
    assert policy.probabilities(requests(1))[0] == pytest.approx([0.7**5 - 0.6**5, 0.2**5, 1 - 0.7**5, 0.6**5 - 0.2**5])


def test_one_try_is_the_base_action_for_action():
    plain, one = (sparring.play("leduc", x, episodes=20).steps for x in ("random", steered("random", "majority", 1)))
    assert one["action"].tolist() == plain["action"].tolist()


@pytest.mark.parametrize(("game", "seed"), [*product(["kuhn", "stopping"], range(4))])
def test_with_exact_q_it_is_never_worse_than_its_base(game, seed):
    base, *others = (Whim(seed + 10 * seat) for seat, _ in enumerate(sparring.load_game(game).agents))
    scorer = {"kind": "exact-q", "others": [None, *others][-1]}
    values = [sparring.exploit(game, steered(base, scorer, n, game), *others).values["player_0"] for n in (1, 2, 8)]
    assert values[0] == pytest.approx(sparring.exploit(game, base, *others).values["player_0"])
    assert values[0] < values[1] < values[2]


def test_exact_q_in_kuhn_by_hand():
    """Against random play a king's bet wins 1 or 2. After its pass comes a showdown, or a bet that it calls or not."""
    game = sparring.load_game("kuhn")
    view = next(view for seed in range(20) if "king" in (view := game.start(seed).view("player_0")).observation)
    scorer, request = load_scorer("exact-q", game).scorer, Request(view=view, agent="player_0")
    assert scorer.scores([Ballot(request, [Decision("bet"), Decision("pass")])]) == [[1.5, 0.75]]
    assert scorer.values([request]) == [1.125]


def test_a_try_that_fails_or_is_invalid_costs_only_itself():
    def flaky(view, moves=iter(["a", None, "z", "c", *[None] * 4, None, "z", None, None])):  # noqa: B008
        if (move := next(moves)) is None:
            raise Outage("Down.")
        return move

    some, none, invalid = steered(flaky, Liking({"a": 1, "c": 2}), 4).act(requests(3))
    assert (some.action, some.error) == ("c", None)
    assert {name: some.columns[name] for name in ("calls", "failed_calls", "scorer_calls")} == {
        "calls": 4,
        "failed_calls": 1,
        "scorer_calls": 2,
    }
    assert (none.error, invalid.action, invalid.error) == ("Down.", "z", None)


def test_an_api_base_is_counted_and_may_lose_a_call(server):  # noqa: F811
    server.script = [says("[pass]"), fails(500), says("[bet]"), says("[pass]"), says("[pass]"), says("[pass]")]
    base = server.policy(concurrency=1, max_retries=0, input_price=9_000, output_price=10_000)
    played = sparring.play("kuhn", steered(base, Liking({"bet": 1, "pass": 0}), 3), episodes=1)
    assert [(row["action"], row["response"], row["calls"], row["cost"]) for row in played.steps.rows()] == [
        ("bet", "[bet]", 3, 2),
        ("pass", "[pass]", 3, 3),
    ]
    assert played.results.usage()["calls"] == len(server.bodies) == 6
    assert played.results.usage()["input_tokens"] == 5 * base.act(requests(1))[0].columns["input_tokens"]


def test_a_local_models_tokens_are_counted_and_only_the_chosen_reply_is_remembered(tiny):
    base = sparring.load_policy(f"hf:{tiny()}(history=true)")
    plain = sparring.play("maze(turns=1)", base, episodes=1).results.usage()
    voted = sparring.play("maze(turns=1)", steered(base, "majority", 4), episodes=1).results.usage()
    assert voted["input_tokens"] == 4 * plain["input_tokens"] > 0
    *earlier, last = sparring.play("maze(turns=3)", steered(base, "majority", 4), episodes=1, seed=1).steps.rows()
    assert [m["content"] for m in last["messages"] if m["role"] == "assistant"] == [row["action"] for row in earlier]


def test_a_majority():
    free = View(observation="Say.")
    assert (
        steered(Script("Rome", "paris ", "Oslo", "Paris"), "majority", 4).act(requests(1, free))[0].action == "paris "
    )
    assert steered(Script("b", "a", "a", "b", "c"), "majority", 5).act(requests(1))[0].action == "b"


def test_the_authors_soft_self_consistency():
    for case in reference_cases("rating/soft-self-consistency"):
        scores = {how: [consistency(x, how) for x in case["input"]["token_logprobs"]] for how in case["expected"]}
        assert {how: np.argmax(own) for how, own in scores.items()} == case["expected"]


@pytest.mark.parametrize(("how", "expected"), [("mean", 0.5), ("min", 0.1), ("product", 0.3)])
def test_soft_self_consistency_leaves_out_forced_tokens(how, expected):
    candidate = Decision("a", columns={"token_logprobs": [log(0.9), 0.0, log(0.1)]})
    scorer = load_scorer(f"soft-self-consistency(aggregate={how})", None).scorer
    assert scorer.scores([Ballot(requests(1)[0], [candidate])]) == [[pytest.approx(expected)]]


def test_another_model_scores_a_base_that_has_no_probabilities(tiny):
    with pytest.raises(SparringError, match="gives no log-probabilities"):
        steered(Script("a", "b"), "soft-self-consistency", 2).act(requests(1))
    model = sparring.load_policy(f"hf:{tiny()}")
    scorer = load_scorer({"kind": "soft-self-consistency", "model": model}, None).scorer
    [scores] = scorer.scores([Ballot(requests(1)[0], [Decision(move) for move in "abcd"])])
    assert scores == pytest.approx(model.probabilities(requests(1))[0], rel=1e-4)


def test_the_progress_advantage_is_a_runs_change_in_log_probability(tmp_path):
    run = sparring.train("kuhn-table", out=tmp_path, settings={"updates": 2, "episodes": 32, "evaluate.every": 0})
    request = Request(view=(game := sparring.load_game("kuhn")).start(0).view("player_0"), agent="player_0")
    scorer = load_scorer(f"progress-advantage:{tmp_path}", game).scorer
    [scores] = scorer.scores([Ballot(request, [*map(Decision, request.view.actions)])])
    assert [exp(x) / 2 for x in scores] == pytest.approx(run.policy.probabilities([request])[0])
    with pytest.raises(SparringError, match="trained on kuhn, and this game is leduc"):
        steered("random", f"progress-advantage:{tmp_path}", 2, "leduc")
    with pytest.raises(SparringError, match="trained a policy, and no scorer"):
        steered("random", tmp_path, 2, "kuhn")


@pytest.mark.parametrize(
    ("base", "scorer", "message"),
    [
        ("random", "majorty", "Did you mean 'majority'"),
        ("random", "runs/absent", "no run folder runs/absent"),
        ("random", "", "Unknown scorer ''"),
        ("random", 3, "not a scorer"),
        ("random", Liking({"pass": 0, "bet": float("nan")}), "a number for each candidate"),
        ("random", "log-ratio:cfr", "cfr cannot score actions"),
        ("human", "majority", "cannot be the base"),
    ],
)
def test_refusals(base, scorer, message):
    with pytest.raises(SparringError, match=message):
        sparring.play("kuhn", steered(base, scorer, 9, "kuhn"))


def test_rounding_between_a_model_and_its_reference_decides_nothing():
    scorer = load_scorer("log-ratio", None).scorer
    scorer.learnt.assign("a", VIEW.observation, "c", 1e-4)
    assert steered(Fixed(), scorer, 5).probabilities(requests(1))[0] == pytest.approx(CHANCES)
