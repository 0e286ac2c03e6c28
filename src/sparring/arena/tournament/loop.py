"""A tournament's loop: choose a batch of matches, play it, and save it."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from sparring.arena.schedulers import Schedule, Tally, batch_size
from sparring.arena.tournament.entrants import Entrants, OutputFiles
from sparring.arena.tournament.fixtures import Fixture, Fixtures
from sparring.core.errors import Quit
from sparring.core.seeding import derive
from sparring.games import Game
from sparring.play.config import RolloutConfig
from sparring.play.runner import AllFailed, run
from sparring.policies.base import forget
from sparring.rate.data import Evidence
from sparring.rate.readers.episodes import NothingToCompare, from_results
from sparring.runs.arena import ArenaFolder, Manifest
from sparring.tables import Results, Steps

Progress = Callable[[int, int], None]  # told how many more games have finished, and the budget
_Table = TypeVar("_Table", Steps, Results)
_MOST_FAILURES = 6  # matches in a row, after which an entrant sits out
_MOST_EPISODES = 2048  # episodes in a batch, which is what a kill can lose
_MOST_ROWS = 250_000  # which are held in memory until it ends


class MatchLoop:
    """Plays a tournament's matches. What it plays depends only on the manifest and on the results so far.

    Attributes:
        results: Of all games so far.
        settled: Whether the schedule has ended it.
    """

    def __init__(
        self, manifest: Manifest, games: Sequence[Game], entrants: Entrants, schedule: Schedule, past: Results | None
    ) -> None:
        self._manifest, self._entrants, self._schedule = manifest, entrants, schedule
        self._fixtures_after = partial(Fixtures, games, entrants, manifest.founders, manifest.seed)
        self._fixtures = self._fixtures_after(past)
        self._rollout_config = RolloutConfig.of(**manifest.referee)
        self._failures: Counter[int] = Counter()
        self._outputs = OutputFiles([*manifest.games, *manifest.entrants])
        self._quit = False
        self.results, self.settled, self.notes = past, False, list[str]()

    def run(self, folder: ArenaFolder | None, progress: Progress, *, one_batch: bool = False) -> None:
        """Play until the budget is spent, or only until `one_batch` is saved."""
        budget = self._manifest.budget
        while not self._quit and (batch := self._choose()):
            for policy in (policy for policies in self._entrants.policies.values() for policy in policies):
                forget(policy)
            specs = [spec for fixture in batch for spec in fixture.specs]
            try:
                played = run(specs, self._rollout_config, lambda done: progress(done, budget))
            except Quit:
                if self.results is None:
                    raise
                self._quit = True
                return
            except AllFailed as error:  # it may be one entrant's fault, as when a newcomer catches up
                if len(self._entrants.policies) < 3:
                    raise
                [(worst, _)] = Counter(x for fixture in batch for x in {fixture.a, fixture.b}).most_common(1)
                self._sit_out(worst, str(error))
                self._fixtures = self._fixtures_after(self.results)
                continue
            finally:
                self._outputs.forget()
            results = self._with_match_columns(played.results, batch)
            if folder:
                folder.append(self._with_match_columns(played.steps, batch), results, self._manifest)
            self.results = Results.joined([self.results, results]) if self.results else results
            self._quit = results["episode"].max() < specs[-1].episode  # a person has left
            self._count_failures(batch, results)
            if one_batch:
                return

    def _choose(self) -> list[Fixture]:
        fixtures, names, evidence = self._fixtures, self._entrants.names, self._evidence()
        everyone = evidence is not None and {names[x] for x in self._entrants.policies} <= set(evidence.names)
        self.settled = everyone and hasattr(self._schedule, "settled") and self._schedule.settled(evidence)
        if self.settled or len(self._entrants.policies) < 2:
            return []
        tally = Tally.of(evidence, names, fixtures.met)
        tally.able = np.isin(np.arange(len(names)), list(self._entrants.policies))
        size = max(batch_size(fixtures.matches), getattr(self._schedule, "least_batch", 0))
        decisions = self.results["decisions"].sum() / fixtures.episodes if self.results else 0
        largest = min(_MOST_EPISODES, _MOST_ROWS // max(decisions, 1))
        start, batch = fixtures.episodes, list[Fixture]()
        for a, b in self._schedule(tally, derive(self._manifest.seed, "schedule", fixtures.matches)):
            booked = fixtures.book(a, b, self._manifest.budget)
            batch += booked
            if not booked or len(batch) >= size or fixtures.episodes - start >= largest:
                break
        return batch

    def _evidence(self) -> Evidence | None:
        with suppress(NothingToCompare):
            return from_results(self.results).evidence if self.results else None
        return None

    def _with_match_columns(self, table: _Table, batch: Sequence[Fixture]) -> _Table:
        """With the columns that say which match each row belongs to."""
        if not len(table):
            return table
        place = np.repeat(np.arange(len(batch)), [len(fixture.specs) for fixture in batch])
        place = place[table["episode"] - batch[0].specs[0].episode]
        tested = pa.array([self._entrants.names[x.a] if x.a == x.b else None for x in batch], pa.string())
        columns: dict[str, Any] = {
            "match": place + self._fixtures.matches - len(batch),
            "evaluated": tested.take(place),
        }
        sides = np.array([(fixture.a, fixture.b) for fixture in batch])[place]
        return table.with_columns(columns | {"entrant_a": sides[:, 0], "entrant_b": sides[:, 1]})

    def _count_failures(self, batch: Sequence[Fixture], results: Results) -> None:
        """An entrant whose server is down sits out, or it would use up the budget: its interval never narrows."""
        failed = set(results["match"][results["outcome"] == "failed"])
        for match, fixture in enumerate(batch, self._fixtures.matches - len(batch)):
            for entrant in {fixture.a, fixture.b}:
                self._failures[entrant] = self._failures[entrant] + 1 if match in failed else 0
        [(worst, streak)] = self._failures.most_common(1)
        if streak >= _MOST_FAILURES:
            self._sit_out(worst, f"Its last {streak} matches failed.")

    def _sit_out(self, entrant: int, why: str) -> None:
        del self._entrants.policies[entrant]
        self._failures.clear()
        self.notes.append(f"{self._entrants.names[entrant]} sat out, until the next resume. {why}")
