import io
import json
import os
import re

import pytest

import sparring
from sparring import Request, SparringError, View
from sparring.games import Message, Tool
from tests.helpers import SPARRING, cli

SEARCH = Tool("search", "Find a person.", {"type": "object", "properties": {"name": {"type": "string"}}})
QUESTION = Message("user", "Who is Ada?")
TALK = View(rules="Be exact.", observation="Who is Ada?", messages=[QUESTION], tools=[SEARCH])


@pytest.fixture
def answer(monkeypatch, capsys):
    """Types some bytes in reply to a view. Returns the decision and what was shown."""

    def answer(view, typed, memory=None):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8", "surrogateescape", "\n"))
        [decision] = sparring.load_policy("human").act([Request(view=view, agent="a", memory=memory)])
        shown = capsys.readouterr()
        assert shown.out == ""
        return decision, shown.err

    return answer


@pytest.mark.parametrize(
    ("actions", "typed", "move", "prompts"),
    [
        (["check", "bet"], b"BET\n", "bet", 1),
        (["check", "bet"], b"\xef\xbb\xbf [bet] \r\n", "bet", 1),
        (["check", "bet"], b"2", "bet", 1),
        (["check", "bet"], b"bte\n\n0\n3\n\xff\ncheck\n", "check", 6),
        (["2", "1", "10"], b"3\n1\n", "1", 2),
        (["stay", "5"], b"1\n5\n", "5", 2),
        (["Qb1", "qb1"], b"QB1\nqb1\n", "qb1", 2),
        (["[0]", "quit"], b"quit\n", "quit", 1),
        (None, b"\nIt is f(x), I think.\n", "It is f(x), I think.", 2),
    ],
)
def test_an_action_by_name_or_number_and_another_try_after_a_typo(answer, actions, typed, move, prompts):
    decision, shown = answer(View(observation="Go.", actions=actions), typed)
    assert (decision.action, shown.count("> ")) == (move, prompts)


def test_a_conversation_shows_tools_once_and_then_only_what_is_new(answer):
    first, shown = answer(TALK, b'serch(name="Ada")\nsearch(name=Ada)\nsearch(name="Ada")\n')
    assert first.action == 'search(name="Ada")'
    assert shown.count("cannot be read") == 2
    assert all(text in shown for text in ("Be exact.", "search(name=...)  Find a person.", "user: Who is Ada?"))
    later = [QUESTION, Message("assistant", first.action), Message("tool", "A weaver.")]
    view = View(rules=TALK.rules, observation="A weaver.", messages=later, tools=[SEARCH])
    second, shown = answer(view, b"max(1, 2)\n", first.memory)
    assert (second.action, shown) == ("max(1, 2)", "\n--- Episode 1, a ---\ntool: A weaver.\n> ")


def test_control_characters_never_reach_the_terminal(answer, capsys):
    view = View(rules="\x1b[2J", observation="a\rb\x9b\x07\r\nc", actions=["\x1b]0;title\x07"])
    decision, shown = answer(view, b"\x1b[A\n1\n")
    sparring.load_policy("human").ended("a\x1b", view, 0)
    assert decision.action == view.actions[0]
    assert (shown + capsys.readouterr().err).replace("\n", "").isprintable()


def test_quitting_is_no_action(answer):
    with pytest.raises(SparringError, match="You quit"):
        answer(TALK, b"/quit\n")


def test_piped_actions_play_whole_episodes_and_json_stays_clean(tmp_path):
    (tmp_path / "low.py").write_text("def first(view):\n    return view.actions[0]\n")
    moves = "3\nfour\n4\n5\n" * 2  # the middle row, while the other takes 0 and 1
    done = cli("play", "tic-tac-toe", "human", "low.py:first", "--episodes=2", "--json", input=moves, cwd=tmp_path)
    assert list(json.loads(done.stdout)["returns"].values()) == [1, -1]
    rules = sparring.load_game("tic-tac-toe").start(0).view("player_0").rules
    assert [done.stderr.count(text) for text in (rules, "not one of the moves", "Return of player_0: 1")] == [2, 2, 2]
    assert done.stderr.index("The episode is over") < done.stderr.index("Episode 2")


def test_the_end_of_the_input_is_one_message():
    done = cli("play", "kuhn", "human", "random", input="")
    assert (done.returncode, done.stdout, done.stderr.count("Error")) == (2, "", 1)
    assert done.stderr.splitlines()[-1].startswith("Error: The input ended")


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_the_progress_bar_leaves_the_terminal_to_the_person():
    import pexpect

    arguments = [*SPARRING[1:], "play", "kuhn", "human", "random", "--episodes=2"]
    with pexpect.spawn(SPARRING[0], arguments, env=os.environ | {"TERM": "xterm"}, encoding="utf-8", timeout=60) as tty:
        tty.expect_exact("--- Episode 1")
        before, during = tty.before, ""
        while tty.expect_exact(["\n> ", "mean return"]) == 0:
            during += tty.before
            tty.sendline("1")
        tty.expect(pexpect.EOF)
    assert re.findall(r"\x1b\[\?25[lh]", before) == ["\x1b[?25l", "\x1b[?25h"]  # it hid the cursor, and gave it back
    assert "Episode 2" in during
    assert "\x1b" not in during


def test_quitting_keeps_the_episodes_that_were_finished(monkeypatch, caplog):
    monkeypatch.setattr("sys.stdin", io.StringIO("bet\nbet\n/quit\n"))
    assert sparring.play("kuhn", "human", "random", episodes=9).results.outcomes() == {"finished": 2}
    assert "The 2 that were finished are kept" in caplog.text
