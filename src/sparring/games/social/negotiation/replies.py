"""What is public in a free reply, and what stays with its writer."""

import re
from typing import NamedTuple

from sparring.games.social.negotiation.agenda import Agenda, Deal

_FLAGS = re.IGNORECASE | re.DOTALL
_NAMES = r"scratch[ _-]?pad|plan"
_PRIVATE_TAG = rf"<\s*/?\s*(?:{_NAMES})\s*>"
_PRIVATE = re.compile(rf"<\s*({_NAMES})\s*>.*?(?:<\s*/\s*\1\s*>|\Z)", _FLAGS)
_HEADING = re.compile(rf"^[ *#_]*({_NAMES}|answer)[ *_]*:[ *_]*", re.IGNORECASE | re.MULTILINE)
_SECTION = re.compile(rf"{_HEADING.pattern}(.*?)(?={_HEADING.pattern}|<\s*/?\s*answer\s*>|\Z)", _FLAGS | re.MULTILINE)


class Speech(NamedTuple):
    """`leaky`: the published parser would have shown private parts of it, or it has no tagged deal."""

    speaker: str
    deal: Deal | None
    words: str = ""
    plan: str = ""
    leaky: bool = False


def read_speech(speaker: str, reply: str, agenda: Agenda) -> Speech:
    """Words are public only inside the answer tags. Without those, nothing but the deal is passed on."""
    tagged = _SECTION.sub(r"<\1>\2</\1>", reply)  # as in "PLAN: ..."
    plans = [_inside("plan", found[0]) for found in _PRIVATE.finditer(tagged) if found[1].casefold() == "plan"]
    rest = _PRIVATE.sub(" ", tagged)
    answer = _inside("answer", rest)
    # What comes before a closing tag that nothing opened was meant to be private too.
    public, open_part = (
        re.split(_PRIVATE_TAG, x, flags=_FLAGS)[-1] for x in (rest if answer is None else answer, rest)
    )
    deal = agenda.read(_inside("deal", public) or _inside("deal", open_part) or public)
    return Speech(speaker, deal, "" if answer is None else public, next(filter(None, plans), ""), _leaks(reply))


def _leaks(reply: str) -> bool:
    answer = _inside("answer", reply)
    return (
        answer is None
        or bool(re.search(_PRIVATE_TAG, answer, _FLAGS) or _HEADING.search(answer))
        or _inside("deal", answer) is None
    )


def _inside(tag: str, text: str) -> str | None:
    """A reply that was cut off has no closing tag."""
    found = re.search(rf"<\s*{tag}\s*>(.*?)(?:<\s*/\s*{tag}\s*>|\Z)", text, _FLAGS)
    return found[1].strip() if found else None
