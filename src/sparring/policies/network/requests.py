"""Between the runner's requests and decisions, and a network's arrays."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparring.errors import SparringError, listed
from sparring.games import View
from sparring.games.layout import Layout
from sparring.policies.arrays import Situations
from sparring.policies.interface import Decision, Request


def situations_of(requests: Sequence[Request], layout: Layout, seat_of: Callable[[str], int]) -> Situations:
    """An agent's memory is the seed of its first decision."""
    features = np.zeros((len(requests), layout.width), np.float32)
    legal = np.zeros((len(requests), len(layout.moves)), bool)
    for row, request in enumerate(requests):
        view, width = request.view, layout.widths.get(request.agent, layout.width)
        if len(view.features) != width or not _takes_its_moves(view, layout):
            moves = view.box or ("free text" if view.actions is None else "listed moves")
            raise SparringError(
                f"This network was made for {layout.summary()}, but {request.agent} has {len(view.features)} "
                f"features and {moves}."
            )
        features[row, :width] = view.features
        if view.actions:
            legal[row] = _known(view.actions, layout.moves)
    seeds = [(request.seed, request.seed if request.memory is None else request.memory) for request in requests]
    now, lasting = np.array([(a % 2**64, b % 2**64) for a, b in seeds], np.uint64).reshape(-1, 2).T
    return Situations(layout, np.array([seat_of(r.agent) for r in requests], np.int64), features, legal, now, lasting)


def decisions(situations: Situations, actions: NDArray[Any], columns: Mapping[str, NDArray[Any]]) -> list[Decision]:
    layout, values = situations.layout, {name: column.tolist() for name, column in columns.items()}
    return [
        Decision(
            tuple(action) if layout.box else layout.moves[action],
            columns={name: column[row] for name, column in values.items()},
            memory=memory,
        )
        for row, (action, memory) in enumerate(zip(actions.tolist(), situations.lasting.tolist(), strict=True))
    ]


def _takes_its_moves(view: View, layout: Layout) -> bool:
    """A network that knows a game only from logs has the box that those fill."""
    if layout.box and view.box:
        return bool(view.box.read(layout.box.low) and view.box.read(layout.box.high))
    return not layout.box and view.actions is not None


@lru_cache(4096)
def _known(legal: tuple[str, ...], moves: tuple[str, ...]) -> NDArray[np.bool_]:
    if (known := np.isin(moves, legal)).any():
        for move in set(legal) - set(moves):
            _warn_of(move)
        return known
    raise SparringError(
        f"This network knows none of the moves {listed(legal)}: it has {listed(moves)}. Train it with this `game`."
    )


@cache
def _warn_of(move: str) -> None:
    logging.getLogger("sparring").warning(
        "This network has no output for it, so it never plays %r. Train it on a game that lists all its `moves`.", move
    )
