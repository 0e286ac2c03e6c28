"""Other tools' logs: small ones of our own, and real ones where they lie beside the checkout."""

import csv
import json

import numpy as np
import pyarrow as pa
import pytest

import sparring
from sparring import SparringError, Steps
from sparring.tables.importers import read_log
from tests.helpers import ROOT

CENTRED = "grpo(scale=none)"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, key="call_1"):
    return said("assistant", None, tool_calls=[{"id": key, "function": {"name": name, "arguments": arguments}}])


RULES, ASK, ANSWER = said("system", "Be brief."), said("user", "2+2?"), said("assistant", "4")
WITH_TOOL = [RULES, ASK, call("add", '{"a":2}'), said("tool", "four"), ANSWER, said("user", "Thanks.")]


@pytest.fixture
def credited(tmp_path):
    """Credits records by way of a file, and checks that the output is a step table with the same rows."""

    def credit(records, **options):
        (path := tmp_path / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        result = sparring.credit(path, CENTRED, out=tmp_path / "out.parquet", force=True, **options)
        again = sparring.credit(tmp_path / "out.parquet", CENTRED)
        assert (again.format, again.steps["advantage"].tolist()) == ("step table", result.steps["advantage"].tolist())
        return result.format, result.steps.arrow.to_pydict()

    return credit


def test_messages_give_a_row_for_each_reply_and_group_by_their_opening(credited):
    parts = said("user", [{"type": "text", "text": "Who?"}, {"type": "image_url", "image_url": {"url": "a.png"}}])
    name, steps = credited(
        [
            {"messages": WITH_TOOL, "reward": 1, "mine": "a"},
            {"messages": [parts, ANSWER], "reward": 5, "mine": "b"},
            {"messages": [RULES, ASK], "reward": 0, "mine": "c"},
        ]
    )
    assert name == "OpenAI messages"
    assert steps["observation"] == ["2+2?", "four", "Who?", None]
    assert steps["action"] == ['add({"a":2})', "4", "4", None]
    assert steps["messages"][1] == WITH_TOOL[:4]
    assert (steps["turn"], steps["mine"], steps["reward"]) == ([0, 1, 0, 0], list("aabc"), [0, 1, 5, 0])
    assert steps["terminated"] == [False, True, True, True]
    assert steps["advantage"] == [0.5, 0.5, 0, -0.5]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([WITH_TOOL, WITH_TOOL], "no column 'reward'.*--column reward="),
        ([{"messages": WITH_TOOL, "reward": 1}, {"messages": WITH_TOOL}], "Row 2 has no reward"),
        ([{"messages": ["hello"], "reward": 1}], "Row 1: 'messages' has no list of messages"),
        ([{"input": "a", "output": "b", "score": float("nan")}], "Row 1 has the reward nan"),
        ([{"task": "a", "traces": [{"nodes": [{"sampled": True, "parent": 7}]}]}], "Row 1 has 'traces'"),
        ([{"task": "a", "traces": [{"nodes": [{"sampled": True, "parent": 0, "message": ASK}]}]}], "own ancestor"),
    ],
)
def test_a_bad_log_names_the_record(credited, records, message):
    with pytest.raises(SparringError, match=message):
        credited(records)


def test_tau_bench_tells_a_step_limit_from_a_crash(credited):
    task = {"instruction": "the answer"}
    name, steps = credited(
        [
            {"task_id": 3, "reward": 1.0, "info": {"task": task, "reward_info": {"reward": 1}}, "traj": WITH_TOOL},
            {"task_id": 3, "reward": 0.0, "info": {"task": task, "reward_info": None}, "traj": [ASK, ANSWER]},
            {"task_id": 3, "reward": 0.0, "info": {"error": "timeout"}, "traj": []},
        ]
    )
    assert name == "tau-bench"
    assert (steps["truncated"], steps["error"]) == ([False, False, True, False], [None, None, None, "timeout"])
    assert steps["advantage"] == [0.5, 0.5, -0.5, 0]


def test_legacy_verl_groups_by_step_and_input(credited):
    rows = [(1, "a", 1), (1, "b", 7), (1, "a", 0), (2, "a", 9)]
    name, steps = credited([{"step": s, "input": text, "output": "o", "score": x} for s, text, x in rows])
    assert (name, steps["advantage"], steps["score"]) == ("verl (legacy)", [0.5, 0, -0.5, 0], [1, 7, 0, 9])


def test_verl_v1_counts_the_score_of_an_episode_in_parts_once(credited):
    rows = [("a_b_0_10", 1), ("a_b_1_0", 0), ("a_b_0_2", 1), ("c_0_0", 4)]
    name, steps = credited([{"uid": uid, "step": 1, "input": uid, "output": "o", "score": x} for uid, x in rows])
    assert (name, steps["reward"], steps["advantage"]) == ("verl (v1)", [1, 0, 0, 4], [0.5, -0.5, 0.5, 0])


def test_trl_needs_its_rewards_named_when_there_are_several(credited):
    rows = [("a", 1.0, 2.0), ("a", 0.0, None), ("b", 1.0, 0.0), ("a", 5.0, 0.0)]
    log = [{"step": 1, "prompt": p, "completion": "[4]", "right": x, "tidy": y, "advantage": 9} for p, x, y in rows]
    with pytest.raises(SparringError, match=r"--column 'reward=1.0\*right\+1.0\*tidy'"):
        credited(log)
    name, steps = credited(log, columns={"reward": "right+0.5*tidy"})
    assert (name, steps["advantage"], steps["original_advantage"]) == ("TRL completions", [1, -1, 0, 0], [9] * 4)
    assert steps["response"] == ["[4]"] * 4


def test_trl_with_one_reward_and_messages_held_as_json():
    completions = [[json.dumps(message) for message in own] for own in (WITH_TOOL[2:5], [ANSWER])]
    log = {"step": [1, 1], "prompt": [[ASK]] * 2, "completion": completions, "right": [1.0, 0.0], "advantage": [0, 0]}
    result = sparring.credit(pa.table(log), CENTRED)
    assert result.steps["advantage"].tolist() == [0.5, 0.5, -0.5]
    assert "The reward is the column 'right'." in result.notes


def test_verifiers_results_skip_examples_in_the_prompt_and_prefer_the_trajectory(credited):
    rollout = {"example_id": 0, "prompt": [ASK, ANSWER, ASK], "completion": [ANSWER]}
    trajectory = [{"prompt": [said("user", text)], "completion": [ANSWER]} for text in ("first", "rewritten")]
    name, steps = credited(
        [
            {**rollout, "reward": 1, "is_truncated": True},
            {**rollout, "reward": 0, "trajectory": trajectory},
            {**rollout, "reward": 0, "error": {"error": "ModelError"}},
        ]
    )
    assert (name, steps["observation"]) == ("verifiers (results)", ["2+2?", "first", "rewritten", "2+2?"])
    assert (steps["truncated"], steps["advantage"]) == ([True, False, False, False], [0.5, -0.5, -0.5, 0])


def trace(agent, score, times, **more):
    """Its replies are siblings, so the second has not seen the first."""
    nodes = [{"message": ASK}, *({"parent": 0, "message": ANSWER, "sampled": True, "timestamp": t} for t in times)]
    rewards = {"won": {"score": score, "weight": 2}, "tidy": {"score": 1, "weight": 0.5}, "judge": None}
    return {"agent": {"name": agent}, "rewards": rewards, "nodes": nodes, "ok": True, **more}


@pytest.mark.parametrize("group", [{}, {"group": {"id": "g"}}], ids=["verifiers", "prime-rl"])
def test_verifiers_traces_interleave_agents_and_weigh_rewards(credited, group):
    episode = {"env": {"id": "e"}, "task": {"key": "t", "data": {}}, "ok": True, **group}
    cut = [{"finish_reason": "length"}, {"error": "timeout"}]
    name, steps = credited(
        [
            {**episode, "traces": [trace("a", 1, [1, 3]), trace("b", 0, [2], stop_condition="max_turns")]},
            {**episode, "traces": [trace("a", 0, [5], calls=cut), trace("b", 2, [4])]},
            {**episode, "traces": [], "ok": False, "errors": ["no sandbox"]},
        ]
    )
    assert (name, steps["agent"][:5], steps["turn"]) == ("verifiers (traces)", list("ababa"), [0, 1, 2, 0, 1, 0])
    assert steps["messages"][2] == [ASK]
    assert steps["reward"] == [0, 0.5, 2.5, 4.5, 0.5, 0]
    assert steps["truncated"] == [False, True, False, False, True, False]
    assert (steps["advantage"], steps["error"][5]) == ([1, -2, 1, 2, -1, 0], '["no sandbox"]')


def test_messages_that_pandas_saved_as_csv_are_still_messages(tmp_path):
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion", "reward"], [[ASK], WITH_TOOL[2:], 1]])
    assert Steps.read(tmp_path / "log.csv")["action"].tolist() == ['add({"a":2})', "4"]


def real(name):
    if not (path := ROOT.parent / "shared/reference/logs" / name).exists():
        pytest.skip("no sample logs")
    return path


@pytest.mark.parametrize(
    ("name", "expected", "mean_return"),
    [
        ("tau-bench-airline.json", ("tau-bench", 126, 16, 4, 1, 1), 10 / 16),
        ("verifiers-wordle.jsonl", ("verifiers (results)", 85, 15, 5, 0, 0), 1.199119),
        ("verl-rollouts.jsonl", ("verl (legacy)", 64, 64, 64, 64, 0), 0),
    ],
)
def test_real_logs_give_their_known_counts(tmp_path, name, expected, mean_return):
    got = sparring.credit(real(name), "grpo", out=tmp_path / "out.csv")
    assert (
        got.format,
        got.rows,
        got.episodes,
        got.groups,
        got.groups_without_signal,
        got.truncated_episodes,
    ) == expected
    assert np.sum(got.steps["reward"]) / got.episodes == pytest.approx(mean_return, abs=1e-6)
    assert Steps.read(tmp_path / "out.csv").rows() == got.steps.rows()


@pytest.mark.parametrize(
    ("name", "rows", "lacks"),
    [
        ("textarena-tictactoe-steps.csv", 64, "no column 'episode'. "),
        ("negotiation-multi-agent.json", 26, "no column 'reward'"),
        ("llm-tictactoe-results.csv", 150, "no column 'reward'"),
        ("llm-tictactoe-moves.csv", 267, "no column 'reward'"),
        ("llmfao-judge-battles.csv", 2139, "no column 'reward'"),
    ],
)
def test_real_tables_that_are_not_steps_are_read_and_say_what_they_lack(name, rows, lacks):
    assert len(read_log(real(name))) == rows
    with pytest.raises(SparringError, match=lacks):
        sparring.credit(real(name), "grpo")
