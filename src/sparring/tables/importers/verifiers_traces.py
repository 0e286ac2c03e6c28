"""The traces.jsonl of verifiers 1 and prime-rl: for each episode, a tree of messages for each agent."""

import json
import math
from typing import Any

import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.tables.cells import decoded
from sparring.tables.importers.base import Log, Row, field, not_finite, numbered, replaced, spread, values
from sparring.tables.importers.chat import ended, step
from sparring.tables.messages import read_messages

_READ = ("traces", "reward", "ok", "failed", "errors")
_LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "context_length")


def matches(columns: set[str]) -> bool:
    return {"traces", "task"} <= columns


def convert(table: pa.Table) -> Log:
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
    return Log("verifiers (traces)", spread(table, steps, ["traces"]), notes)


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
        steps[-1]["final_messages"] = read_messages(final)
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
