"""Two small Hanabis, in words. Their sizes are those of the MARS paper (arXiv:2510.15414)."""

import re
from typing import Any

from sparring.games.adapters.openspiel import OpenSpielGame

_COLOURS = {"R": "red", "Y": "yellow", "G": "green"}


class _Hanabi(OpenSpielGame):
    def __init__(self, colours: int, hand: int, hints: int) -> None:
        self._colours, self._hand = list(_COLOURS.values())[:colours], hand
        self.rules = (
            f"You are playing Hanabi with a partner, and you share one score. The colours are "
            f"{', '.join(self._colours)}; each has three cards of rank 1 and one of rank 2. Build a stack of each "
            f"colour, first a 1 and then a 2, for a point a card and at most {2 * colours}. You see your partner's "
            "cards, but not your own. On your turn do one thing. 'play N' plays your card N, and a card that does "
            "not fit costs one of 3 lives. 'discard N' throws card N away and regains a hint token, unless you "
            f"have all {hints}. 'hint C' or 'hint R' spends a token to show your partner which of their cards have "
            "colour C or rank R. After a play or discard your later cards move down one place and you draw a new "
            "last card. When the deck runs out, each player has one more turn. Losing the last life scores 0."
        )
        super().__init__(
            f"hanabi(players=2,ranks=2,max_life_tokens=3,colors={colours},hand_size={hand},"
            f"max_information_tokens={hints})"
        )

    def observe(self, state: Any, player: int) -> str:
        text = state.observation_string(player)
        facts = dict(re.findall(r"^([\w ]+): *(.*)$", text, re.MULTILINE))
        # The observer's own hand comes first. A card reads "Y1 || YX|Y12": face, hints, what it may be.
        own, partner = (re.findall(r"(\w\w) \|\| \w\w\|([A-Z]+)(\d+)", hand) for hand in text.split("-----"))
        theirs = [f"{_cards(face)} (knows {self._known(*may)})" for face, *may in partner]
        mine = [f"card {place}: {self._known(*may)}" for place, (_, *may) in enumerate(own)]
        return (
            f"Lives: {facts['Life tokens']}. Hint tokens: {facts['Info tokens']}. Deck: {facts['Deck size']}.\n"
            f"Stacks: {_cards(facts['Fireworks'])}. Discards: {_cards(facts['Discards']) or 'none'}.\n"
            f"Partner's last move: {self._last_action(state, 1 - player)}.\n"
            f"Partner's cards: {'; '.join(theirs)}.\n"
            f"You know of {'; '.join(mine)}."
        )

    def name_action(self, state: Any, player: int, action: int) -> str:
        # OpenSpiel numbers the discards, then the plays, the colour hints and the rank hints.
        if action < 2 * self._hand:
            return f"{'discard' if action < self._hand else 'play'} {action % self._hand}"
        return f"hint {[*self._colours, 1, 2][action - 2 * self._hand]}"

    def _last_action(self, state: Any, player: int) -> str:
        actions = [entry.action for entry in state.full_history() if entry.player == player]
        return self.name_action(state, player, actions[-1]) if actions else "none"

    def _known(self, colours: str, ranks: str) -> str:
        colour = [" or ".join(_COLOURS[letter] for letter in colours)] if len(colours) < len(self._colours) else []
        return ", ".join(colour + ([f"rank {ranks}"] if len(ranks) == 1 else [])) or "nothing"


class MiniHanabi(_Hanabi):
    """Cooperative Hanabi with 2 colours, hands of 3 and a top score of 4."""

    name = "mini-hanabi"

    def __init__(self) -> None:
        super().__init__(colours=2, hand=3, hints=3)


class SimpleHanabi(_Hanabi):
    """Cooperative Hanabi with 3 colours, hands of 5 and a top score of 6."""

    name = "simple-hanabi"

    def __init__(self) -> None:
        super().__init__(colours=3, hand=5, hints=8)


def _cards(codes: str) -> str:
    return ", ".join(f"{_COLOURS[code[0]]} {code[1]}" for code in codes.split())
