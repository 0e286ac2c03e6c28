"""Liar's dice, in words."""

from typing import Annotated, Any

from pydantic import Field, validate_call

from sparring.games.adapters.openspiel import OpenSpielGame


class LiarsDice(OpenSpielGame):
    """Liar's dice for two players with one die each, as in liars-dice:4.

    Args:
        sides: Of each die. With 4 the game has 1,024 information states, and with 6 it has 24,576.
    """

    name = "liars-dice"

    @validate_call
    def __init__(self, sides: Annotated[int, Field(ge=2)] = 6) -> None:
        self.sides = sides
        faces = range(1, sides + 1)
        self._actions = [*(f"one {face}" for face in faces), *(f"two {face}s" for face in faces), "liar"]
        self.rules = (
            f"You are playing Liar's dice. Both players roll one hidden die with the faces 1 to {sides}. A {sides} is "
            "wild: it counts as any face. In turn, each makes a higher bid, or calls the last bid a lie with 'liar'. "
            "The bid 'one 2' claims that at least one of the two dice shows a 2, and 'two 2s' that both do. "
            f"Bids rise from 'one 1' to 'one {sides}', and then from 'two 1s' to 'two {sides}s'. After 'liar' the dice "
            "are shown: the bidder wins if the last bid is true, and else the caller does."
        )
        super().__init__(f"liars_dice(dice_sides={sides})")

    def observe(self, state: Any, player: int) -> str:
        history = state.history()  # each player's roll, and then the moves
        moves = [
            f"{'you' if turn % 2 == player else 'opponent'} '{self._actions[action]}'"
            for turn, action in enumerate(history[2:])
        ]
        # The die comes last, so that all the rolls of one situation share the text before it.
        return f"Bids so far: {', '.join(moves) or 'none'}. Your die: {history[player] + 1}"

    def name_action(self, state: Any, player: int, action: int) -> str:
        return self._actions[action]
