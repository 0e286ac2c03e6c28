"""Tables of values and counted models: q-learning, mapped-q, rosac, sqirl, dr-sac, rf-express and lamps."""

from math import e, exp, log, sqrt

import numpy as np
import pytest
from scipy.optimize import brentq
from typer.testing import CliRunner

import sparring
from sparring import SparringError, Steps
from sparring.cli.app import app
from sparring.exact import EffectiveHorizon, effective_horizon
from sparring.exact.graph import GameGraph
from sparring.exact.values import best_response, state_values
from sparring.learn import LearnerContext
from sparring.learn.algorithms.base import build_learner
from sparring.learn.algorithms.tabular.base import Move
from sparring.learn.algorithms.tabular.dr_sac import worst_mean
from sparring.learn.algorithms.tabular.model import CountedModel, bellman
from sparring.policies import QTable, TableState
from tests.methods.table_toys import DOORS, Mine, Steps3, Written, goes_on, lamps_among_two, sure, train, value
from tests.networks.toys import assert_resumes_exactly

approx = pytest.approx
ME = "player_0"
RECIPES = ["maze-q-learning", "maze-lamps", "stopping-sqirl", "stopping-dr-sac", "lock-rf-express"]
ALL = ["q-learning", "mapped-q", "sqirl", "dr-sac", "rf-express"]


def attached(spec, agents=(ME,), **context):
    learner = build_learner(spec)
    learner.attach(QTable(), LearnerContext(agents=agents, updates=1, **context))
    return learner


def table(*episodes, **last):
    """Each row is an observation, an action among a and b, and a reward. `last` joins each episode's last row."""
    ending = {"terminated": not last.get("truncated"), **last}
    return Steps(
        [
            {"episode": number, "observation": seen, "legal": ["a", "b"], "action": action, "reward": float(reward)}
            | (ending if index == len(rows) else dict.fromkeys(ending))
            for number, rows in enumerate(episodes)
            for index, (seen, action, reward) in enumerate(rows, 1)
        ]
    )


def level(number):
    return TableState(ME, f"You are on level {number}.", ("stop", "go") if number < 3 else ("stop",))


def counted_stopping():
    """Each move of `stopping` five times, in its exact shares."""
    stops = [Move(level(n), "stop", gold, None) for n, gold in enumerate((0, 1, 0.5, 2))]
    return CountedModel(
        stops + [Move(level(n), "go", 0, level(n + 1) if k else None) for n in range(3) for k in range(5)]
    )


def test_q_learning_steps_in_order_of_play():
    learner = attached("q-learning(learning_rate=0.5, gamma=0.9)")
    learner.update(table(*[[("x", "a", 1), ("y", "b", 4)]] * 2))
    assert learner.policy.values == {
        (ME, "x"): {"a": approx(0.25 + (1 + 0.9 * 2) / 2), "b": 0},
        (ME, "y"): {"a": 0, "b": 3},
    }


@pytest.mark.parametrize(
    "spec", ["q-learning(learning_rate=1, gamma=0.5)", "dr-sac(gamma=0.5)", "rf-express(gamma=0.5)"]
)
@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ({"next_observation": "y", "next_legal": ["a", "b"]}, 1),
        ({"truncated": True, "next_observation": "y", "next_legal": ["a", "b"]}, 1 + 8 / 2),
        ({"truncated": True, "next_observation": "y", "next_legal": ["a"]}, 1 + 2 / 2),
        ({"truncated": True, "next_observation": "y"}, 1 + 8 / 2),
        ({"truncated": True}, None),
    ],
    ids=["terminated", "truncated", "best-is-illegal", "legal-as-before", "unknown"],
)
def test_only_truncation_is_bootstrapped_and_only_from_legal_moves(spec, last, expected):
    learner = attached(spec)
    learner.update(table([("y", "a", 2)], [("y", "b", 8)]))
    learner.update(table([("x", "a", 1)], **last))
    assert learner.policy.values.get((ME, "x"), {}).get("a") == approx(expected)


def test_the_table_explores_only_in_training_and_never_plays_what_is_illegal():
    learner = attached("q-learning(epsilon=0.3)")
    learner.policy.values[ME, "x"] = {"a": -1.0, "b": -2.0, "c": 5.0}
    view = sparring.View(observation="x", actions=["a", "b"])
    requests = [sparring.Request(view=view, agent=ME, seed=seed) for seed in range(1000)]
    with learner.exploring():
        actions = [decision.action for decision in learner.policy.act(requests)]
    assert set(actions) == {"a", "b"}
    assert actions.count("b") == approx(150, abs=40)
    assert {decision.action for decision in learner.policy.act(requests)} == {"a"}


def test_q_learning_solves_the_maze_and_its_table_is_saved(tmp_path):
    run = sparring.train("maze-q-learning", out=tmp_path / "run")
    [written] = run.path.glob("checkpoints/*20/table.json")
    for policy in (run.path, f"table:{written}"):
        assert value("maze", policy) == approx(1)
    assert sparring.load_policy(run.path).values == run.policy.values
    with pytest.raises(SparringError, match="match no state of lock"):
        sparring.load_policy(run.path, "lock")


@pytest.mark.parametrize("channels", ["one", "signs"])
def test_without_a_mapping_it_is_q_learning_at_the_product_of_the_rates(channels):
    random = np.random.default_rng(0)
    rows = [[(random.choice([*"xyz"]), random.choice([*"ab"]), random.normal()) for _ in range(5)] for _ in range(20)]
    plain, mixed = (
        attached("q-learning(learning_rate=0.1)"),
        attached(f"q-learning(learning_rate=0.5, mix=0.2, channels={channels})"),
    )
    plain.update(table(*rows))
    mixed.update(table(*rows))
    assert mixed.policy.values == {key: approx(row) for key, row in plain.policy.values.items()}


@pytest.mark.parametrize(("mix", "settles", "better"), [(1, 0.3, "b"), (0.1, 0.4835, "a"), (0.01, 0.4984, "a")])
def test_a_logarithm_undervalues_luck_unless_it_is_averaged_first(mix, settles, better):
    learner, state = attached(f"log-q(mix={mix}, channels=one, learning_rate=1e-6)"), TableState(ME, "x", ("a", "b"))

    def drift(q):
        learner.policy.assign(state, [q, 0.4])
        learner.learn_moves(Move(state, "a", reward, None) for reward in (0.1, 0.9))
        return learner.policy.q(state)[0] - q

    assert drift(0.1) > 0 > drift(0.9)
    assert brentq(drift, 0.1, 0.9) == approx(settles, abs=5e-5)
    assert learner.policy.greedy(learner.policy.q(state)) == [better == "a", better == "b"]


def test_mapped_q_is_logarithmic_up_to_one_and_then_straight():
    learner = attached("mapped-q(mix=1, learning_rate=0.5)")
    learner.update(table([("x", "a", 9)], [("x", "b", -0.5)]))
    floor = 0.01687
    assert learner.policy.values[ME, "x"] == approx(
        {"a": (log(floor) + 8) / 2 + 1 - floor, "b": floor - sqrt(floor / 2)}
    )


def test_planning_in_the_counted_model_gives_the_exact_values():
    graph = GameGraph(sparring.load_game("stopping"))
    exact = state_values(graph, best_response(graph, graph.uniform(), 0))[:, 0]
    q, _ = counted_stopping().plan(bellman(1))
    assert [max(q[level(n)]) for n in range(4)] == approx([exact[graph.number_of[n]] for n in range(4)])
    assert q[level(0)] == approx([0, 1.024])


def test_planning_goes_round_a_cycle():
    state = TableState(ME, "x", ("a",))
    assert CountedModel([Move(state, "a", 1, state)]).plan(bellman(0.9))[0][state] == approx([10], abs=1e-4)


@pytest.mark.parametrize(("radius", "worst"), [(0.1, 0.2802), (1e-12, 0.5), (log(2), 0), (3, 0)])
def test_the_worst_mean_of_a_coin(radius, worst):
    [found], [b] = worst_mean(np.array([[0.5, 0.5, 0]]), np.array([[0, 1, -7.0]]), radius)
    assert found == approx(worst, abs=5e-5)
    assert radius != 0.1 or b == approx(1.060, abs=5e-4)


def test_the_dual_agrees_with_a_search_over_the_chances():
    share = brentq(lambda p: p * log(p / 0.3) + (1 - p) * log((1 - p) / 0.7) - 0.25, 1e-9, 0.3)
    assert worst_mean(np.array([[0.3, 0.7]]), np.array([[900, -50.0]]), 0.25)[0] == approx([950 * share - 50])


@pytest.mark.parametrize(
    ("radius", "start", "stops"), [(0.1, 0.6048, True), (0, 1.024, False), (0.0244, None, False), (0.0246, None, True)]
)
def test_dr_sac_stops_early_in_the_mine(radius, start, stops):
    q, _ = counted_stopping().plan(attached(f"dr-sac(radius={radius}, gamma=1)").backup, temperature=1e-6)
    assert start is None or q[level(0)][1] == approx(start, abs=5e-5)
    assert (q[level(1)][0] > q[level(1)][1]) == stops


def test_dr_sac_backs_up_soft_values():
    learner = attached("dr-sac(entropy_coef=2, gamma=1)")
    learner.update(table([("x", "a", 0), ("y", "a", 2)], [("y", "b", 0)]))
    assert learner.policy.values[ME, "x"]["a"] == approx(2 * log(e + 1))


def test_dr_sac_holds_up_in_a_worse_mine(tmp_path):
    run = sparring.train("stopping-dr-sac", out=tmp_path)
    assert value("stopping", run.policy) == approx(0.8)
    assert value(Mine(0.4), run.policy) == approx(0.6)  # where going to the end earns 0.432


@pytest.mark.parametrize(("depth", "earns", "going_on"), [(1, 0.8, [0.736, 0.84]), (2, 1.024, [0.8, 1.28, 1.6])])
@pytest.mark.slow
def test_sqirl_needs_two_steps_in_the_mine(tmp_path, depth, earns, going_on):
    run = sparring.train("stopping-sqirl", out=tmp_path, settings={"learner.depth": depth, "episodes": 2000})
    assert run.metrics["score"] == approx(earns)
    assert [run.policy.q(level(n))[1] for n in range(len(going_on))] == approx(going_on, abs=0.1)


def test_sqirl_fixes_one_step_in_each_update():
    learner = attached("sqirl(depth=2, gamma=1)")
    learner.update(table([("x", "a", 0), ("y", "a", 4)], [("x", "a", 0), ("y", "b", 0)], [("x", "b", 3)]))
    assert learner.policy.values == {(ME, "x"): {"a": 4, "b": 3}}
    view = sparring.View(observation="x", actions=["a", "b"])
    with learner.exploring():
        first, later = learner.policy.act([sparring.Request(view=view, agent=ME, memory=step) for step in (None, 1)])
    assert (first.columns["logprob"], first.memory, later.columns["logprob"]) == (0, 1, log(0.5))
    learner.update(table([("x", "a", 9), ("y", "b", 1)], [("x", "a", 9), ("x", "b", 7)]))
    assert learner.policy.values == {(ME, "x"): {"a": 4, "b": 3}, (ME, "y"): {"a": 0, "b": 1}}


class Tie(Written):
    """Under random play both first moves are worth 1, but only one is optimal."""

    def __init__(self):
        self.moves = {"start": {"a": sure("end", 1), "b": sure("on")}, "on": {"a": sure("end", 2), "b": sure("end")}}


def test_the_effective_horizon():
    assert effective_horizon("stopping") == EffectiveHorizon(2, approx(1.28 - 1))
    assert effective_horizon("lock(length=50)") == EffectiveHorizon(1, approx(2**-49, abs=0))
    assert effective_horizon(Tie()) == EffectiveHorizon(2, approx(1))
    with pytest.raises(SparringError, match="for one agent"):
        effective_horizon("kuhn")


def test_check_gives_the_effective_horizon_where_there_is_one():
    assert sparring.check(Tie(), episodes=2).effective_horizon.depth == 2
    assert sparring.check(sparring.load_game("kuhn"), episodes=2).effective_horizon is None


@pytest.mark.slow
def test_check_prints_the_effective_horizon():
    printed = " ".join(CliRunner().invoke(app, ["check", "stopping", "--episodes", "2"]).output.split())
    assert "Q_2 of random play is optimal, with a gap of 0.28." in printed


def test_the_bonus_of_rf_express():
    assert attached("rf-express").bonus(10_000, 2, 2, 2) == approx(0.1804, abs=5e-5)
    assert attached("rf-express(power=0.5)").bonus(10_000, 2, 2, 2) == approx(2 * sqrt(30.060 / 10_000), abs=1e-6)


@pytest.mark.parametrize("power", [1, 0.5])
def test_rf_express_covers_the_lock_in_eleven_episodes_and_its_log_serves_offline(tmp_path, power):
    run = sparring.train("lock-rf-express", out=tmp_path / "log", settings={"learner.power": power})
    assert run.history[10]["tried"] < run.history[11]["tried"] == 20
    offline = train(tmp_path / "plan", "lock(length=10)", "dr-sac(plays=false)", 1, 1, data=str(run.path / "steps"))
    assert value("lock(length=10)", offline.policy) == value("lock(length=10)", run.policy) == 1


def test_rf_express_bounds_the_error_whatever_the_rewards():
    def beta(n):
        return log(3 * 2 * 2 * 2 / 0.1) + 2 * log(8 * e * (n + 1))

    learner = attached("rf-express")
    learner.update(table(*[[("x", a, 5), ("y", b, -3)] for a, b in ("aa", "ab", "ab", "bb")]))
    with learner.exploring():
        assert learner.bound == approx(60 * beta(1) + 1.5 * 60 * beta(1))


@pytest.mark.parametrize(("rule", "doors", "sure_of"), [("min", [0, 3.6], 4), ("mean", [4.5, 3.6], 0)])
def test_rosac_takes_the_door_that_is_good_for_every_subtask(tmp_path, rule, doors, sure_of):
    run = train(tmp_path, DOORS, f"rosac(next={rule}, gamma=0.9, learning_rate=1, epsilon=1)", 3, 30)
    assert [*run.policy.values[ME, "start\n0 of 2 are done. The subtask is door."].values()] == approx(doors)
    assert value(DOORS, run.policy) == approx(sure_of)


def test_rosac_with_one_subtask_to_pick_is_q_learning(tmp_path):
    game = DOORS | {"goals": {"door": "door", "a": "goal a"}}
    steps = sparring.play(game, "random", episodes=20).steps
    robust, plain = attached("rosac", (ME, "adversary")), attached("q-learning")
    robust.update(steps)
    plain.update(steps.take(steps["agent"] == ME))
    assert {key: robust.policy.values[key] for key in plain.policy.values} == plain.policy.values
    assert max(plain.policy.values[ME, "start\n0 of 2 are done. The subtask is door."].values()) > 0


@pytest.mark.parametrize("limit", [1, 2])
def test_rosac_bootstraps_an_episode_that_is_cut_off_at_a_pick(limit):
    learner = attached("rosac(gamma=0.9, learning_rate=1)", (ME, "adversary"))
    start = TableState(ME, "start\n0 of 2 are done. The subtask is door.", ("left", "right"))
    learner.update(sparring.play(DOORS, "random", episodes=60).steps)
    learner.policy.assign(start, [-1, -1])
    learner.update(sparring.play(DOORS, "random", episodes=20, max_turns=limit).steps)
    assert learner.policy.q(start) == approx([0, 3.6])


def test_subtasks_keeps_the_contracts():
    assert sparring.check(sparring.load_game(DOORS), episodes=4).problems == []


@pytest.mark.parametrize(("fit", "useful"), [("moments", 0.9526), ("errors", 0.0474)])
def test_moments_find_the_model_that_is_right_where_it_matters(fit, useful):
    candidates = [Steps3("later"), Steps3("first")]
    data = sparring.play(Steps3(), goes_on, episodes=1).steps
    learner = attached(
        {"kind": "lamps", "gamma": 1, "fit": fit, "candidates": candidates, "candidate_episodes": 20}, data=data
    )
    weights = [learner.update(data)["weight/0"] for _ in range(10)]
    assert weights[0] == approx(1 / (1 + exp(-0.3 if fit == "moments" else 0.3)))
    assert weights[-1] == approx(useful, abs=5e-5)


def test_lamps_plays_well_in_the_model_that_moments_choose(tmp_path):
    assert value(Steps3(), lamps_among_two(tmp_path, "moments", updates=30).policy) == 1


def test_lamps_plans_only_in_the_experts_states():
    data = table([("x", "a", 1)])
    played = table([("x", "b", 0), ("y", "a", 6)], [("x", "b", 0), ("y", "b", 0)])
    lazy, full = (attached(f"lamps(gamma=1, lazy={lazy})", data=data) for lazy in ("true", "false"))
    assert lazy.update(played)["backups"] == 2  # one sweep, and one that finds no change
    assert full.update(played)["backups"] == 3 * 2
    assert lazy.policy.values == {(ME, "x"): {"a": 1, "b": 3}}
    assert full.policy.values[ME, "x"] == {"a": 1, "b": 6}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("q-learning(epsilon=2)", "cannot pass 1"),
        ("q-learning(learning_rate=2)", "cannot pass 1"),
        ("q-learning(floor=0.1)", "Only a logarithm"),
        ("log-q(channels=one)", "channels=signs"),
        ("q-learning(max_value=0.01)", "diverged"),
        ("rosac", "Wrap the game in `subtasks`"),
        ("dr-sac(plays=false)", "needs `data`"),
        ("rf-express(power=0.7)", "power"),
    ],
)
def test_what_is_refused(spec, message):
    with pytest.raises(SparringError, match=message):
        attached(spec).update(table([("x", "a", -1)]))


def test_misfits_are_refused(tmp_path):
    with pytest.raises(SparringError, match="Row 2 has the action 'c'"):
        attached("q-learning").update(table([("x", "a", 0), ("x", "c", 0)]))
    with pytest.raises(SparringError, match=r"are for learner\.candidates"):
        attached("lamps(fit=moments)", data=table([("x", "a", 0)]))
    with pytest.raises(SparringError, match="Set policy=q-table"):
        train(tmp_path, "lock", "q-learning", 1, 2, policy="trainable-table")
    with pytest.raises(SparringError, match="Set learner=q-learning"):
        train(tmp_path, "lock(length=1)", "policy-gradient", 1, 16)
    with pytest.raises(SparringError, match="game of one agent"):
        sparring.load_game(DOORS | {"base": "kuhn"})


def test_values_that_never_settle_have_diverged():
    state = TableState(ME, "x", ("a",))
    with pytest.raises(SparringError, match="diverged"):
        CountedModel([Move(state, "a", 1, state)]).plan(bellman(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        *((recipe, {}) for recipe in RECIPES),
        ("maze-q-learning", {"game": DOORS, "learner.kind": "rosac"}),
        ("maze-q-learning", {"learner.mapping": "log", "learner.channels": "signs"}),
        ("maze-lamps", {"learner.candidates": ["maze", "maze(turns=3)"], "learner.candidate_episodes": 10}),
    ],
)
def test_they_resume_exactly(tmp_path, recipe, settings):
    assert_resumes_exactly(tmp_path, recipe, settings | {"updates": 5, "episodes": 8})


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "earns"), [("maze-rosac", 10), ("maze-lamps", 1)])
def test_the_recipes_reach_the_optimum(tmp_path, recipe, earns):
    metrics = sparring.train(recipe, out=tmp_path).metrics
    assert (metrics["nash_conv"], metrics["value/player_0"]) == approx((0, earns))


@pytest.mark.slow
@pytest.mark.parametrize("learner", ALL)
def test_they_learn_blackjack(tmp_path, learner):
    pytest.importorskip("gymnasium")
    values = train(tmp_path, "gym:Blackjack-v1(sab=false)", learner, 2, 200).policy.values
    high = [
        q["stick"] - q["hit"] for (_, seen), q in values.items() if seen.startswith(("You have 19.", "You have 20."))
    ]
    assert len(high) > 10
    assert np.mean(np.greater(high, 0)) > 0.75


def test_a_logged_action_may_have_spaces_round_it_and_an_unknown_one_is_named(tmp_path):
    def planned(action):
        row = {"episode": 0, "observation": "here", "legal": ["go", "stop"], "action": action, "reward": 2.0}
        recipe = {"policy": "q-table", "data": {"path": [row]}, "learner": "dr-sac(plays=false)", "updates": 1}
        return sparring.train(recipe, out=tmp_path, force=True).policy.values

    assert [*planned(" stop ").values()] == [{"go": 0, "stop": approx(2)}]
    with pytest.raises(SparringError, match="Row 1 has the action 'Stop', which is not in its 'legal'"):
        planned("Stop")
