"""A run does not spend its updates on nothing, or on a teacher's failures, without a word."""

import pytest

import sparring
from sparring import SparringError

RECIPE = {"game": "kuhn", "policy": "trainable-table", "updates": 3, "episodes": 8, "evaluate": {"every": 0}}
CLONING = {"learner": "clone(gradient_steps=1)", "data": {"policy": "random", "episodes": 4}}
TO_ZERO = {"learning_rate": {"start": 0.1, "end": 0, "over": 3}}


def test_a_rate_that_runs_out_is_refused_and_a_stored_run_is_told(tmp_path, caplog):
    with pytest.raises(SparringError, match=r"rate is 0 from update 3 of 6 on.*Remove learner\.learning_rate\.over"):
        sparring.train(RECIPE | {"learner": TO_ZERO, "updates": 6}, out=tmp_path / "long")
    run = sparring.train(RECIPE | {"learner": TO_ZERO}, out=tmp_path / "run")
    assert "rate is 0" not in caplog.text
    sparring.train(resume=run.path, settings={"updates": 4})
    assert "rate is 0 from update 3 of 4 on" in caplog.text
    assert "policy=RUN" in caplog.text


def test_an_estimator_that_starts_at_zero_for_ever_is_refused(tmp_path):
    with pytest.raises(SparringError, match="progress-advantage reads no reward"):
        sparring.train(RECIPE | {"learner": {"estimator": "progress-advantage"}}, out=tmp_path / "run")


@pytest.mark.parametrize(
    "setting",
    [
        {"pool": {"every": 1}},
        {"horizon": {"limits": [1], "every": 1}},
        {"resample": 1},
        {"warm_start": {"teacher": "random", "updates": 1}},
    ],
    ids=min,
)
def test_a_setting_of_the_rollouts_is_refused_where_none_are_played(tmp_path, setting):
    with pytest.raises(SparringError, match=f"learner clone does not learn from .* so {min(setting)} would have no"):
        sparring.train(RECIPE | CLONING | setting, out=tmp_path / "run")


def test_a_stored_run_with_such_a_setting_resumes_and_is_told(tmp_path, caplog, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("sparring.learn.build._WRAPPERS", ())
        sparring.train(RECIPE | CLONING | {"resample": 1}, out=tmp_path)
    assert sparring.train(resume=tmp_path, settings={"updates": 4}).metrics["update"] == 4
    assert "so resample would have no effect" in caplog.text


class Doors:
    """Only the left one pays."""

    agents = ("guest",)

    def start(self, seed):
        return Hall()


class Hall:
    opened = False

    def to_act(self):
        return [] if self.opened else ["guest"]

    def view(self, agent):
        return sparring.View(observation="Two doors.", actions=["left", "right"])

    def step(self, actions):
        self.opened = True
        return sparring.Outcome(rewards={"guest": int(actions["guest"] == "left")}, terminated=True)


def test_a_warm_start_can_leave_out_the_teachers_failures(tmp_path, caplog):
    def share_of_left(name, **settings):
        warm_start = {"teacher": "random", "updates": 10, "learning_rate": 0.3, **settings}
        recipe = RECIPE | {"game": Doors, "updates": 10, "episodes": 64, "warm_start": warm_start}
        policy = sparring.train(recipe, out=tmp_path / name).policy
        return sparring.play(Doors, policy, episodes=200).steps["reward"].mean()

    assert share_of_left("all") < 0.75
    assert "To leave them out, set warm_start.min_return=1.0" in caplog.text
    assert share_of_left("best", min_return=1) > 0.9
    with pytest.raises(SparringError, match=r"reaches warm_start\.min_return=2\. The best has 1\."):
        share_of_left("none", min_return=2)
