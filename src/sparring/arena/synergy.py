"""Emergent coordination: whether a group's numbers predict their own future better together than one by one."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError
from sparring.results import Result, Rows
from sparring.tables import Steps, first_rows
from sparring.tables.table import Floats, Ints

MEASURES = ("practical", "capacity")
Macro = Callable[[Floats], Any]
_NUMBER = r"^-?\d{1,15}(\.\d+)?$"
_LEAST_TRANSITIONS = 10
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Excess:
    """A measure against its draws under a null.

    Attributes:
        bits: How far it is above their mean.
        p_value: About the share of them that are as high.
    """

    bits: float
    p_value: float


@dataclass(frozen=True)
class Measure:
    """One measure of emergence.

    Attributes:
        value: In bits. Independent agents can have one above 0, so read the two nulls.
        shuffled: Against agents shuffled within each round: do they have lasting parts of their own?
        shifted: Against each agent's series shifted in time by itself: does it come from acting on each other?
            It rests on half of each episode.
    """

    value: float
    shuffled: Excess
    shifted: Excess


@dataclass(frozen=True)
class Emergence(Result):
    """What `emergence` found.

    Attributes:
        transitions: The pairs of successive rounds that it rests on.
        practical: What the group's total says of its next value, beyond the sum of what each agent says.
        capacity: The median over pairs of agents of their synergy about their next numbers.
    """

    agents: int
    episodes: int
    transitions: int
    practical: Measure
    capacity: Measure

    def _rows(self) -> Rows:
        rows = []
        for name in MEASURES:
            own = getattr(self, name)
            nulls = {
                f"{null}_{key}": x for null in ("shuffled", "shifted") for key, x in vars(getattr(own, null)).items()
            }
            rows.append({"measure": name, "value": own.value, **nulls})
        return rows


class Series(NamedTuple):
    """The rounds in which every agent named a number, in order.

    Attributes:
        numbers: [rounds, agents]
        run: For each round, the number of its unbroken stretch of an episode. Each has two rounds or more.
    """

    numbers: Floats
    run: Ints
    episodes: int


def emergence(steps: Steps, *, macro: Macro | None = None, bins: int = 2, draws: int = 200, seed: int = 0) -> Emergence:
    """Measure emergent coordination in a repeated game whose agents each name a number in a round, as in `group-guess`.

        practical = I(V; V') - sum_i I(X_i; V')
        capacity = the median over pairs of  I(X_i, X_j; T) - I(X_i; T) - I(X_j; T) + redundancy,  T = (X_i', X_j')

    X_i is an agent's number, V the group's, a prime the next round, and I mutual information in bits. Counts get 1/2
    added. Each series is binned within its episode, so V's distance from a target gives the same as V.

    Paper: "Emergent Coordination in Multi-Agent Language Models", arXiv:2510.05174.
    Follows: a summary of the paper. The bins, the pooling of episodes, Williams and Beer's redundancy and the details
    of the nulls are ours.

    Args:
        steps: A step table of one game, with `round`, `agent` and `action`. Other actions, such as talk, are left out.
        macro: Gives V for each round, from the numbers as [rounds, agents]. By default their sum.
        bins: Each series is cut into so many of about equal size: with 2, at its median.
        draws: Of each null.
    """
    if bins < 2 or draws < 1:
        raise SparringError("emergence needs `bins` of 2 or more, and `draws` of 1 or more.")
    numbers, run, episodes = series_of(steps)
    rng = np.random.default_rng(seed)

    def measures(own: Floats, stretch: Ints) -> Floats:
        total = np.asarray(macro(own) if macro else own.sum(1), float)
        if total.shape != stretch.shape:
            raise SparringError(f"`macro` must give one number for each round, and gave the shape {total.shape}.")
        symbols, goes_on = _binned(np.column_stack([own, total]), stretch, bins), np.diff(stretch) == 0
        return measures_of(symbols[:-1][goes_on], symbols[1:][goes_on], bins)

    values = measures(numbers, run)
    shuffles = [measures(rng.permuted(numbers, axis=1), run) for _ in range(draws)]

    # A shift that wrapped round would put a jump into each series, and any slow ones would then seem coordinated. So
    # each agent's window of half a stretch slides instead, and the draws are set against the window in the middle.
    room = np.minimum(np.bincount(run) // 2, np.bincount(run) - 2)
    [window] = (np.arange(len(run)) - first_rows(run)[run] < (np.bincount(run) - room)[run]).nonzero()

    def slid(offsets: Ints) -> Floats:
        return measures(np.take_along_axis(numbers, window[:, None] + offsets[run[window]], 0), run[window])

    shifts = [slid(rng.integers(room[:, None] + 1, size=(len(room), numbers.shape[1]))) for _ in range(draws)]
    found = map(Measure, values.tolist(), _excesses(values, shuffles), _excesses(slid(room[:, None] // 2), shifts))
    return Emergence(numbers.shape[1], episodes, len(run) - len(room), *found)


def series_of(steps: Steps) -> Series:
    """Raises if the table has too little of them."""
    if missing := [name for name in ("round", "agent", "action") if name not in steps]:
        raise SparringError(f"emergence is for the steps of a repeated game, and these have no column {missing[0]!r}.")
    if steps.ids("game").any():
        raise SparringError("emergence takes the steps of one game at a time.")
    sound = steps.take(~steps.in_failed_episode() & steps.arrow["round"].is_valid().to_numpy())
    listed = pa.types.is_nested(sound.arrow["action"].type)
    texts = pa.nulls(len(sound), pa.string()) if listed else sound.arrow["action"].cast(pa.string())
    numeric = pc.match_substring_regex(texts, _NUMBER).fill_null(False)
    named = sound.take(numeric.to_numpy(zero_copy_only=False))
    series = _stretches(named, texts.filter(numeric).cast(pa.float64()).to_numpy()) if len(named) else None
    if not series or series.numbers.shape[1] < 2 or len(series.run) - len({*series.run}) < _LEAST_TRANSITIONS:
        raise SparringError(
            f"emergence needs two or more agents that each name one number in a round, and {_LEAST_TRANSITIONS} "
            "pairs of successive rounds."
        )
    return series


def _stretches(named: Steps, values: Floats) -> Series:
    moment, agent = named.ids("group", "episode", "round"), named.ids("agent")
    numbers, counts = np.zeros((2, moment.max() + 1, agent.max() + 1))
    numbers[moment, agent] = values
    np.add.at(counts, (moment, agent), 1)
    episode, number = named.ids("group", "episode")[first_rows(moment)], named["round"][first_rows(moment)]
    order = np.lexsort((number, episode))
    order = order[(counts[order] == 1).all(1)]
    follows = (np.diff(episode[order], prepend=-1) == 0) & (np.diff(number[order], prepend=np.nan) == 1)
    run = np.cumsum(~follows)
    kept = np.bincount(run)[run] > 1
    return Series(numbers[order[kept]], np.unique(run[kept], return_inverse=True)[1], len({*episode[order[kept]]}))


def _binned(columns: Floats, run: Ints, bins: int) -> Ints:
    """Each value's bin within its column and stretch, by the middle of the ranks that it shares with its equals."""
    symbols, start, length = np.empty(columns.shape, np.int64), first_rows(run)[run], np.bincount(run)[run]
    for index, column in enumerate(columns.T):
        keys = run * len(run) + np.unique(column, return_inverse=True)[1]
        _, key, counts = np.unique(keys, return_inverse=True, return_counts=True)
        twice_the_rank = (2 * np.cumsum(counts) - counts)[key] - 2 * start
        symbols[:, index] = bins * twice_the_rank // (2 * length)
    return symbols


def measures_of(now: Ints, then: Ints, bins: int) -> Floats:
    """Both `MEASURES`, from [transitions, agents + 1] symbols below `bins`. The last column is V."""
    *parts, whole = _information(_joint(now, then[:, -1:], bins, bins))
    first, second = np.array([*combinations(range(len(parts)), 2)]).T
    both = _joint(now[:, first] * bins + now[:, second], then[:, first] * bins + then[:, second], bins**2, bins**2)
    apart = both.reshape(-1, bins, bins, bins**2)  # [pairs, X_i, X_j, T]
    one, other = _specific(apart.sum(2)), _specific(apart.sum(1))
    synergy = _information(both) - np.maximum(one, other).sum(1)  # as the sum less the minimum is the maximum
    return np.array([whole - sum(parts), np.median(synergy)])


def _joint(sources: Ints, targets: Ints, rows: int, columns: int) -> Floats:
    """[sources, rows, columns]: each source's distribution with its target, with 1/2 added to every count."""
    count = sources.shape[1]
    cells = (np.arange(count) * rows + sources) * columns + targets
    tables = np.bincount(cells.ravel(), minlength=count * rows * columns).reshape(count, rows, columns) + 0.5
    return tables / tables.sum((1, 2), keepdims=True)


def _specific(joint: Floats) -> Floats:
    """[sources, t]: p(t) * KL(p(x | t), p(x)), whose sum over t is the mutual information."""
    return (joint * np.log2(joint / joint.sum(1, keepdims=True) / joint.sum(2, keepdims=True))).sum(1)


def _information(joint: Floats) -> Floats:
    return _specific(joint).sum(1)


def _excesses(values: Floats, null: list[Floats]) -> list[Excess]:
    as_high = (np.array(null) >= values - _ROUNDING).sum(0)
    return [*map(Excess, (values - np.mean(null, 0)).tolist(), ((1 + as_high) / (1 + len(null))).tolist())]
