"""Targeted data acquisition, where the data show only the demand of 4, and the oracle accepts 6 too."""

import pytest

import sparring
from sparring import Interrupted, Request, SparringError, Steps, View
from sparring.learn.build import build_trainer
from sparring.learn.config import configure, read_recipe
from sparring.runs import Run
from tests.helpers import run_contents
from tests.learn.test_resume import signal_at

RECIPE = "targeted-acquisition"
SHORT = {"updates": 5, "episodes": 12, "data.episodes": 8, "evaluate.every": 0}
SHORT |= {"roles.partner.learner.every": 2, "roles.partner.learner.gradient_steps": 3}


def test_the_oracle_is_asked_about_the_newest_distinct_demands():
    settings = SHORT | {"episodes": 40, "roles.partner.learner.queries": 2, "roles.partner.learner.gradient_steps": 20}
    trainer = build_trainer(configure(read_recipe(RECIPE), settings | {"learner.learning_rate": 0.2}, RECIPE))
    roles, learnt, accepted = trainer.roles, [], []
    views = [View(observation=f"The proposer demands {x}", actions=("accept", "refuse")) for x in (4, 6, 9)]
    for update in (1, 2, 3):
        steps = trainer.source.next(update)
        learnt.append({key.removesuffix("/loss") for key in roles.update(roles.credit(steps)) if key.endswith("/loss")})
        accepted.append([p for p, _ in roles.policy.probabilities([Request(view=x, agent="partner") for x in views])])
    assert learnt == [{"partner"}, {"learner"}, {"learner", "partner"}]
    assert accepted[0] == accepted[1] == pytest.approx([1, 0.5, 0.5], abs=0.01)
    assert accepted[2] == pytest.approx([1, 1, 0], abs=0.02)
    actions = steps.take(steps.flag("replayed"))["action"].tolist()
    assert sorted(zip(actions[::2], actions[1::2], strict=True)) == [("6", "accept"), ("9", "refuse")]
    assert (trainer.source.metrics["queries"], trainer.source.metrics["decisions"]) == (2, 80)


@pytest.mark.slow
@pytest.mark.parametrize(("every", "earned"), [(20, 6), (1000, 0)], ids=["with queries", "without"])
def test_what_the_agent_truly_earns(tmp_path, every, earned):
    """By its likeliest demand: the clone values 9 little above 4, so the sampled policy keeps some of both."""
    settings = {"roles.partner.learner.every": every, "evaluate.every": 60, "evaluate.greedy": True, "updates": 60}
    run = sparring.train(RECIPE, out=tmp_path, settings=settings)
    assert run.metrics["vs_bot:people/return/proposer"] == earned


@pytest.mark.parametrize("model", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_resumes_exactly(tiny, tmp_path, model):
    policy = {"kind": "hf", "model": tiny(), "layers": 1, "temperature": 5.0} if model else "trainable-table"
    settings = SHORT | {"policy": policy, "learner.learning_rate": 0.01}
    whole = sparring.train(RECIPE, out=tmp_path / "whole", settings=settings)
    with pytest.raises(Interrupted):
        sparring.train(RECIPE, out=tmp_path / "stopped", settings=settings, progress=signal_at(2))
    assert run_contents(sparring.train(resume=tmp_path / "stopped").path) == run_contents(whole.path)
    last = Steps.read(Run(whole.path).step_files()[-1])
    assert last.flag("replayed").sum() == 2 * sum(row.get("queries", 0) for row in whole.history) > 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"roles.proposer.policy": "random"}, "beside another whose learner plays"),
        ({"resample": 1}, "cannot go with warm_start or resample"),
        ({"data.held_out": 0.2}, "data.held_out=0"),
        ({"roles.partner.learner.oracle": "bot:nobody"}, "Unknown bot"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(tmp_path, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(RECIPE, out=tmp_path / "run", settings=SHORT | settings)
    assert not (tmp_path / "run").exists()
