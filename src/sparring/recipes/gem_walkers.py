"""The library of the recipe mini-gems-ma-usfa."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparring import Decision, Request

_OWN = {"red": ((0, 1), (2, 0)), "blue": ((1, 3), (3, 2))}  # the two places of each gem


@dataclass
class Walker:
    """Walks straight to its own gem in `mini-gems`, or to the nearest purple one."""

    purple: bool = False

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return [Decision(self._move(request)) for request in requests]

    def probabilities(self, requests: Sequence[Request]) -> list[Sequence[bool]]:
        return [np.equal(request.view.actions or (), self._move(request)).tolist() for request in requests]

    def _move(self, request: Request) -> str:
        features, blue = request.view.features, request.agent == "blue"
        row, column = divmod(features.index(1, 16 * blue) % 16, 4)
        own = _OWN[request.agent][int(features[33 + 2 * blue])]
        goal = (3 * features[37], 3 * (column > 1)) if self.purple else own
        ways = {"up": row - goal[0], "down": goal[0] - row, "left": column - goal[1], "right": goal[1] - column}
        return next((move for move, distance in ways.items() if distance > 0), "stay")
