"""The signals and the quality of arXiv:2604.00356, on episodes that are written to show one each."""

import pytest

from sparring.report.triage import triage

ASKED = "Could you tell me your booking number, please?"
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


def moves(*actions):
    return [{"action": action} for action in actions]


def answers(action, *observations):
    """The first observation is the task, and each other is the answer to `action`."""
    return [{"action": action.format(place), "observation": seen} for place, seen in enumerate(["Go.", *observations])]


def chat(*said):
    return answers("Step {}.", *said)


@pytest.mark.parametrize(
    ("turns", "signals", "quality"),
    [
        (moves("get a", "get a"), [], 50),
        (moves(*["get a"] * 5), ["retry"], 45),
        (moves('f({"a":1,"b":2})', 'f({"b": 2, "a": 1})', 'f({"a":1,"b":2})'), ["retry"], 45),
        (moves(*['<tool_call>{"name": "f", "arguments": {}}</tool_call>'] * 3), ["retry"], 45),
        (moves("get a", "get b", "get a"), ["drift"], 45),
        (moves("get b", "get a", "get a", "get a"), ["retry"], 45),
        (moves(*["up", "down"] * 2, "up"), [], 50),
        (moves(*["up", "down"] * 6), ["oscillation"], 45),
        ([{"agent": agent, "action": "pass"} for agent in "abab"], [], 50),
        (moves(ASKED, ASKED.upper()), ["repetition"], 50),
        (moves(*[ASKED] * 4), ["repetition"] * 3, 34),
        (moves(*[ASKED] * 6), ["repetition"] * 5, 0),
        (moves("Yes, of course.", "Yes, of course."), [], 50),
        (moves(ASKED, "One.", "Two.", ASKED), [], 50),
        (chat(*WORDS[:8]), [], 50),
        (chat(*WORDS[:9]), ["dragging"], 50),
        (answers("tool{} x", "Error: no such flight", "Rate limit reached"), ["tool error", "outage"], 39),
        (answers("tool{} x", "The error rate is low. Thanks!"), [], 50),
        (chat("No, I meant the other one."), ["correction"], 35),
        (chat("I meant Monday.", *WORDS[:2]), ["correction"], 50),
        (chat("This is useless."), ["complaint"], 40),
        (chat("Thanks!", "Let me talk to a human."), ["thanks", "gave up"], 0),
        (chat("Thank you.", "That works."), ["thanks"] * 2, 66),
        (chat("No thanks."), [], 50),
        ([{"action": "x", "invalid": True}, {"truncated": True}], ["invalid action", "truncated"], 39),
        (moves(*["get a"] * 3, *(f"tool{number}" for number in range(50))), [], 50),
    ],
)
def test_signals_and_quality(turns, signals, quality):
    found = triage(turns)
    assert [signal.name for signal in found.signals] == signals
    assert max(0, 50 + sum(found.points.values())) == quality
