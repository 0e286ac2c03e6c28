"""Optima, by cloning and by DPO, and the recipes that train a language model on its own episodes."""

from math import exp, log
from types import SimpleNamespace

import pytest

import sparring
from sparring import Outcome, Request, SparringError, Steps, Task, View
from sparring.credit.episode.optima import Optima
from sparring.games.base import AGENT
from sparring.games.classic.solo import SoloState
from sparring.learn.algorithms.offline.optima_dpo import OptimaDPO
from sparring.runs import Run
from tests.credit.tables import advantages, like, random_rows
from tests.networks.toys import assert_resumes_exactly


def conversations(*cases):
    """Two agents share each one's tokens, and the second has the worst turn."""
    return Steps(
        [
            {"episode": number, "agent": agent, "reward": score, "ref_token_logprobs": [-own] * (tokens // 2)}
            for number, (score, tokens, loss) in enumerate(cases)
            for agent, own in (("a", loss / 2), ("b", loss))
        ]
    )


def test_both_seats_of_the_short_right_conversation_are_kept():
    steps = conversations((1, 100, 2), (1, 40, 2.5), (0, 10, 2))
    assert Optima().rewards(steps) == pytest.approx([0.9, 0.9, 1.16, 1.16, 0.44, 0.44])
    assert advantages("optima", steps) == [0, 0, 1, 1, 0, 0]


def test_a_stock_phrase_that_earns_nothing_is_not_cloned():
    steps = conversations((1, 100, 2), (0, 2, 0.1))
    assert advantages("optima", steps) == [1, 1, 0, 0]
    assert advantages("optima(min_loss=0.01)", steps) == [0, 0, 1, 1]


def test_the_reward_is_that_of_a_plain_loop():
    rows, expected = random_rows(0), []

    def length(row):
        return sum(len(other["tokens"]) for other in like(rows, row, "group", "episode"))

    for row in rows:
        losses = [-sum(x["ref_token_logprobs"]) / len(x["tokens"]) for x in like(rows, row, "group", "episode")]
        bonus = 2 / max(*losses, 0.7) - 0.3 * length(row) / max(map(length, like(rows, row, "group")))
        expected.append(row["reward"] + bonus * (row is like(rows, row, "group", "episode", "agent")[-1]))
    assert Optima(token_coef=0.3, fluency_coef=2, min_loss=0.7).rewards(Steps(rows)) == pytest.approx(expected)


class Detour:
    """Answer now, or say something first. Both pay 1, and a guess pays nothing."""

    name, agents = "detour", (AGENT,)

    def start(self, seed):
        return SoloState(self, "start", seed)

    def view(self, position):
        return View(observation=position, actions=("answer", "ramble") if position == "start" else ("answer", "guess"))

    def outcomes(self, position, action):
        return [(1.0, "later", Outcome(rewards={AGENT: float(action == "answer")}, terminated=action != "ramble"))]


def searching(game=Detour, **learner):
    learner = {"kind": "optima-dpo", "width": 16, **learner}
    return {"game": game, "policy": "trainable-table", "learner": learner, "episodes": 1, "evaluate": {"every": 0}}


def test_a_tree_gives_pairs_with_optimas_values_and_the_loss_starts_at_ln_2(tmp_path):
    run = sparring.train(searching(keep=1, imitation_coef=0, iterations=30) | {"updates": 1}, out=tmp_path)
    rows = Steps.read(Run(tmp_path).step_files()[0]).rows()
    assert [(row["observation"], row["action"], row["preferred"]) for row in rows] == [
        ("start", "answer", True),
        ("start", "ramble", False),
        ("later", "answer", True),
        ("later", "guess", False),
    ]
    # The fluency term is 1/2 throughout. One turn of two costs 0.3. `ramble` has its children's rollouts and its own.
    short, ramble, *later = (row["reward"] for row in rows)
    assert [short, *later] == pytest.approx([1.2, 0.9, -0.1])
    assert round(3 * ramble, 6) in (0.7, 1.7)
    assert run.metrics["loss"] == pytest.approx(log(2))


def test_only_the_better_half_of_the_clear_pairs_is_kept():
    values = [(0.4, 0.0), (0.9, 0.8), (0.6, 0.3), (1.2, 0.1), (0.8, 0.5)]
    pairs = [tuple(SimpleNamespace(value=value) for value in pair) for pair in values]
    assert OptimaDPO().kept(pairs) == [pairs[3], pairs[4]]


def test_dpo_learns_the_short_way_and_resumes_exactly(tmp_path):
    run = assert_resumes_exactly(tmp_path, searching(iterations=2, learning_rate=0.5) | {"updates": 4})
    [(short, _)] = run.policy.probabilities([Request(view=Detour().view("start"), agent=AGENT)])
    assert short > 1 / (1 + exp(-2))


def test_both_agents_search_and_an_update_may_find_no_pair(tmp_path):
    sparring.train(searching("two-step", width=4, keep=1) | {"updates": 1, "episodes": 4}, out=tmp_path / "team")
    assert set(Steps.read(Run(tmp_path / "team").step_files()[0])["agent"]) == {"player_0", "player_1"}
    run = sparring.train(searching(min_value=5) | {"updates": 1}, out=tmp_path / "none")
    assert run.metrics["pairs"] == 0
    assert "loss" not in run.metrics


def test_a_task_with_side_effects_is_refused_before_the_run(tmp_path):
    def pay():
        """Sends money."""

    with pytest.raises(SparringError, match="safe_to_repeat"):
        sparring.train(searching(Task([{"prompt": "Go."}], reward=lambda: 1, tools=[pay])), out=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("optima-lm", {"episodes": 8, "learner.estimator": "optima(estimator=best-of-group)"}),
        ("optima-dpo-lm", {"episodes": 2, "learner.iterations": 2, "learner.min_value": -1, "learner.min_gap": 0}),
        ("dpa-lm", {"episodes": 16}),
    ],
)
def test_a_recipe_trains_a_language_model_and_resumes_exactly(tiny, tmp_path, recipe, settings):
    small = {"policy.model": tiny(), "policy.layers": 1, "updates": 3, "evaluate.episodes": 2}
    run = assert_resumes_exactly(tmp_path, recipe, small | settings)
    assert any(row.get("grad_norm") for row in run.history[3:])
