"""Tic-tac-toe and Connect Four, in words."""

from collections.abc import Hashable
from typing import Any

from sparring.games.adapters.openspiel import OpenSpielGame


class _Board(OpenSpielGame):
    """A game in which the board is the whole state, and an action is OpenSpiel's number for it."""

    def name_action(self, state: Any, player: int, action: int) -> str:
        return str(action)

    def key(self, state: Any) -> Hashable:
        return state.observation_string(0)


class TicTacToe(_Board):
    """Tic-tac-toe, with the cells numbered 0 to 8.

    The observation lists each side's cells. From a drawn grid, a small language model can tell which cells are
    free but hardly whose the others are, so it cannot learn to finish or block a line.
    """

    name = "tic-tac-toe"
    rules = (
        "You are playing tic-tac-toe on a board with these cells:\n0 1 2\n3 4 5\n6 7 8\n"
        "You and your opponent take turns to mark a free cell. The first to hold a whole row, column or diagonal "
        "wins. A full board with no such line is a draw. You are told which cells are theirs and which are yours. "
        "A move is the number of a free cell."
    )

    def __init__(self) -> None:
        super().__init__("tic_tac_toe")

    def observe(self, state: Any, player: int) -> str:
        marks = state.observation_string(player).replace("\n", "")
        theirs, yours = (
            " ".join(str(cell) for cell, mark in enumerate(marks) if mark == "xo"[side]) or "none"
            for side in (1 - player, player)
        )
        return f"Theirs: {theirs}\nYours: {yours}"


class ConnectFour(_Board):
    """Connect Four, with the columns numbered 0 to 6."""

    name = "connect-four"
    rules = (
        "You are playing Connect Four on an upright board of 7 columns and 6 rows. X moves first, and then the "
        "players take turns to drop a piece into a column that is not full, where it falls to the lowest free "
        "cell. The first to get four pieces in a line, across, down or diagonally, wins. A full board with no "
        "such line is a draw. A dot is a free cell. A move is the number of a column, shown above the board."
    )

    def __init__(self) -> None:
        super().__init__("connect_four")

    def observe(self, state: Any, player: int) -> str:
        rows = ["0123456", *state.observation_string(player).upper().split()]
        return "\n".join([f"You are {'XO'[player]}.", *(" ".join(row) for row in rows)])
