"""pi-play: the fading weight, the slow copy that teaches, and the examiner."""

from math import comb

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import sparring
from sparring import SparringError, Steps
from sparring.learn.sources.examiner import examiner_reward
from sparring.runs import Run
from tests.credit.tables import advantages, columns_of, random_rows
from tests.helpers import run_contents
from tests.learn.test_distillation import last_rows, plain_prompt, train

LOCKS = {
    "game": "lock(length=4)",
    "policy": "trainable-table",
    "examiner": {"setting": "length", "values": [1, 2, 3, 4]},
    "group_size": 5,
    "steps_every": 0,
    "evaluate": {"every": 0},
}
EXPECTED = (0.5859, 0.6409, 0.4526, 0.2666)  # for a uniform student


def examined(run, figure):
    return np.array([[row[f"examiner/length={x}/{figure}"] for x in (1, 2, 3, 4)] for row in run.history[1:]])


def test_the_teachers_weight_falls_to_nothing():
    for progress, weight in ((0, 0.1), (0.25, 0.075), (1, 0)):
        rows = [row | {"progress": progress} for row in random_rows(0)]
        fixed = columns_of(f"distill(estimator=grpo, weight={weight})", rows)
        assert_allclose(advantages("pi-play", rows), fixed["advantage"], atol=1e-12)
    assert_allclose(advantages("pi-play", rows), advantages("grpo", rows), atol=1e-12)


def test_the_examiners_expected_reward():
    for length, expected in enumerate(EXPECTED, 1):
        chances = [comb(5, k) * 2.0 ** (-length * k) * (1 - 2.0**-length) ** (5 - k) for k in range(6)]
        assert sum(x * examiner_reward(k, 5) for k, x in enumerate(chances)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_against_a_uniform_student_the_examiner_settles_on_two_dials(tmp_path):
    settings = {"learner.learning_rate": 1e-12, "examiner.rate": 0.005, "examiner.temperature": 0.05}
    run = sparring.train(LOCKS | {"updates": 20, "episodes": 1000}, out=tmp_path, settings=settings)
    assert_allclose(examined(run, "reward")[-10:, :2].mean(0), EXPECTED[:2], atol=0.03)
    assert examined(run, "share")[-10:].mean(0).argmax() == 1


def test_the_examiner_leaves_what_the_student_has_mastered_and_resumes_exactly(tmp_path):
    student = sparring.load_policy("trainable-table")
    for dial, action in ((1, "left"), (2, "right")):
        student.assign("player_0", f"You are at dial {dial}.", action, 30)
    recipe = LOCKS | {"policy": student, "episodes": 40, "learner": {"learning_rate": 1e-12}, "checkpoint_every": 6}
    whole = sparring.train(recipe | {"updates": 12, "steps_every": 1}, out=tmp_path / "whole")
    assert examined(whole, "share")[-1, 2:].sum() > 0.6  # a half at first
    posed = sum(Steps.read(file)["turn"].tolist().count(2) for file in Run(whole.path).step_files())
    assert posed > 0.6 * 12 * 40
    sparring.train(recipe | {"updates": 6, "steps_every": 1, "policy": f"{whole.path}@0"}, out=tmp_path / "part")
    assert run_contents(sparring.train(resume=tmp_path / "part", settings={"updates": 12}).path) == run_contents(
        whole.path
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_size": 1, "learner.estimator": "reinforce"}, "Set group_size to 2 or more"),
        ({"examiner.setting": "lenght"}, "lenght.*length"),
        ({"examiner.values": [0, 1]}, "length: input should be greater than 0"),
        ({"game": "kuhn"}, "one game, with one player"),
    ],
)
def test_an_examiner_that_cannot_work_is_refused(tmp_path, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(LOCKS | {"episodes": 10}, out=tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


def test_a_slow_copy_that_knows_the_path_teaches_and_the_run_resumes_exactly(tiny, tmp_path):
    settings = {"policy.model": tiny(), "policy.layers": 1, "policy.max_new_tokens": 3, "warm_start": None}
    settings |= {"updates": 3, "episodes": 4, "steps_every": 1, "checkpoint_every": 1, "evaluate.every": 0}
    settings |= {"learner.learning_rate": 0.05, "learner.reference_rate": 0.25}
    run = sparring.train("pi-play", out=tmp_path, settings=settings)
    start, first, second = (sparring.load_policy(f"{tmp_path}@{update}") for update in range(3))
    weights = zip(*(x._model.network.parameters() for x in (start, first, second)), strict=True)
    with torch.no_grad():
        for own, one, two in weights:
            own.copy_(0.75 * (0.75 * own + 0.25 * one) + 0.25 * two)
    for row in last_rows(run):
        path = sparring.tables.task_fields.read_object(row["task_fields"])["path"]
        *earlier, asked = row["messages"]
        prompt = plain_prompt(tiny(), [*earlier, asked | {"content": f"{asked['content']}\n\n({path})"}])
        with torch.no_grad():
            logits = start._model.network(torch.tensor([prompt + row["tokens"]])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), row["tokens"]]
        assert_allclose(row["teacher_token_logprobs"], expected, atol=1e-4)
        assert_allclose(row["teacher_advantages"], (expected.numpy() - row["token_logprobs"]) * 0.1 / 3, atol=1e-5)
    unbroken = run_contents(tmp_path)
    for path in (last := Run(tmp_path).checkpoint().path).iterdir():
        path.unlink()
    last.rmdir()
    assert run_contents(sparring.train(resume=tmp_path).path) == unbroken


def test_a_teacher_of_its_own_does_not_move(tmp_path):
    with pytest.raises(SparringError, match="the teacher has its own `policy`"):
        train(tmp_path, "kuhn", "trainable-table", "cfr", learner={"reference_every": 1})
