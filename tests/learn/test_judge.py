"""openclaw: a judge reads what followed each reply, in a game or for an outside agent."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import Decision, Outage, Request, SparringError
from sparring.games.tasks.task import Task
from tests.credit.tables import columns_of
from tests.helpers import run_contents
from tests.learn.test_distillation import (
    MOVES,
    SUMS,
    TEACHER,
    Choice,
    Fixed,
    last_rows,
    plain_logprobs,
    plain_prompt,
    train,
)


def test_the_verdict_and_the_teachers_term_are_added_and_a_turn_with_neither_is_masked():
    uniform = {"reward": 9, "episode": 0, "token_logprobs": [np.log(1 / 3)]}
    hinted = [uniform | {"verdict": 0, "teacher_token_logprobs": [np.log(chance)]} for chance in TEACHER]
    plain = [uniform | {"verdict": verdict, "teacher_token_logprobs": [np.log(1 / 3)]} for verdict in (1, 0, -1)]
    columns = columns_of("openclaw", hinted + plain)
    assert_allclose(columns["advantage"], [0.7419, -0.5108, -1.2040, 1, 0, -1], atol=1e-4)
    assert columns["token_mask"] == [[True]] * 4 + [[False], [True]]
    both = columns_of("openclaw(verdict_weight=2, weight=3)", [hinted[0] | {"verdict": -1}])
    assert_allclose(both["advantage"], -2 + 3 * 0.7419, atol=1e-3)


@pytest.mark.slow
def test_a_table_ends_at_the_teacher_tilted_by_the_verdicts(tmp_path):
    teacher = {"policy": Fixed(), "judge": lambda reply: (reply == MOVES[1], "Go left."), "judge_last": True}
    rate = {"learning_rate": {"start": 0.3, "end": 0.005}, "betas": (0.5, 0.9)}
    settings = {"updates": 50, "episodes": 400, "steps_every": 0}
    trained = train(tmp_path, Choice((0, -9, 9)), "trainable-table", teacher, "openclaw", rate, **settings)
    [chances] = trained.policy.probabilities([Request(view=Choice().view("a"), agent="a")])
    assert_allclose(chances, (0.3073, 0.6488, 0.0439), atol=0.02)


def test_in_a_game_the_judge_reads_the_next_observation_and_the_last_turn_is_masked(tmp_path):
    teacher = {"policy": "random", "judge": lambda reply, next_observation: (1, f"{reply}: {next_observation}")}
    rows = last_rows(train(tmp_path, "lock(length=3)", "trainable-table", teacher, "openclaw", episodes=16))
    assert {row["turn"] for row in rows} == {0, 1, 2}
    for row in rows:
        said = (1, f"{row['action']}: You are at dial {row['turn'] + 2}.", [True])
        assert (row["verdict"], row["teacher_hint"], row["token_mask"]) == (
            (0, None, [False]) if row["terminated"] else said
        )


def two_chats(client):
    """Two conversations that take turns, of which the first ends early and the second is then summarised."""

    def ask(*texts):
        messages = [{"role": ("user", "assistant")[x % 2], "content": text} for x, text in enumerate(texts)]
        return client.chat.completions.create(model="any", messages=messages).choices[0].message.content

    first, second = ask("One?"), ask("Two?")
    ask("Two?", second, "Good.")
    ask("One?", first, "Say king.")
    ask("In short?")
    return 0


def reads_the_user(next_observation):
    return {"Good.": 1, "Say king.": (-1, "Say king."), "In short?": None}[next_observation]


@pytest.mark.slow
def test_an_outside_agent_learns_from_what_each_of_its_conversations_said_next(tiny, tmp_path):
    game, student = Task(data=["Go."], agent=two_chats), f"hf:{tiny()}(max_new_tokens=4)"
    settings = {"episodes": 2, "updates": 2, "checkpoint_every": 1}
    parts = game, student, {"judge": reads_the_user}, "openclaw", {"learning_rate": 0.03}
    whole = train(tmp_path / "whole", *parts, **settings)
    rows = last_rows(whole)
    assert [(row["verdict"], row["teacher_hint"]) for row in rows] == [
        (-1, "Say king."),
        (1, None),
        *[(0, None)] * 3,
    ] * 2
    for row in rows:
        assert set(row["token_mask"]) == {row["turn"] < 2}
        if row["turn"] == 0:
            prompt = plain_prompt(tiny(), [{"role": "user", "content": "One?\n\nSay king."}])
            gap = plain_logprobs(tiny(), prompt, row["tokens"]).numpy() - row["token_logprobs"]
            assert_allclose(row["token_advantages"], gap - 1, atol=1e-4)
    train(tmp_path / "part", *parts, **settings | {"updates": 1})
    assert run_contents(sparring.train(resume=tmp_path / "part", settings={"updates": 2}).path) == run_contents(
        whole.path
    )


class Voter:
    """Gives these verdicts and these hints in turn."""

    def __init__(self, verdicts, hints):
        self.verdicts, self.hints = verdicts, hints

    def act(self, requests):
        assert len({request.seed for request in requests}) == len(requests)
        for request in requests:
            assert request.view.observation.endswith('{"from": "next", "text": "You are at dial 2."}')
        answers = self.verdicts if requests[0].view.actions else self.hints
        return [Decision(answers[place % len(answers)]) for place in range(len(requests))]


@pytest.mark.parametrize(
    ("verdicts", "hints", "expected"),
    [
        (["bad", "good", "bad"], ["Turn it left.", "Turn it to the left.", "NONE"], (-1, "Turn it to the left.")),
        (["good", "bad", "unclear"], ["NONE", "Ten chars.", ""], (0, None)),
        (["good", "good", "nonsense"], ["NONE"] * 3, (1, None)),
    ],
)
def test_a_policy_votes(tmp_path, verdicts, hints, expected):
    teacher = {"policy": "random", "judge": Voter(verdicts, hints), "votes": 3}
    rows = last_rows(train(tmp_path, "lock(length=2)", "trainable-table", teacher, "openclaw"))
    assert {(row["verdict"], row["teacher_hint"]) for row in rows if not row["terminated"]} == {expected}


@pytest.mark.slow
def test_a_model_judges_and_the_run_resumes(tiny, tmp_path):
    teacher = {"judge": f"hf:{tiny('deep-llama')}(max_new_tokens=8, temperature=5)"}
    train(tmp_path, "lock(length=2)", f"hf:{tiny()}(temperature=9)", teacher, "openclaw", episodes=8)
    assert any(row["verdict"] for row in last_rows(sparring.train(resume=tmp_path, settings={"updates": 2})))


def test_a_judge_may_ask_for_a_field_and_only_give_hints(tiny, tmp_path):
    teacher = {"judge": lambda first_total: f"It is {first_total}.", "judge_last": True}
    for row in last_rows(train(tmp_path, SUMS, f"hf:{tiny()}(max_new_tokens=4)", teacher)):
        assert row["teacher_hint"] == f"It is {sum(map(int, row['task'].split('+')[:2]))}."


def down_for_left(reply):
    if reply == "go left":
        raise Outage("No answer.")
    return 1


def test_a_reply_that_the_judge_fails_on_is_left_out(tmp_path, caplog):
    teacher = {"policy": "random", "judge": down_for_left, "judge_last": True}
    rows = last_rows(train(tmp_path, Choice(), "trainable-table", teacher, "openclaw", episodes=20))
    assert {(row["action"], *row["token_mask"]) for row in rows} == {(x, x != "go left") for x in MOVES}
    assert "teacher.judge failed on" in caplog.text


def test_a_task_of_one_turn_is_told_that_nothing_was_judged(tmp_path, caplog):
    train(tmp_path, Choice(), "trainable-table", {"policy": "random", "judge": down_for_left}, "openclaw")
    assert "teacher.judge_last" in caplog.text


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (None, "needs a verdict on each reply"),
        ({"policy": "random"}, "needs a verdict on each reply"),
        ({"policy": "random", "votes": 3}, "are for a `judge`"),
        ({"judge": down_for_left}, "A judge's hint is text for a prompt"),
        ({"policy": "random", "judge": lambda reply: 5}, "returned 5. It must return a verdict from -1 to 1"),
        ({"policy": "random", "judge": lambda reply: 1 / 0}, "failed on every reply: ZeroDivisionError"),
        ({"policy": "random", "judge": lambda replay: 1}, "lock has no rows. A judge can also ask for reply"),
    ],
)
def test_a_judge_that_cannot_work_is_told_why(tmp_path, teacher, message):
    with pytest.raises(SparringError, match=message):
        train(tmp_path, "lock", "trainable-table", teacher, "openclaw")
