"""The value-model, and the learners that fit it to logs."""

import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import Decision, Request, SparringError, View
from sparring.steer.scorer import Ballot, load_scorer
from sparring.steer.scorers.value_model import ValueModel
from tests.networks.toys import assert_resumes_exactly

QUICK = {"updates": 3, "data.episodes": 8, "learner.gradient_steps": 2, "evaluate.every": 0}
SETTLING = {"learning_rate": {"start": 0.1, "end": 0.0}, "gradient_steps": 30}


def episode(number, *steps, **ending):
    rows = [{"episode": number, "observation": s, "action": a, "reward": r, "terminated": False} for s, a, r in steps]
    blank = {"truncated": False, "next_observation": None}
    return [row | blank for row in rows[:-1]] + [rows[-1] | blank | (ending or {"terminated": True})]


def fitted(path, rows, learner, scorer="value-model", **more):
    """From a file alone, with no game."""
    path.mkdir(exist_ok=True)
    (path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (path / "recipe.toml").write_text('updates = 8\n[policy]\nkind = "best-of-n"\nbase = "random"')
    settings = {"data": str(path / "log.jsonl"), "policy.scorer": scorer, "learner": SETTLING | learner, **more}
    return load_scorer(sparring.train(path / "recipe.toml", out=path / "run", settings=settings).path, None).scorer


def v_and_q(scorer, observation, *moves, features=()):
    request = Request(view=View(observation=observation, features=features), agent="player_0")
    return [*scorer.values([request]), *scorer.scores([Ballot(request, [*map(Decision, moves)])])[0]]


# In s, `stop` pays 1 and `go` leads to t. In t, `win` pays 4 and `back` costs 1 and leads to s.
LOOP = [
    *episode(0, ("s", "stop", 1)),
    *episode(1, ("s", "go", 0), ("t", "win", 4)),
    *episode(2, ("s", "stop", 1)),
    *episode(3, ("s", "go", 0), ("t", "back", -1), truncated=True, next_observation="s"),
]


def test_mc_value_is_the_mean_reward_to_come_and_plays_without_torch(tmp_path, monkeypatch):
    fitted(tmp_path, LOOP, {"kind": "mc-value", "gamma": 0.5})
    for name in ("torch", "sparring.steer.scorers.value_head"):
        monkeypatch.setitem(sys.modules, name, None)
    scorer = load_scorer(tmp_path / "run", None).scorer
    s = 14 / 15  # s = (1 + 2 + 1 + (-0.5 + s / 4)) / 4, as the last episode goes on from s
    assert_allclose(v_and_q(scorer, "s", "stop", "go", "new"), [s, 1, (1.5 + s / 4) / 2, s], atol=0.01)
    assert_allclose(v_and_q(scorer, "t", "win", "back"), [(3 + s / 2) / 2, 4, s / 2 - 1], atol=0.01)
    assert v_and_q(scorer, "elsewhere", "go") == [0, 0]


@pytest.mark.parametrize("kind", ["mc-value", "read-critics"])
def test_a_truncated_return_does_not_count_as_whole(tmp_path, kind):
    rows = [
        *episode(0, ("s", "go", 0), ("t", "win", 2)),
        *episode(1, ("s", "go", 0), truncated=True, next_observation="t"),
        *episode(2, ("s", "go", 0), ("t", "win", 0), truncated=True),
        *episode(3, ("s", "go", 0), truncated=True, next_observation="never seen"),
    ]
    assert_allclose(v_and_q(fitted(tmp_path, rows, {"kind": kind}), "s", "go"), [2, 2], atol=0.01)
    with pytest.raises(SparringError, match="Every episode of the data was truncated"):
        fitted(tmp_path / "cut", rows[3:], {"kind": kind})


def test_tabular_digi_q_reaches_the_exact_q_through_a_truncation(tmp_path):
    rows = [row | {"next_observation": "t"} if row["terminated"] else row for row in LOOP]  # which must not count
    rows += episode(4, ("s", "stop", 50), truncated=True)  # nor must this, whose sequel is not known
    scorer = fitted(tmp_path, rows, {"kind": "digi-q", "gamma": 0.5, "target_rate": 0.5})
    s, t = np.linalg.solve([[1, -0.25], [-0.25, 1]], [0.5, 1.5])  # the Bellman equations of the uniform policy
    assert_allclose(v_and_q(scorer, "s", "stop", "go"), [s, 1, t / 2], atol=0.005)
    assert_allclose(v_and_q(scorer, "t", "win", "back"), [t, 4, s / 2 - 1], atol=0.005)


def test_a_network_values_points_of_a_box(tmp_path):
    moves = np.linspace(-1, 1, 6)
    rows = [{"episode": k, "features": [1.0], "action": [x], "reward": 2 * x + 1} for k, x in enumerate(moves)]
    learner = {"kind": "mc-value", "learning_rate": 0.02, "gradient_steps": 10}
    scorer = fitted(tmp_path, rows, learner, "value-model(model=network)")
    assert_allclose(v_and_q(scorer, "", (-0.6,), (0.6,), features=[1]), [1, -0.2, 2.2], atol=0.15)
    with pytest.raises(SparringError, match="has 2 features"):
        v_and_q(scorer, "", features=[1, 2])


def test_a_head_on_a_language_model_tells_free_texts_apart(tmp_path, tiny):
    rows = [*episode(0, ("Hi", "pass the card", 1)), *episode(1, ("Hi", "pass the chip", -1))]
    learner = {"kind": "mc-value", "learning_rate": 0.005, "gradient_steps": 10}
    scorer = fitted(tmp_path, rows, learner, {"kind": "value-model", "model": f"hf:{tiny()}"})
    assert_allclose(v_and_q(scorer, "Hi", "pass the card", "pass the chip"), [0, 1, -1], atol=0.1)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("maze-mc-value", {"learner.batch_size": 16}),
        ("maze-digi-q", {"game": "two-step", "policy.scorer": "value-model(model=network, heads=2)"}),
        ("maze-digi-q", {"data.held_out": 0.25}),
        ("maze-digi-q-actor", {"data.episodes": 2}),
        ("trap-read", {}),
    ],
)
def test_a_run_resumes_exactly(tmp_path, recipe, settings):
    assert_resumes_exactly(tmp_path, recipe, QUICK | settings)


def test_digi_q_steers_and_is_distilled_without_a_game_being_played(tmp_path, monkeypatch):
    settings = {"updates": 4, "data.episodes": 60, "evaluate.every": 4}
    critic = sparring.train("maze-digi-q", out=tmp_path / "q", settings=settings)
    settings = {"updates": 3, "evaluate.every": 3, "learner.n": 6, "learner.teacher": str(critic.path)}
    monkeypatch.setattr("sparring.games.classic.maze.Maze.start", lambda *_: pytest.fail("It played."))
    actor = sparring.train(
        "maze-digi-q-actor", out=tmp_path / "a", settings=settings | {"data.path": critic.path / "data.parquet"}
    )
    for run in (critic, actor):
        assert run.history[0]["score"] < 0.25 < 0.7 < run.metrics["score"]


def test_the_actor_drops_states_without_an_advantage_but_counts_them(tmp_path):
    """Only the choice of game A passes, which is one row in four."""
    game, scorer = sparring.load_game("two-step"), {"kind": "value-model", "start": str(tmp_path)}
    first, second = ([[agent, game.start(0).view(agent).observation]] for agent in game.agents)
    values = [[first, ["A"], 2], [second, [], 5], [second, ["A"], 5.5]]
    (tmp_path / "values.json").write_text(json.dumps({"version": 1, "values": values}))
    settings = QUICK | {"game": "two-step", "updates": 1, "learner.gradient_steps": 1, "learner.threshold": 1}
    run = sparring.train(
        "maze-digi-q-actor", out=tmp_path / "a", settings=settings | {"learner.teacher.scorer": scorer}
    )
    assert run.metrics["loss"] == pytest.approx(np.log(2) / 4)
    asked = [Request(view=game.start(0).view(agent), agent=agent) for agent in game.agents]
    kept, dropped = sparring.load_policy(run.path, game).probabilities(asked)
    assert dropped[0] == 0.5 < kept[0]


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("maze-digi-q", {"policy.scorer": "log-ratio"}, "policy.scorer=value-model"),
        ("maze-digi-q", {"policy.scorer": "value-model(model=random)"}, "cannot be made of random"),
        ("maze-digi-q-actor", {"learner.threshold": 5}, "No action has an advantage above 5"),
        ("maze-digi-q-actor", {"learner.teacher": "random"}, "no scorer with values"),
        ("trap-read", {"game": "kuhn"}, "a team with one reward"),
        ("trap-read", {"learner.order": ["player_0"]}, "must name each"),
        ("trap-read", {"policy.scorer": "majority"}, "must be a value-model"),
    ],
)
def test_bad_settings_are_named(tmp_path, recipe, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe, out=tmp_path / "run", settings=QUICK | {"data.episodes": 2} | settings)


def test_logs_without_rewards_are_refused(tmp_path):
    with pytest.raises(SparringError, match="needs rewards"):
        fitted(tmp_path, [{"episode": 0, "observation": "s", "action": "go"}], {"kind": "mc-value"})


def test_a_teams_critic_judges_no_agent_alone():
    with pytest.raises(SparringError, match="Steer with veto"):
        v_and_q(ValueModel(team=("a", "b")), "s")
