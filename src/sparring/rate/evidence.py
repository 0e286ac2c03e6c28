"""What is known about some agents, offered in whichever shape a method asks for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sparring.errors import SparringError
from sparring.rate.matches import Matches, distinct, pairs_within
from sparring.tables.table import Floats, Ints

MAX_MATCHES = 30_000_000


@dataclass(frozen=True, eq=False)
class Scores:
    """One score for each agent and task that it has."""

    agent: Ints
    task: Ints
    score: Floats

    @classmethod
    def averaged(cls, agent: Ints, task: Ints, score: Floats, count: Any = 1.0) -> Self:
        width = int(agent.max(initial=0)) + 1
        keys, cell = distinct(task * width + agent)
        means = np.bincount(cell, score * count) / np.bincount(cell, np.broadcast_to(count, len(cell)))
        return cls(keys % width, keys // width, means)

    def take(self, rows: Any) -> Self:
        return type(self)(self.agent[rows], self.task[rows], self.score[rows])


@dataclass(frozen=True, eq=False, kw_only=True)
class Evidence:
    """At least one of `played`, `scored` and `payoff` is given. The other shapes are derived on first use.

    Attributes:
        tasks: The names of the clusters of `played` and the tasks of `scored`, which are numbered alike.
        games: Which game each task belongs to, where there are several. A table then has a column for each game.
        seated: Whether `a` had the first seat in the matches.
        payoff: [agents, agents], what the row gets against the column.
        figures: More to show for each agent, such as its `mean_return`.
        completed: Where results are missing, gives the evidence with these filled in. It takes a number for each
            agent: the higher wins a missing match, and a missing score is the best above 0 and else the worst.
    """

    kind: Literal["matches", "votes", "scores", "payoffs"]
    names: Sequence[str]
    tasks: Sequence[str] = ()
    games: Sequence[str] = ()
    played: Matches | None = None
    scored: Scores | None = None
    payoff: Floats | None = None
    seated: bool = False
    figures: dict[str, Floats] = field(default_factory=dict)
    completed: "Callable[[Floats], Evidence] | None" = None
    max_matches: int = MAX_MATCHES

    @property
    def pairable(self) -> bool:
        """Whether `matches` is within its limit."""
        if self.played or not self.scored:
            return True
        sizes = np.bincount(self.scored.task)
        return bool((sizes * (sizes - 1) // 2).sum() <= self.max_matches)

    @cached_property
    def matches(self) -> Matches:
        """On a task or in a vote, every two agents play one match, which the higher wins."""
        if self.played:
            return self.played
        if self.payoff is not None:
            a, b = np.triu_indices(len(self.names), 1)
            return Matches(len(self.names), a, b, (1 + np.sign(self.payoffs()[a, b])) / 2, np.ones(len(a)))
        if not self.pairable:
            raise SparringError(
                f"Setting every two agents against each other on every task gives over {self.max_matches:,} matches. "
                "Use --method mean, or raise --max-matches."
            )
        agent, task, score = vars(self.scores).values()
        i, j = pairs_within(task)
        return Matches(
            len(self.names), agent[i], agent[j], (1 + np.sign(score[i] - score[j])) / 2, np.ones(len(i)), task[i]
        )

    def sampled_matches(self) -> Matches:
        """For a method to which it matters how many matches there were."""
        if self.payoff is not None:
            raise SparringError(
                "A payoff table does not say how many games were played, which this method needs. "
                "Use nash-averaging, mean or a voting rule."
            )
        return self.matches

    def few_enough(self, matches: Matches) -> Matches:
        """For a method that takes a row with a count as that many matches, one at a time."""
        if (total := np.ceil(matches.count).sum()) > max(self.max_matches, len(matches.count)):
            raise SparringError(
                f"This method would take {total:,.0f} matches one by one, and the limit is {self.max_matches:,}. "
                "Use bradley-terry, or raise --max-matches."
            )
        return matches

    def preferences(self) -> Floats:
        """[agents, agents]: how often the row came above the column. A tie is half of that each way."""
        return self.matches.wins.toarray()

    def margins(self) -> Floats:
        preferences = self.preferences()
        return np.round(preferences - preferences.T, 9)  # shares of a win may not cancel exactly

    def votes(self) -> float:
        return float(self.played.count.sum() if self.played else len(np.unique(self.scores.task)))

    @cached_property
    def scores(self) -> Scores:
        """From matches: an agent's margin or share of the points on each task, or else in each match."""
        if self.scored:
            return self.scored
        if self.payoff is not None:
            agent, task = np.nonzero(~np.isnan(self.payoff))
            return Scores(agent, task, self.payoff[agent, task])
        played = self.matches
        if played.cluster is None:
            played = self.few_enough(played).take(
                np.repeat(np.arange(len(played.a)), np.ceil(played.count).astype(np.int64))
            )
        task = np.arange(len(played.a)) if played.cluster is None else played.cluster
        got = np.r_[played.score, 1 - played.score] if played.margin is None else np.r_[played.margin, -played.margin]
        return Scores.averaged(np.r_[played.a, played.b], np.tile(task, 2), got, np.tile(played.count, 2))

    def table(self) -> tuple[Floats, list[str]]:
        """[agents, tasks] without a gap, and the tasks' names."""
        if not self.tasks:
            raise SparringError(
                "This method needs a score for each agent and task. Name the tasks: --column task=NAME."
            )
        scores = self.scores
        tasks, column = np.unique(np.array(self.games or self.tasks)[scores.task], return_inverse=True)
        counts = np.bincount(scores.agent, minlength=len(self.names))
        cells = Scores.averaged(scores.agent, column, scores.score)
        if len(cells.score) < len(self.names) * len(tasks):
            gaps = (np.setdiff1d(np.arange(len(tasks)), cells.task[cells.agent == x]) for x in np.argsort(counts))
            agent, gap = next((x, gap) for x, gap in zip(np.argsort(counts), gaps, strict=True) if len(gap))
            raise SparringError(
                f"This method needs every agent's score on every task, and {self.names[agent]!r} has none on "
                f"{str(tasks[gap[0]])!r}. Leave one of them out, or use bradley-terry."
            )
        return cells.score.reshape(len(tasks), -1).T, tasks.tolist()

    def payoffs(self) -> Floats:
        """Antisymmetric [agents, agents]. From matches: the mean margin, or wins less losses for each game."""
        if self.payoff is not None:
            return np.nan_to_num(self.payoff - self.payoff.T) / 2
        wins = self.preferences()
        games = wins + wins.T + np.eye(len(wins))
        for a, b in np.argwhere(games == 0)[:1]:
            raise SparringError(
                f"This method needs a payoff for every two agents, and {self.names[a]!r} never met "
                f"{self.names[b]!r}. Play them, or use bradley-terry."
            )
        if (played := self.played) and played.margin is not None:
            wins = sparse.coo_array((played.margin * played.count, (played.a, played.b)), wins.shape).toarray()
        return (wins - wins.T) / games

    @cached_property
    def components(self) -> Ints:
        """Which agents can be compared at all. The largest group is 0."""
        if self.played or not self.scored:
            part = self.matches.components
        else:
            size, links = len(self.names) + len(self.tasks), (self.scored.agent, self.scored.task + len(self.names))
            graph = sparse.coo_array((np.ones(len(links[0])), links), (size, size))
            part = connected_components(graph, directed=False)[1][: len(self.names)]
        return np.argsort(np.argsort(-np.bincount(part), kind="stable"))[part]

    def on_tasks(self, kept: Any) -> Self:
        """Only the tasks for which `kept` is true."""
        played = self.played and self.played.take(kept[self.played.cluster])
        return replace(self, played=played, scored=self.scored and self.scored.take(kept[self.scored.task]))
