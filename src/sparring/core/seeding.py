"""Stateless RNG: each seed is a hash of a path that says where it is used, and never depends on earlier draws."""

from bisect import bisect_right
from collections.abc import Iterable
from hashlib import blake2b
from itertools import accumulate


def derive(*path: int | str) -> int:
    """A 63-bit seed for a path such as (run seed, update, group), the same in every process."""
    digest = blake2b("\0".join(map(str, path)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def uniform(*path: int | str) -> float:
    """A number in [0, 1) for this path."""
    return (derive(*path) >> 10) / 2**53


def pick(weights: Iterable[float], *path: int | str) -> int:
    """An index drawn in proportion to `weights`."""
    totals = list(accumulate(weights))
    return bisect_right(totals, uniform(*path) * totals[-1])
