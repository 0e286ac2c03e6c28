"""Luck for whole arrays of episodes. As everywhere, a draw depends only on where it is used."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Seeds = NDArray[np.uint64]
_GOLDEN, _FIRST, _SECOND = (np.uint64(x) for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def mixed(seeds: Seeds, counter: Any) -> Seeds:
    """The `counter`-th number of each seed's SplitMix64 stream. The two are broadcast against each other."""
    bits = seeds + (np.atleast_1d(counter).astype(np.uint64) + 1) * _GOLDEN
    bits = (bits ^ (bits >> 30)) * _FIRST
    bits = (bits ^ (bits >> 27)) * _SECOND
    return bits ^ (bits >> 31)


def uniforms(seeds: Seeds, count: int) -> NDArray[np.float64]:
    """[seeds, count] numbers strictly between 0 and 1."""
    return ((mixed(seeds[..., None], np.arange(count)) >> 12) + 0.5) / 2**52
