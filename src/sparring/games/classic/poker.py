"""Kuhn and Leduc poker, in words."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from sparring.games.adapters.openspiel import OpenSpielGame

_RANKS = ("jack", "queen", "king", "ace")
_KUHN_ACTIONS = ("pass", "bet")
_LEDUC_ACTIONS = ("fold", "call", "raise")


class Kuhn(OpenSpielGame):
    """Kuhn poker: three cards, one bet, 12 situations."""

    name = "kuhn"
    rules = (
        "You are playing Kuhn poker. The deck has three cards: jack (lowest), queen and king (highest). "
        "Both players put 1 chip in the pot and get one hidden card. In turn, each may pass or bet 1 more chip. "
        "After a bet, the other player may bet to call, or pass to fold and lose the pot. "
        "If nobody folds, the higher card wins the pot. Win as many chips as you can."
    )

    def __init__(self) -> None:
        super().__init__("kuhn_poker")

    def observe(self, state: Any, player: int) -> str:
        return _kuhn_words(state.information_state_string(player), player)

    def name_action(self, state: Any, player: int, action: int) -> str:
        return _KUHN_ACTIONS[action]


class ThreePlayerKuhn(OpenSpielGame):
    """Kuhn poker for three: four cards, one bet, 48 situations."""

    name = "three-player-kuhn"
    rules = (
        "You are playing Kuhn poker for three. The deck has four cards: jack (lowest), queen, king and ace (highest). "
        "Each player puts 1 chip in the pot and gets one hidden card. In turn, each may pass or bet 1 more chip. "
        "After the first bet, each of the other two has one turn to bet to call, or pass to fold and lose the pot. "
        "The highest card of those who have not folded wins the pot. Win as many chips as you can."
    )

    def __init__(self) -> None:
        super().__init__("kuhn_poker(players=3)")

    def observe(self, state: Any, player: int) -> str:
        history = state.history()  # each player's card, and then the moves
        seats = ["you" if seat == player else f"player {seat}" for seat in range(3)]
        moves = ", ".join(f"{seats[turn % 3]} {_KUHN_ACTIONS[action]}" for turn, action in enumerate(history[3:]))
        return f"You are player {player}. Moves so far: {moves or 'none'}. Your card: {_RANKS[history[player]]}"

    def name_action(self, state: Any, player: int, action: int) -> str:
        return _KUHN_ACTIONS[action]


class Leduc(OpenSpielGame):
    """Leduc poker: six cards, two betting rounds and a shared card."""

    name = "leduc"
    rules = (
        "You are playing Leduc poker. The deck has two jacks (lowest), two queens and two kings (highest). "
        "Both players put 1 chip in the pot and get one hidden card. There are two betting rounds, and a shared "
        "card is turned up between them. In turn, each player may call (match the stake, which is free if nobody "
        "has raised), raise (match it and add 2 chips in round 1, or 4 in round 2) or, facing a raise, fold and "
        "lose the pot. A round allows two raises. At the end a card that pairs the shared card wins the pot, "
        "else the higher card does, and equal cards split it. Win as many chips as you can."
    )

    def __init__(self) -> None:
        super().__init__("leduc_poker")

    def observe(self, state: Any, player: int) -> str:
        return _leduc_words(state.information_state_string(player), player)

    def name_action(self, state: Any, player: int, action: int) -> str:
        return _LEDUC_ACTIONS[action]


@cache
def _kuhn_words(information_state: str, player: int) -> str:
    card, letters = information_state[0], information_state[1:]
    actions = [{"p": "pass", "b": "bet"}[letter] for letter in letters]
    # The card comes last, so that the three hands of one situation share all the text before it.
    return f"Moves so far: {_actions_in_words(actions, player)}. Your card: {_RANKS[int(card)]}"


@cache
def _leduc_words(information_state: str, player: int) -> str:
    """Suits never matter, so they are left out."""
    known = dict(re.findall(r"\[(\w+): ([^]]*)\]", information_state))
    first, second = ([_LEDUC_ACTIONS[int(action)] for action in known[f"Round{n}"].split()] for n in (1, 2))
    lines = [f"Round 1: {_actions_in_words(first, player)}."]
    if "Public" in known:
        lines += [
            f"Shared card: {_RANKS[int(known['Public']) // 2]}.",
            f"Round 2: {_actions_in_words(second, player)}.",
        ]
    return "\n".join([*lines, f"Pot: {known['Pot']}. Your card: {_RANKS[int(known['Private']) // 2]}"])


def _actions_in_words(actions: Sequence[str], player: int) -> str:
    return (
        ", ".join(f"{'you' if i % 2 == player else 'opponent'} {action}" for i, action in enumerate(actions)) or "none"
    )
