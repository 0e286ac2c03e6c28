"""Blackjack with doubling: an endless deck, a dealer who stands on all 17s and does not peek, and no bonus."""

from collections import Counter
from functools import cache
from itertools import product

from sparring import Outcome, Request, View
from sparring.core.seeding import pick
from sparring.games.classic.solo import SoloState

AGENT = "player_0"
CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}


def drawn(total, soft, card):
    """A hand is its total, and whether an ace counts 11 in that."""
    hard, ace = total - 10 * soft + card, soft or card == 1
    return (hard + 10, True) if ace and hard <= 11 else (hard, False)


@cache
def dealers_totals(total, soft):
    if total >= 17:
        return {total: 1.0}
    totals = Counter()
    for card, chance in CARDS.items():
        for end, share in dealers_totals(*drawn(total, soft, card)).items():
            totals[end] += chance * share
    return totals


def showdown(total, shown):
    """The chance of each result."""
    results = Counter()
    for end, chance in dealers_totals(*drawn(0, False, shown)).items():
        results[-1 if total > 21 else 1 if end > 21 else (total > end) - (total < end)] += chance
    return results


class Blackjack:
    """A position is the hand, the dealer's card, and whether the hand still has two cards."""

    name = "blackjack"
    agents = (AGENT,)
    moves = ("stick", "hit", "double")

    def start(self, seed):
        return SoloState(self, dealt(*(1 + pick([*CARDS.values()], seed, card) for card in range(3))), seed)

    def starts(self):
        chances = Counter()
        for a, b, shown in product(CARDS, repeat=3):
            chances[dealt(a, b, shown)] += CARDS[a] * CARDS[b] * CARDS[shown]
        return ((chance, SoloState(self, position)) for position, chance in chances.items())

    @staticmethod
    @cache
    def view(position):
        total, soft, shown, fresh = position
        text = f"You have {'soft ' * soft}{total}{' in two cards' * fresh}. The dealer shows {shown}."
        return View(observation=text, actions=Blackjack.moves[: 2 + fresh])

    @staticmethod
    @cache
    def outcomes(position, action):
        total, soft, shown, _ = position
        ways, paid = [], Counter()
        hands = [(1.0, (total, soft))] if action == "stick" else [(p, drawn(total, soft, c)) for c, p in CARDS.items()]
        for chance, hand in hands:
            if action == "hit" and hand[0] <= 21:
                ways.append((chance, (*hand, shown, False), Outcome()))
                continue
            for result, share in showdown(hand[0], shown).items():
                paid[result * (1 + (action == "double"))] += chance * share
        return ways + [(p, position, Outcome(rewards={AGENT: x}, terminated=True)) for x, p in paid.items()]


def dealt(first, second, shown):
    return *drawn(*drawn(0, False, first), second), shown, True


def exact_return(game, policy=None):
    """By dynamic programming: that of a policy, or else the best."""
    values = {}

    def q(state, action):
        ways = state.successors({AGENT: action})
        return sum(p * (outcome.rewards[AGENT] if outcome.terminated else value(after)) for p, after, outcome in ways)

    def value(state):
        if state.key() not in values:
            view = state.view(AGENT)
            each = [q(state, action) for action in view.actions]
            [chances] = policy.probabilities([Request(view=view, agent=AGENT)]) if policy else [None]
            values[state.key()] = sum(p * x for p, x in zip(chances, each, strict=True)) if policy else max(each)
        return values[state.key()]

    return sum(chance * value(state) for chance, state in game.starts())
