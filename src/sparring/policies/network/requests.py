"""Between the runner's requests and decisions, and a network's arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparring.errors import SparringError
from sparring.games.layout import Layout
from sparring.policies.arrays import Situations
from sparring.policies.interface import Decision, Request


def situations_of(requests: Sequence[Request], layout: Layout, seat_of: Callable[[str], int]) -> Situations:
    """An agent's memory is the seed of its first decision."""
    features = np.zeros((len(requests), layout.width), np.float32)
    legal = np.zeros((len(requests), len(layout.moves)), bool)
    for row, request in enumerate(requests):
        view, width = request.view, layout.widths.get(request.agent, layout.width)
        if len(view.features) != width or view.box != layout.box or (view.actions is None and not view.box):
            moves = view.box or ("free text" if view.actions is None else "listed moves")
            raise SparringError(
                f"This network was made for {layout.summary()}, but {request.agent} has {len(view.features)} "
                f"features and {moves}."
            )
        features[row, :width] = view.features
        try:
            legal[row, [layout.places[move] for move in view.actions or ()]] = True
        except KeyError as error:
            raise SparringError(
                f"This network has no output for the move {error}. If it was made for this game, give the game a "
                "list of all its `moves`, and train again."
            ) from error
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
