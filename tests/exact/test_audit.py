import json
import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import SparringError, Steps
from sparring.core import registry
from sparring.exact import auditing
from sparring.exact.graph import ROOT as START
from sparring.exact.graph import GameGraph
from sparring.exact.simulation import BatchSampler
from sparring.exact.values import exact_gradient, state_values
from tests.helpers import ROOT, cli, cli_here, make_steps

EXACT_BIAS = {"reinforce": 0, "rloo": 0, "state-baseline": 0, "grpo": 0.044, "gigpo": 0.0071, "mars": 0.0011}
GAMES = ["kuhn", "stopping", "maze(turns=5)", "openspiel:matrix_rps", "openspiel:kuhn_poker(players=3)"]


def softmax(graph, logits):
    situation = graph.situation_of_choice() + 1
    return np.exp(logits) / np.bincount(situation, np.exp(logits))[situation]


@pytest.mark.parametrize("game", GAMES)
def test_the_gradient_matches_finite_differences(game):
    graph = GameGraph(sparring.load_game(game))
    logits = np.random.default_rng(0).normal(size=graph.choices)
    gradient = exact_gradient(graph, softmax(graph, logits)).gradient
    for choice, situation in list(enumerate(graph.situation_of_choice()))[1:]:
        seat, step = graph.agents.index(graph.situations[situation][0]), np.eye(graph.choices)[choice] * 1e-5
        high, low = (state_values(graph, softmax(graph, logits + x))[START, seat] for x in (step, -step))
        assert gradient[choice] == pytest.approx((high - low) / 2e-5, abs=1e-8)


def episodes_of(steps):
    columns = ("agent", "turn", "observation", "action", "reward", "terminated")
    episodes = {}
    for row in steps.rows():
        episodes.setdefault(row["episode"], []).append(tuple(row[column] for column in columns))
    return [tuple(rows) for rows in episodes.values()]


def sample_of(game, batches, episodes, group_size):
    graph = GameGraph(sparring.load_game(game))
    profile = graph.profile(dict.fromkeys(graph.agents, sparring.load_policy("random")))
    return BatchSampler(graph, profile, exact_gradient(graph, profile), 0, 0).draw(batches, episodes, group_size)


@pytest.mark.parametrize("game", ["kuhn", "stopping", "maze(turns=3)", "openspiel:matrix_rps"])
def test_simulated_episodes_are_those_of_the_runner(game):
    simulated = episodes_of(sample_of(game, 1, 4000, 1).steps)
    played = episodes_of(sparring.play(game, "random", episodes=4000).steps)
    assert set(simulated) == set(played)
    assert max(abs(simulated.count(episode) - played.count(episode)) for episode in set(played)) < 120


def test_a_group_shares_all_of_its_chance_outcomes():
    rows = sample_of("leduc", 1, 800, 8).steps.rows()
    cards = {(r["group"], r["agent"], r["observation"].partition("Your card")[2][:8]) for r in rows}
    assert len(cards) == 200
    luck = sample_of("stopping", 1, 800, 8).steps.rows()
    fates = {(r["group"], r["observation"], r["terminated"]) for r in luck if r["action"] == "go"}
    assert len(fates) == len({fate[:2] for fate in fates}) > len({fate[1:] for fate in fates}) == 6


@pytest.fixture(scope="module")
def kuhn():
    """A batch is one group here, since that is what `mars` pools over in the exact figures."""
    return sparring.audit("kuhn", *EXACT_BIAS, episodes=4, group_size=4, batches=120_000)


@pytest.mark.parametrize("method", EXACT_BIAS)
def test_the_exact_biases_in_kuhn(kuhn, method):
    low, high = kuhn[method].intervals["bias"]
    assert high - low < 0.005
    assert abs(kuhn[method].bias - EXACT_BIAS[method]) < high - low  # twice the half-width: four standard errors
    assert (low > 0) == (EXACT_BIAS[method] > 0)


def enumerated_bias(method):
    """Over every group of four that uniform play can deal, with no sampling and no graph."""
    lines = {"pp": 0.25, "pbp": 0.125, "pbb": 0.125, "bp": 0.25, "bb": 0.25}
    rows, weights = [], []
    for cards, group in product([(a, b) for a in range(3) for b in range(3) if a != b], product(lines, repeat=4)):
        about = {"group": len(weights)}
        weights.append(np.prod([lines[line] for line in group]))
        for episode, line in enumerate(group):
            won = {"bp": 1, "pbp": -1}.get(line) or (1 + line.endswith("bb")) * np.sign(cards[0] - cards[1])
            for turn, move in enumerate(line):
                seen = {"agent": turn % 2, "observation": f"{cards[turn % 2]}{line[:turn]}", "action": move}
                rows.append(about | seen | {"episode": episode, "reward": (turn >= len(line) - 2) * won * (-1) ** turn})
    steps = Steps(rows)
    push = np.array(weights)[steps["group"]] * np.where(steps["action"] == "b", 1, -1)
    own, exact = (
        np.bincount(steps.ids("observation"), push * registry.build("estimator", name)(steps)["advantage"])
        for name in (method, "reinforce")
    )
    return 1 - own @ exact / np.linalg.norm(own) / np.linalg.norm(exact)


@pytest.mark.parametrize("method", ["rloo", "grpo", "gigpo", "mars"])
def test_enumeration_gives_the_same_biases(method):
    assert enumerated_bias(method) == pytest.approx(EXACT_BIAS[method], rel=0.05, abs=1e-12)


def test_alignment_scale_and_paired_differences():
    audited = sparring.audit("kuhn", "dr-grpo", "rloo", "gae(lam=0)", against="rloo", batches=1500)
    assert audited["reinforce"].alignment == pytest.approx(0.75, abs=0.015)
    assert audited["dr-grpo"].scale == pytest.approx(7 / 8 * audited["rloo"].scale)
    assert audited["dr-grpo"].difference.intervals["alignment"] == pytest.approx((0, 0), abs=1e-9)
    assert audited["gae(lam=0)"].scale == pytest.approx(1, abs=0.03)
    assert audited["oracle"].advantage_error == pytest.approx(0, abs=1e-9)
    alone = sparring.audit("kuhn", "oracle", group_size=1, batches=1500)
    assert [alone[name].alignment for name in ("oracle", "reinforce")] == pytest.approx([0.97, 0.83], abs=0.012)


def test_noise_and_advantage_error_in_closed_form():
    class Coin:
        agents = ("me",)
        over = False
        start = key = information_key = lambda self, *_: self
        starts = lambda self: [(1.0, self)]  # noqa: E731
        to_act = lambda self: self.agents  # noqa: E731
        view = lambda self, agent: sparring.View(observation="", actions=("0", "1"))  # noqa: E731

        def step(self, actions):
            return sparring.Outcome(rewards={"me": int(actions["me"])}, terminated=True)

        def successors(self, actions):
            return [(1.0, self, self.step(actions))]

    found = sparring.audit(Coin(), "oracle", episodes=10, group_size=1, batches=20_000)["reinforce"]
    assert (found.noise, found.advantage_error) == pytest.approx((0.1, 0.5), abs=0.005)
    assert found.alignment == pytest.approx(1 - 0.5**10, abs=0.001)


def test_the_interval_of_an_unbiased_method_holds_0_even_with_few_batches():
    found = [sparring.audit("stopping", "oracle", batches=60, seed=seed)["reinforce"] for seed in range(40)]
    assert sum(x.intervals["bias"][0] <= 0 <= x.intervals["bias"][1] for x in found) >= 36
    assert sum(x.intervals["scale"][0] <= 1 <= x.intervals["scale"][1] for x in found) >= 34


def test_centring_rewards_by_turn_is_found_biased():
    method = f"{ROOT}/examples/turn_centred.py:TurnCentred"
    steps = make_steps([[0], [0, 1], [0, 1]]).with_columns({"turn": [0, 0, 1, 0, 1]})
    assert not registry.build("estimator", method)(steps)["advantage"].any()
    audited = sparring.audit("stopping", method, "rloo", batches=1000)
    assert audited[method].intervals["bias"][0] > 0.1 > 0.002 > audited["rloo"].intervals["bias"][1]
    assert audited[method].invariances == {"row-order": True}


def test_a_noisy_critic_biases_gae_only_where_it_bootstraps():
    audited = sparring.audit("maze", "gae", "gae(lam=0)", value_noise=0.2, batches=1000)
    assert audited["gae"].intervals["bias"][0] < 0.005 < 0.1 < audited["gae(lam=0)"].bias


@pytest.mark.parametrize(
    ("method", "runner"), [("mars", "_as_policies"), ("role-baseline", "_in_a_row"), ("ha-dw", "one_by_one")]
)
def test_a_shortcut_is_taken_only_where_it_changes_nothing(method, runner):
    steps, batch, _ = sample_of("stopping", 30, 16, 4)
    chosen = auditing.fastest_runner(registry.build("estimator", method), steps, batch)
    assert chosen.__name__ == runner
    estimator = registry.build("estimator", method)
    expected = np.concatenate([estimator(steps.take(batch == index))["advantage"] for index in range(30)])
    assert_allclose(chosen(registry.build("estimator", method), steps, batch), expected, atol=1e-9)


def test_the_whole_catalogue_is_measured_or_marked():
    audited = sparring.audit("maze", batches=10)
    assert {found.method for found in audited.methods} | {*audited.not_applicable} == {
        "oracle",
        *registry.names("estimator"),
    }
    assert len(audited.not_applicable) == 17
    assert audited.not_applicable["ktae"] == "It works on tokens."
    assert all(held for found in audited.methods for held in found.invariances.values())


def test_a_language_model_gives_its_own_hidden_states(tiny):
    names = ("bipace(radius=2)", "bipace(radius=0)", "gigpo")
    audited = sparring.audit("stopping", *names, policy=f"hf:{tiny()}", batches=20)
    together, apart, gigpo = (audited[name].alignment for name in names)
    assert together != pytest.approx(gigpo, abs=1e-4)
    assert apart == pytest.approx(gigpo)  # with exact states, a table gets the same gradient from both


@pytest.mark.parametrize(
    ("bias", "reach", "shown"),
    [
        (0.00402, 0.00398, "0.00402 ±0.00398 *"),
        (0.00398, 0.00402, "0.0040 ±0.0040"),
        (2e-5, 1e-5, "0.00002 ±0.00001 *"),
        (2e-16, 0, "0.0000 ±0.0000"),
    ],
)
def test_the_digits_of_a_bias_agree_with_its_verdict(monkeypatch, bias, reach, shown):
    audited = sparring.audit("stopping", "oracle", batches=3)
    found = audited["oracle"]
    found = replace(found, bias=bias, intervals=found.intervals | {"bias": (bias - reach, bias + reach)})
    monkeypatch.setattr(sparring, "audit", lambda *names, **options: replace(audited, methods=[found]))
    assert re.search(rf" {re.escape(shown)} +\d", cli_here("audit", "stopping").stdout)


def test_an_equilibrium_has_no_gradient():
    assert "is 0, as at an equilibrium" in cli_here("audit", "openspiel:matrix_rps").stdout


def test_the_command():
    command = ("audit", "kuhn", "--method", "gigpo(gamma=1)", "--method", "hae", "--batches", 50)
    assert "Not applicable: hae. It needs switch" in cli_here(*command).stdout
    methods = json.loads(cli(*command, "--json").stdout)["methods"]
    assert [found["method"] for found in methods] == ["reinforce", "oracle", "gigpo(gamma=1)"]
    assert {"alignment", "bias", "noise"} <= methods[2]["agents"]["player_1"].keys() <= methods[2].keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 10}, "multiple of group_size"),
        ({"batches": 1}, "3 or more"),
        ({"against": "grp"}, "Did you mean 'grpo'"),
        ({"policy": "mcts:5"}, "does not know its own probabilities"),
        ({"max_states": 5}, "too large to enumerate"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(SparringError, match=message):
        sparring.audit("kuhn", "grpo", **options)


def test_an_estimator_that_counts_its_calls_gets_one_for_each_batch():
    class Late:
        calls = 0

        def __call__(self, steps):
            self.calls += 1
            return {"advantage": steps["reward"] * ~steps["invalid"]}

    sparring.audit("stopping", late := Late(), batches=400)
    assert late.calls == 400


def test_a_broken_estimator_is_an_error_and_a_false_claim_is_not():
    def bare(steps):
        return steps["reward"]

    def root(steps):
        return {"advantage": np.where(steps["reward"] <= 1, steps["reward"], np.nan)}

    with pytest.raises(SparringError, match="bare must return a dict"):
        sparring.audit("maze", bare, batches=3)
    root.invariances = ["shifted-rewards"]
    assert sparring.audit("maze", root, batches=3)["root"].invariances == {"shifted-rewards": False}


def test_near_an_equilibrium_noise_is_not_taken_for_bias():
    solver = sparring.load_policy("cfr", "kuhn")
    assert {sparring.audit("kuhn", "rloo", policy=solver, batches=40, seed=s)["rloo"].bias for s in range(8)} == {None}
