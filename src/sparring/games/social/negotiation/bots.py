"""Scripted parties. They know the agenda and their view."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sparring.games.interface import View
from sparring.games.social.negotiation.agenda import Agenda
from sparring.tables.table import Floats


class _Known(NamedTuple):
    gains: Floats  # [deals]: over the party's threshold
    proposed: Floats  # [options]: how often, in what it has heard
    last: Floats  # [options]: 1 for those of the last proposal


def bots_for(agenda: Agenda) -> dict[str, Callable[[View], str]]:
    merits = {"compromiser": _compromiser, "always-greedy": _greedy, "middle": _middle}
    return {name: partial(_propose, agenda, merit) for name, merit in merits.items()}


def _propose(agenda: Agenda, merit: Callable[[Agenda, _Known], Floats], view: View) -> str:
    size = len(agenda.options)
    scores, proposed, last = np.reshape(view.features[: 3 * size], (3, size))
    known = _Known((scores[agenda.deals].sum(axis=1) - view.features[-1]).round(9), proposed, last)
    deal = tuple(agenda.deals[merit(agenda, known).argmax()])
    if view.actions is None:
        return f"<ANSWER><DEAL>{agenda.write(deal)}</DEAL></ANSWER>"
    return next(agenda.options[option] for option in deal if agenda.options[option] in view.actions)


def _compromiser(agenda: Agenda, known: _Known) -> Floats:
    """Changes the last proposal on as few issues as it must, and then towards what others have proposed."""
    appeal = known.last + known.proposed / (len(agenda.spans) + 1)
    return np.where(known.gains >= 0, appeal[agenda.deals].sum(axis=1), -np.inf)


def _greedy(agenda: Agenda, known: _Known) -> Floats:
    return known.gains


def _middle(agenda: Agenda, known: _Known) -> Floats:
    return (agenda.deals == agenda.middle).mean(axis=1)
