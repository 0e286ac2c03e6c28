"""The reader of payoff matrices: a square table of what each agent gets against each other."""

import numpy as np

from sparring.core.errors import SparringError, listed
from sparring.rate.data import Evidence
from sparring.rate.readers.leaderboard import is_summary
from sparring.rate.readers.sheet import Reading, Sheet, squeezed


def read(sheet: Sheet) -> Reading | None:
    """A table is one if the names in some column are those of other columns."""
    headers = {name.strip(): name for name in sheet.table.column_names}
    loose = {squeezed(name): name for name in sheet.table.column_names}
    if len(headers) <= len(sheet) - 1:
        return None
    for key in sheet.table.column_names:
        labels, [row] = sheet.labels(key)
        found = {label: headers.get(label) or loose.get(squeezed(label)) for label in labels}
        names = [label for label in labels if not is_summary(label)]
        if len(labels) == len(sheet) and 2 * sum(bool(found[name]) for name in names) > len(names) > 1:
            break
    else:
        return None
    if absent := [name for name in names if not found[name]]:
        raise SparringError(f"This looks like a payoff table, but it has no column for {listed(absent)}.")
    rows = np.argsort(row)[[labels.index(name) for name in names]]
    payoff = np.stack([sheet.numbers(str(found[name]))[rows] for name in names], axis=1)
    gaps = np.isnan(payoff) & ~np.eye(len(names), dtype=bool)
    if (gaps & gaps.T).any():
        a, b = np.argwhere(gaps & gaps.T)[0]
        raise SparringError(f"The payoff table has no value for {names[a]!r} against {names[b]!r}, either way round.")
    notes = []
    if gaps.any():
        sums = (payoff + payoff.T)[~np.isnan(payoff + payoff.T)]
        if not len(sums) and not np.nanmin(payoff) < 0:
            raise SparringError(
                "Half of the payoff table is empty, and could hold win rates or returns. "
                "Fill the diagonal with an even result, such as 0.5 or 0."
            )
        total = float(sums.mean()) if len(sums) else 0.0
        payoff = np.where(gaps, total - payoff.T, payoff)
        notes.append(f"An empty cell was taken as {total:g} minus its mirror image.")
    if others := [name for name in headers.values() if name not in {key, *map(found.get, names)}]:
        notes.append(f"These columns have no row, and are left out: {listed(others)}.")
    return Reading(
        Evidence(kind="payoffs", names=names, payoff=payoff), "payoffs of each row against each column", notes=notes
    )
