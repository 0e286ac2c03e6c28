"""A tournament's loop: choose a batch of matches, play it, and save it.

A match compares two entrants fairly. Rivals play one seed from every seat. Where an own or a team's return counts, each
plays the same seed with the same partners, and what one has played already is not played again.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from sparring.arena.schedulers import Scheduler, Tally, batch_size
from sparring.arena.tournament.entrants import Entrants, OutputFiles
from sparring.core.errors import Quit
from sparring.core.seeding import derive
from sparring.games import Game
from sparring.games.base import name_of, players_of, scoring_of
from sparring.play.config import EpisodeSpec, RolloutConfig, repeat_for_seatings, seed_of_group
from sparring.play.runner import AllFailed, run
from sparring.policies.base import forget
from sparring.policies.loading import NamedPolicy, load_npcs
from sparring.rate.data import Evidence
from sparring.rate.readers.episodes import RIVALRIES, NothingToCompare, from_results
from sparring.runs.arena import ArenaFolder, Manifest
from sparring.tables import Results, Steps
from sparring.tables.table import Ints, first_rows

Progress = Callable[[int, int], None]  # told how many more games have finished, and the budget
_Table = TypeVar("_Table", Steps, Results)
_MOST_FAILURES = 6  # matches in a row, after which an entrant sits out
_MOST_EPISODES = 2048  # episodes in a batch, which is what a kill can lose
_MOST_ROWS = 250_000  # which are held in memory until it ends


class Match(NamedTuple):
    """An episode for each seat. `a` and `b` are the same entrant where there are no rivals."""

    number: int
    a: int
    b: int
    specs: list[EpisodeSpec]


class Matchmaker:
    """Books matches, and keeps count of them.

    Attributes:
        matches, episodes: How many so far. They number the next.
        met: [entrants, entrants] How often each pair has been compared.
    """

    def __init__(self, manifest: Manifest, games: Sequence[Game], entrants: Entrants, past: Results | None) -> None:
        self._games, self._entrants, self._founders, self._seed = games, entrants, manifest.founders, manifest.seed
        self._npcs = [load_npcs(game) for game in games]
        self._rivalry = np.array([has_rivals(game) for game in games])
        self._booked = np.zeros((len(games), len(entrants.names), len(entrants.names)), np.int64)
        self.met: Ints = np.zeros_like(self._booked[0])
        self.matches = self.episodes = 0
        if past:
            matches, names = past.take(first_rows(past.ids("match"))), [name_of(game) for game in games]
            for game, a, b in zip(matches["game"], matches["entrant_a"], matches["entrant_b"], strict=True):
                self._booked[names.index(game), a, b] += 1
            self.matches, self.episodes = len(matches), games_played(past)
            self.met += self._meetings().sum(0)

    def book(self, a: int, b: int, budget: int) -> list[Match]:
        """On the game in which they have met least. Empty if that would take the episodes beyond the budget."""
        a, b = sorted((a, b))
        meetings = self._meetings()[:, a, b]
        game = min(range(len(meetings)), key=lambda x: (meetings[x], (x - a - b) % len(meetings)))
        meeting, booked = int(meetings[game]), []
        pairs = [(a, b)] if self._rivalry[game] else [(x, x) for x in (a, b) if self._booked[game, x, x] == meeting]
        for own, other in pairs:
            if self.episodes + len(players_of(self._games[game])) <= budget:
                booked.append(Match(self.matches, own, other, self._specs(game, own, other, meeting)))
                self._booked[game, own, other] += 1
                self.matches, self.episodes = self.matches + 1, self.episodes + len(booked[-1].specs)
        self.met[:] = self._meetings().sum(0)
        return booked

    def _meetings(self) -> Ints:
        """[games, entrants, entrants]. Without rivals, two have met on each seed that both have played."""
        alone = self._booked.diagonal(axis1=1, axis2=2)
        both = np.minimum(alone[:, :, None], alone[:, None]) * (1 - np.eye(alone.shape[1], dtype=np.int64))
        return np.where(self._rivalry[:, None, None], self._booked + self._booked.transpose(0, 2, 1), both)

    def _specs(self, index: int, a: int, b: int, meeting: int) -> list[EpisodeSpec]:
        game, names = self._games[index], self._entrants.names
        players = players_of(game)
        seed = derive(self._seed, "arena", name_of(game), *(sorted((names[a], names[b])) if a != b else ()))
        if a != b:
            roles = [self._policy(x, index) for x in self._participants(a, b, len(players), derive(seed, meeting))]
        else:
            partners = [self._partner(meeting, seed, seat) for seat in range(1, len(players))]
            roles = [self._policy(a, index), *(self._policy(x, index, " as partner") for x in partners)]
        group_seed = seed_of_group(game, seed, meeting, meeting)
        seatings = (
            dict(zip(players, roles[-turn:] + roles[:-turn], strict=True)) | self._npcs[index]
            for turn in range(len(players))
        )
        return repeat_for_seatings([EpisodeSpec(game, {}, self.episodes, self.episodes, group_seed)], seatings)

    def _participants(self, a: int, b: int, seats: int, seed: int) -> list[int]:
        """The pair, and in further seats other entrants, with none twice while another is left. In a random order."""
        others = sorted(self._entrants.policies.keys() - {a, b}, key=lambda x: derive(seed, x))
        again = sorted([a, b, *others], key=lambda x: derive(seed, "again", x))
        table = [a, b, *others, *again * seats][:seats]
        return [table[x] for x in sorted(range(seats), key=lambda x: derive(seed, "order", x))]

    def _partner(self, meeting: int, seed: int, seat: int) -> int:
        """The founders take turns. If one can no longer play, another stands in."""
        able, seed = self._entrants.policies, derive(seed, meeting // self._founders, seat)
        turn = sorted(range(self._founders), key=lambda x: derive(seed, x))[meeting % self._founders]
        return turn if turn in able else min(able, key=lambda x: derive(seed, meeting, x))

    def _policy(self, entrant: int, game: int, suffix: str = "") -> NamedPolicy:
        return self._entrants.names[entrant] + suffix, self._entrants.policies[entrant][game]


class MatchLoop:
    """Plays a tournament's matches. What it plays depends only on the manifest and on the results so far.

    Attributes:
        results: Of all games so far.
        settled: Whether the schedule has ended it.
    """

    def __init__(
        self, manifest: Manifest, games: Sequence[Game], entrants: Entrants, schedule: Scheduler, past: Results | None
    ) -> None:
        self._manifest, self._games, self._entrants, self._schedule = manifest, games, entrants, schedule
        self._matchmaker = Matchmaker(manifest, games, entrants, past)
        self._rollout_config = RolloutConfig.of(**manifest.referee)
        self._failures: Counter[int] = Counter()
        self._outputs = OutputFiles([*manifest.games, *manifest.entrants])
        self._quit = False
        self.results, self.settled, self.notes = past, False, list[str]()

    def run(self, folder: ArenaFolder | None, progress: Progress, *, one_batch: bool = False) -> None:
        """Play until the budget is spent, or only until `one_batch` is saved."""
        budget = self._manifest.budget
        while not self._quit and (batch := self._choose()):
            for policy in chain(*self._entrants.policies.values()):
                forget(policy)
            specs = [spec for match in batch for spec in match.specs]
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
                [(worst, _)] = Counter(x for match in batch for x in {match.a, match.b}).most_common(1)
                self._sit_out(worst, str(error))
                self._matchmaker = Matchmaker(self._manifest, self._games, self._entrants, self.results)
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

    def _choose(self) -> list[Match]:
        matchmaker, names, evidence = self._matchmaker, self._entrants.names, self._evidence()
        everyone = evidence is not None and {names[x] for x in self._entrants.policies} <= set(evidence.names)
        self.settled = everyone and hasattr(self._schedule, "settled") and self._schedule.settled(evidence)
        if self.settled or len(self._entrants.policies) < 2:
            return []
        tally = Tally.of(evidence, names, matchmaker.met)
        tally.able = np.isin(np.arange(len(names)), list(self._entrants.policies))
        size = max(batch_size(matchmaker.matches), getattr(self._schedule, "least_batch", 0))
        decisions = self.results["decisions"].sum() / matchmaker.episodes if self.results else 0
        largest = min(_MOST_EPISODES, _MOST_ROWS // max(decisions, 1))
        start, batch = matchmaker.episodes, list[Match]()
        for a, b in self._schedule(tally, derive(self._manifest.seed, "schedule", matchmaker.matches)):
            booked = matchmaker.book(a, b, self._manifest.budget)
            batch += booked
            if not booked or len(batch) >= size or matchmaker.episodes - start >= largest:
                break
        return batch

    def _evidence(self) -> Evidence | None:
        try:
            return from_results(self.results).evidence if self.results else None
        except NothingToCompare:
            return None

    def _with_match_columns(self, table: _Table, batch: Sequence[Match]) -> _Table:
        """With the columns that say which match each row belongs to."""
        if not len(table):
            return table
        columns = {
            "match": [x.number for x in batch],
            "evaluated": pa.array([self._entrants.names[x.a] if x.a == x.b else None for x in batch], pa.string()),
            "entrant_a": [x.a for x in batch],
            "entrant_b": [x.b for x in batch],
        }
        match_of_episode = np.repeat(np.arange(len(batch)), [len(match.specs) for match in batch])
        rows = pa.table(columns).take(match_of_episode[table["episode"] - batch[0].specs[0].episode])
        return table.with_columns({name: rows[name] for name in columns})

    def _count_failures(self, batch: Sequence[Match], results: Results) -> None:
        """An entrant whose server is down sits out, or it would use up the budget: its interval never narrows."""
        failed = set(results["match"][results["outcome"] == "failed"])
        for match in batch:
            for entrant in {match.a, match.b}:
                self._failures[entrant] = self._failures[entrant] + 1 if match.number in failed else 0
        [(worst, streak)] = self._failures.most_common(1)
        if streak >= _MOST_FAILURES:
            self._sit_out(worst, f"Its last {streak} matches failed.")

    def _sit_out(self, entrant: int, why: str) -> None:
        del self._entrants.policies[entrant]
        self._failures.clear()
        self.notes.append(f"{self._entrants.names[entrant]} sat out, until the next resume. {why}")


def has_rivals(game: Game) -> bool:
    return len(players_of(game)) > 1 and scoring_of(game) in RIVALRIES


def games_played(results: Results | None) -> int:
    return int(results["episode"].max()) + 1 if results else 0
