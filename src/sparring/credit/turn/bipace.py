from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat

from sparring.core.errors import SparringError
from sparring.credit import maths
from sparring.credit.chain import rewards_to_go
from sparring.credit.estimator import CONSTANT, SHIFT, Formula, Fraction, Scale, check_columns, pools, with_settings
from sparring.credit.tokens import Tokens
from sparring.credit.turn.gigpo import EpisodeStats, episode_term
from sparring.tables import Floats, Ints, Steps, combine


@with_settings
class BiPACE(Formula):
    """GiGPO with steps grouped by clusters of the policy's hidden states, and a Q-value for each action.

        A_t = (R - mean(R)) + step_weight * (mean(G in the cluster with this action) - mean(G in the cluster))

    Without an `embedding` column, as for a table, equal observations form the clusters.

    Paper: arXiv:2606.25556.
    Follows: the paper's formula; there is no code, so the details of clustering are our own, as is
    `relative_radius`.

    Attributes:
        relative_radius: A row joins the nearest centroid whose cosine distance is at most this times the mean
            distance between the rows of its group.
        radius: That distance itself, in place of `relative_radius`. The paper has 0.1, which can be more than any two
            of a model's states differ by.
        variant: `q` is the formula above. `diff-peer` is G_t minus the mean over the other actions, and `none`
            is G_t minus the mean over the cluster.
        layer: Whose hidden state training supplies, counted down from the top.
        step_weight, gamma, scale, episode_stats: As in GiGPO, but `scale` applies only to the episode term.
    """

    needs = ("action",)
    wants = ("embedding",)
    grouped = True
    claims = (CONSTANT, SHIFT)
    relative_radius: NonNegativeFloat = 0.1
    radius: NonNegativeFloat | None = None
    variant: Literal["q", "diff-peer", "none"] = "q"
    step_weight: NonNegativeFloat = 1.0
    gamma: Fraction = 0.95
    scale: Scale = "none"
    episode_stats: EpisodeStats = "rows"
    layer: Annotated[int, Field(lt=0)] = -8

    def advantages(self, steps: Steps) -> dict[str, NDArray[Any]]:
        if "embedding" in steps:
            cluster = self._clusters(steps)
        else:
            check_columns(steps, ["observation"])
            cluster = pools(steps, "observation")
        step = maths.centre(rewards_to_go(steps, self.gamma), cluster)
        same = combine(cluster, steps.ids("action"))
        others = maths.count(cluster) - maths.count(same)
        if self.variant == "q":
            step = np.where(others > 0, maths.mean(step, same), 0.0)
        elif self.variant == "diff-peer":
            step = np.where(others > 0, step + maths.total(step, same) / np.maximum(others, 1), 0.0)
        advantage = episode_term(steps, self.scale, self.episode_stats) + self.step_weight * step
        return {"advantage": advantage, "cluster_size": maths.count(cluster)}

    def _clusters(self, steps: Steps) -> Ints:
        entries, pool = Tokens(steps, "embedding"), pools(steps)
        if not 0 < entries.counts.min() == entries.counts.max():
            raise SparringError("Every row's embedding must have the same length, of 1 or more.")
        points = _unit(entries["embedding"].astype(np.float64).reshape(len(steps), -1))
        if self.radius is None:
            return _nearest_centroids(points, pool, self.relative_radius * _mean_distances(points, pool))
        return _nearest_centroids(points, pool, np.full(pool.max() + 1, self.radius))


def _mean_distances(points: Floats, pool: Ints) -> Floats:
    """[pools]: the mean cosine distance over all pairs of unit vectors, which is 1 - |their mean|^2."""
    sums = np.zeros((pool.max() + 1, points.shape[1]))
    np.add.at(sums, pool, points)
    return 1 - np.square(sums / np.bincount(pool)[:, None]).sum(axis=1)


def _nearest_centroids(points: Floats, pool_of_row: Ints, radius: Floats) -> Ints:
    """One pass over each pool in row order. A cluster is numbered by the row that founded it."""
    sums, centroids, cluster = points.copy(), points.copy(), np.arange(len(points))
    founders: dict[int, list[int]] = {}
    for row, pool in enumerate(pool_of_row.tolist()):
        known = founders.setdefault(pool, [])
        cosines = centroids[known] @ points[row]
        if known and 1 - cosines.max() <= radius[pool] + 1e-9:
            cluster[row] = home = known[cosines.argmax()]
            sums[home] += points[row]
            centroids[home] = _unit(sums[home])
        else:
            known.append(row)
    return cluster


def _unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
