"""A recipe's data set of demonstrations or logs, and the source for offline learners."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparring.core.errors import SparringError, listed
from sparring.core.seeding import derive
from sparring.distributed.ranks import on_first_rank
from sparring.games import Game
from sparring.games.base import GameInfo, name_of, players_of
from sparring.games.holdout import held_out_keys, task_key
from sparring.learn.config import Config, DataSettings
from sparring.learn.sources.base import Source
from sparring.play.runner import run
from sparring.play.tabulation import NO_STEPS
from sparring.policies.loading import label, load_policy_mapping
from sparring.tables import Steps, cells, io
from sparring.tables.importers import read_log, recognise
from sparring.tables.importers.base import decoded, field, replaced, warn_of_lookalikes
from sparring.tables.importers.chat import text_of
from sparring.tables.schema import ROW_NUMBER
from sparring.tables.steps import row_error

_NAMING_A_TASK = ("episode", "game", "task", "split", "observation", "messages")  # columns
_LISTS = ("features", "next_features", "global_features", "next_global_features", "legal", "next_legal")


class Offline(Source):
    """The source for learners that need no rollouts, so no update has new steps.

    Such a learner gets the whole data set before training, as its replay buffer, and draws its own minibatches. That
    way a bad row is refused before the run starts.
    """

    def next(self, update: int) -> Steps:
        return Steps(NO_STEPS)


class Data:
    """A data set: the rows of episodes that did not fail, each with its `row_number` in the file.

    Attributes:
        rewarded: False if it came without rewards. They then read as 0.
    """

    def __init__(self, config: Config, games: Sequence[Game], copy: Path | None = None) -> None:
        """A resumed run reads its own `copy`, so the original may have changed or gone."""
        self._settings = settings = config.data or DataSettings()
        if not copy and settings.path is None and settings.policy is None:
            raise SparringError("[data] needs the `path` of a table, or a `policy` whose play makes one.")
        given = copy or (_played(config, settings, games) if settings.path is None else settings.path)
        table = read_log(given, {} if copy else settings.columns, _LISTS)
        with io.naming(given):
            steps, self.rewarded = _recognised(table if copy else _numbered(table))
            self.steps = _weighted(_unpadded(steps.take(~steps.in_failed_episode())))
            if not len(self.steps):
                raise SparringError("There is no episode to learn from.")
            if not copy:
                warn_of_lookalikes(self.steps.arrow)
                self.steps = without_held_out(self.steps, games, config.evaluate.hold_out)
        self._held_out = self._draw_held_out(derive(config.seed, "held out"))

    def split(self, games: Sequence[Game], agents: Sequence[str]) -> tuple[Steps, Steps | None]:
        """The training and the held-out rows of these agents, all of whom must have some."""
        own = self._rows_of(games, agents)
        training, held_out = self.steps.take(own & ~self._held_out), self.steps.take(own & self._held_out)
        if not len(training) or (self.holds_out and not len(held_out)):
            raise SparringError(f"There are too few episodes with {listed(agents)} to hold some out.")
        return training, held_out if self.holds_out else None

    @property
    def training(self) -> Steps:
        return self.steps.take(~self._held_out)

    @property
    def holds_out(self) -> bool:
        return bool(self._held_out.any())

    def resolved(self) -> dict[str, Any]:
        """The `[data]` table of a run's configuration. A frame or a policy object cannot be written there."""
        settings, table = self._settings, self._settings.model_dump(exclude={"path", "policy"})
        if isinstance(settings.path, str | Path):
            return table | {"path": str(Path(settings.path).expanduser().resolve())}
        files = io.files_of(settings.path) if isinstance(settings.path, list | tuple) else []
        if files:
            return table | {"path": [str(file.resolve()) for file in files]}
        named = [label(x) if not isinstance(x, Mapping) else x for x in _listed(settings.policy)]
        return table | ({"policy": named} if settings.path is None else {})

    def write(self, path: Path) -> None:
        (self.steps if self.rewarded else self.steps.without("reward")).write(path, force=True)

    def _rows_of(self, games: Sequence[Game], agents: Sequence[str]) -> NDArray[np.bool_]:
        known = [agent for game in games for agent in game.agents]
        if "agent" not in self.steps:
            if len({agent for game in games for agent in players_of(game)}) > 1:
                raise SparringError(
                    f"The data has no column 'agent', and the game has {listed(known)}. Add --column agent=NAME."
                )
            return np.ones(len(self.steps), bool)
        names = pc.utf8_trim_whitespace(self.steps.arrow["agent"].cast(pa.string())).fill_null("").to_numpy()
        strangers = np.flatnonzero(~np.isin(names, known))
        if len(strangers):
            row = strangers[0]
            raise row_error(self.steps, row, f"has the agent {names[row]!r}. The game has {listed(known)}.")
        absent = [agent for agent in agents if agent not in names]
        if absent:
            raise SparringError(
                f"No row of the data has the agent {absent[0]}. Add its rows, or give it a frozen role."
            )
        return np.isin(names, agents)

    def _draw_held_out(self, seed: int) -> NDArray[np.bool_]:
        """Which rows are held out: whole episodes, as their rows are far from independent, or a prompt's pairs."""
        steps, share = self.steps, self._settings.held_out
        if has_pairs(steps):
            noun, unit = ("prompt", steps.ids("group")) if "group" in steps else ("pair", steps.ids("pair"))
        else:
            noun, unit = "episode", steps.ids("group", "episode")
        count = int(unit.max()) + 1
        if share and count < 2:
            raise SparringError(f"The data has one {noun}, so none can be held out. Set data.held_out=0.")
        held = min(max(round(share * count), 1), count - 1) if share else 0
        return np.random.default_rng(seed).permutation(count)[unit] < held


def has_pairs(steps: Steps) -> bool:
    return "pair" in steps and "preferred" in steps


def without_held_out(steps: Steps, games: Sequence[Game], share: float) -> Steps:
    """Without the episodes that pose a test or validation prompt. The user is told how many those are."""
    keys = {key for game in games for key in held_out_keys(game, share)}
    tested = {name_of(game) for game in games if "test" in GameInfo(game).splits} if share else set()
    if not keys and not tested:
        return steps
    rows = steps.arrow.select([name for name in _NAMING_A_TASK if name in steps]).to_pylist()
    episode = steps.ids("group", "episode")
    leaking = np.bincount(episode, [_poses(row, keys) or _is_test(row, tested) for row in rows]) > 0
    if leaking.all():
        raise SparringError(
            "Every episode of the data poses a test or validation task. Give transcripts of other tasks, or set "
            "evaluate.hold_out=0 to learn from these all the same."
        )
    if leaking.any():
        logging.getLogger("sparring").warning(
            "%d of the data's %d episodes pose a test or validation task, and are left out.",
            leaking.sum(),
            len(leaking),
        )
    return steps.take(~leaking[episode])


def _poses(row: Mapping[str, Any], keys: Collection[str]) -> bool:
    return any(task_key(text) in keys for text in _prompts(row))


def _is_test(row: Mapping[str, Any], games: Collection[str]) -> bool:
    """Whether `eval` wrote this row on a test task. That shows for generated tasks too, which are in no list."""
    split = row.get("split") or str(row.get("task")).partition("-")[0]  # without the column, the id is `test-3`
    return row.get("game") in games and split == "test"


def _prompts(row: Mapping[str, Any]) -> Iterator[str]:
    yield str(row.get("observation") or "")
    messages = decoded(row.get("messages"))
    for message in messages if isinstance(messages, list) else ():
        if field(message, "role") == "user":
            yield text_of(decoded(message))


@on_first_rank
def _played(config: Config, settings: DataSettings, games: Sequence[Game]) -> Steps:
    """The rollouts of `data.policy`. Those of a list take turns episode by episode, each playing all agents."""
    games_and_policies = [
        (game, load_policy_mapping([spec], game)) for spec in _listed(settings.policy) for game in games
    ]
    specs = config.training_specs(games_and_policies, settings.episodes, group_size=1, first=0, path="data")
    return run([spec._replace(features=True) for spec in specs], config).steps


def _listed(policy: Any) -> Sequence[Any]:
    return policy if isinstance(policy, list | tuple) else [policy]


def _numbered(table: pa.Table) -> pa.Table:
    """Number the records, before one becomes several rows. As text, since numbers may be taken for a reward."""
    numbers, names = pa.array(np.arange(1, len(table) + 1)).cast(pa.string()), set(table.column_names)
    alone = {"messages", "response"} <= names and names.isdisjoint({"episode", "turn"})  # each reply stands alone
    return replaced(table, {ROW_NUMBER: numbers, "episode": numbers} if alone else {ROW_NUMBER: numbers})


def _unpadded(steps: Steps) -> Steps:
    """Without the null keys that Parquet and frames add, to give each message and tool the keys of all others."""
    padded = [name for name in ("messages", "tools") if name in steps and "struct<" in str(steps.arrow[name].type)]
    return steps.with_columns({name: cells.array(cells.unpadded(steps.arrow[name])) for name in padded})


def _weighted(steps: Steps) -> Steps:
    """Without the episodes that the data marks as not to be learnt. No learner weighs one action above another."""
    if "loss_weight" not in steps:
        return steps
    weights = cells.numbers("loss_weight", steps.arrow["loss_weight"]).cast(pa.float64()).fill_null(1.0).to_numpy()
    episode = steps.ids("group", "episode")
    counts = np.bincount(episode, weights != 0)[episode] > 0
    weighted = np.flatnonzero(counts & (weights != 1))
    if len(weighted):
        row = weighted[0]
        raise row_error(
            steps,
            row,
            f"has an action with the weight {weights[row]:g}. Give it 1. The only other weight is 0, which leaves out "
            "a reply of a conversation, or all the rows of an episode.",
        )
    return steps.take(counts)


def _recognised(table: pa.Table) -> tuple[Steps, bool]:
    """The steps, and whether they came with rewards, which a log may keep under another name."""
    named = "reward" in table.column_names and table["reward"].null_count < len(table)
    try:
        found, rewarded = recognise(table if named else replaced(table, {}, ["reward"])), True
    except SparringError:
        if named:
            raise
        found, rewarded = recognise(replaced(table, {"reward": np.zeros(len(table))})), False
    return Steps(replaced(found.steps, {ROW_NUMBER: found.steps[ROW_NUMBER].cast(pa.int64())})), rewarded
