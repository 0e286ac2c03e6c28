"""The game `in-turn`, and on it sequential PPO and SeqComm."""

import pickle
from functools import partial

import numpy as np
import pytest

import sparring
from sparring import Request, SparringError, load_game, load_policy
from sparring.exact.enumeration import Enumeration
from sparring.exact.graph import GameGraph
from sparring.exact.verification import verify_information_keys, verify_merges
from sparring.games import layout_of
from tests.networks.toys import Arms, Parabola, assert_resumes_exactly, recipe

PENNIES = "matrix(payoffs=[[[1, -1], [-1, 1]], [[-1, 1], [1, -1]]], rounds=1)"
DIFFER = "matrix(payoffs=[[0, 1], [1, 0]], rounds=1)"


def in_turn(base, order="fixed", **settings):
    return load_game({"kind": "in-turn", "base": base, "order": order, **settings})


def chaired(base, policy, **settings):
    return in_turn(base, "intention", chair={"kind": "seqcomm", "base": policy, **settings})


def after(game, *moves):
    state = game.start(0)
    for move in moves:
        outcome = state.step({state.to_act()[0]: move})
    return state, outcome if moves else None


def test_each_agent_sees_the_moves_before_its_own_in_text_and_features():
    game = in_turn("resource(players=3)")
    state, outcome = after(game, "large", "small")
    assert (state.to_act(), outcome.rewards) == (("player_2",), {})
    view = state.view("player_2")
    assert view.observation.endswith("\nMoves before yours: player_0 played large; player_1 played small.")
    assert view.features == (1, 1, 2, *(1, 0, 1), *(1, 1, 0), *(0, 0, 0))
    assert sum(count * width for _, count, width in view.entities) == layout_of(game).width == 12
    assert state.view("player_0") == game.start(0).view("player_0")
    assert state.step({"player_2": "large"}).rewards == {"player_0": 1, "player_1": 1, "player_2": 1}
    assert not state.to_act()


def test_a_point_of_a_box_is_scaled():
    state, _ = after(in_turn(Parabola(players=2, bound=4)), [2])
    assert state.view("p1").features == (1, 1, 0.5, 0, 0)


def test_a_followers_last_view_is_a_followers_after_truncation():
    """Its critic has never valued any other."""
    state, outcome = after(in_turn(Arms(players=2, terminates=False, ticks=2)), "a", "a", "b", "c")
    assert outcome.truncated
    assert not state.to_act()
    assert state.view("p1").features == (1, *(1, 0, 1, 0), *(0, 0, 0, 0))
    assert state.view("p0").features == (1, *[0] * 8)


def test_a_random_order_is_uniform_and_drawn_anew_for_each_step():
    steps = sparring.play(in_turn("ipd(rounds=2)", "random"), "random", episodes=400).steps
    leaders = np.reshape(steps["agent"], (400, 4))[:, ::2]
    _, counts = np.unique(leaders.astype(str), axis=0, return_counts=True)
    assert counts == pytest.approx([100] * 4, abs=30)


@pytest.mark.parametrize(
    "game",
    [
        partial(in_turn, "two-step"),
        partial(in_turn, "sum(players=3)", "random"),
        partial(in_turn, "trust-and-split(rounds=2)", "random"),
        partial(chaired, "two-step", "random"),
    ],
)
def test_it_passes_the_check(game):
    assert sparring.check(pickle.loads(pickle.dumps(game())), episodes=3).problems == []


@pytest.mark.parametrize(("order", "gains"), [("fixed", [0, 1]), ("random", [0.5, 0.5])])
def test_a_best_response_wins_matching_pennies_whenever_it_follows(order, gains):
    assert [*sparring.exploit(in_turn(PENNIES, order), "random").gains.values()] == pytest.approx(gains)


@pytest.mark.parametrize("settings", [{}, {"order": "random"}, {"order": "intention", "chair": "random"}])
def test_its_enumeration_is_true(settings):
    game = in_turn("ipd(rounds=2)", **settings)
    graph = Enumeration(game, 1000, "")
    verify_merges(game, graph)
    verify_information_keys(graph, best_responses=False)
    assert sparring.exploit(game, "random").values["player_0"] == pytest.approx(2 * (3 + 0 + 5 + 1) / 4)


def test_a_best_response_that_would_have_to_remember_a_shown_move_is_refused():
    pytest.importorskip("pyspiel")
    hidden = "openspiel:goofspiel(num_cards=4,imp_info=True,points_order=descending)"
    with pytest.raises(SparringError, match="forget"):
        GameGraph(in_turn(hidden))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: in_turn("maze"), "two agents or more"),
        (lambda: in_turn("trap", "intention"), "both order=intention and a chair"),
        (lambda: in_turn("trap", chair="random"), "both order=intention and a chair"),
        (lambda: after(in_turn("trap"), "D"), "player_0 cannot play 'D'"),
        (lambda: after(in_turn("trap"), "A", "A")[0].step({}), "over"),
        (lambda: in_turn("support-desk").start(0).view("player_0"), "is a conversation"),
        (lambda: sparring.play(chaired("ipd", "random"), "random"), "can `branch`"),
        (lambda: sparring.play("trap", "seqcomm(base=random)"), "is the chair"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(SparringError, match=message):
        attempt()


def exact_returns(seeing, steps):
    """The exact step at a rate of 0.1, on what the game pays and shows. A blind follower has one policy."""
    game, start = in_turn("trap"), np.array([0.9, 0.05, 0.05])
    paid = np.array([[after(game, a, b)[1].rewards["player_0"] for b in "ABC"] for a in "ABC"])
    seen = [after(game, a)[0].view("player_1").observation if seeing else "" for a in "ABC"]
    leader, follower, returns = start, dict.fromkeys(seen, start), []

    def improved(policy, q):
        return policy * np.exp(0.1 * q) / (policy @ np.exp(0.1 * q))

    def values():
        return np.array([follower[text] @ row for text, row in zip(seen, paid, strict=True)])

    for _ in range(steps):
        q = dict(zip(seen, paid, strict=True)) if seeing else {"": leader @ paid}
        leader, follower = improved(leader, values()), {text: improved(follower[text], q[text]) for text in q}
        returns.append(leader @ values())
    return returns


def test_the_exact_step_leaves_the_trap_only_if_it_sees_the_partners_move():
    assert np.take(exact_returns(True, 10), [0, 4, 9]) == pytest.approx([4.746, 12.584, 19.991], abs=1e-3)
    assert exact_returns(False, 10)[-1] == pytest.approx(5, abs=1e-3)


@pytest.mark.slow
def test_the_recipe_sequential_ppo_reaches_the_best_return(tmp_path):
    assert sparring.train("sequential-ppo", out=tmp_path).metrics["score"] == pytest.approx(8, abs=0.5)


@pytest.mark.slow
def test_a_run_in_random_order_resumes_exactly(tmp_path):
    assert_resumes_exactly(tmp_path, "seqcomm", {"updates": 4, "episodes": 8, "evaluate.episodes": 4})


@pytest.mark.slow
@pytest.mark.parametrize(("game", "best"), [(DIFFER, 0.5), ({"kind": "in-turn", "base": DIFFER}, 1)])
def test_like_agents_with_one_policy_choose_differently_only_in_turn(tmp_path, game, best):
    learner = {"kind": "ppo", "learning_rate": 0.02, "epochs": 4, "batch_size": 0}
    policy = {"kind": "network", "hidden": [16], "seat_input": False}
    run = sparring.train(recipe(game, learner, policy=policy, updates=15, episodes=128), out=tmp_path)
    assert sparring.exploit(game, run.policy).values["player_0"] == pytest.approx(best, abs=0.03)


def careful(view):
    """In who-leads, a leader plays what is best against a uniform partner, and a follower its best reply."""
    table = np.array([[12, 6, 6], [-6, 8, 0], [-6, 0, 8]])
    own = table if "You are player_0" in view.observation else table.T
    seen = view.observation[-2]
    return "ABC"[(own[:, "ABC".index(seen)] if seen in "ABC" else own.mean(1)).argmax()]


def intentions(game):
    state = game.start(0)
    request = Request(view=state.view("chair"), agent="chair", branch=partial(state.branch, "chair"))
    return load_policy(game.cast["chair"], game).intentions(request)


def test_who_leads_has_the_papers_values():
    paid = np.array([[after(in_turn("who-leads"), a, b)[1].rewards["player_1"] for b in "ABC"] for a in "ABC"])
    assert paid.mean(1) == pytest.approx([8, 0.67, 0.67], abs=0.005)
    assert paid.mean(0) == pytest.approx([0, 4.67, 4.67], abs=0.005)


def test_the_agent_with_the_higher_intention_leads():
    game = chaired("who-leads", careful, horizon=1)
    assert intentions(game) == {"player_0": 12, "player_1": 8}
    assert sparring.play(game, careful, episodes=4).returns == {"player_0": 12, "player_1": 12}
    assert set(sparring.play(in_turn("who-leads", "random"), careful, episodes=20).results["return"]) == {8, 12}


def test_the_second_agent_leads_where_that_is_better():
    def backward(view):
        return "A" if "You are player_1" in view.observation or "played A" in view.observation else "B"

    game = chaired("who-leads", backward, horizon=1)
    assert intentions(game) == {"player_0": -6, "player_1": 12}
    assert [*sparring.play(game, backward, episodes=1).steps["agent"]] == ["chair", "player_1", "player_0"]


@pytest.mark.parametrize(("ticks", "expected"), [(9, (2 + 1 + 0.5) / 3), (2, (2 + 1) / 3)])
def test_an_intention_is_the_discounted_sum_over_the_horizon(ticks, expected):
    base = Arms(pays=(2.0, 0.0), players=3, terminates=False, ticks=ticks)
    base.hides_nothing = True
    found = intentions(chaired(base, lambda view: "a", horizon=3, gamma=0.5))
    assert found == pytest.approx(dict.fromkeys(base.agents, expected))


@pytest.mark.slow
def test_the_recipe_seqcomm_earns_the_most_under_its_chair(tmp_path):
    sparring.train("seqcomm", out=tmp_path)
    game = f"in-turn(base=who-leads, order=intention, chair=seqcomm(base={tmp_path}))"
    assert sparring.play(game, tmp_path, episodes=40).returns["player_0"] > 11.5
