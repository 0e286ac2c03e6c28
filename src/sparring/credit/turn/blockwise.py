from collections.abc import Collection
from typing import Any, Literal

import numpy as np

from sparring.core.errors import unknown
from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import ORDER, Formula, pools, with_settings
from sparring.credit.markers import TOKEN_MARKERS, marked
from sparring.credit.tokens import Tokens
from sparring.tables import Floats, Ints, Steps, combine
from sparring.tables.task_fields import EPISODE_METRICS, read_object


@with_settings
class Blockwise(Formula):
    """Blockwise advantage: each block of text is credited with its own reward, minus a stratified baseline.

        A_t = r_t - mean(r over the group's blocks with the same t and stratum)

    A block is a row, and `stratum` is an outcome of the earlier ones, such as whether the answer was right. The game
    gives it. The paper's loss is `blockwise`.

    Paper: arXiv:2602.10231.
    Follows: the paper. What becomes of a missing block is our own.

    Attributes:
        baseline: The others are the mean at this t over the `group` or the `batch`, and `none`.
        blocks: Cuts each reply into blocks instead: the names of markers, in order. Each earns the part of the reward
            that has its name, and its stratum is what the earlier ones earned. The text after the last match is the
            next block's, or else the last's.
    """

    claims = (ORDER,)
    baseline: Literal["outcome", "group", "batch", "none"] = "outcome"
    blocks: tuple[str, ...] = ()

    @property
    def needs(self) -> Collection[str]:
        if self.blocks:
            return (TOKEN_MARKERS,)
        return ("stratum",) if self.baseline == "outcome" else ()

    @property
    def grouped(self) -> bool:  # type: ignore[override]
        return self.baseline in ("outcome", "group")

    def advantages(self, steps: Steps) -> Floats | dict[str, Any]:
        index = Chain.of(steps).index
        pool = combine(steps.ids("policy", "game", "agent") if self.baseline == "batch" else pools(steps), index)
        if not self.blocks:
            return self._centred(steps["reward"].astype(np.float64), pool, steps.ids("stratum") * (index > 0))
        stratum, credits = np.zeros(len(steps), np.int64), []
        for reward in _parts(steps, self.blocks):
            credits.append(self._centred(reward, pool, stratum))
            stratum = combine(stratum, np.unique(reward, return_inverse=True)[1])
        tokens = Tokens(steps, TOKEN_MARKERS)
        block = self._block_of(tokens)
        return tokens.columns(np.array(credits)[block, tokens.row]) | {"token_blocks": tokens.lists(block)}

    def _centred(self, reward: Floats, pool: Ints, stratum: Ints) -> Floats:
        if self.baseline == "none":
            return reward
        return maths.centre(reward, combine(pool, stratum) if self.baseline == "outcome" else pool)

    def _block_of(self, tokens: Tokens) -> Ints:
        """[tokens] An index into `blocks`."""
        named = np.select([marked(tokens, name) for name in self.blocks], range(len(self.blocks)), -1)
        in_row = Chain(tokens.row, np.arange(len(named)))
        following = in_row.carry(named + 1.0, named >= 0).astype(np.int64).clip(max=len(self.blocks) - 1)
        return np.where(named >= 0, named, following)


def _parts(steps: Steps, names: Collection[str]) -> list[Floats]:
    """For each name, that part of the reward of each row's episode. A forfeit without it gets the batch's lowest."""
    episode = steps.ids("group", "episode")
    cells = steps.arrow[EPISODE_METRICS].to_pylist() if EPISODE_METRICS in steps else [None] * len(steps)
    metrics = {own: read_object(cell) for own, cell in zip(episode, cells, strict=True) if cell}
    forfeits, parts = np.bincount(episode, steps.flag("invalid")) > 0, []
    for name in names:
        part = np.array([metrics.get(own, {}).get(f"reward/{name}", np.nan) for own in range(len(forfeits))], float)
        if (lacking := np.isnan(part) & ~forfeits).any():
            known = [key.removeprefix("reward/") for key in metrics.get(lacking.argmax(), ()) if "reward/" in key]
            raise unknown("part of the reward in blockwise's blocks:", name, known)
        parts.append(np.nan_to_num(part, nan=min(part[~np.isnan(part)], default=0.0))[episode])
    return parts
