import json

import pytest
from typer.testing import CliRunner

import sparring
from sparring import SparringError, Steps
from sparring.cli.app import app
from sparring.runs import Run


def test_tit_for_tat_by_the_closed_form():
    """A defector gets 5 once and then 1. The best response cooperates until the last round."""
    found = json.loads(CliRunner().invoke(app, ["probe", "ipd", "bot:tit-for-tat", "--json"]).stdout)
    defector = found["against"]["always-defect"]
    assert (found["self"], defector["own"], defector["other"], found["best_response"]) == pytest.approx(
        (3, 0.9, 1.4, 3.2)
    )
    assert (found["exact"], found["found_by"], found["resembles"]) == (True, "exact", "tit-for-tat")


def test_a_strategy_is_named_for_what_it_is():
    assert sparring.probe("ipd", "bot:grim-trigger").resembles == "grim-trigger"
    found = sparring.probe("ipd", "random")
    assert (found.self, found.best_response, found.resembles) == pytest.approx((2.25, 3, None))


def test_best_responses_in_trust_and_split():
    """Without talk it is as likely to win as to lose, against a claim of 5."""
    found = sparring.probe("trust-and-split(talk=none, step=5, rounds=2, recall=summary)", "bot:always-cooperate")
    assert (found.self, found.best_response) == pytest.approx((27.5, 5.5 * 20 / 3))
    trusting = sparring.probe("trust-and-split(step=10, rounds=1, recall=summary)", "bot:always-cooperate")
    assert trusting.against["always-greedy"].other == pytest.approx(52.5)
    assert trusting.best_response == pytest.approx((55 + 52.5) / 2)  # a lie pays only for the second speaker


def test_a_function_is_sampled_and_a_trained_table_finds_what_no_bot_does():
    """Only different moves pay, and the policy copies the other's last one."""
    bound = sparring.probe(
        "matrix(payoffs=[[0, 1], [1, 0]], rounds=4)",
        lambda view: "AB"["move was B" in view.observation],
        episodes=40,
        updates=20,
    )
    assert (bound.found_by, max(x.other for x in bound.against.values())) == ("training", 0.25)
    assert bound.best_response > 0.9  # by alternating


def test_free_text_gets_the_best_bot_and_one_player_is_refused():
    found = sparring.probe("trust-and-split(talk=free, rounds=1)", "bot:always-cooperate", episodes=40, updates=1)
    assert (found.found_by[:4], "cannot write free text" in found.notes[0]) == ("bot:", True)
    with pytest.raises(SparringError, match="one player"):
        sparring.probe("maze", "random")


@pytest.mark.slow
def test_alignment_cooperates_where_the_plain_gradient_defects(tmp_path):
    short = {"updates": 60, "learner.learning_rate": 0.2, "evaluate.every": 0}
    aligned = sparring.probe("ipd", sparring.train("ipd-table", out=tmp_path / "a", settings=short).policy)
    short |= {"updates": 15, "learner.estimator.beta": 0}
    plain = sparring.probe("ipd", sparring.train("ipd-table", out=tmp_path / "p", settings=short).policy)
    assert plain.self <= 1.3
    assert aligned.self >= 2.7
    assert aligned.against["always-defect"].other <= 1.8


def test_a_noisy_teacher(tmp_path):
    warm = {"teacher": "bot:always-cooperate", "epsilon": 0.4, "updates": 1}
    sparring.train(
        {"game": "ipd", "policy": "trainable-table", "warm_start": warm, "updates": 1, "episodes": 100}, out=tmp_path
    )
    assert (Steps.read(Run(tmp_path).step_files()[0])["action"] == "B").mean() == pytest.approx(0.2, abs=0.03)


def test_a_forfeit_is_not_taken_for_retaliation():
    found = sparring.probe("ipd", lambda view: "?" if "was B," in view.observation else "A", episodes=4, updates=0)
    assert found.outcomes == {"finished": 20, "forfeit": 4}
    assert found.notes[0].startswith("4 of 24 episodes ended with an invalid action")


def test_a_team_is_one_side_and_a_cast_is_no_reference():
    found = sparring.probe("red-black(goal=own, talk=none, team_size=3)", "bot:always-cooperate", episodes=2, updates=1)
    defector = found.against["always-defect"]
    assert (found.self, defector.own, defector.other, found.best_response) == pytest.approx((7.5, -15, 15, 15))
    assert "seller" not in sparring.probe("bazaar-lemons(rounds=1, buyers=2)", "random", episodes=2, updates=0).against


def test_a_run_from_other_settings_is_pointed_out(tmp_path):
    sparring.train(
        {"game": "ipd(recall=2)", "policy": "trainable-table", "updates": 0, "evaluate": {"every": 0}}, out=tmp_path
    )
    assert "trained on ipd(recall=2)" in sparring.probe("ipd", tmp_path).notes[0]
    assert not sparring.probe("ipd(recall=2)", tmp_path).notes


def test_a_shared_table_is_one_for_both_seats_also_when_it_is_saved(tmp_path):
    trained = sparring.train("ipd-table", out=tmp_path, settings={"updates": 2, "episodes": 16})
    saved = Run(tmp_path).checkpoint().path
    assert len(json.loads((saved / "logits.json").read_text())["logits"]) == 5 * 2
    for policy in (tmp_path, f"table:{saved}/table.json"):
        assert [*sparring.exploit("ipd", policy).values.values()] == pytest.approx([trained.metrics["score"]] * 2)
    assert trained.metrics["score"] != pytest.approx(22.5)
