"""Runs an estimator on thousands of small batches without thousands of calls."""

import copy
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from sparring.credit.estimator import Estimator, run
from sparring.errors import SparringError
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints

Runner = Callable[[Estimator, Steps, Ints], Floats]
_BATCHES_TRIED = 8


def fastest_runner(estimator: Estimator, steps: Steps, batch: Ints) -> Runner:
    """A way to run all batches in one call, if a trial shows that it changes nothing; else one call each.

    No trial can vouch for an estimator with state. It must say that it `streams`, episode by episode.
    """
    tried, twin = batch < _BATCHES_TRIED, copy.deepcopy(estimator)
    steps, batch, before = steps.take(tried), batch[tried], repr(getattr(twin, "__dict__", None))
    expected = one_by_one(twin, steps, batch)
    runners: list[Runner] = [_as_policies, _in_a_row]
    if hasattr(twin, "state_dict") or repr(getattr(twin, "__dict__", None)) != before:
        runners = [_in_a_row] if getattr(twin, "streams", False) else []
    for runner in runners if batch.max() + 1 == _BATCHES_TRIED and expected.any() else ():
        try:
            if np.allclose(runner(copy.deepcopy(estimator), steps, batch), expected, rtol=1e-7, atol=1e-9):
                return runner
        except SparringError:
            continue
    return one_by_one


def one_by_one(estimator: Estimator, steps: Steps, batch: Ints) -> Floats:
    bounds = pairwise([0, *np.flatnonzero(np.diff(batch)) + 1, len(batch)])
    return np.concatenate([_in_a_row(estimator, steps.slice(*bound), batch) for bound in bounds])


def _as_policies(estimator: Estimator, steps: Steps, batch: Ints) -> Floats:
    """For one that never pools the rows of different policies, and keeps no state."""
    return run(estimator, steps.with_columns({"policy": batch}))["advantage"]


def _in_a_row(estimator: Estimator, steps: Steps, batch: Ints) -> Floats:
    """For one that looks only within a group, or only back."""
    return run(estimator, steps)["advantage"]
