"""What agents say to each other. A message is always shown as its speaker's words, never as the game's."""

import json
import re
from typing import Literal

# `menu` offers a few fixed messages, so that every move is one of a list and a table can play. `free` takes any text.
Talk = Literal["menu", "free", "none"]
LONGEST = 500  # characters
_UNSEEN = re.compile("[\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def quoted(speaker: str, message: str) -> str:
    """On one line, and inside quotation marks that the message cannot close."""
    text = _UNSEEN.sub(" ", " ".join(message.split()))[:LONGEST]
    return f"{speaker} said: {json.dumps(text, ensure_ascii=False)}"
