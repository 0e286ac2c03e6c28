"""Other tools' logs give each episode its task's id and fields, and its metrics."""

import json

import pytest

from sparring.tables import Steps

ASK, ANSWER = {"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}
TWO_TURNS = [ASK, ANSWER, ASK, ANSWER]
NODES = [{"message": ASK}, {"parent": 0, "message": ANSWER, "sampled": True}]
LOGS = {
    "inspect": (
        {"id": "q1", "epoch": 1, "target": "4", "messages": TWO_TURNS, "scores": {"match": {"value": "P"}}}
        | {"metadata": {"topic": "sums", "target": "kids"}},
        ("q1", {"target": "4", "topic": "sums", "metadata.target": "kids"}, {"match": 0.5}),
    ),
    "verifiers": (
        {"example_id": 3, "prompt": [ASK], "completion": TWO_TURNS[1:], "reward": 1, "answer": "4", "task": "maths"}
        | {"info": {"level": 2}, "format": 0.5, "metrics": {"num_turns": 2}, "total_ms": 9.5},
        (3, {"answer": "4", "task": "maths", "level": 2}, {"format": 0.5, "num_turns": 2}),
    ),
    "traces": (
        {
            "task": {"key": "k", "data": {"answer": "4"}},
            "traces": [{"nodes": NODES, "rewards": {"right": {"score": 1, "weight": 2}}, "metrics": {"calls": 3}}],
        },
        ("k", {"answer": "4"}, {"reward/right": 1, "calls": 3}),
    ),
    "tau": (
        {"task_id": 5, "reward": 0, "traj": TWO_TURNS}
        | {"info": {"task": {"outputs": ["4"]}, "reward_info": {"info": {"r_actions": 0.0, "hash": "ab"}}}},
        (5, {"outputs": ["4"]}, {"r_actions": 0}),
    ),
    "tau2": (
        {"task_id": "t", "messages": TWO_TURNS, "termination_reason": "user_stop"}
        | {"reward_info": {"reward": 0, "reward_breakdown": {"DB": 0}, "action_checks": [{"action": {"name": "pay"}}]}},
        ("t", {"actions": [{"name": "pay"}]}, {"reward/DB": 0}),
    ),
    "verl": (
        {"input": "2+2?", "output": "4", "score": 1, "step": 1, "gts": "4", "data_source": "gsm8k", "acc": True},
        (None, {"ground_truth": "4", "data_source": "gsm8k"}, {"acc": 1}),
    ),
    "trl": (
        {"step": 1, "prompt": "2+2?", "completion": "4", "advantage": 0.0, "right": 0.5, "solution": "four"},
        (None, {"solution": "four"}, {"right": 0.5}),
    ),
    "nemo": (
        {"responses_create_params": {"input": [ASK]}, "response": {"output": [ANSWER]}, "reward": 1}
        | {"_ng_task_index": 2, "expected_answer": "4", "library_reward": 0.5},
        (2, {"expected_answer": "4"}, {"library_reward": 0.5}),
    ),
    "chat": (
        {"messages": TWO_TURNS, "reward": 1, "task_id": "a", "answer": "4", "judge": 0.25, "api_key": "abc"},
        ("a", {"answer": "4", "api_key": "[hidden]"}, {"judge": 0.25}),
    ),
}


@pytest.mark.parametrize("name", LOGS)
def test_they_stand_on_the_first_row_only(tmp_path, name):
    record, expected = LOGS[name]
    (tmp_path / "log.jsonl").write_text(f"{json.dumps(record)}\n" * 2)
    rows = Steps.read(tmp_path / "log.jsonl").rows()
    first = [row for row in rows if row["task_fields"] or row["episode_metrics"]]
    assert [(row["episode"], row.get("turn", 0)) for row in first] == [(0, 0), (1, 0)]
    assert (
        first[0].get("task"),
        json.loads(first[0]["task_fields"]),
        json.loads(first[0]["episode_metrics"]),
    ) == expected
