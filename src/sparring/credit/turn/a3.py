from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import combinations
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from sparring.core import registry
from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import Formula, Fraction, batches, with_settings
from sparring.credit.groups import Groups
from sparring.credit.history_keys import distinct
from sparring.tables import Floats, Ints, Steps, combine

Signature = tuple[Hashable, ...]

_PRIOR = 0.1  # rows, by which a branch's gain is shrunk
_DECAY = 0.84  # of a step's weight in telling states apart, from the first step on
_TOLERANCE = 0.05  # the weighted share of differing labels up to which two rows count as alike


@with_settings
class A3(Formula):
    """Structured action credit: compares episodes whose actions are alike, though no two observations are equal.

        A = bound * tanh((e + cluster_weight * u + tree_weight * w) / bound)

    Each term is divided by its mean size in the batch. With Z a bounded z-score by the group's median and MAD, e is
    Z(R). At each step and for each scope, a group's episodes are cut into half as many clusters, by single linkage on
    the edit distance of their actions. u is Z of R minus the mean of the cluster's others, at the first step. Rows with
    like earlier clusters share a state, and w sums, at `gamma`, what each later choice of cluster gained in its state.
    The scope of the whole episode reads later actions, so it is biased.

    Paper: arXiv:2605.08013.
    Follows: the authors' code, without their choice of context. Words in place of shell syntax are our own, and so is
    breaking ties by the episode's id.

    Attributes:
        scopes: How many of the latest actions each clustering reads. One more reads the whole episode.
        signature: A function, as `file.py:name`, from an action to the parts that are compared. By default its words.
    """

    needs = ("action",)
    grouped = True
    scopes: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1, 2, 3)
    signature: str | None = None
    cluster_weight: NonNegativeFloat = 0.65
    tree_weight: NonNegativeFloat = 1.0
    gamma: Fraction = 0.9
    bound: PositiveFloat = 1.1

    def __post_init__(self) -> None:
        self._signer()

    @property
    def invariances(self) -> Sequence[str]:
        """Its `gamma` discounts gains, and no reward."""
        return [*self.claims]

    def advantages(self, steps: Steps) -> Floats:
        groups, chain = Groups(steps), Chain.of(steps)
        returns, pool = groups.returns[groups.trajectory], groups.group[groups.trajectory]
        *clusters, state, branch = (combine(combine(pool, chain.index), x) for x in self._labels(steps, chain, pool).T)

        lead = np.mean([_lead(returns, cluster) for cluster in clusters], axis=0)
        first_lead = groups.total(lead * (chain.index == 0))
        e, u = (_bounded_z(x, groups.group)[groups.trajectory] for x in (groups.returns, first_lead))

        size = maths.count(branch)
        trust = np.where(size < maths.count(state), size / (size + _PRIOR), 0.0)
        gain = chain.sums(trust * maths.mean(maths.centre(returns, state), branch), self.gamma)
        support = chain.sums(trust, self.gamma)
        w = gain * support / (support + _PRIOR)

        e, u, w = (x / (maths.mean(np.abs(x), batches(steps)) + 1e-9) for x in (e, u, w))
        return self.bound * np.tanh((e + self.cluster_weight * u + self.tree_weight * w) / self.bound)

    def _signer(self) -> Callable[[str], Iterable[Hashable]]:
        return registry.load_object(self.signature) if self.signature else str.split

    def _labels(self, steps: Steps, chain: Chain, pool: Ints) -> Ints:
        """[rows, scopes + 3] each row's clusters, state and branch, numbered within its group and step."""
        sign, (codes, actions) = self._signer(), distinct(steps, "action")
        signatures = [() if action is None else tuple(sign(str(action))) for action in actions]
        members: dict[int, list[Ints]] = {}
        ids = steps["episode"]
        for rows in sorted(chain.split(), key=lambda rows: ids[rows[0]]):
            members.setdefault(pool[rows[0]], []).append(rows)
        labels = np.zeros((len(steps), len(self.scopes) + 3), np.int64)
        for group in members.values():
            played = [[signatures[code] for code in codes[rows]] for rows in group]
            wholes = [_joined(own) for own in played]
            apart, weight = np.zeros((len(group), len(group))), 0.0
            for step in range(max(map(len, group))):
                here = [index for index, rows in enumerate(group) if len(rows) > step]
                texts = [[_joined(played[x][max(step + 1 - n, 0) : step + 1]) for x in here] for n in self.scopes]
                clusters = np.array([_clusters(tuple(own)) for own in (*texts, [wholes[x] for x in here])])
                differ, pairs = (clusters[:, None] != clusters[:, :, None]).mean(0), np.ix_(here, here)
                state = _components(apart[pairs] <= _TOLERANCE * weight)
                branch = _components((differ <= _TOLERANCE) & (state == state[:, None]))
                labels[[group[x][step] for x in here]] = np.vstack([clusters, state, branch]).T
                apart[pairs] += _DECAY**step * differ
                weight += _DECAY**step
        return labels


def _joined(signatures: Iterable[Signature]) -> Signature:
    return tuple(part for signature in signatures for part in signature)


def _lead(returns: Floats, cluster: Ints) -> Floats:
    """Each return minus the mean of its cluster's others. 0 if there are none."""
    size = maths.count(cluster)
    return maths.centre(returns, cluster) * size / np.maximum(size - 1, 1)


def _bounded_z(values: Floats, pool: Ints) -> Floats:
    centred = values - _lower_median(values, pool)
    return np.tanh(centred / (np.maximum(1.4826 * _lower_median(np.abs(centred), pool), 0.5) + 1e-6))


def _lower_median(values: Floats, pool: Ints) -> Floats:
    return maths.total(values * (maths.rank(values, pool) == (maths.count(pool) - 1) // 2), pool)


def _components(linked: np.ndarray) -> Ints:
    """For a symmetric matrix of links with a true diagonal, the first node that a path leads to from each."""
    while ((further := linked @ linked) != linked).any():
        linked = further
    return linked.argmax(1)


@lru_cache(4096)
def _clusters(signatures: tuple[Signature, ...]) -> list[int]:
    """Single linkage, down to half as many clusters, rounded up."""
    labels, merges = list(range(len(signatures))), len(signatures) // 2
    for first, second in sorted(combinations(labels, 2), key=lambda x: distance(signatures[x[0]], signatures[x[1]])):
        if merges and labels[first] != labels[second]:
            labels, merges = [labels[first] if x == labels[second] else x for x in labels], merges - 1
    return labels


@lru_cache(16_384)
def distance(first: Signature, second: Signature) -> float:
    """The edit distance, over the longer length.

    By Myers' method, as whole episodes are long: `up` and `down` have a bit for each place at which a column of the
    usual table rises or falls.
    """
    places: dict[Hashable, int] = {}
    for place, part in enumerate(first):
        places[part] = places.get(part, 0) | 1 << place
    up = every = (1 << len(first)) - 1
    down = 0
    for part in second:
        equal = places.get(part, 0) | down
        diagonal = (((equal & up) + up) ^ up) | equal
        rises, falls = (down | ~(diagonal | up)) << 1 | 1, (up & diagonal) << 1
        up, down = (falls | ~(diagonal | rises)) & every, rises & diagonal & every
    return (len(second) + up.bit_count() - down.bit_count()) / max(len(first), len(second), 1)
