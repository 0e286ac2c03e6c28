"""A context for each group, and DPA on top of it."""

import copy
from collections import Counter
from math import cos, radians, sin

import pytest

import sparring
from sparring import Outcome, SparringError, Steps, Task, View
from sparring.core import registry
from sparring.credit.estimator import estimate
from sparring.games.base import AGENT, GameInfo, StateInfo, on_split
from sparring.games.classic.solo import SoloState
from sparring.games.layout import layout_of
from sparring.play.timeout import is_self_contained
from tests.networks.toys import assert_resumes_exactly

PAYS = {"long": (90, 90), "middling": (80, 40), "curt": (50, 0)}
CONTEXTS = [{"name": "x", "note": "Be bold.", "features": [1]}, {"name": "y", "note": "Be shy.", "features": [-1]}]


class Replies:
    name, agents = "replies", (AGENT,)

    def start(self, seed):
        return SoloState(self, 0, seed)

    def starts(self):
        yield 1.0, self.start(0)

    def view(self, position):
        return View(observation="Reply.", actions=tuple(PAYS), features=(1,))

    def outcomes(self, position, action):
        metrics = dict(zip(("helpfulness", "verbosity"), PAYS[action], strict=True))
        return [(1.0, position, Outcome(rewards={AGENT: -1}, terminated=True, metrics=metrics))]


def dpa(*angles, base=Replies, parts=("helpfulness", "verbosity")):
    return {"kind": "dpa", "base": base, "parts": parts, "angles": angles}


def in_context(base, contexts=CONTEXTS):
    return sparring.load_game({"kind": "in-context", "base": base, "contexts": contexts})


def test_a_group_shares_its_context_and_all_are_equally_likely():
    rows = sparring.play(in_context("stopping"), "random", episodes=800, group_size=2).steps.rows()
    notes = {(row["group"], row["observation"].splitlines()[0]) for row in rows}
    assert len(notes) == 400
    assert Counter(note for _, note in notes) == pytest.approx({"Be bold.": 200, "Be shy.": 200}, abs=35)


def test_without_weights_the_game_pays_what_it_did():
    game = in_context("kuhn")
    assert sparring.exploit(game, "random").exploitability == pytest.approx(11 / 24)
    assert GameInfo(game).scoring == "margin"
    assert not sparring.check(game, episodes=4).problems


def test_a_users_game_is_still_verified_and_timed():
    class Twice(Replies):
        def view(self, position):
            return View(observation="Reply.", actions=("curt", "curt"))

    with pytest.raises(SparringError, match="List each once"):
        sparring.exploit(in_context(Twice), "random")
    assert [is_self_contained(in_context(game)) for game in (Replies, "kuhn")] == [False, True]


def test_a_network_gets_the_features_and_no_vector_env_plays_without_them():
    game, plain = in_context("resource"), sparring.load_game("resource")
    view = game.start(0).view("player_0")
    assert view.features == (1, 1, 2, 1 if "bold" in view.observation else -1)
    assert view.entities[-1] == ("context", 1, 1)
    assert layout_of(game).width == layout_of(plain).width + 1
    assert GameInfo(plain).vector_env
    assert not GameInfo(game).vector_env


def test_a_chat_has_the_note_in_its_rules_and_the_judge_does_not():
    data = [{"prompt": f"Say {x}."} for x in range(10)]
    task = Task(data, system="Be kind.", judge="random", rubric="Is it said?", test=0.2)
    game = on_split(in_context(task, CONTEXTS[:1]))
    state = copy.copy(game.start(0))
    assert (GameInfo(game).split, GameInfo(game).task_count) == ("test", 2)
    assert state.view(AGENT).rules == "Be kind.\n\nBe bold."
    assert state.view(AGENT).messages == on_split(task).start(0).view(AGENT).messages
    assert StateInfo(state).task_fields["context"] == "x"
    state.step({AGENT: "No."})
    assert "bold" not in str(state.view("judge"))


def test_parts_are_paid_as_they_come_and_a_groups_at_the_end():
    task = Task(
        [{"prompt": "Go."}],
        turn_reward={"steps": lambda: 1.0},
        reward={"unweighted": lambda: 1000.0},
        group_reward={"rank": lambda reply: list(range(len(reply)))},
        user=lambda view: "More.",
        turns=2,
    )
    game = in_context(task, [{"name": "only", "weights": {"steps": -2, "rank": 10}}])
    rows = sparring.play(game, lambda view: "Yes.", episodes=2, group_size=2).steps.rows()
    assert [row["reward"] for row in rows if row["agent"] == AGENT] == [-2, -2, -2, 8]


def test_a_forfeit_costs_as_much_as_the_worst_weighted_return():
    game = in_context(Replies, [{"name": "only", "weights": {"verbosity": -1}}])
    assert sparring.play(game, lambda view: "illegal", episodes=1).returns == {AGENT: -90}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (dpa(0, parts=("helpfulness", "verbosty")), "weights: 'verbosty'.*verbosity"),
        (dpa(0, parts=("verbosity", "verbosity")), "two different parts"),
        (dpa(0, 0), "same name"),
        (dpa(), "angles"),
        ({"kind": "in-context", "base": "kuhn", "contexts": [*CONTEXTS, {"name": "z"}]}, "equally many `features`"),
        ({"kind": "in-context", "base": "kuhn", "contexts": [{"name": "z", "notes": "?"}]}, "notes"),
        (dpa(0, base=Task([{"prompt": "Go."}], agent=lambda base_url: 1.0)), "writes its own prompts"),
    ],
)
def test_errors_name_their_cause(spec, message):
    with pytest.raises(SparringError, match=message):
        sparring.play(spec, "random", episodes=1)


@pytest.mark.parametrize(
    ("angle", "best"), [(0, "long"), (-11.3, "long"), (-11.4, "middling"), (-36.8, "middling"), (-36.9, "curt")]
)
def test_the_best_reply_changes_at_the_corners_of_the_hull(angle, best):
    rows = sparring.play(dpa(angle), "random", episodes=24).steps.rows()
    paid = {row["action"]: row["reward"] for row in rows}
    assert paid == pytest.approx({x: a * cos(radians(angle)) + b * sin(radians(angle)) for x, (a, b) in PAYS.items()})
    assert max(paid, key=paid.get) == best


def test_the_best_of_four_uniform_tries_is_kept_in_the_known_shares():
    steps = sparring.play(dpa(0), "random", episodes=4000, group_size=4).steps
    kept = Counter(
        row["action"]
        for row in estimate(registry.build("estimator", "best-of-group"), steps).rows()
        if row["advantage"]
    )
    assert kept == pytest.approx({"long": 802.5, "middling": 185.2, "curt": 12.3}, abs=40)


def test_one_table_serves_three_directions_and_resumes_exactly(tmp_path):
    learner = {"estimator": "best-of-group", "learning_rate": 0.4}
    recipe = {"game": dpa(0, -25, -45), "policy": "trainable-table", "learner": learner}
    settings = {"updates": 8, "episodes": 64, "group_size": 4, "evaluate": {"opponents": ["self"], "episodes": 60}}
    run = assert_resumes_exactly(tmp_path, recipe | settings)
    for angle, reply in {0: "long", -25: "middling", -45: "curt"}.items():
        shown = [run.metrics[f"vs_self/game/{angle}deg/{part}"] for part in ("helpfulness", "verbosity")]
        assert shown == pytest.approx(PAYS[reply], abs=5)
    stated = {row["observation"] for row in Steps.read(min(run.path.glob("steps/*"))).rows()}
    assert "Your reply should maximise the weighted rating helpfulness * 91 + verbosity * -42.\nReply." in stated


def test_it_can_be_audited():
    found = sparring.audit(dpa(0, -25, -45), "best-of-group", "rloo", batches=40)
    assert {"best-of-group", "rloo"} <= {method.method for method in found.methods}
