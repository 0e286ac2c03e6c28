"""Which episodes a page shows: those most worth reading and some at random, each with tries to set beside it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from sparring.report.credited import CreditedEpisodes
from sparring.report.triage import Triaged, triage

_READ, _WORK = 2000, 60_000  # the episodes that triage reads, and how many short turns they may be worth
_SHOWN = 300
_TRIES = 1000  # among which a partner is sought, as a table without groups is one group


class Candidate(NamedTuple):
    batch: CreditedEpisodes
    number: int
    turns: list[dict[str, Any]]
    triaged: Triaged


class Selection:
    """The episodes that triage has read, and the order in which they get a place on the page.

    Attributes:
        pool: Those that were read, in random order.
        muted: The kinds of signal that look like normal play here.
    """

    def __init__(self, batches: Sequence[CreditedEpisodes], seed: int, *, evaluation: bool) -> None:
        self._batches, self._evaluation, share = batches, evaluation, len(batches)
        pools = [read(x, x.sample(seed, _READ // share, _WORK // share, lowest=evaluation).tolist()) for x in batches]
        self.pool = [candidate for some in zip_longest(*pools) for candidate in some if candidate]
        self.muted = _normal_play(self.pool)

    def bundles(self, pinned: Sequence[Candidate]) -> Iterator[list[Candidate]]:
        """Each episode with its partners, which a page takes or leaves together. None of them is `pinned`."""
        known = {(found.batch, found.number): found for found in self.pool}
        taken = {(found.batch, found.number) for found in pinned}
        for found in [*pinned, *self._in_order()]:
            wanted = dict.fromkeys([(found.batch, found.number), *self._partners(found)])
            new = [key for key in wanted if key not in taken]
            if len(taken) >= _SHOWN:
                return
            if new and len(taken) + len(new) <= _SHOWN:
                taken.update(new)
                yield [known.get(key) or read(key[0], [key[1]])[0] for key in new]

    def harm(self, points: Mapping[str, int]) -> int:
        return sum(min(x, 0) for kind, x in points.items() if kind not in self.muted)

    def _in_order(self) -> list[Candidate]:
        """By turns, the worst that is left and the next of the random ones, so that both survive a cut."""
        ranks = [(self._shortfall(found), self.harm(found.triaged.points)) for found in self.pool]
        worst = sorted((place for place, rank in enumerate(ranks) if any(rank)), key=ranks.__getitem__)
        pairs = zip_longest(worst, range(len(self.pool)))
        return [self.pool[place] for place in dict.fromkeys(x for pair in pairs for x in pair if x is not None)]

    def _shortfall(self, found: Candidate) -> float:
        """In an evaluation, an episode is bad by how far its return is below the best."""
        return float(found.batch.shortfalls[found.number]) if self._evaluation else 0.0

    def _partners(self, found: Candidate) -> Iterator[tuple[CreditedEpisodes, int]]:
        """In each batch, the try of its task whose return differs most. Another policy's or update's goes first."""
        own = found.batch
        for batch in self._batches:
            tries = own.tries(found.number) if batch is own else batch.tries_of(own.task(found.number))
            if len(tries := tries[:_TRIES]):
                gaps = np.nan_to_num(np.abs(batch.scores[tries] - own.scores[found.number]))
                same = batch.checkpoints[tries] == own.checkpoints[found.number]
                yield batch, int(tries[np.lexsort((-gaps, same))[0]])


def read(batch: CreditedEpisodes, numbers: Sequence[int]) -> list[Candidate]:
    each = zip(numbers, batch.turns(np.array(numbers)) if numbers else (), strict=True)
    return [Candidate(batch, number, turns, triage(turns)) for number, turns in each]


def _normal_play(pool: Sequence[Candidate]) -> list[str]:
    """Repeating oneself is no fault where most episodes do it, or where actions are single words, such as `call`."""
    counts = Counter(kind for candidate in pool for kind in candidate.triaged.points)
    usual = {kind for kind in ("loop", "stagnation") if counts[kind] > max(len(pool) / 2, 4)}
    actions = (turn.get("action") or turn.get("response", "") for candidate in pool for turn in candidate.turns)
    return sorted(usual if any(re.search(r"[\s(]", action) for action in actions) else usual | {"loop"})
