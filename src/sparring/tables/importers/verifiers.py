"""The logs of verifiers and prime-rl."""

import json
import math
from typing import Any

import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.tables import cells
from sparring.tables.cells import decoded
from sparring.tables.importers.base import (
    Log,
    Row,
    explained,
    field,
    not_finite,
    numbered,
    replaced,
    spread,
    unread,
    values,
    with_defaults,
)
from sparring.tables.importers.chat import as_steps, conversations, ended, ending, replies, step
from sparring.tables.messages import read_messages
from sparring.tables.records import from_records
from sparring.tables.task_fields import read_object

_READ = ("traces", "reward", "ok", "failed", "errors")
_OF_ROLLOUT = (  # in results, neither a field of the task nor a metric
    *("example_id", "prompt", "completion", "trajectory", "is_truncated", "is_completed", "stop_condition", "timing"),
    *("generation_ms", "scoring_ms", "total_ms", "token_usage", "tool_defs", "oai_tools", "answer", "info", "metrics"),
)
_LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "context_length")


def convert_results(table: pa.Table) -> Log:
    """The results.jsonl of verifiers before its version 1: a record for each rollout."""
    table = with_defaults(
        table,
        group=values(table, "example_id"),
        truncated=[bool(truncated) for truncated in values(table, "is_truncated")],
        failed=[bool(error) for error in values(table, "error")],
    )
    table = _explained_results(table)
    steps = _replies(table)
    for row, trajectory in enumerate(map(decoded, values(table, "trajectory"))):
        if trajectory:  # it has each call's real prompt, which an environment may have rewritten
            calls = from_records({key: field(call, key) for key in ("prompt", "completion")} for call in trajectory)
            try:
                called = [step for own in _replies(calls) for step in own if "action" in step]
            except SparringError as error:
                raise SparringError(f"Row {row + 1} has a bad 'trajectory'. Its {error}") from error
            if called:
                end = {name: x for name, x in steps[row][-1].items() if name in ("final_messages", "call_ids")}
                steps[row] = [*called[:-1], {"final_messages": None} | end | called[-1]]
    return Log("verifiers (results)", as_steps(table, steps, ["prompt", "completion", "trajectory"]))


def _explained_results(table: pa.Table) -> pa.Table:
    """Its own column `task` names the environment, which is one more field."""
    fields, metrics = unread(table, _OF_ROLLOUT)
    tasks, examples = (len(set(numbered(values(table, name)))) for name in ("task", "example_id"))
    mapped = "original_task" in table.column_names or tasks >= examples > 1  # the user has named the tasks' ids
    columns = ("answer", "original_task" if mapped else "task", "info", "metrics")
    for row, (answer, environment, info, measured) in enumerate(zip(*(values(table, x) for x in columns), strict=True)):
        named = {name: x for name, x in {"answer": answer, "task": environment}.items() if x not in (None, "")}
        fields[row] = named | fields[row] | read_object(info) | named
        metrics[row] |= read_object(measured)
    if "task" in table.column_names and not mapped:
        table = replaced(table, {"original_task": table["task"]}, ["task"])
    return explained(table, fields, metrics, values(table, "example_id"))


def _replies(table: pa.Table) -> list[list[Row]]:
    return list(map(replies, conversations(table, "prompt", "user"), conversations(table, "completion", "assistant")))


def convert_traces(table: pa.Table) -> Log:
    """The traces.jsonl of verifiers 1 and prime-rl: for each episode, a tree of messages for each agent."""
    steps = []
    for row, episode in enumerate(zip(*(values(table, name) for name in _READ), strict=True)):
        try:
            steps.append(_episode(dict(zip(_READ, episode, strict=True))))
        except SparringError as error:
            raise SparringError(f"Row {row + 1}: 'traces' {error}") from error
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise SparringError(
                f"Row {row + 1} has 'traces' that are not as verifiers writes them: {error}."
            ) from error
        for own in steps[-1]:
            if not own["failed"] and not math.isfinite(own["reward"]):
                raise not_finite(row, "reward", own["reward"])
    groups = [field(group, "id") if isinstance(decoded(group), dict) else group for group in values(table, "group")]
    notes = ["Episodes with the same environment and task are a group."] if None in groups else []
    if notes:
        groups = numbered(zip(values(table, "env"), values(table, "task"), groups, strict=True))
    table = replaced(table, {"group": groups, "episode": range(len(table))})
    tasks = values(table, "task")
    fields = [read_object(field(task, "data") or task) for task in tasks]
    table = explained(table, fields, map(_measured, values(table, "traces")))
    keys = [field(task, "key") for task in tasks]
    if None not in keys:
        table = replaced(table, {"task": cells.array(keys), "original_task": table["task"]})
    return Log("verifiers (traces)", spread(table, steps, ["traces"]), notes)


def _measured(traces: Any) -> Row:
    """The parts of an episode's rewards, and its metrics. With several agents, each one's name comes first."""
    found: Row = {}
    several = len({field(trace, "agent", "name") for trace in decoded(traces) or []}) > 1
    for trace in decoded(traces) or []:
        parts = {f"reward/{name}": field(part, "score") for name, part in read_object(trace.get("rewards")).items()}
        whose = f"{field(trace, 'agent', 'name')}/" if several else ""
        found |= {whose + name: value for name, value in (parts | read_object(trace.get("metrics"))).items()}
    return found


def _episode(episode: Row) -> list[Row]:
    traces = decoded(episode["traces"]) or []
    names = [field(trace, "agent", "name") or "agent" for trace in traces]
    rows = []
    for name in dict.fromkeys(names) or ["agent"]:  # an agent that ran twice has one trajectory, with both rewards
        runs = [trace for trace, other in zip(traces, names, strict=True) if other == name] or [{}]
        rows += [{"agent": name, **row} for trace in runs for row in _trace(trace, episode.get("reward"))]
    if all(row.get("timestamp") is not None for row in rows):
        rows.sort(key=lambda row: row["timestamp"])
    last = {row["agent"]: turn for turn, row in enumerate(rows)}
    failed = not traces or any(part.get("ok") is False for part in (episode, *traces)) or bool(episode.get("failed"))
    errors = decoded(episode.get("errors"))
    status = {"failed": failed, "error": json.dumps(errors, ensure_ascii=False) if failed and errors else None}
    going_on = {"terminated": False, "truncated": False}
    return [
        {"turn": turn, **row, **status, **({} if turn == last[row["agent"]] else going_on)}
        for turn, row in enumerate(rows)
    ]


def _trace(trace: Row, reward: Any) -> list[Row]:
    nodes = trace.get("nodes") or []
    sampled = [place for place, node in enumerate(nodes) if node.get("sampled")]
    steps = []
    for node in (nodes[place] for place in sampled):
        seen, [reply] = read_messages(_ancestors(nodes, node)), read_messages([node["message"]])
        steps.append(step(seen, reply) | {"timestamp": node.get("timestamp")})
    if not steps and nodes:
        steps = [{"messages": read_messages([node["message"] for node in nodes])}]
    elif steps and (final := _descendants(nodes, sampled[-1])):
        steps[-1] |= ending(reply, read_messages(final))
    if reward is None:  # unless the user has mapped one
        parts = [part for part in (trace.get("rewards") or {}).values() if part]
        reward = sum(part["score"] * (1 if part.get("weight") is None else part["weight"]) for part in parts)
    finishes = [call.get("finish_reason") for call in trace.get("calls") or () if not call.get("error")]
    truncated = trace.get("stop_condition") in _LIMITS or finishes[-1:] == ["length"]
    trained = field(trace, "agent", "trainable") is not False
    return [row | {"trained": trained} for row in ended(steps, reward, truncated)]


def _descendants(nodes: list[Row], place: int) -> list[Row]:
    below = [place]
    for later in range(place + 1, len(nodes)):
        if nodes[later].get("parent") in below:
            below.append(later)
    return [nodes[later]["message"] for later in below[1:]]


def _ancestors(nodes: list[Row], node: Row) -> list[Row]:
    messages: list[Row] = []
    while node.get("parent") is not None:
        node = nodes[node["parent"]]
        messages.append(node["message"])
        if len(messages) > len(nodes):
            raise ValueError("a message is its own ancestor")
    return messages[::-1]
