"""Names each row's history with a 64-bit key, which is the same in every batch and every process."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.tables import Floats, Ints, Steps, first_rows

Keys = NDArray[np.uint64]


class Timeline:
    """The rows of all agents, episode by episode in the order of play. Arguments and results are in that order.

    Attributes:
        order: The table's row at each place.
        start: For each place, the first place of its episode.
        position: How many rows of its episode come before it.
    """

    def __init__(self, steps: Steps) -> None:
        episode, turn = steps.ids("group", "episode"), steps.turns()
        played_in_order = np.where(episode[1:] == episode[:-1], turn[1:] > turn[:-1], episode[1:] > episode[:-1]).all()
        self.order = np.arange(len(steps)) if played_in_order else _sorted(episode, turn)
        sizes = np.bincount(episode)
        self._end = np.repeat(np.cumsum(sizes) - 1, sizes)
        self.start = np.repeat(np.cumsum(sizes) - sizes, sizes)
        self.position = np.arange(len(steps)) - self.start

    def after(self, values: Floats) -> Floats:
        """The sum over the later rows of each row's episode, along the last axis."""
        sums = np.cumsum(values, axis=-1)
        return sums.take(self._end, axis=-1) - sums


def _sorted(episode: Ints, turn: np.ndarray) -> Ints:
    order = np.lexsort((turn, episode))
    tied = np.flatnonzero((np.diff(episode[order]) == 0) & (np.diff(turn[order]) == 0))
    if len(tied):
        first, second = order[tied[0] : tied[0] + 2] + 1
        raise SparringError(
            f"Rows {first} and {second} have the same episode and turn, so it is not known which came first. "
            "Number the turns of an episode over all of its agents."
        )
    return order


def history_keys(steps: Steps, timeline: Timeline) -> tuple[Keys, Keys]:
    """The key of each history, and of that history with the decision that was made there.

    A history is the episode's earlier rows and the present observation. Its key is a sum with a term for each row.
    Many replies can mean one action, and a `logprob` is that of one reply, so the decision includes the reply.
    """
    order, start = timeline.order, timeline.start
    seen = _mix(_keys(steps, "game", "policy", "agent", "observation")[order] + timeline.position.astype(np.uint64))
    done = _mix(seen + (_keys(steps, "action") + steps.flag("invalid"))[order])
    before = np.cumsum(done) - done
    history = before - before[start] + seen
    return history, history + done + _keys(steps, "tokens", "response")[order]


def _keys(steps: Steps, *columns: str) -> Keys:
    """A key for each row's cells in these columns. An empty cell counts as an absent one."""
    keys = np.zeros(len(steps), np.uint64)
    for column in columns:
        if column in steps:
            codes, cells = distinct(steps, column)
            keys += np.array([0 if cell is None else derive(column, str(cell)) for cell in cells], np.uint64)[codes]
    return keys


def distinct(steps: Steps, column: str) -> tuple[Ints, list[object]]:
    """Each row's place in a list of the column's cells, and that list."""
    cells = steps.arrow[column]
    if pa.types.is_dictionary(cells.type):  # its text need not be read again
        coded = cells.combine_chunks()
        return pc.fill_null(coded.indices.cast(pa.int64()), -1).to_numpy(), [*coded.dictionary.to_pylist(), None]
    codes = steps.ids(column)
    return codes, cells.take(first_rows(codes)).to_pylist()


def _mix(keys: Keys) -> Keys:
    """SplitMix64's finaliser, without which a sum of keys would not tell their order."""
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ keys >> np.uint64(31)
