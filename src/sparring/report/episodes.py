"""A step table grouped into episodes: statistics over all of them, and the turns of a sample."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from hashlib import sha256
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.credit.estimator import pools
from sparring.report.text import number, shortened
from sparring.tables import Floats, Ints, Results, Steps, first_rows, sum_by
from sparring.tables.cells import is_text, unpadded
from sparring.tables.messages import text_of
from sparring.tables.schema import OF_A_TASK

MOST_TURNS, MOST_CHARACTERS = 200, 4000  # of one episode, and of one text that triage reads
TEXTS = ("observation", "reasoning", "response", "action", "error")
LABELS = ("episode", "group", "agent", "policy", *OF_A_TASK, "update")
_SUPPORTING = ("user", "judge")  # agents that are part of a task
_FROM_ONE_GROUP = 16  # episodes, before the next group has its turn
_CHARACTERS_PER_TURN = 100  # which take as long to read as a turn without any


class Episodes:
    """Episodes are numbered by first appearance, and so are trajectories: one agent's rows in one episode."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.of_row, self.trajectory = steps, steps.ids("group", "episode"), steps.trajectories()
        self.lengths = np.bincount(self.of_row)
        self.sound = ~steps.in_failed_episode()
        self.failed = self.where(~self.sound)
        self.starts = first_rows(self.trajectory)
        self.rewards = steps["reward"].astype(float)
        self.returns = sum_by(self.trajectory, np.where(self.sound, self.rewards, np.nan))
        self.truncated = self.where(steps.cut_off())

    def __len__(self) -> int:
        return len(self.lengths)

    def where(self, rows: Any) -> Any:
        """For each episode, whether it has such a row."""
        return np.bincount(self.of_row, rows) > 0

    @cached_property
    def peers(self) -> tuple[Floats, Floats]:
        """For each trajectory, the mean return and the number of its group's rollouts that did not fail."""
        pool = pools(self.steps)[self.starts]
        return known_means(pool, self.returns)[pool], sum_by(pool, self.sound[self.starts])[pool]

    @cached_property
    def scoring(self) -> str | None:
        """A step table does not name its game's scoring, so the returns must tell. None is pass or fail."""
        returns = set(np.unique(self.returns[self.sound[self.starts]]).tolist())
        if returns <= {0, 1}:
            return None
        return "win-loss" if returns <= {-1, 0, 1} else "margin"

    @cached_property
    def results(self) -> Results:
        """A row for each trajectory."""
        group = self.steps.ids("group")
        columns = {"episode": self.of_row, "agent": self.steps.ids("agent").astype(str)}
        columns |= {"outcome": np.where(self.sound, "finished", "failed")} | ({"group": group} if group.any() else {})
        results = {name: column[self.starts] for name, column in columns.items()}
        results["return"] = pa.array(self.returns, from_pandas=True)
        return Results(
            pa.table(results | {"scoring": pa.repeat(pa.scalar(self.scoring, pa.string()), len(self.starts))})
        )

    @property
    def alone(self) -> bool:
        """Whether no episode has another to be compared with."""
        return bool(self.peers[1].max() <= 1)

    @cached_property
    def leads(self) -> Ints:
        """The trajectory that each episode is about: of the policy under test or in training, or else the first."""
        starts, episode = self.starts, self.of_row[self.starts]
        tested = self._labels("policy", starts) == self._labels("evaluated", starts)
        supporting = np.isin(self._labels("agent", starts), _SUPPORTING)
        order = np.lexsort((self.steps.turns()[starts], supporting, self._labels("trained", starts) != "True", ~tested))
        return order[np.unique(episode[order], return_index=True)[1]]

    @cached_property
    def scores(self) -> Floats:
        """The return of each episode's lead."""
        return self.returns[self.leads]

    @cached_property
    def shortfalls(self) -> Floats:
        """Each score minus the best. It is 0 for missing data."""
        return np.nan_to_num(self.scores - np.nanmax(self.scores, initial=-np.inf))

    @cached_property
    def checkpoints(self) -> Any:
        """The policy of each episode's lead, with its update."""
        rows = self.starts[self.leads]
        return self._labels("policy", rows) + "@" + self._labels("update", rows)

    def outcome(self, trajectory: int) -> str:
        """In a word. Where returns are neither marks nor wins, by the mean of all that its agent got."""
        own, mean = self.returns[trajectory], self._agent_means[trajectory]
        if not self.sound[self.starts[trajectory]]:
            return "missing data"
        if self.scoring == "margin":
            return "average" if np.isclose(own, mean) else "above average" if own > mean else "below average"
        return ("lost", "drawn", "won")[int(own) + 1] if self.scoring else ("not passed", "passed")[int(own)]

    def task(self, episode: int) -> tuple[str, ...]:
        """Its game, split and task, each of which may be empty."""
        return self._tasks[episode]

    def tries_of(self, task: tuple[str, ...]) -> Ints:
        return np.array(self._tries.get(task, []), np.int64)

    def tries(self, episode: int) -> Ints:
        """The other episodes of its task, or else of its group."""
        tries = self.tries_of(self.task(episode))
        tries = tries if len(tries) else np.flatnonzero(self._groups == self._groups[episode])
        return tries[tries != episode]

    def commonest_error(self) -> str | None:
        failing = self.steps.flag("failed")
        errors = self.steps.arrow["error"].filter(failing).to_pylist() if "error" in self.steps else []
        return next((error for error, _ in Counter(map(str, filter(None, errors))).most_common(1)), None)

    def sample(self, seed: int, most: int, work: int, *, lowest: bool = False) -> Ints:
        """Groups in random order, up to about `most` episodes and `work` turns.

        If some must be left out, the last places go to the problems that the columns show, which may be rare.
        With `lowest`, a return below the best is one.
        """
        random, group = np.random.default_rng(seed % 2**64), self._groups
        order = np.lexsort((random.random(len(self)), random.permutation(group.max() + 1)[group]))
        starts = np.flatnonzero(np.diff(group[order], prepend=-1))
        place_in_group = np.arange(len(self)) - np.repeat(starts, np.diff(starts, append=len(self)))
        order = order[np.argsort(place_in_group // _FROM_ONE_GROUP, kind="stable")]
        if len(self) <= most and self._work.sum() <= work:
            return order
        marks = (self.failed, self.where(self.steps.flag("invalid")), self.truncated)
        problems = [order[mark[order]] for mark in marks]
        if lowest:
            problems.append(order[np.argsort(self.shortfalls[order], kind="stable")])
        marked = np.concatenate([self._within(own, most // 10, work // 10) for own in problems])
        drawn = self._within(order, most - len(marked), work - self._work[marked].sum())
        return np.r_[drawn, np.setdiff1d(marked, drawn)]

    def key(self, episode: int) -> str:
        """Its name in a page's address: its update, group and id, which no later row or other batch changes."""
        row = self.rows(episode)[0]
        parts = [self.steps.arrow[name][row].as_py() for name in ("update", "group", "episode") if name in self.steps]
        return ".".join(map(_key_part, parts))

    def rows(self, episode: int) -> Ints:
        """In order of play. Of a long episode, the first and the last."""
        rows = self._all_rows(episode)
        return rows if len(rows) <= MOST_TURNS else np.r_[rows[: MOST_TURNS // 2], rows[-MOST_TURNS // 2 :]]

    def turns(self, episodes: Ints, most: int | None = MOST_CHARACTERS) -> Iterator[list[dict[str, Any]]]:
        """Of each episode, with the `row` that they come from, and without what is empty or false."""
        parts = [self.rows(episode) for episode in episodes]
        rows = np.concatenate(parts)
        flags = {name: self.steps.flag(name) for name in ("invalid", "failed")} | {"truncated": self.steps.cut_off()}
        columns = {name: flag[rows].tolist() for name, flag in flags.items()}
        for name in (*TEXTS, *LABELS):
            columns[name] = self._texts(name, rows, most if name in TEXTS else 80)
        turns = (
            {"row": row} | {name: cell for name, cell in zip(columns, cells, strict=True) if cell}
            for row, *cells in zip(rows.tolist(), *columns.values(), strict=True)
        )
        return (list(islice(turns, len(part))) for part in parts)

    def cells(self, columns: Sequence[str], rows: Ints) -> list[dict[str, Any]]:
        """Of each row, those of these columns that the table has."""
        found = {name: unpadded(self.steps.arrow[name].take(rows)) for name in columns if name in self.steps}
        return [{name: cells[place] for name, cells in found.items()} for place in range(len(rows))]

    def first(self, column: str, episode: int) -> Any:
        """An episode's first cell that is not null."""
        if column not in self.steps:
            return None
        cells = self.steps.arrow[column].take(self._all_rows(episode)).drop_null()
        return cells[0].as_py() if len(cells) else None

    def _all_rows(self, episode: int) -> Ints:
        end = self._ends[episode]
        return self._in_order[end - self.lengths[episode] : end]

    def _labels(self, column: str, rows: Ints) -> Any:
        cells = self.steps.arrow[column].take(rows).to_pylist() if column in self.steps else [None] * len(rows)
        return np.array(["" if cell is None else str(cell) for cell in cells], object)

    @cached_property
    def _groups(self) -> Ints:
        return self.steps.ids("group")[first_rows(self.of_row)]

    @cached_property
    def _tasks(self) -> list[tuple[str, ...]]:
        rows = self.starts[self.leads]
        return [*zip(*(self._labels(name, rows) for name in OF_A_TASK), strict=True)]

    @cached_property
    def _tries(self) -> dict[tuple[str, ...], list[int]]:
        tries: dict[tuple[str, ...], list[int]] = {}
        for episode, task in enumerate(self._tasks):
            if task[-1]:
                tries.setdefault(task, []).append(episode)
        return tries

    @cached_property
    def _agent_means(self) -> Floats:
        agent = self.steps.ids("game", "agent")[self.starts]
        return known_means(agent, self.returns)[agent]

    def _texts(self, name: str, rows: Ints, most: int | None) -> list[str]:
        sources = (name, "messages", "features") if name == "observation" else (name,)
        found = next((source for source in sources if source in self.steps), None)
        if not found:
            return [""] * len(rows)
        texts = map(_text, self.steps.arrow[found].take(rows).to_pylist())
        return [shortened(text, most) if most else text for text in texts]

    def _within(self, episodes: Ints, most: int, work: float) -> Ints:
        """The first of them, and at least one."""
        return episodes[: np.searchsorted(np.cumsum(self._work[episodes[:most]]), work) + 1][:most]

    @cached_property
    def _work(self) -> Floats:
        """About how many short turns each episode is worth to whoever reads it."""
        columns = [self.steps.arrow[name] for name in TEXTS if name in self.steps]
        sizes = [pc.binary_length(column).fill_null(0).to_numpy() for column in columns if is_text(column)]
        each = sum(
            (np.minimum(size, MOST_CHARACTERS) / _CHARACTERS_PER_TURN for size in sizes), np.ones(len(self.steps))
        )
        return sum_by(self.of_row, each) * np.minimum(MOST_TURNS / self.lengths, 1)

    @cached_property
    def _in_order(self) -> Ints:
        return np.lexsort((self.steps.turns(), self.of_row))

    @cached_property
    def _ends(self) -> Ints:
        return np.cumsum(self.lengths)


def known_means(ids: Ints, values: Floats) -> Floats:
    """Each id's mean over the values that are known. NaN for an id without any."""
    known = np.isfinite(values)
    count = np.bincount(ids, known)
    return np.bincount(ids, np.where(known, values, 0)) / np.where(count, count, np.nan)


def _key_part(cell: Any) -> str:
    """Text that could be mistaken or mangled in an address stands as its hash."""
    text = str(cell)
    return text if re.fullmatch(r"[\w-]{1,40}", text, re.ASCII) else "*" + sha256(ascii(cell).encode()).hexdigest()[:12]


def _text(cell: Any) -> str:
    """Of a conversation, the last message."""
    if isinstance(cell, list) and cell and isinstance(cell[-1], dict):
        return text_of(cell[-1])
    if isinstance(cell, list) and all(isinstance(item, int | float) for item in cell):
        return f"[{', '.join(map(number, cell))}]"
    return "" if cell is None else str(cell)
