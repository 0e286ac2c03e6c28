"""How both markets show a number, and find the action in a reply."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Literal

# `brief` gives numbers as bands and leaves out the past, so that views repeat. `full` shows what the paper does.
Detail = Literal["brief", "full"]
Replies = Literal["menu", "free"]
# `own` is the agent's own gain. `paper` is the return that the authors train on, for the agents with the harness.
Reward = Literal["own", "paper"]
_MARKED = re.compile(r"\[([^][]*)\]")


def band(value: float, edges: Sequence[float]) -> tuple[float, str]:
    """The lower end of the band that the value is in, and the band in words. The lowest starts at 0."""
    place = bisect_right(edges, value)
    if not place:
        return 0.0, f"under {edges[0]:,g}"
    low = edges[place - 1]
    return low, f"{low:,g} or more" if place == len(edges) else f"{low:,g} to {edges[place]:,g}"


def answer(reply: str) -> str:
    """The last thing in square brackets, or else the whole reply."""
    return [reply, *_MARKED.findall(reply)][-1].strip().lower()
