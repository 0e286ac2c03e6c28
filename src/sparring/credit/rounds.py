"""A repeated game's rows, round by round."""

import numpy as np

from sparring.credit.chain import Chain
from sparring.tables import Floats, Steps, combine, sum_by


class Rounds:
    """One cell for each agent's rows in each `round`, or for each decision where the table has no such column.

    Attributes:
        cell: [rows] The cell that each row is in.
        first, last: [cells] Its first and its last row.
        trajectory, number: [cells] Its trajectory, and the number of its round.
        moment: [cells] Equal for the cells of one round of one episode.
        chain: The cells in the order of play.
    """

    def __init__(self, steps: Steps) -> None:
        rows = Chain.of(steps)
        given = steps["round"].astype(np.float64) if "round" in steps else rows.index
        number = np.unique(np.where(np.isnan(given), rows.index, given), return_inverse=True)[1]
        self._steps, self.cell = steps, combine(rows.trajectory, number)
        both_ways = (rows.order, rows.order[::-1])
        self.first, self.last = (order[np.unique(self.cell[order], return_index=True)[1]] for order in both_ways)
        self.trajectory, self.number = rows.trajectory[self.first], number[self.first]
        self.moment = combine(steps.ids("group", "episode")[self.first], self.number)
        self.chain = Chain(self.trajectory, np.lexsort((self.number, self.trajectory)))

    def rewards(self) -> Floats:
        return sum_by(self.cell, self._steps["reward"])
