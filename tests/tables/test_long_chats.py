"""A conversation is stored once, and comes back whole."""

import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparring
from sparring import SparringError, Steps
from sparring.tables import cells
from sparring.tables.prefixes import shared_lists

each_format = pytest.mark.parametrize("suffix", ["parquet", "jsonl", "json", "csv"])
AWKWARD = ["", " ", "=1", "'", '"', ",", "\n", "\r\n", "é😀", "7", "null"]  # what a piece of text may start with


def chat_rows(turns, episodes=1, rewritten=0.0, size=60):
    """Two agents take turns, each with a history of its own. With some chance a turn first cuts that short."""
    rng, rows = random.Random(turns), []
    for episode in range(episodes):
        pasts = {"a": [], "b": []}
        for turn in range(turns):
            past = pasts[agent := "ab"[turn % 2]]
            if rng.random() < rewritten:
                del past[rng.choice([0, -1, -2]) :]
            text = rng.choice(AWKWARD) + rng.randbytes(size // 2).hex()
            past.append((text, [rng.randrange(50_000) for _ in range(size // 6)]))
            rows.append(
                {
                    "episode": episode,
                    "agent": agent,
                    "turn": turn,
                    "observation": "".join(text for text, _ in past),
                    "reward": 0.5,
                    "messages": [{"role": "user", "content": text} for text, _ in past],
                    "prompt_tokens": [token for _, tokens in past for token in tokens],
                }
            )
    return rows


def written(rows, path, **options):
    Steps(rows).write(path, **options)
    return path


def frame_of(path):
    return pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_json(path, lines=True)


@each_format
def test_ten_times_the_turns_take_ten_times_the_disk(tmp_path, suffix):
    short, long = (written(chat_rows(turns), tmp_path / f"{turns}.{suffix}").stat().st_size for turns in (30, 300))
    assert long < 11 * short


@each_format
@pytest.mark.parametrize("arranged", ["as played", "shuffled", "filtered", "with gaps"])
def test_every_row_comes_back_whole(tmp_path, suffix, arranged):
    rows, rng = chat_rows(80, episodes=2, rewritten=0.05), random.Random(0)
    if arranged == "shuffled":
        rng.shuffle(rows)
    elif arranged == "filtered":
        rows = [row for row in rows if rng.random() < 0.8]
    elif arranged == "with gaps":
        rows[30] |= {"messages": None, "prompt_tokens": None, "observation": None}
        rows[61] |= {"messages": [], "prompt_tokens": [], "observation": ""}
        rows[-1] |= {name: rows[-3][name] for name in ("messages", "prompt_tokens", "observation")}
    path = written(rows, tmp_path / f"steps.{suffix}")
    assert b"prompt_tokens_added" in path.read_bytes()
    assert b"observation_added" in path.read_bytes()
    steps = Steps.read(path)
    assert steps.rows() == rows
    assert steps.arrow.schema == Steps(rows).arrow.schema


@each_format
def test_an_imported_chat_with_messages_of_several_shapes_is_stored_once(tmp_path, suffix):
    call = {"type": "function", "function": {"name": "look", "arguments": "{}"}}
    turns = [[{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(n)}] for n in range(20)]
    log = [{"messages": [message for turn in turns for message in turn], "reward": reward} for reward in (0, 1)]
    steps = sparring.credit(log, method="grpo", out=tmp_path / f"steps.{suffix}").steps
    assert cells.is_json(steps.arrow["messages"])
    assert b"messages_added" in (tmp_path / f"steps.{suffix}").read_bytes()
    assert Steps.read(tmp_path / f"steps.{suffix}").rows() == steps.rows()


@each_format
def test_shards_may_be_of_either_version(tmp_path, suffix):
    rows = chat_rows(40, episodes=2)
    for number, part in enumerate([rows[:2], rows[2:36], rows[36:]]):
        written(part, tmp_path / f"{number}.{suffix}", compact=number != 2)
    assert Steps.read(tmp_path).rows() == rows


def test_joined_files_may_be_of_either_version(tmp_path):
    rows = chat_rows(40, episodes=2)
    parts = [written(rows[:40], tmp_path / "0.jsonl"), written(rows[40:], tmp_path / "1.jsonl", compact=False)]
    (tmp_path / "all.jsonl").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert Steps.read(tmp_path / "all.jsonl").rows() == rows


def test_pandas_may_save_a_csv_file_in_which_a_turn_adds_nothing(tmp_path):
    rows = chat_rows(60)
    rows[0]["observation"], rows[-1]["observation"] = "", rows[-3]["observation"]
    rows = [row | {"observation": row["observation"].replace("\r", "")} for row in rows]
    frame = pd.read_csv(written(rows, tmp_path / "ours.csv"))
    assert (frame["observation_added_length"] == 0).sum() == 2
    frame.to_csv(tmp_path / "saved.csv", index=False)
    assert list(Steps.read(tmp_path / "saved.csv")["observation"]) == [row["observation"] for row in rows]


def test_the_header_may_be_respelt(tmp_path):
    rows = chat_rows(40)
    header, body = written(rows, tmp_path / "steps.csv").read_bytes().split(b"\n", 1)
    (tmp_path / "steps.csv").write_bytes(header.replace(b"_", b" ").title() + b"\n" + body)
    assert Steps.read(tmp_path / "steps.csv").without("Sparring Version").rows() == rows


def test_other_tools_find_whole_messages_in_parquet_and_never_part_of_a_cell_under_its_name(tmp_path):
    rows = chat_rows(40)
    frame = frame_of(written(rows, tmp_path / "steps.parquet"))
    assert [list(messages) for messages in frame["messages"]] == [row["messages"] for row in rows]
    assert {"prompt_tokens", "observation"}.isdisjoint(frame)
    assert "messages" not in frame_of(written(rows, tmp_path / "steps.jsonl"))
    whole = written(rows, tmp_path / "whole.jsonl", compact=False)
    assert [json.loads(line) for line in whole.read_text("utf-8").splitlines()] == rows


def test_the_dictionary_holds_more_than_its_usual_megabyte_of_messages(tmp_path):
    said = [{"content": random.Random(turn).randbytes(20_000).hex()} for turn in range(60)]  # 1.2 MB of entropy
    rows = [{"episode": 0, "turn": turn, "reward": 0, "messages": said[: turn + 1]} for turn in range(60)]
    assert written(rows, tmp_path / "steps.parquet").stat().st_size < 1_500_000


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_frame_may_be_sorted_and_rid_of_whole_episodes(tmp_path, suffix):
    rows = chat_rows(40, episodes=2)
    frame = frame_of(written(rows, tmp_path / f"steps.{suffix}")).query("episode == 1")[::-1]
    expected = rows[40:][::-1]
    assert sparring.credit(frame, method="reinforce").steps.without("advantage").rows() == expected
    frame.to_parquet(tmp_path / "edited.parquet")
    assert Steps.read(tmp_path / "edited.parquet").rows() == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[:10] + rows[11:], "Row 12 continues the messages of an earlier row, which is missing"),
        (lambda rows: rows + rows[:1], "Rows 1 and 41 have the same episode, agent and turn"),
        (lambda rows: [*rows[:-1], rows[-1] | {"messages_kept": 99}], "Row 40 continues"),
        (lambda rows: [*rows[:-1], rows[-1] | {"messages_kept": -1}], "Row 40 continues"),
        (lambda rows: [*rows[:-1], rows[-1] | {"previous_turn": 39}], "Row 40 continues"),
        (lambda rows: [*rows[:-1], rows[-1] | {"messages_added": 3}], "must hold either text or lists"),
        (lambda rows: [row | {"messages_added": 3} for row in rows], "'messages_added' must hold either text or lists"),
        (lambda rows: [{k: x for k, x in row.items() if k != "messages_kept"} for row in rows], "'messages_kept' is"),
        (lambda rows: [row | {"sparring_version": 3} for row in rows], "format version 3"),
    ],
)
def test_a_broken_chain_is_refused(tmp_path, edit, message):
    path = written(chat_rows(40), tmp_path / "steps.jsonl")
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    path.write_text("\n".join(map(json.dumps, edit(rows))))
    with pytest.raises(SparringError, match=message):
        Steps.read(path)


@pytest.mark.parametrize(
    ("rows", "version"),
    [
        (chat_rows(40), b"2"),
        (chat_rows(10), b"1"),
        ([row | {"previous_turn": 0} for row in chat_rows(40)], b"1"),
        ([{"episode": 0, "turn": turn, "reward": 0, "observation": f"{'#' * 999}{turn}"} for turn in range(99)], b"1"),
    ],
    ids=["long", "short", "our name is taken", "a constant opening"],
)
def test_only_a_file_that_needs_it_has_the_new_version(tmp_path, rows, version):
    path = written(rows, tmp_path / "steps.parquet")
    assert pq.read_schema(path).metadata[b"sparring.version"] == version
    assert (pq.read_schema(path).names == list(rows[0])) == (version == b"1")
    assert Steps.read(path).rows() == rows


def test_a_long_chat_of_version_1_is_read_and_migrated(tmp_path):
    rows = chat_rows(40)
    old = pa.Table.from_pylist(rows).replace_schema_metadata({"sparring.version": "1"})
    pq.write_table(old, tmp_path / "old.parquet")
    Steps.read(tmp_path / "old.parquet").write(tmp_path / "new.parquet")
    assert pq.read_schema(tmp_path / "new.parquet").metadata[b"sparring.version"] == b"2"
    assert Steps.read(tmp_path / "new.parquet").rows() == rows


@pytest.mark.parametrize("name", ["messages", "prompt_tokens"])
def test_rows_share_the_memory_of_their_past(name):
    rows = chat_rows(300)
    lists = [row[name] for row in rows]
    lists[7], lists[40] = None, lists[40][1:]
    column = shared_lists(lists, [row["agent"] for row in rows])
    assert column.to_pylist() == lists
    assert column.type == pa.array(lists).type
    assert column.get_total_buffer_size() < pa.array(lists).nbytes / 30
    assert column.take(np.arange(300)[::-1]).to_pylist() == lists[::-1]


class Chatter:
    """Talks for so many turns, and records its conversation as a language model does."""

    def __init__(self, turns):
        self.game = sparring.load_game(f"rrps(rounds={turns})")

    def act(self, requests):
        pasts = [[*(x.memory or ()), {"content": random.Random(x.seed).randbytes(200).hex()}] for x in requests]
        actions = [request.view.actions[0] for request in requests]
        return [sparring.Decision(a, columns={"messages": x}, memory=x) for a, x in zip(actions, pasts, strict=True)]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_play_holds_and_stores_a_chat_once(tmp_path, suffix):
    memory, disk = [], []
    for turns in (40, 400):
        policy, out = Chatter(turns), tmp_path / f"{turns}.{suffix}"
        steps = sparring.play(policy.game, policy, episodes=1, out=out).steps
        memory.append(steps.arrow["messages"].get_total_buffer_size())
        disk.append(out.stat().st_size)
    assert len(Steps.read(out).arrow["messages"][-1]) == 400
    assert memory[1] < 11 * memory[0]
    assert disk[1] < 11 * disk[0]


@pytest.mark.parametrize("place", [10, -1])
@pytest.mark.parametrize(
    "edit",
    [
        lambda row: {"observation_added": "[REDACTED]" + row["observation_added"]},
        lambda row: {"observation_added": None},
        lambda row: {"messages_added": [{"role": "system", "content": "Be brief."}, *row["messages_added"]]},
        lambda row: {"prompt_tokens_added": row["prompt_tokens_added"][1:]},
        lambda row: {"prompt_tokens_kept": None},
    ],
    ids=["longer text", "text taken for missing", "another message", "a token fewer", "no offset"],
)
def test_an_edit_that_would_shift_a_conversation_is_refused(tmp_path, edit, place):
    path = written(chat_rows(40), tmp_path / "steps.jsonl")
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    rows[place] |= edit(rows[place])
    path.write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(SparringError, match=f"row {place % 40 + 1} was changed"):
        Steps.read(path)


def test_a_message_that_was_edited_is_so_in_all_later_rows(tmp_path):
    rows = chat_rows(40)
    secret, path = rows[10]["messages"][-1]["content"], written(rows, tmp_path / "steps.jsonl")
    stored = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    stored[10]["messages_added"][0]["content"] = "[REDACTED]"
    path.write_text("\n".join(map(json.dumps, stored)))
    expected = [[x | {"content": "[REDACTED]"} if x["content"] == secret else x for x in r["messages"]] for r in rows]
    assert Steps.read(path).arrow["messages"].to_pylist() == expected


@each_format
@pytest.mark.parametrize(
    "own",
    [
        {"Previous Turn": 3},
        {"Agent": "Ada"},
        {"previous_turn": 3, "messages_added": 2},
        {"sparring_version": "0.1.0"},
        {"sparring_version": 1},
    ],
    ids=str,
)
def test_columns_of_the_user_that_are_named_like_ours_come_back(tmp_path, suffix, own):
    rows = [row | own for row in chat_rows(40)]
    assert Steps.read(written(rows, tmp_path / f"steps.{suffix}")).rows() == rows
