"""The data that ratings are fitted to: matches, scores on tasks or payoffs, each convertible to the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sparring.core.errors import SparringError
from sparring.tables.table import Floats, Ints, sum_by

MAX_MATCHES = 30_000_000
UNBOUNDED = "as each pair's share of all that was won between the two"  # how `unbounded` scales a margin


class Pairs(NamedTuple):
    """The totals of each ordered pair that met. `points` are a's."""

    a: Ints
    b: Ints
    games: Floats
    points: Floats
    draws: Floats


@dataclass(frozen=True, eq=False)
class Matches:
    """Pairwise matches. Agents are numbered from 0 to `agents` - 1, and each array has one value for each row.

    Attributes:
        score: What `a` got: 1 for a win, 0 for a loss, or in between.
        count: How many equal matches the row stands for.
        cluster: Equal for matches that share their randomness, as on one task. None: all are independent.
        margin: What `a` won, where the scores are on another scale for each pair.
        outcome: 1, 0.5 or 0 as `a` won, drew or lost, where `score` does not tell. NaN: the source does not either.
    """

    agents: int
    a: Ints
    b: Ints
    score: Floats
    count: Floats
    cluster: Ints | None = None
    margin: Floats | None = None
    outcome: Floats | None = None

    @classmethod
    def of_wins(cls, wins: Floats) -> Self:
        """From how often each agent beat each other."""
        a, b = np.nonzero(wins * ~np.eye(len(wins), dtype=bool))
        return cls(len(wins), a, b, np.ones(len(a)), wins[a, b])

    def take(self, rows: Any) -> Self:
        optional: list[Any] = [None if x is None else x[rows] for x in (self.cluster, self.margin, self.outcome)]
        return type(self)(self.agents, self.a[rows], self.b[rows], self.score[rows], self.count[rows], *optional)

    def games_by_seat(self) -> tuple[Floats, Floats]:
        """How many games each agent played as `a`, and how many as `b`."""
        pairs = self.pairs
        return sum_by(pairs.a, pairs.games, self.agents), sum_by(pairs.b, pairs.games, self.agents)

    @cached_property
    def pairs(self) -> Pairs:
        keys, pair = distinct(self.a * self.agents + self.b)
        totals = (sum_by(pair, self.count * x, len(keys)) for x in (1, self.score, self.score == 0.5))
        return Pairs(keys // self.agents, keys % self.agents, *totals)

    @cached_property
    def merged(self) -> Self:
        """The same, with equal independent matches in one row, which spares most of the work on a large log."""
        if self.cluster is not None:
            return self
        scores = np.unique(self.score)
        keys, row = distinct((self.a * self.agents + self.b) * len(scores) + np.searchsorted(scores, self.score))
        pair, score = np.divmod(keys, len(scores))
        return type(self)(self.agents, pair // self.agents, pair % self.agents, scores[score], sum_by(row, self.count))

    @cached_property
    def wins(self) -> Any:
        """Sparse [agents, agents]: the points of each against each other."""
        pairs = self.pairs
        points = np.r_[pairs.points, pairs.games - pairs.points]
        wins = sparse.csr_array((points, (np.r_[pairs.a, pairs.b], np.r_[pairs.b, pairs.a])), (self.agents,) * 2)
        wins.eliminate_zeros()
        return wins

    @cached_property
    def components(self) -> Ints:
        """Each agent's connected component: equal for those that are linked by any chain of matches."""
        return connected_components(self.wins, directed=False)[1]

    def dominant(self) -> list[Ints]:
        """Each set of agents that met outsiders and never dropped a point to them. Their lead has no finite size."""
        _, part = connected_components(self.wins, connection="strong")
        winner, loser = (part[side] for side in self.wins.nonzero())
        across = winner != loser
        return [np.flatnonzero(part == top) for top in np.setdiff1d(winner[across], loser[across])]


def distinct(keys: Ints) -> tuple[Ints, Ints]:
    """The distinct keys in order, and each row's place among them. Keys that lie close together need no sort."""
    if not len(keys) or keys.max() > 4 * len(keys):
        return np.unique(keys, return_inverse=True)
    seen = np.bincount(keys) > 0
    return np.flatnonzero(seen), (np.cumsum(seen) - 1)[keys]


def pairs_within(group: Ints) -> tuple[Ints, Ints]:
    """Every two rows of the same group, the earlier one first."""
    order = np.argsort(group, kind="stable")
    later = np.cumsum(np.bincount(group))[group[order]] - np.arange(len(group)) - 1  # rows behind each in its group
    first = np.repeat(np.arange(len(group)), later)
    return order[first], order[first + 1 + np.arange(len(first)) - np.repeat(np.cumsum(later) - later, later)]


def highest(ids: Ints, values: Floats) -> Floats:
    """For each row, the highest value among the rows with its id. NaN is ignored."""
    found = np.full(ids.max() + 1, np.nan)
    np.fmax.at(found, ids, values)
    return found[ids]


def by_sign(margins: Floats) -> Floats:
    """Margins as wins, draws and losses: 1, 0.5 or 0."""
    return (1 + np.sign(margins)) / 2


def within(margins: Floats, widest: Floats) -> Floats:
    """Margins as shares of a win, given the widest. That is linear, so many small pots do not outrank more chips."""
    return 0.5 + np.clip(margins / np.where(widest > 0, widest, np.nan), -1, 1) / 2


def unbounded(margins: Floats, a: Ints, b: Ints, game: Ints | int = 0, count: Floats | float = 1) -> Floats:
    """Margins as shares of a win in a game without bounds. A pair's scale is its mean absolute margin, and at least 1.

    A pair's scores then average to its share of all that was won between the two, which a heavier loss can only lower.
    Its widest margin would not do as the scale, as one heavy loss would shrink all other losses. A single score may
    lie outside [0, 1].
    """
    size = max(a.max(initial=0), b.max(initial=0)) + 1
    pair = distinct((game * size + np.minimum(a, b)) * size + np.maximum(a, b))[1]
    side, sizes = np.where(a < b, 1, -1), np.abs(margins)
    games, total, net = (np.bincount(pair, count * x)[pair] for x in (np.ones(len(pair)), sizes, side * margins))
    scale, lead = total / np.maximum(games, 1e-12), side * net / np.maximum(total, 1e-12)
    # The lead is a ratio of two sums. These values have it as their mean, and vary as it does (the delta method).
    linearised = lead + (margins - lead * sizes) / np.maximum(scale, 1)
    return 0.5 + np.where(scale > 1, linearised, margins) / 2


@dataclass(frozen=True, eq=False)
class TaskScores:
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
    """A rating method's input. Of `played`, `scored` and `payoff` at least one is given, and the rest are derived.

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
    scored: TaskScores | None = None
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
            return Matches(len(self.names), a, b, by_sign(self.payoffs()[a, b]), np.ones(len(a)))
        if not self.pairable:
            raise SparringError(
                f"Setting every two agents against each other on every task gives over {self.max_matches:,} matches. "
                "Use --method mean, or raise --max-matches."
            )
        agent, task, score = self.scores.agent, self.scores.task, self.scores.score
        i, j = pairs_within(task)
        return Matches(len(self.names), agent[i], agent[j], by_sign(score[i] - score[j]), np.ones(len(i)), task[i])

    def sampled_matches(self) -> Matches:
        """The matches, for a method to which their number matters."""
        if self.payoff is not None:
            raise SparringError(
                "A payoff table does not say how many games were played, which this method needs. "
                "Use nash-averaging, mean or a voting rule."
            )
        return self.matches

    def few_enough(self, matches: Matches) -> Matches:
        """The matches, unless they are too many for a method that takes them one at a time."""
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
    def scores(self) -> TaskScores:
        """From matches: an agent's margin or share of the points on each task, or else in each match."""
        if self.scored:
            return self.scored
        if self.payoff is not None:
            agent, task = np.nonzero(~np.isnan(self.payoff))
            return TaskScores(agent, task, self.payoff[agent, task])
        played = self.matches
        if played.cluster is None:
            repeats = np.ceil(self.few_enough(played).count).astype(np.int64)
            played = played.take(np.repeat(np.arange(len(repeats)), repeats))
        task = np.arange(len(played.a)) if played.cluster is None else played.cluster
        got = np.r_[played.score, 1 - played.score] if played.margin is None else np.r_[played.margin, -played.margin]
        return TaskScores.averaged(np.r_[played.a, played.b], np.tile(task, 2), got, np.tile(played.count, 2))

    def table(self) -> tuple[Floats, list[str]]:
        """[agents, tasks] without a gap, and the tasks' names."""
        if not self.tasks:
            raise SparringError(
                "This method needs a score for each agent and task. Name the tasks: --column task=NAME."
            )
        scores = self.scores
        tasks, column = np.unique(np.array(self.games or self.tasks)[scores.task], return_inverse=True)
        cells = TaskScores.averaged(scores.agent, column, scores.score)
        if len(cells.score) < len(self.names) * len(tasks):
            agent = int(np.bincount(cells.agent, minlength=len(self.names)).argmin())
            gap = np.setdiff1d(np.arange(len(tasks)), cells.task[cells.agent == agent])
            raise SparringError(
                f"This method needs every agent's score on every task, and {self.names[agent]!r} has none on "
                f"{str(tasks[gap[0]])!r}. Leave one of them out, or use bradley-terry."
            )
        return cells.score.reshape(len(tasks), -1).T, tasks.tolist()

    def payoffs(self) -> Floats:
        """Antisymmetric [agents, agents]. From matches: the mean margin, or wins minus losses for each game."""
        if self.payoff is not None:
            return np.nan_to_num(self.payoff - self.payoff.T) / 2
        wins = self.preferences()
        games = wins + wins.T + np.eye(len(wins))
        if not games.all():
            a, b = np.argwhere(games == 0)[0]
            raise SparringError(
                f"This method needs a payoff for every two agents, and {self.names[a]!r} never met "
                f"{self.names[b]!r}. Play them, or use bradley-terry."
            )
        played = self.played
        if played and played.margin is not None:
            wins = sparse.coo_array((played.margin * played.count, (played.a, played.b)), wins.shape).toarray()
        return (wins - wins.T) / games

    @cached_property
    def components(self) -> Ints:
        """Which agents can be compared at all. The largest group is 0."""
        if self.played or not self.scored:
            part = self.matches.components
        else:
            size, links = len(self.names) + len(self.tasks), (self.scored.agent, self.scored.task + len(self.names))
            graph = sparse.coo_array((np.ones(len(self.scored.agent)), links), (size, size))
            part = connected_components(graph, directed=False)[1][: len(self.names)]
        return np.argsort(np.argsort(-np.bincount(part), kind="stable"))[part]

    def on_tasks(self, kept: Any) -> Self:
        """Only the tasks for which `kept` is true."""
        played = self.played.take(kept[self.played.cluster]) if self.played else None
        scored = self.scored.take(kept[self.scored.task]) if self.scored else None
        return replace(self, played=played, scored=scored)
