"""The reward that a learner has recovered from demonstrations, on its way into the run's folder."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparring.games import Game
from sparring.games.base import GameInfo
from sparring.games.layout import Layout
from sparring.runs import Run
from sparring.tables import Steps
from sparring.tables.schema import ROW_NUMBER
from sparring.tables.table import Floats, Table, first_rows, sum_by

_UNCHECKED = (
    "Nothing in this run sets the learnt play against the demonstrators' true policy. Judge it by the likelihood of "
    "held-out episodes (data.held_out), beside that of cloning."
)


class Recovered(NamedTuple):
    """A recovered reward. `notes` say what is identified, and `weights` has each term's `weight` and `stderr`."""

    table: Table
    notes: Sequence[str]
    weights: Mapping[str, Mapping[str, float | None]] = {}


def reward_table(steps: Steps, layout: Layout, probs: Floats, rewards: Floats) -> Table:
    """A row for each legal action in each distinct situation. `probs` and `rewards` are [steps, actions]."""
    from sparring.policies.network.rows import EncodedRows  # needs torch

    rows, situation = EncodedRows(steps, layout), steps.ids("agent", "features", "legal")
    first = first_rows(situation)
    place, action = np.nonzero(rows.legal.numpy()[first])
    shape, row = (len(first), len(layout.actions)), first[place]
    made = np.ravel_multi_index((situation, rows.action.numpy()), shape)
    chosen, paid = (sum_by(made, x, prod(shape)).reshape(shape) for x in (np.ones(len(steps)), steps["reward"]))
    return Table(
        {
            "agent": pa.array(layout.agents).take(rows.seat.numpy()[row]),
            **{name: steps.arrow[name].take(row) for name in (ROW_NUMBER, "observation") if name in steps},
            "action": pa.array(layout.actions).take(action),
            "reward": rewards[row, action].astype(float),
            "probability": probs[row, action].astype(float),
            "visits": np.bincount(situation)[place],
            "chosen": chosen[place, action].astype(np.int64),
            "logged_reward": pa.array((paid / chosen.clip(1))[place, action], mask=chosen[place, action] == 0),
        }
    )


def write_recovered(run: Run, learners: Sequence[Any], games: Sequence[Game], update: int, *, rewarded: bool) -> None:
    """Write the rewards of all roles as one table."""
    parts: list[Recovered] = [learner.recovered() for learner in learners if learner.recovers_reward]
    table = Table.joined([part.table for part in parts])
    notes = [*dict.fromkeys(note for part in parts for note in part.notes), _coverage(table)]
    weights = [
        {"agents": [*dict.fromkeys(part.table["agent"])], "term": term, **estimate}
        for part in parts
        for term, estimate in part.weights.items()
    ]
    if not all(GameInfo(game).exact_metrics for game in games):
        notes.append(_UNCHECKED)
    run.write_reward(table if rewarded else table.without("logged_reward"), update=update, notes=notes, weights=weights)


def _coverage(table: Table) -> str:
    visits = table["visits"][first_rows(table.ids(ROW_NUMBER))]
    return (
        f"The demonstrations show {len(visits):,} situations, {np.mean(visits == 1):.0%} of them only once. "
        f"{np.mean(table['chosen'] == 0):.0%} of their actions were never taken; such a value is extrapolated."
    )
