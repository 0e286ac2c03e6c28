"""From the arrays of some ticks to a step table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparring.games.lanes import Seen, Stepped
from sparring.games.layout import Layout
from sparring.tables import Steps

Arrays = Mapping[str, NDArray[Any]]


class Tape:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._ticks = layout, list[tuple[Arrays, Seen, NDArray[Any], Arrays, Stepped, Seen]]()

    @property
    def ticks(self) -> int:
        return len(self._ticks)

    def record(
        self, about: Arrays, seen: Seen, actions: NDArray[Any], columns: Arrays, stepped: Stepped, after: Seen
    ) -> None:
        """`about` has an entry for each lane, and the policy's `columns` have one for each decision."""
        self._ticks.append((about, seen, actions, columns, stepped, after))

    def steps(self, constants: Mapping[str, str]) -> Steps:
        """A row whose episode is cut off, or goes on after the tape ends, also has what came next."""
        about, seen, actions, columns, stepped, after = zip(*self._ticks, strict=True)
        lane, seat = places = np.nonzero(np.concatenate([part.acting for part in seen]))
        table: dict[str, Any] = {name: pa.repeat(value, len(seat)) for name, value in constants.items()}
        table |= {name: np.concatenate([part[name] for part in about])[lane] for name in about[0]}
        reward, terminated, truncated = (np.concatenate(parts)[places] for parts in zip(*stepped, strict=True))
        table |= {
            "agent": pa.array(self._layout.agents).take(seat),
            "turn": table["tick"] * len(self._layout.agents) + seat,
            "action": self._actions(np.concatenate(actions)[places]),
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            **{name: np.concatenate([part[name] for part in columns]) for name in columns[0]},
        }
        open_ended = (truncated | (np.arange(len(seat)) >= len(seat) - seen[-1].acting.sum())) & ~terminated
        for prefix, parts, kept in (("", seen, np.ones(len(seat), bool)), ("next_", after, open_ended)):
            sight = Seen(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))
            table |= {prefix + name: column for name, column in self._sight(sight, lane, seat, kept).items()}
        return Steps(table)

    def _actions(self, actions: NDArray[Any]) -> pa.Array:
        return _lists(actions, np.ones(actions.shape, bool)) if self._layout.box else self._moves().take(actions)

    def _sight(self, seen: Seen, lane: Any, seat: Any, kept: NDArray[np.bool_]) -> dict[str, pa.Array]:
        layout, kept = self._layout, kept[:, None]
        own = np.arange(layout.width) < np.array([*layout.widths.values()])[seat, None]
        columns = {"features": _lists(seen.features[lane, seat], own & kept)}
        if layout.global_width:
            columns["global_features"] = _lists(seen.global_features[lane], kept.repeat(layout.global_width, 1))
        if layout.moves:
            legal = seen.legal[lane, seat] & kept
            columns["legal"] = _lists(self._moves().take(np.nonzero(legal)[1]), legal)
        return columns

    def _moves(self) -> pa.Array:
        return pa.array(self._layout.moves)


def _lists(values: Any, present: NDArray[np.bool_]) -> pa.Array:
    """One list for each row of `present`, or null for an empty one. `values` has its shape, or is already flat."""
    counts = present.sum(1)
    offsets = pa.array(np.concatenate([[0], counts.cumsum()]), pa.int32())
    flat = values[present] if isinstance(values, np.ndarray) else values
    return pa.ListArray.from_arrays(offsets, flat, mask=pa.array(counts == 0))
