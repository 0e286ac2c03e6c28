"""A counter-based RNG for whole arrays of episodes. As everywhere, a draw depends only on where it is used."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Seeds = NDArray[np.uint64]
_GOLDEN, _FIRST, _SECOND = (np.uint64(x) for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_SHIFTS = [np.uint64(x) for x in (30, 27, 31)]


def mixed(seeds: Seeds, counter: Any) -> Seeds:
    """The `counter`-th number of each seed's SplitMix64 stream. The two are broadcast against each other."""
    bits = seeds + _GOLDEN + np.array(counter, np.uint64, ndmin=1) * _GOLDEN
    bits ^= bits >> _SHIFTS[0]
    bits *= _FIRST
    bits ^= bits >> _SHIFTS[1]
    bits *= _SECOND
    return bits ^ (bits >> _SHIFTS[2])


def uniforms(seeds: Seeds, count: int) -> NDArray[np.float64]:
    """[seeds, count] numbers strictly between 0 and 1."""
    return ((mixed(seeds[..., None], np.arange(count)) >> 12) + 0.5) / 2**52
