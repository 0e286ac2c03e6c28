"""What agents say to each other. A message is always shown as its speaker's words, never as the game's."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

# `menu` offers a few fixed messages, so that every action is one of a list and a table can play. `free` takes any text.
Talk = Literal["menu", "free", "none"]
LONGEST = 500  # characters
_UNSEEN = re.compile("[\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def quoted(speaker: str, message: str) -> str:
    """On one line, and inside quotation marks that the message cannot close."""
    text = _UNSEEN.sub(" ", " ".join(message.split()))[:LONGEST]
    return f"{speaker} said: {json.dumps(text, ensure_ascii=False)}"


@dataclass
class Discussion:
    """A round of talk in a group, in which each member speaks once.

    From a menu all speak at once. In free text they take turns, so that each can answer those before.
    """

    talk: Talk
    members: Sequence[str]
    menu: Sequence[str]
    _said: dict[str, str] = field(default_factory=dict)

    @property
    def actions(self) -> Sequence[str] | None:
        return None if self.talk == "free" else self.menu

    def to_speak(self) -> Sequence[str]:
        waiting = [member for member in self.members if member not in self._said]
        return {"menu": waiting, "free": waiting[:1], "none": []}[self.talk]

    def record(self, actions: Mapping[str, str]) -> None:
        self._said |= {member: actions[member] for member in self.to_speak()}

    def tally(self, listener: str) -> list[int]:
        """How many of the others said each thing on the menu."""
        heard = [message for member, message in self._said.items() if member != listener]
        return [heard.count(message) for message in self.menu]

    def minutes(self, listener: str) -> list[str]:
        """Menu messages are counted, not named, so that the same minutes come round again."""
        if self.talk == "free":
            return [quoted(member, message) for member, message in self._said.items()]
        counts = zip(self.tally(listener), self.menu, strict=True)
        return [quoted(f"{count} of the others", message) for count, message in counts if count]
