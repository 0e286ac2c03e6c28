"""What is public in a free reply, and what stays with its writer."""

import re
from typing import NamedTuple

from sparring.games.social.negotiation.agenda import Agenda, Deal

_FLAGS = re.IGNORECASE | re.DOTALL
_PRIVATE_TAG = r"<\s*/?\s*(?:scratchpad|plan)\s*>"
_PRIVATE = re.compile(r"<\s*(scratchpad|plan)\s*>.*?(?:<\s*/\s*\1\s*>|\Z)", _FLAGS)


class Speech(NamedTuple):
    """`leaky`: the published parser would have shown private parts of it, or it has no tagged deal."""

    speaker: str
    deal: Deal | None
    words: str = ""
    plan: str = ""
    leaky: bool = False


def read_speech(speaker: str, reply: str, agenda: Agenda) -> Speech:
    """Words are public only inside the answer tags. Without those, nothing but the deal is passed on."""
    rest = _PRIVATE.sub(" ", reply)
    answer = _inside("answer", rest)
    # What comes before a closing tag that nothing opened was meant to be private too.
    public = re.split(_PRIVATE_TAG, rest if answer is None else answer, flags=_FLAGS)[-1]
    deal = agenda.read(_inside("deal", public) or public)
    return Speech(speaker, deal, "" if answer is None else public, _inside("plan", reply) or "", _leaks(reply))


def _leaks(reply: str) -> bool:
    answer = _inside("answer", reply)
    return answer is None or bool(re.search(_PRIVATE_TAG, answer, _FLAGS)) or _inside("deal", answer) is None


def _inside(tag: str, text: str) -> str | None:
    """A reply that was cut off has no closing tag."""
    found = re.search(rf"<\s*{tag}\s*>(.*?)(?:<\s*/\s*{tag}\s*>|\Z)", text, _FLAGS)
    return found[1].strip() if found else None
