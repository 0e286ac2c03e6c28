"""Triage: heuristic signals that an episode is worth reading, such as loops, tool errors and complaints.

"Signals", arXiv:2604.00356. The loops, stagnation and quality follow its implementation in katanemo/plano. The phrases
are our own and are matched exactly, and so is our reading of a step table: the observation after a call is its result,
and the one after speech is a user's turn.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from string import punctuation
from typing import Any, NamedTuple

from sparring.games.messages import call_from_json


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(patterns)})(?!\w)".replace("'", "['\N{RIGHT SINGLE QUOTATION MARK}]?"), re.I)


# The English that triage looks for, by the name of its signal.
OF_RESULTS = {  # a result gives the first that fits
    "outage": _any_of(
        r"rate.?limit(?:ed)?|too many requests|quota exceeded|timed out|time-?out ?error",
        r"internal server error|service (?:is )?unavailable|bad gateway|(?:http|status|code|error)\W{1,3}(?:429|5\d\d)",
        r"connection ?(?:error|refused|reset)|network (?:error|is unreachable)",
        r"malformed (?:response|reply)|context (?:length|window) exceeded|maximum context length",
    ),
    "tool error": _any_of(
        r"^\w*(?:error|exception)(?=:)",
        r"(?:invalid|missing|unexpected|unknown) (?:required |keyword )?(?:argument|parameter|tool|function|query)s?",
        r"no such (?:tool|function|file)|command not found|syntax error|no results found",
        r"unauthori[sz]ed|(?:permission|access) denied|authentication failed|invalid state",
    ),
}
OF_USERS = {
    "gave up": _any_of(
        r"i give up|i quit|forget (?:about )?it|i'm done with (?:this|you)",
        r"(?:speak|talk) (?:to|with) (?:a|an|your) (?:human|real person|person|manager|supervisor)",
        r"(?:transfer|connect) me (?:to|with)|get me a (?:human|manager|supervisor)",
    ),
    "complaint": _any_of(
        r"(?:this|that)(?: is|'s) (?:useless|ridiculous|unacceptable|not helpful|not helping)|waste of (?:my )?time",
        r"(?:really|very|so|quite|i'm|i am) (?:frustrat|disappoint)(?:ed|ing)",
        r"you(?:'re| are) not (?:helping|listening)",
    ),
    "correction": _any_of(
        r"i meant|not what i (?:asked|meant|said|wanted)|that(?: is|'s) (?:wrong|incorrect|not (?:right|correct))",
        r"you misunderstood|misunderstanding|let me (?:rephrase|clarify)",
        r"as i (?:already )?said|i already (?:said|told)",
        r"what do you mean|i don't understand|i'm confused|(?:can|could) you clarify",
    ),
    "thanks": _any_of(
        r"(?<!no )(?<!no, )thank(?:s| you)|i appreciate", r"that(?: is|'s) (?:perfect|great)|that work(?:s|ed)"
    ),
}


Turn = Mapping[str, Any]
KINDS = {  # of each signal
    **dict.fromkeys(("retry", "drift", "oscillation"), "loop"),
    **dict.fromkeys(("dragging", "repetition"), "stagnation"),
    **dict.fromkeys(("invalid action", "tool error"), "failure"),
    **dict.fromkeys(("failed", "truncated", "outage"), "exhaustion"),
    **dict.fromkeys(("gave up", "complaint"), "disengagement"),
    "correction": "misalignment",
    "thanks": "satisfaction",
}
FATAL = -1000  # no praise makes up for it
_LAST_TURNS = 50  # of each agent, which are 100 messages
_DRAGGING = 10
_READ = 1000  # characters of a message
_WRITTEN_CALL = re.compile(r"^([\w.-]+)\((.*)\)$", re.MULTILINE)
_SPEECH = re.compile(r"[.?!]\W*(\s|$)|\n")


class Signal(NamedTuple):
    """One finding. `turn` is its place among the episode's turns."""

    name: str
    turn: int


class Call(NamedTuple):
    tool: str
    arguments: str
    turn: int


class Triaged(NamedTuple):
    """An episode's signals, and what each kind adds to its quality, which starts at 50 and stays within 0 and 100."""

    signals: list[Signal]
    points: dict[str, int]


def triage(turns: Sequence[Turn]) -> Triaged:
    signals, user_turns, by_agent = list[Signal](), 0, dict[Any, list[int]]()
    for place, turn in enumerate(turns):
        by_agent.setdefault(turn.get("agent"), []).append(place)
        if turn.get("invalid"):
            signals.append(Signal("invalid action", place))
    for name in ("failed", "truncated"):  # each agent's last row may say so
        signals += [Signal(name, place) for place, turn in enumerate(turns) if turn.get(name)][-1:]
    for agent, places in by_agent.items():
        if agent != "user":  # what a simulated user hears is the assistant, whose turns are read as its own
            found, heard = _of_agent({place: turns[place] for place in places[-_LAST_TURNS:]})
            signals, user_turns = signals + found, user_turns + heard
    return Triaged(signals, _points(signals, user_turns))


def _of_agent(turns: Mapping[int, Turn]) -> tuple[list[Signal], int]:
    """Its signals, and how many turns its user had."""
    calls = {place: _calls(turn.get("action") or turn.get("response") or "", place) for place, turn in turns.items()}
    said = {
        place: turn.get("action") or turn.get("response") or "" for place, turn in turns.items() if not calls[place]
    }
    seen = {place: turn.get("observation", "")[:_READ] for place, turn in turns.items()}
    first, *later = turns
    heard = {place: seen[place] for before, place in zip(turns, later, strict=False) if said.get(before)}
    signals = [*_loops([call for own in calls.values() for call in own]), *_repetitions(said)]
    for before, place in zip(turns, later, strict=False):
        if calls[before]:
            signals += [Signal(name, place) for name, pattern in OF_RESULTS.items() if pattern.search(seen[place])][:1]
    for place, text in heard.items():  # the first message is the task, and no reaction
        signals += [Signal(name, place) for name, pattern in OF_USERS.items() if pattern.search(text)]
    heard = {first: seen[first], **heard} if heard else {}
    signals += [*_repetitions(heard), *(Signal("dragging", place) for place in [*heard][_DRAGGING - 1 : _DRAGGING])]
    return signals, len(heard)


def _calls(action: str, turn: int) -> list[Call]:
    """Tool calls, tagged or written as in Python. Of a bare action, the first word is the tool. Speech has none."""
    if "<tool_call>" in action:
        tagged = map(call_from_json, re.findall(r"<tool_call>(.*?)(?:</tool_call>|\Z)", action, re.DOTALL))
        return [Call(call.name, json.dumps(call.arguments, sort_keys=True), turn) for call in tagged]
    if written := _WRITTEN_CALL.findall(action):
        return [Call(tool, _canonical(arguments), turn) for tool, arguments in written]
    tool, _, arguments = action.strip().partition(" ")
    return [Call(tool, arguments, turn)] if tool and not _SPEECH.search(action.strip()) else []


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def _loops(calls: Sequence[Call]) -> Iterator[Signal]:
    for _, same_tool in groupby(calls, lambda call: call.tool):
        run = list(same_tool)
        repeats = [list(same) for _, same in groupby(run, lambda call: call.arguments)]
        retries = [Signal("retry", same[2].turn) for same in repeats if len(same) >= 3]
        yield from retries or [Signal("drift", call.turn) for call in run[2:3]]
    tools, start = [call.tool for call in calls], 0
    while start < len(tools) - 5:
        if length := _oscillation(tools[start:]):
            yield Signal("oscillation", calls[start + length - 1].turn)
        start += length or 1


def _oscillation(tools: Sequence[str]) -> int:
    """For how many calls from the first on a pattern of 2 to 5 tools goes round, if it does so three times."""
    for size in range(2, 6):
        pattern, length = tools[:size], size
        while tools[length : length + size] == pattern:
            length += size
        if length >= 3 * size and len(set(pattern)) > 1:
            return length
    return 0


def _repetitions(messages: Mapping[int, str]) -> Iterator[Signal]:
    """Of one speaker: five words or more, with nearly the trigrams of one of its previous two."""
    previous: list[set[str]] = []
    for place, message in messages.items() if len(messages) > 1 else ():
        words = [bare for word in message[:_READ].lower().split() if (bare := word.strip(punctuation))]
        text = " ".join(words)
        own = {text[start : start + 3] for start in range(len(text) - 2)}
        if len(words) >= 5 and any(len(own & other) >= 0.85 * len(own | other) for other in previous[-2:]):
            yield Signal("repetition", place)
        previous.append(own)


def _points(signals: Sequence[Signal], user_turns: int) -> dict[str, int]:
    counts = Counter(KINDS[signal.name] for signal in signals)
    severity = {kind: min((count + 1) // 2, 3) for kind, count in counts.items()}
    points = {}
    for kind, count in counts.items():
        points[kind] = {
            "loop": -5 * count,
            "failure": -8 * count,
            "exhaustion": -3 * count,
            "misalignment": -15 if count > 0.3 * user_turns else 0,
            "stagnation": FATAL if severity[kind] == 3 else -8 * severity[kind] * (count > 2),
            "disengagement": FATAL if severity[kind] == 3 else -10 * severity[kind],
            "satisfaction": (12, 16, 19)[min(count, 3) - 1],
        }[kind]
    return points | ({"disengagement": FATAL} if any(signal.name == "gave up" for signal in signals) else {})
