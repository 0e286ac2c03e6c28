"""Training on an enumerated game's graph: against the runner, and against a walk of OpenSpiel's own tree."""

import json
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pyspiel
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import SparringError
from sparring.learn.build import build_trainer
from sparring.learn.config import configure
from sparring.learn.sources.graph import GraphRollouts
from sparring.runs import Run
from tests.exact.slips import Bluff, Hand
from tests.helpers import run_contents
from tests.learn.test_learner import gradients  # noqa: F401

TABLE = {"game": "kuhn", "policy": "trainable-table", "evaluate": {"every": 0}}
KUHN = sparring.load_game("kuhn")


class OwnGame(Bluff):
    def __init__(self):
        super().__init__()


class CountingHand(Hand):
    def move(self, actions, reveal):
        return replace(super().move(actions, reveal), metrics={"moves": len(self.moves)})


class WithMetrics(Bluff):
    def __init__(self):
        super().__init__(CountingHand)


def trainer_of(**recipe):
    return build_trainer(configure(TABLE | recipe, {}, "The recipe"))


def on_graph(**recipe):
    return isinstance(trainer_of(**recipe).source.source, GraphRollouts)


def batch_of(trainer, update=1):
    with trainer.roles.learning():
        return trainer.source.next(update)


def episodes_of(steps):
    """Each episode as text, with all its columns but its numbers, and with rounded probabilities."""
    episodes = defaultdict(list)
    for row in steps.rows():
        kept = {name: x for name, x in sorted(row.items()) if name not in ("episode", "group") and x is not None}
        rounded = json.loads(json.dumps(kept), parse_float=lambda text: round(float(text), 3) + 0.0)
        episodes[row["episode"]].append(rounded)
    return Counter(map(json.dumps, episodes.values()))


@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"policy": "network"},
        {"policy": "MODEL"},
        {"policy": "MODEL", "roles": {"player_1": {"policy": "random"}}},
        {"policy": "network", "roles": {"player_0": {}, "player_1": {"policy": "trainable-table", "train": True}}},
        {"game": f"{__name__}:OwnGame"},
        {"game": "openspiel:matrix_rps"},
    ],
    ids=["table", "network", "model", "frozen", "two-roles", "own-game", "simultaneous"],
)
def test_the_rows_and_metrics_are_those_of_the_runner(tiny, recipe):
    recipe = {key: f"hf:{tiny()}(temperature=20)" if x == "MODEL" else x for key, x in recipe.items()}
    trainers = [trainer_of(**recipe, graph=graph, episodes=1500) for graph in (True, False)]
    ours, theirs = (batch_of(trainer, update=2) for trainer in trainers)
    assert [set(steps["episode"]) for steps in (ours, theirs)] == [set(range(1500, 3000))] * 2
    simulated, played = episodes_of(ours), episodes_of(theirs)
    assert set(simulated) == set(played)
    assert all(abs(simulated[key] - count) < 5 * (simulated[key] + count) ** 0.5 for key, count in played.items())
    assert trainers[0].source.metrics == pytest.approx(trainers[1].source.metrics, rel=0.05, abs=0.2)
    first = ours["agent"][0]  # which has a row in every episode
    earned = ours["reward"][ours["agent"] == first].sum()
    assert trainers[0].source.metrics[f"return/{first}"] == pytest.approx(earned / 1500)


@pytest.mark.parametrize("exploration", [0, 0.5])
def test_a_group_shares_its_cards(exploration):
    rows = batch_of(trainer_of(episodes=120, group_size=8, exploration=exploration)).rows()
    assert len({(row["group"], row["agent"], row["observation"].split()[-1]) for row in rows}) == 15 * 2
    assert all(row["group"] == row["episode"] // 8 for row in rows)


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ({"pool": {"mode": "lagged"}}, "with pool"),
        ({"rewards": {"player_0": {"player_1": 1}}}, "with rewards"),
        ({"game": ["kuhn", "leduc"]}, "several games"),
        ({"game": "leduc", "evaluate": {"max_states": 100}}, "evaluate.max_states"),
        ({"game": f"{__name__}:WithMetrics"}, "metrics or are truncations"),
        ({"max_turns": 2}, "max_turns"),
        ({"roles": {"player_1": {"policy": "mcts:2"}}}, "player_1 does not know its own probabilities"),
        ({"learner": {"estimator": "remax"}}, "greedy_return"),
        ({"policy": "network", "learner": "sac"}, "sac does not learn from its policy's own play"),
    ],
)
def test_what_needs_the_runner_gets_it_or_is_told_why(recipe, reason):
    assert not on_graph(**recipe)
    with pytest.raises(SparringError, match=f"`graph` needs play on the game's graph.*{reason}"):
        trainer_of(**recipe, graph=True)


def test_it_is_chosen_where_a_batch_has_as_many_episodes_as_there_are_views():
    assert [on_graph(episodes=episodes) for episodes in (11, 12)] == [False, True]
    assert [on_graph(game="leduc", episodes=episodes) for episodes in (287, 288)] == [False, True]
    assert (on_graph(episodes=1, graph=True), on_graph(graph=False)) == (True, False)
    with pytest.raises(SparringError, match=r"`exploration` needs .* Leave out graph=false"):
        trainer_of(exploration=0.5, graph=False)


def skewed(trainer):
    """Give a table logits far from uniform, and return its probabilities of a bet by agent and observation."""
    policy, rng, bets = trainer.roles.policy, np.random.default_rng(0), {}
    for state, _ in walk(lambda *_: 0.5):
        if not state.is_terminal() and key_of(state) not in bets:
            logit = rng.normal(0, 1.5)
            policy.assign(*key_of(state), "pass", 0.0)
            policy.assign(*key_of(state), "bet", logit)
            bets[key_of(state)] = 1 / (1 + np.exp(-logit))
    return bets


def key_of(state):
    return f"player_{state.current_player()}", KUHN.observe(state, state.current_player())


def walk(bet, state=None, reach=1.0):
    """Every history of Kuhn poker after the deal, with its probability."""
    state = state or pyspiel.load_game("kuhn_poker").new_initial_state()
    if state.is_chance_node():
        ways = state.chance_outcomes()
    else:
        yield state, reach
        ways = [] if state.is_terminal() else [(0, 1 - bet(*key_of(state))), (1, bet(*key_of(state)))]
    for action, chance in ways:
        yield from walk(bet, state.child(action), reach * chance)


def expected_gradient(bets, exploration):
    """In each logit of a bet, summed over a hand. A state counts as often as its agent's exploration gets there."""

    def value(state, player):
        ends = walk(lambda *key: bets[key], state)
        return sum(reach * end.returns()[player] for end, reach in ends if end.is_terminal())

    gradient = defaultdict(float)
    for explorer in ("player_0", "player_1"):

        def behaviour(agent, observation, explorer=explorer):
            return (1 - exploration) * bets[agent, observation] + exploration / 2 if agent == explorer else None

        explored = walk(lambda *key: behaviour(*key) or bets[key])
        for (state, usual), (_, reach) in zip(walk(lambda *key: bets[key]), explored, strict=True):
            if not state.is_terminal():
                key, player = key_of(state), state.current_player()
                gain = value(state.child(1), player) - value(state.child(0), player)
                gradient[key] += (reach if key[0] == explorer else usual) * bets[key] * (1 - bets[key]) * gain / 2
    return np.array([gradient[key] for key in bets])


@pytest.mark.parametrize("exploration", [0, 0.8])
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "sampled"])
def test_the_gradient_is_that_of_a_walk_of_the_tree(gradients, exploration, exact):  # noqa: F811
    learner = {"estimator": "state-baseline", "loss": "reinforce(aggregate=token-sum)", "max_grad_norm": 0}
    trainer = trainer_of(exact_gradient=exact, exploration=exploration, episodes=100_000, learner=learner)
    bets = skewed(trainer)
    trainer.roles.update(trainer.roles.credit(batch_of(trainer)))
    found, expected = -gradients[0][1:24:2].numpy(), expected_gradient(bets, exploration)
    if exact:  # it has the scale of a batch with as many rows
        assert_allclose(found / np.linalg.norm(found), expected / np.linalg.norm(expected), atol=1e-12)
    else:
        assert_allclose(found / 100_000, expected, atol=4.5e-3)  # 4 standard errors
        assert np.abs(expected - expected_gradient(bets, 0.8 - exploration)).max() > 1e-2


def test_an_exact_update_has_the_scale_of_a_sampled_one_and_the_policys_own_returns(gradients):  # noqa: F811
    returns = []
    for recipe in ({"exact_gradient": True}, {"episodes": 100_000}, {"episodes": 100_000, "exploration": 0.8}):
        trainer = trainer_of(**recipe, learner={"estimator": "state-baseline"})
        bets = skewed(trainer)
        trainer.roles.update(trainer.roles.credit(batch_of(trainer)))
        returns.append(trainer.source.metrics["return/player_0"])
    assert_allclose(gradients[0], gradients[1], atol=1e-3)
    value = sum(reach * end.returns()[0] for end, reach in walk(lambda *key: bets[key]) if end.is_terminal())
    assert returns == pytest.approx([value] * 3, abs=0.03)
    assert returns[0] == pytest.approx(value, abs=1e-12)


def test_the_average_weights_each_update_by_its_number_and_its_reach(tmp_path):
    recipe = TABLE | {"updates": 3, "checkpoint_every": 1, "learner": {"learning_rate": 0.7}, "evaluate": {"every": 3}}
    run = sparring.train(recipe, out=tmp_path / "run")
    first, second = (f"Moves so far: {moves}. Your card: queen" for moves in ("none", "you pass, opponent bet"))

    def chances(name, observation):
        view = sparring.View(observation=observation, actions=["pass", "bet"])
        return np.array(sparring.load_policy(f"{run.path}@{name}").distribution("player_0", view))

    weights = [(update + 1) * chances(update, first)[0] for update in range(3)]
    expected = np.average([chances(update, second) for update in range(3)], 0, weights)
    assert_allclose(chances("average", second), expected)
    judged = sparring.exploit("kuhn", f"{run.path}@average").exploitability
    assert run.metrics["average_exploitability"] == pytest.approx(judged)
    assert judged != pytest.approx(run.metrics["exploitability"], abs=0.01)


def test_a_networks_average_is_judged_as_the_table_that_is_stored(tmp_path):
    """A network sees suits, and the table does not."""
    recipe = {"game": "leduc", "policy": "network", "updates": 3, "graph": True, "learner": {"learning_rate": 0.05}}
    run = sparring.train(recipe, out=tmp_path / "run")
    judged = sparring.exploit("leduc", f"{run.path}@average").exploitability
    assert run.metrics["average_exploitability"] == pytest.approx(judged)


def test_a_run_against_an_average_keeps_its_own_copy(tmp_path):
    first = sparring.train(TABLE | {"updates": 2}, out=tmp_path / "first").path
    recipe = TABLE | {"roles": {"player_1": {"policy": f"{first}@average"}}, "updates": 2}
    whole = sparring.train(recipe, out=tmp_path / "whole")
    sparring.train(recipe | {"updates": 1}, out=tmp_path / "parts")
    sparring.train(TABLE | {"updates": 1, "graph": False}, out=first, force=True)
    assert sparring.train(resume=tmp_path / "parts", settings={"updates": 2}).metrics == whole.metrics
    with pytest.raises(SparringError, match=r"There is no .*first@average: only a run that plays on its game's graph"):
        sparring.load_policy(f"{first}@average")


@pytest.mark.parametrize(
    "recipe",
    [
        {"exploration": 0.5, "learner": {"kl_coef": 0.2, "reference_every": 2, "reference_rate": 0.5}},
        {
            "exact_gradient": True,
            "policy": "network",
            "learner": {"loss": "mmd(magnet=reference)", "reference_every": 2},
        },
        {"warm_start": {"teacher": "random", "updates": 1}, "learner": {"loss": "neurd"}},
    ],
    ids=["exploration", "exact", "warm-start"],
)
def test_a_run_resumes_exactly(tmp_path, recipe):
    recipe = TABLE | recipe | {"updates": 6, "evaluate": {"every": 3}}
    whole = sparring.train(recipe, out=tmp_path / "whole")
    sparring.train(recipe | {"updates": 3}, out=tmp_path / "parts")
    resumed = sparring.train(resume=tmp_path / "parts", settings={"updates": 6})
    assert resumed.history == whole.history
    assert Run(resumed.path).checkpoint().average.read_text() == Run(whole.path).checkpoint().average.read_text()
    last = max(run_contents(whole.path)["weights"])
    assert run_contents(resumed.path)["weights"][last] == run_contents(whole.path)["weights"][last]
    assert bool(Run(whole.path).step_files()) != recipe.get("exact_gradient", False)
