from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
from open_spiel.python.algorithms import exploitability, policy_aggregator

import sparring
from sparring import Interrupted, SparringError, load_game, load_policy
from sparring.bridges import to_openspiel
from sparring.exact.graph import GameGraph
from sparring.exact.values import best_response
from sparring.learn.config import Config, PoolSettings
from sparring.learn.sources.meta_game import MetaGame
from sparring.policies.distribution import Stated
from sparring.runs import Run
from tests.helpers import run_contents
from tests.learn.test_resume import signal_at
from tests.learn.test_roles import steps_of

SHORT = {"updates": 7, "episodes": 32, "steps_every": 1, "pool.every": 2, "evaluate.every": 2}
SAMPLED = {"evaluate.max_states": 1, "evaluate.episodes": 4, "pool.payoff_episodes": 10}


def from_table(strategy):
    return Stated(lambda agent, view: list(strategy[agent][view.observation].values()))


def meta_game_of(name, members, max_states=10_000, **settings):
    """`members` is a list of policies, which may grow. Also gives what brings the meta-game up to date with it."""
    game = load_game(name)
    seating = dict.fromkeys(game.agents, ("learner", load_policy("random")))
    pool = PoolSettings(mode="psro", **settings)
    config = Config(game=name, pool=pool, evaluate={"every": 1, "max_states": max_states})
    meta = MetaGame(config, game, seating, game.agents, lambda member: nullcontext((str(member), members[member])))
    meta.update(range(len(members)))
    return meta, lambda: meta.update(range(len(members)))


def with_exact_responses(name, iterations, **settings):
    graph, members = GameGraph(load_game(name)), [load_policy("random")]
    meta, update = meta_game_of(name, members, **settings)
    for _ in range(iterations):
        mixture = graph.profile(dict.fromkeys(graph.agents, from_table(meta.average())))
        responses = [graph.strategy(best_response(graph, mixture, seat)) for seat in range(len(graph.agents))]
        members.append(from_table({agent: own[agent] for agent, own in zip(graph.agents, responses, strict=True)}))
        update()
    return meta, members


def test_with_exact_responses_it_is_the_double_oracle_and_solves_kuhn():
    meta, _ = with_exact_responses("kuhn", 12)
    metrics = meta.metrics(1)
    assert (metrics["pool/value"], metrics["average_exploitability"]) == pytest.approx((-1 / 18, 0), abs=1e-6)
    assert not np.allclose(*meta.weights.T)  # the seats differ


@pytest.mark.parametrize(("name", "solver"), [("kuhn", "nash"), ("three-player-kuhn", "uniform")])
def test_the_mixture_is_as_exploitable_as_openspiels_aggregate(name, solver):
    meta, members = with_exact_responses(name, 3, meta_solver=solver)
    spiel, theirs = load_game(name).spiel, [to_openspiel(name, member) for member in members]
    seats = list(range(spiel.num_players()))
    weights = meta.weights.T.tolist() if solver == "nash" else [[0.25] * 4] * 3
    aggregate = policy_aggregator.PolicyAggregator(spiel).aggregate(seats, [theirs] * len(seats), weights)
    expected = exploitability.nash_conv(spiel, aggregate) / len(seats)
    assert meta.metrics(1)["average_exploitability"] == pytest.approx(expected)


def test_each_seat_draws_from_its_own_side_of_the_equilibrium():
    # The first seat has rock or paper, the second rock or scissors.
    moves = [{"player_0": "Rock", "player_1": "Rock"}, {"player_0": "Paper", "player_1": "Scissors"}]
    members = [Stated(lambda agent, view, x=x: [float(a == x[agent]) for a in view.actions]) for x in moves]
    meta, _ = meta_game_of("openspiel:matrix_rps", members)
    assert np.array(meta.state_dict()["payoffs"])[..., 0].tolist() == [[0, 1], [1, -1]]
    assert meta.metrics(1)["pool/value"] == pytest.approx(1 / 3)
    drawn = Counter(tuple(meta.draw(seed).values()) for seed in range(9000))
    assert [drawn[pair] / 9000 for pair in sorted(drawn)] == pytest.approx([4 / 9, 2 / 9, 2 / 9, 1 / 9], abs=0.02)


def test_a_game_that_is_too_large_has_sampled_payoffs():
    members = [Stated(lambda agent, view: [1.0, 0.0]), Stated(lambda agent, view: [0.0, 1.0])]  # to pass, and to bet
    meta, _ = meta_game_of("kuhn", members, max_states=1, payoff_episodes=100)
    [[passes, folds], [steals, bets]] = meta.state_dict()["payoffs"]
    assert (folds, steals) == ([-1, 1], [1, -1])
    assert bets == pytest.approx([2 * passes[0], -2 * passes[0]])  # the same deals, for twice the stake
    assert passes[0] == pytest.approx(0, abs=0.4)
    assert meta.average() is None


@pytest.mark.parametrize(
    "changes",
    [
        {},
        SAMPLED,
        {"pool.meta_solver": "uniform", "game": "three-player-kuhn"},
        {"policy": "network", "learner.learning_rate": 0.01},
    ],
    ids=["exact", "sampled", "fictitious play", "network"],
)
def test_a_run_resumes_exactly_and_its_mixture_plays(tmp_path, changes):
    settings = SHORT | {"pool.fixed": ["cfr:2"]} | changes
    whole = sparring.train("kuhn-psro", out=tmp_path / "whole", settings=settings)
    with pytest.raises(Interrupted):
        sparring.train("kuhn-psro", out=tmp_path / "stopped", settings=settings, progress=signal_at(4))
    resumed = sparring.train(resume=(tmp_path / "stopped").rename(tmp_path / "moved"))
    assert run_contents(resumed.path) == run_contents(whole.path)
    saved = [Run(run.path).checkpoint().read_pool()["meta_game"] for run in (whole, resumed)]
    assert saved[0] == saved[1]
    assert saved[0]["members"] == [0, "fixed:0", 2, 4, 6]

    labels = ["learner@0", "fixed:0", "learner@2", "learner@4", "learner@6"]
    for row in steps_of(whole).rows():
        assert row["trained"] or saved[0]["weights"][row["agent"]][labels.index(row["policy"])] > 0
    game, average = changes.get("game", "kuhn"), f"{resumed.path}@average"
    assert sparring.play(game, average, episodes=20).results.outcomes() == {"finished": 20}
    if changes is not SAMPLED:
        assert sparring.exploit(game, average).exploitability == pytest.approx(whole.metrics["average_exploitability"])


def test_a_mixture_that_is_no_table_enters_an_arena_and_another_run(tmp_path):
    average = f"{sparring.train('kuhn-psro', out=tmp_path / 'run', settings=SHORT | SAMPLED).path}@average"
    sparring.arena("kuhn", average, "random", budget=4, out=tmp_path / "arena")
    assert sparring.arena(resume=tmp_path / "arena", budget=8).games == 8
    against = {"updates": 1, "episodes": 8, "roles.player_1.policy": average}
    sparring.train("kuhn-table", out=tmp_path / "response", settings=against)
    (tmp_path / "run").rename(tmp_path / "gone")
    assert sparring.train(resume=tmp_path / "response", settings={"updates": 2}).metrics["update"] == 2


def test_a_mixture_keeps_to_one_policy_for_an_episode():
    policies = [lambda view, move=move: move for move in "AB"]
    mixture = {"kind": "mixture", "policies": policies, "weights": {"player_0": [3, 1], "player_1": [0, 1]}}
    moves = {}
    for row in sparring.play("ipd(rounds=3)", mixture, episodes=600).steps.rows():
        moves[row["agent"], row["episode"]] = moves.get((row["agent"], row["episode"]), "") + row["action"]
    shares = {key: count / 600 for key, count in Counter((agent, x) for (agent, _), x in moves.items()).items()}
    expected = {("player_0", "AAA"): 0.75, ("player_0", "BBB"): 0.25, ("player_1", "BBB"): 1}
    assert shares == pytest.approx(expected, abs=0.07)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mixture(policies=[random, random], weights=[1])", "needs as many weights"),
        ("mixture(policies=[random], weights=[0])", "one above 0"),
        ("mixture(policies=[random], weights=[-1])", "greater than or equal to 0"),
        ({"kind": "mixture", "policies": ["random"], "weights": {"player_0": [1]}}, "no weights for player_1"),
    ],
)
def test_a_bad_mixture(spec, message):
    with pytest.raises(SparringError, match=message):
        sparring.play("kuhn", spec, episodes=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"game": "three-player-kuhn"}, "has 3, and is scored as margin. Set pool.meta_solver=uniform"),
        ({"game": "ipd(rounds=2)"}, "is scored as solo"),
        ({"game": ["kuhn", "leduc"]}, "solves one game"),
        ({"pool.share": 0.5}, "pool.share has no effect in the mode psro"),
        ({"pool.mode": "random", "pool.meta_solver": "uniform"}, "pool.meta_solver has no effect in the mode random"),
    ],
)
def test_bad_settings(tmp_path, changes, message):
    with pytest.raises(SparringError, match=message):
        sparring.train("kuhn-psro", out=tmp_path, settings=SHORT | changes)


@pytest.mark.slow
def test_a_language_model_is_solved_for_exactly_and_cannot_play_ahead(tiny, tmp_path):
    settings = SHORT | {"policy": f"hf:{tiny('wide-llama')}(layers=1)", "learner.learning_rate": 0.01, "updates": 3}
    trained = sparring.train("kuhn-psro", out=tmp_path / "run", settings=settings)
    exact = sparring.exploit("kuhn", f"{trained.path}@average")
    assert exact.values["player_0"] == pytest.approx(trained.metrics["pool/value"])
    with pytest.raises(SparringError, match="Set max_staleness=0"):
        sparring.train("kuhn-psro", out=tmp_path / "ahead", settings=settings | {"max_staleness": 1})


@pytest.mark.slow
def test_the_recipe_learns(tmp_path):
    metrics = sparring.train("kuhn-psro", out=tmp_path).metrics
    assert metrics["average_exploitability"] < 0.03
    assert metrics["pool/value"] == pytest.approx(-1 / 18, abs=0.02)
