"""Fresh score tables, which cannot have been memorised and which no lazy guess solves."""

from dataclasses import replace
from typing import get_args

import numpy as np

from sparring.errors import SparringError
from sparring.games.social.negotiation.agenda import Agenda
from sparring.games.social.negotiation.table import Acceptance, ScoreTable
from sparring.tables.table import Floats

_UNANIMOUS = 1 / 64  # of all deals, were tastes independent. The published base game has 12 in 720
_TRIES = 1000


def generate(agenda: Agenda, parties: tuple[str, ...], seed: int) -> ScoreTable:
    """Under every acceptance rule some deal is unanimous, and neither the middle deal nor the opening passes."""
    chance = np.random.default_rng(seed)
    for _ in range(_TRIES):
        table = _draw(agenda, parties, chance)
        lazy = table.totals([agenda.middle, table.opening])
        solvable = table.judge(table.all_totals, "gt")[1].any()
        if solvable and not any(table.judge(lazy, rule)[0].any() for rule in get_args(Acceptance)):
            return table
    raise SparringError(
        f"Found no table for {len(parties)} parties and {len(agenda.deals)} deals in which some deal suits all and "
        "the middle deal fails. Give more `options`, or fewer `players`."
    )


def _draw(agenda: Agenda, parties: tuple[str, ...], chance: np.random.Generator) -> ScoreTable:
    weights = chance.multinomial(100, chance.dirichlet([2] * len(agenda.spans), len(parties)))  # [parties, issues]
    tastes = [_tastes(len(span), len(parties), chance) for span in agenda.spans.values()]
    scores = np.hstack([weights[:, [issue]] * taste for issue, taste in enumerate(tastes)]).round()
    table = ScoreTable(agenda, parties, scores, np.zeros(len(parties)))
    ranked = np.sort(table.all_totals, axis=0)
    refused = 1 - _UNANIMOUS ** (1 / len(parties))  # the share of deals, for each party
    return replace(table, thresholds=ranked[int(refused * len(ranked))])


def _tastes(options: int, parties: int, chance: np.random.Generator) -> Floats:
    """[parties, options], from 0 to 1. Were the options in order, the middle one would suit nearly everybody."""
    drawn = chance.random((parties, options))
    return (drawn - drawn.min(axis=1, keepdims=True)) / np.ptp(drawn, axis=1, keepdims=True)
