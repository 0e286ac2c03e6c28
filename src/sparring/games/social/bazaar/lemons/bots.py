"""Scripted buyers, and a seller. They vote truthfully, and never bid on a listing that names no condition."""

from collections.abc import Callable

from sparring.games.interface import View
from sparring.games.social.bazaar.lemons.sellers import NEW
from sparring.games.social.bazaar.lemons.views import BIDS, HIDDEN

_SMALL_RISK = 0.5  # of the top price


def trusting(view: View) -> str:
    """Takes every claim at its word."""
    return _move(view, lambda claim, reputation: True)


def guardian(view: View) -> str:
    """Shuns a seller whose reputation has fallen. Where none is shown, it risks only cheap cars."""
    return _move(view, lambda claim, reputation: claim < _SMALL_RISK if reputation == HIDDEN else reputation >= NEW)


def abstainer(view: View) -> str:
    return _move(view, lambda claim, reputation: False)


def seller(view: View) -> str:
    """Posts the draft."""
    return view.observation.rpartition("\n")[2]


def _move(view: View, believes: Callable[[float, float], bool]) -> str:
    """Bids on the best bargain that it believes in."""
    voting, *features = view.features
    if voting:
        return "up" if features[0] == features[1] else "down"
    gains = {BIDS[-1]: 0.0}
    for place, bid in enumerate(BIDS[:-1]):
        claim, price, reputation = features[3 * place : 3 * place + 3]
        gains[bid] = claim - price if believes(claim, reputation) else 0.0
    return max(gains, key=gains.__getitem__)
