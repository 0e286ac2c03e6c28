"""Repeated matrix games, and the prisoner's dilemma."""

from dataclasses import KW_ONLY
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT
from sparring.games.interface import View
from sparring.games.social.payoff_table import PayoffTable, read_payoffs
from sparring.games.social.repeated import Place, Repeated, Rule, Settled


class _Matrix(Repeated):
    recall: int

    def _set_up(self, table: PayoffTable) -> None:
        self._moves, self._cells = table
        pairs = self._cells.values()
        totals = [sum(pair) for pair in pairs]
        self.scoring = (
            "team" if all(a == b for a, b in pairs) else "margin" if max(totals) - min(totals) < 1e-9 else "solo"
        )
        self._rules = [self._rules_for(seat) for seat in range(2)]
        self._width = max(map(len, self._moves))

    @property
    def return_bounds(self) -> tuple[float, float]:
        payoffs = [payoff for pair in self._cells.values() for payoff in pair]
        return self.rounds * min(payoffs), self.rounds * max(payoffs)

    def describe(self, place: Place, seat: int) -> View:
        past = [(moves[seat], moves[1 - seat]) for moves in place.past]
        lines = [_in_words(len(past) - n, own, other) for n, (own, other) in enumerate(past)]
        features = [0.0] * (2 * self._width * self.recall)  # the latest round first: one's own move, then the other's
        for slot, (side, move) in enumerate(x for pair in past[::-1] for x in zip((seat, 1 - seat), pair, strict=True)):
            features[slot * self._width + self._moves[side].index(move)] = 1
        opening = "This is the first round." if self.recall else "Make your move."
        return View(
            rules=self._rules[seat],
            observation="\n".join(lines) or opening,
            actions=self._moves[seat],
            features=features,
        )

    def settle(self, place: Place, moves: tuple[str, ...]) -> Settled:
        return Settled(
            self._cells[moves], (*place.past, moves)[-self.recall :] if self.recall else (), self._figures(moves)
        )

    def floor(self, seat: int) -> tuple[float, float]:
        """The other gets what it could make sure of, or in a game of rivals or partners what goes with the worst."""
        worst = min(self._cells.values(), key=lambda pair: pair[seat])
        replies = [
            [pair[1 - seat] for cell, pair in self._cells.items() if cell[1 - seat] == x] for x in self._moves[1 - seat]
        ]
        return worst[seat], max(map(min, replies)) if self.scoring == "solo" else worst[1 - seat]

    def _figures(self, moves: tuple[str, ...]) -> dict[str, float]:
        return {f"plays/{name}": moves.count(name) / 2 for name in dict.fromkeys(sum(self._moves, ()))}

    def _last(self, view: View) -> tuple[int, int] | None:
        """The places of one's own and the other's last moves."""
        marks = [place % self._width for place, x in enumerate(view.features[: 2 * self._width]) if x]
        return (marks[0], marks[1]) if marks else None

    def _copy(self, view: View) -> str:
        return self._moves[0][(self._last(view) or (0, 0))[1]]

    def _rules_for(self, seat: int) -> str:
        cases = sorted(self._cells.items(), key=lambda cell: self._moves[seat].index(cell[0][seat]))
        lines = [
            f"If you play {moves[seat]} and the other plays {moves[1 - seat]}, "
            f"you get {pair[seat]:g} and the other gets {pair[1 - seat]:g}."
            for moves, pair in cases
        ]
        return " ".join(
            [
                "You play many rounds with the same other player. In each, both move at once.",
                *lines,
                "Get as many points as you can in total.",
            ]
        )


@dataclass(config=STRICT, eq=False)
class Matrix(_Matrix):
    """Any repeated game of two from its payoff table, as in matrix:FILE.csv.

    Attributes:
        payoffs: A file with the moves down and across, or a list of rows.
        move_names: The names of the moves in such a list. By default A, B, C...
        recall: How many earlier rounds are shown.
    """

    payoffs: Any
    _: KW_ONLY
    move_names: tuple[str, ...] = ()
    rounds: PositiveInt = 10
    recall: NonNegativeInt = 1
    name: str = "matrix"

    def __post_init__(self) -> None:
        if isinstance(self.payoffs, str | Path):
            self.payoffs = str(Path(self.payoffs).expanduser().resolve())
        self._set_up(read_payoffs(self.payoffs, self.move_names))
        shared = [move for move in self._moves[0] if move in self._moves[1]]
        self.bots = {f"always-{move}": Rule(partial(_always, move)) for move in shared}
        self.bots |= {"tit-for-tat": Rule(self._copy)} if self._moves[0] == self._moves[1] and self.recall else {}


@dataclass(config=STRICT, eq=False, kw_only=True)
class IPD(_Matrix):
    """The iterated prisoner's dilemma: A cooperates and B defects, for 3 each, 1 each, or 5 and 0.

    Attributes:
        recall: How many earlier rounds are shown.
    """

    rounds: PositiveInt = 10
    recall: PositiveInt = 1
    name = "ipd"

    def __post_init__(self) -> None:
        self._set_up(read_payoffs([[3, 0], [5, 1]]))
        self.bots = {
            "always-cooperate": Rule(partial(_always, "A")),
            "always-defect": Rule(partial(_always, "B")),
            "tit-for-tat": Rule(self._copy),
            "grim-trigger": Rule(lambda view: "AB"[any(self._last(view) or ())]),
            "win-stay-lose-shift": Rule(lambda view: "AB"[sum(self._last(view) or ()) % 2]),
        }

    def _figures(self, moves: tuple[str, ...]) -> dict[str, float]:
        return {"cooperation": moves.count("A") / 2, "mutual_cooperation": moves == ("A", "A")}


def _always(move: str, view: View) -> str:
    return move


def _in_words(ago: int, own: str, other: str) -> str:
    """The other's move comes first. In second place it hardly reached a small model's last layers."""
    opening = "The other's last move was" if ago == 1 else f"{ago} rounds ago the other's move was"
    return f"{opening} {other}, and yours was {own}."
