"""A pool of opponents: past checkpoints and fixed players, with their ratings."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, model_validator

from sparring.core.registry import STRICT
from sparring.core.seeding import pick, uniform
from sparring.rate.methods.base import ELO
from sparring.rate.methods.bradley_terry import strengths
from sparring.runs.thinning import thinned

CURRENT = "current"


class PoolSettings(BaseModel):
    """The `[pool]` table of a recipe. The modes follow UnstableBaselines' code, with Bradley-Terry for TrueSkill.

    Attributes:
        mode: Who is drawn. `mirror`: the current policy. `fixed`: a fixed player. `lagged`: an active checkpoint.
            `random`: either. `match-quality`: another active member, in proportion to 4p(1 - p), where p is the
            chance of beating it. `ts-dist`: the same with weight 1 - its gap in rating / the sum of all gaps.
        fixed: Policies that never change. They are always active.
        every: A checkpoint joins after this many updates.
        active: How many checkpoints can be drawn, the current policy among them: the newest, or in the last two
            modes the closest in rating.
        size: In the last two modes, the closest are sought among the newest and so many more, spread over the run.
        share: Of the groups, that draw an opponent at all. The others are self-play.
    """

    model_config = STRICT
    mode: Literal["mirror", "fixed", "lagged", "random", "match-quality", "ts-dist"] = "random"
    fixed: list[Any] = []
    every: PositiveInt = 10
    active: PositiveInt = 5
    size: PositiveInt = 50
    share: Annotated[float, Field(ge=0, le=1)] = 1.0

    @model_validator(mode="after")
    def _fixed_players_suit_the_mode(self) -> Self:
        if self.mode == "fixed" and not self.fixed:
            raise ValueError("the mode fixed needs players in pool.fixed")
        if self.mode in ("mirror", "lagged") and self.fixed:
            raise ValueError(f"the mode {self.mode} never draws the players in pool.fixed; the mode random does")
        return self


class Pool:
    """A member is a fixed player's name, or a checkpoint's update. It only keeps the books, and loads nothing.

    The current policy's games are credited to the checkpoint that it becomes next. The prior is one virtual draw
    between each checkpoint and the next, and between the first and each fixed player.
    """

    def __init__(self, settings: PoolSettings, fixed: Sequence[str]) -> None:
        self._settings, self._fixed = settings, list(fixed)
        self._checkpoints: list[int] = []
        self._games: dict[tuple[int | str, int | str], list[float]] = {}  # the first one's points, and the games

    def admits(self, update: int) -> bool:
        return self._settings.mode not in ("mirror", "fixed") and update % self._settings.every == 0

    def admit(self, update: int) -> None:
        self._checkpoints.append(update)
        self._games = {(update if own == CURRENT else own, other): x for (own, other), x in self._games.items()}

    def record(self, opponent: int | str, points: float) -> None:
        """One game of the current policy: 1 for a win, 0 for a loss, or in between."""
        tally = self._games.setdefault((CURRENT, opponent), [0.0, 0])
        tally[:] = tally[0] + points, tally[1] + 1

    def ratings(self) -> dict[int | str, float]:
        """On the Elo scale, with the first checkpoint at 0, or the first fixed player if none ever joins."""
        line: list[int | str] = [*self._checkpoints, CURRENT]
        place = {member: index for index, member in enumerate([*line, *self._fixed])}
        wins = np.zeros((len(place), len(place)))
        prior = [*pairwise(line), *((line[0], name) for name in self._fixed)]
        for (own, other), (points, games) in [*((pair, (0.5, 1)) for pair in prior), *self._games.items()]:
            wins[place[own], place[other]] += points
            wins[place[other], place[own]] += games - points
        found = strengths(wins)
        origin = found[1 if self._fixed and not self._checkpoints else 0]
        return dict(zip(place, (ELO * (found - origin)).tolist(), strict=True))

    def candidates(self) -> list[int]:
        """The checkpoints that may yet be drawn, newest first. The run keeps these. None ever comes back."""
        newest = self._checkpoints[::-1]
        recent = newest[: self._settings.active - 1]
        if self._settings.mode in ("lagged", "random"):
            return recent
        return sorted({*recent, *thinned(newest, self._settings.size)}, reverse=True)

    def odds(self) -> dict[int | str, float]:
        """The weight with which each member is drawn."""
        mode, others = self._settings.mode, self._settings.active - 1
        if mode in ("mirror", "fixed"):
            return dict.fromkeys(self._fixed or [CURRENT], 1.0)
        if mode in ("lagged", "random"):
            return dict.fromkeys([CURRENT, *self.candidates(), *self._fixed], 1.0)
        ratings = self.ratings()
        gap = {member: abs(rating - ratings[CURRENT]) for member, rating in ratings.items()}
        members: list[int | str] = [*sorted(self.candidates(), key=gap.__getitem__)[:others], *self._fixed]
        gaps = np.array([gap[member] for member in members])
        weights = np.cosh(gaps / ELO / 2) ** -2 if mode == "match-quality" else 1 - gaps / (gaps.sum() or 1)
        return dict(zip(members, (weights if weights.any() else weights + 1).tolist(), strict=True)) or {CURRENT: 1.0}

    def draw(self, seeds: Sequence[int]) -> list[int | str]:
        odds, share = self.odds(), self._settings.share
        return [[*odds][pick(odds.values(), s, "pool")] if uniform(s, "share") < share else CURRENT for s in seeds]

    def state_dict(self) -> dict[str, Any]:
        games = [{"of": own, "against": other, "points": p, "games": n} for (own, other), (p, n) in self._games.items()]
        members = {"checkpoints": self._checkpoints, "candidates": self.candidates()}
        return members | {"games": games, "ratings": self.ratings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._checkpoints = list(state["checkpoints"])
        self._games = {(row["of"], row["against"]): [row["points"], row["games"]] for row in state["games"]}
