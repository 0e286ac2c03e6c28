"""Fixtures: the episodes that compare two entrants fairly.

Rivals play one seed from every seat. Where an own or a team's return counts, each plays the same seed with the same
partners, and what one has played already is not played again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparring.arena.tournament.entrants import Entrants
from sparring.core.seeding import derive
from sparring.games import Game
from sparring.games.base import name_of, players_of, scoring_of
from sparring.play.config import EpisodeSpec, repeat_for_seatings, seed_of_group
from sparring.policies.loading import NamedPolicy, load_npcs
from sparring.rate.readers.episodes import RIVALRIES
from sparring.tables import Results
from sparring.tables.table import Ints, first_rows


class Fixture(NamedTuple):
    """A match: an episode for each seat. `a` and `b` are the same entrant where there are no rivals."""

    a: int
    b: int
    specs: list[EpisodeSpec]


class Fixtures:
    """Books matches, and keeps count of them.

    Attributes:
        matches, episodes: How many so far. They number the next.
    """

    def __init__(
        self, games: Sequence[Game], entrants: Entrants, founders: int, seed: int, past: Results | None
    ) -> None:
        self._games, self._entrants, self._founders, self._seed = games, entrants, founders, seed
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

    def book(self, a: int, b: int, budget: int) -> list[Fixture]:
        """On the game in which they have met least. Empty if that would take the episodes beyond the budget."""
        a, b = sorted((a, b))
        meetings = self._meetings()[:, a, b]
        game = min(range(len(meetings)), key=lambda x: (meetings[x], (x - a - b) % len(meetings)))
        lap, booked = int(meetings[game]), []
        pairs = [(a, b)] if self._rivalry[game] else [(x, x) for x in (a, b) if self._booked[game, x, x] == lap]
        for own, other in pairs:
            if self.episodes + len(players_of(self._games[game])) <= budget:
                booked.append(Fixture(own, other, self._specs(game, own, other, lap)))
                self._booked[game, own, other] += 1
                self.matches, self.episodes = self.matches + 1, self.episodes + len(booked[-1].specs)
        self.met[:] = self._meetings().sum(0)
        return booked

    def _meetings(self) -> Ints:
        alone = self._booked.diagonal(axis1=1, axis2=2)
        both = np.minimum(alone[:, :, None], alone[:, None]) * (1 - np.eye(alone.shape[1], dtype=np.int64))
        return np.where(self._rivalry[:, None, None], self._booked + self._booked.transpose(0, 2, 1), both)

    def _specs(self, index: int, a: int, b: int, lap: int) -> list[EpisodeSpec]:
        game, names = self._games[index], self._entrants.names
        players = players_of(game)
        seed = derive(self._seed, "arena", name_of(game), *(sorted((names[a], names[b])) if a != b else ()))
        if a != b:
            roles = [self._policy(x, index) for x in self._participants(a, b, len(players), derive(seed, lap))]
        else:
            partners = [
                self._policy(self._partner(lap, derive(seed, lap // self._founders, seat)), index)
                for seat in range(1, len(players))
            ]
            roles = [self._policy(a, index), *((f"{name} as partner", policy) for name, policy in partners)]
        group_seed = seed_of_group(game, seed, lap, lap)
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

    def _partner(self, lap: int, seed: int) -> int:
        """The founders take turns. If one can no longer play, another stands in."""
        able = self._entrants.policies
        turn = sorted(range(self._founders), key=lambda x: derive(seed, x))[lap % self._founders]
        return turn if turn in able else min(able, key=lambda x: derive(seed, lap, x))

    def _policy(self, entrant: int, game: int) -> NamedPolicy:
        return self._entrants.names[entrant], self._entrants.policies[entrant][game]


def has_rivals(game: Game) -> bool:
    return len(players_of(game)) > 1 and scoring_of(game) in RIVALRIES


def games_played(results: Results | None) -> int:
    return int(results["episode"].max()) + 1 if results else 0
