"""A scripted walker. It knows its own map, and what its partner has told it."""

import re
from itertools import compress

from sparring.games.interface import View
from sparring.games.social.split_maze.grid import CELLS, SIZE, STEPS, beside, distances


def navigator(view: View) -> str:
    """Heads for the goal as if unseen cells were open, and agrees to any step that it does not know to be a wall.

    In free text it first lists the walls that it sees.
    """
    row, column, *goal = (round(x * SIZE) for x in view.features[:4])
    flags = iter(view.features[4:])
    seen, unseen, doubted = (set(compress(CELLS, flags)) for _ in range(3))
    proposal, steps = next(compress(STEPS, flags), None), beside((row, column))
    told = {(int(r), int(c)) for r, c in re.findall(r"\((\d), (\d)\)", view.observation)}
    walls = seen | (unseen & (doubted | told))
    left = distances((goal[0], goal[1]), walls)
    best = min(steps, key=lambda step: (steps[step] in walls, left.get(steps[step], len(CELLS))))
    step = proposal if proposal and steps[proposal] not in walls else best
    if view.actions is None:
        news = ", ".join(map(str, sorted(seen - told)))
        return f"Walls, as (row, column) from 0: {news}." if news else f"[{step}]"
    return warning if step != proposal and (warning := f"wall {proposal}") in view.actions else step
