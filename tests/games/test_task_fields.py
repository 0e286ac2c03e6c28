"""A task's id and fields, and an episode's metrics, in the tables."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import sparring
from sparring import Decision
from sparring.learn.sources.dataset import without_held_out
from sparring.play.config import RolloutConfig, episode_specs
from sparring.play.runner import play_out
from sparring.play.tabulation import tabulate
from sparring.policies.loading import load_policy_mapping
from sparring.tables import Steps
from sparring.tables.task_fields import fields_text

SECRET = "sk-0123456789abcdef"


def reward(reply, answer):
    return {"correct": reply == answer, "brief": len(reply) < 9}


def quiz(*rows, **settings):
    return sparring.Task([{"prompt": f"Q{n}", "answer": "yes"} | row for n, row in enumerate(rows)], reward, **settings)


def say_yes(view):
    return "yes"


def objects(table, column):
    return [json.loads(cell) for cell in table.arrow[column].to_pylist() if cell]


def test_both_tables_have_the_id_the_row_and_the_parts():
    played = sparring.play(quiz({"ID": "geo-7", "answer": "no", "reward": "own", "episode": [1]}), say_yes, episodes=1)
    for table in (played.steps, played.results):
        assert (table["task"].tolist(), table["split"].tolist(), table["episode"].tolist()) == (
            ["geo-7"],
            ["train"],
            [0],
        )
        row = {"prompt": "Q0", "answer": "no", "ID": "geo-7", "reward": "own", "episode": [1]}
        assert objects(table, "task_fields") == [row]
        assert objects(table, "episode_metrics") == [{"reward/correct": 0, "reward/brief": 1}]


def test_repeated_and_missing_ids_stay_different_tasks():
    ids = [{"id": 7}, {"id": "7"}, {}, {"id": ""}, {"id": "train-3"}, {"task_id": 8.0}]
    found = sparring.play(quiz(*ids), say_yes, episodes=6).results
    expected = {"7 (train-1)", "7 (train-2)", "train-3 (train-3)", "train-4", "train-3 (train-5)", "8"}
    assert set(found["task"]) == expected
    assert found.return_interval().samples == 6


def test_the_fields_stand_once_as_they_were_before_a_tool_changed_them_and_no_view_has_them():
    class Notes:
        def __init__(self, notes):
            self._notes = notes

        def add(self) -> str:
            """Add a note."""
            self._notes.append("later")
            return "Done."

    views = []

    def policy(view):
        views.append(view)
        return "add()" if len(view.messages) < 5 else "yes"

    steps = sparring.play(quiz({"answer": "Zanzibar", "notes": []}, tools=[Notes]), policy, episodes=2).steps
    assert len(steps) == 6
    assert objects(steps, "task_fields") == [{"prompt": "Q0", "answer": "Zanzibar", "notes": []}] * 2
    assert "Zanzibar" not in repr(views) + repr(steps.without("task_fields").rows())


def test_secrets_are_masked_also_where_a_cut_would_split_them(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", SECRET)
    monkeypatch.setenv("MY_PASSWORD", "1234567890")
    row = {"id": SECRET, "deep": {"env": [SECRET], "api_key": "not-in-env"}, "long": "x" * 3990 + SECRET * 9}
    row |= {"pin": 1234567890, "db": "postgres://me:hunter2@db/x", "answer_key": "B"}
    played = sparring.play(quiz(row), say_yes, episodes=1)
    text = repr(played.steps.rows() + played.results.rows())
    assert not [secret for secret in (SECRET[:8], "not-in-env", "1234567890", "hunter2") if secret in text]
    [fields] = objects(played.steps, "task_fields")
    assert (fields["pin"], fields["answer_key"]) == ("[MY_PASSWORD]", "B")


def test_huge_fields_are_cut_and_the_small_ones_after_them_stay_whole():
    text = fields_text({f"doc{n}": "word " * 100_000 for n in range(20)} | {"tests": [1] * 99_999, "answer": [4, 2]})
    assert len(text) < 18_000
    assert json.loads(text)["answer"] == [4, 2]
    assert json.loads(text)["doc0"] == "word " * 100 + "[… 499,500 characters left out]"


def test_any_value_becomes_strict_json():
    loop = []
    loop.append(loop)
    odd = {1: float("nan"), "set": {2, 1}, "array": np.arange(2), "keys": {(1, 2): 3}, "loop": loop, "half": "\ud83d"}
    expected = {"1": "NaN", "set": [1, 2], "array": [0, 1], "keys": "{(1, 2): 3}", "loop": "[[...]]", "half": "?"}
    assert json.loads(fields_text(odd)) == expected


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_they_come_back_from_a_file(tmp_path, suffix):
    task = quiz({"id": "007", "answer": 'a,"b"\n=c'}, {"id": "7"}, user=lambda view: "More.", turns=2)
    steps = sparring.play(task, say_yes, episodes=2, out=tmp_path / f"steps.{suffix}").steps
    again = Steps.read(tmp_path / f"steps.{suffix}")
    assert sorted(set(again["task"])) == ["007", "7"]
    assert sorted(row["answer"] for row in objects(again, "task_fields")) == ['a,"b"\n=c', "yes"]
    assert objects(again, "episode_metrics") == objects(steps, "episode_metrics")


def test_generated_tasks_say_what_was_expected():
    played = sparring.play("phantom(hops=2)", "bot:solver", episodes=1)
    [fields] = objects(played.steps, "task_fields")
    assert (fields["hops"], fields["answer"]) == (2, sorted(played.steps["action"][-1].split(", ")))
    played = sparring.play("support-desk", "bot:solver", episodes=1)
    [fields] = objects(played.steps, "task_fields")
    assert f"order={fields['expected']['order']}" in " ".join(played.steps["action"])


def test_reasoning_gym_says_what_was_expected():
    pytest.importorskip("reasoning_gym")
    [fields] = objects(sparring.play("reasoning-gym:chain_sum", say_yes, episodes=1).steps, "task_fields")
    terms = fields["expression"].replace("+ ", "+").replace("- ", "-").split()
    assert int(fields["answer"]) == sum(map(int, terms))


def test_a_branch_has_its_tasks_fields_and_metrics_of_its_own():
    task = quiz({"id": "only"}, user=lambda view: "Again.", turns=2)

    def policy(requests):
        return [Decision("yes" if request.episode == 0 else "no") for request in requests]

    policies = load_policy_mapping([SimpleNamespace(act=policy)], task)
    [episode] = play_out(episode_specs([(task, policies)], 1, 1, 0), RolloutConfig(), forkable=True)
    steps = tabulate(play_out([episode.fork(2, 1)], RolloutConfig())).steps
    assert (steps["action"].tolist(), set(steps["task"])) == (["yes", "Again.", "no"], {"only"})
    assert objects(steps, "task_fields") == [{"prompt": "Q0", "answer": "yes", "id": "only"}]
    assert objects(steps, "episode_metrics") == [{"reward/correct": 0, "reward/brief": 1}]


def test_training_data_loses_test_episodes_by_their_split_and_not_by_their_id():
    task = quiz({"id": "test-of-wits"}, test=[{"prompt": "Held out", "answer": "yes", "id": "x"}])
    train, test = (sparring.play(task.for_split(name), say_yes, episodes=1).steps for name in ("train", "test"))
    both = Steps.joined([train, test.with_columns({"episode": [1]})]).without("observation")
    assert without_held_out(both, [task], 0.1)["task"].tolist() == ["test-of-wits"]
