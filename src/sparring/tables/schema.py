"""The schema of the step table: each column's name, type, meaning and provider, and how a file is fitted to it."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError, unknown
from sparring.core.limits import OverLimit
from sparring.tables import cells
from sparring.tables.cells import Array

ROW_NUMBER = "row_number"  # a source for `--column` that every table has

# Any other column that does not fit its type may be the file's own, under a name that we happen to use.
_STRICT = ("reward", "return", "turn", "terminated", "truncated", "failed")
_FLOATS = r"^\[[-+\d, ]*[.e][-+\d.e, ]*\]$"
_TERM = re.compile(r"\s*(?:(-?\d*\.?\d+)\s*\*)?\s*(.*?)\s*", re.DOTALL)


class Provider(Enum):
    """What fills a column, in the words of the manual and of error messages."""

    RUNNER = "`play` and `train`"
    LANGUAGE_MODEL = "`play` and `train`, for a language model"
    API = "`play` and `train`, for an API model"
    STEERING = "a steered policy"
    EVALUATION = "`eval` and `arena`"
    IMPORTER = "an imported log"
    TRAINING = "`train`"
    CRITIC = "`train`, from the critic"
    HIDDEN_STATES = "`train`, from a language model's hidden states"
    REFERENCE = "`train`, from the reference policy"
    TEACHER = "`train`, from the recipe's `[teacher]`"
    HINTS = "`train`, from the recipe's `[hints]`"
    PROBE = "`train`, by asking a language model for its answer after each turn"
    GREEDY_ROLLOUTS = "`train`, from one greedy rollout for each group"
    REFERENCE_ROLLOUTS = "`train`, from one rollout of the reference policy for each episode"
    BRANCH_ROLLOUTS = "`train`, from rollouts that branch off at chosen tokens"
    TREE_ROLLOUTS = "`train`, from a tree of rollouts"
    GAME = "`train`, from the game or from `learner.markers`"
    MARKERS = "`train`, from `learner.markers`"
    ESTIMATOR = "an estimator"
    USER = "you"


@dataclass(frozen=True)
class Column:
    """One column of the step table.

    Attributes:
        type: An `id` is text or a whole number, and `numbers` is a list of them.
        dense: An estimator that asks for it needs a value in every row.
        coerced: A reader finds it in any letter case, and converts its cells to the type. If not, it is read as an
            unknown column is, since people's own files often use the name for something else.
    """

    name: str
    type: Literal["id", "text", "number", "flag", "list", "numbers"]
    meaning: str
    provider: Provider = Provider.USER
    dense: bool = False
    coerced: bool = True


_COLUMNS = {
    Provider.RUNNER: [
        Column("episode", "id", "the episode"),
        Column("reward", "number", "what the agent got from here to its next decision, and before its first"),
        Column("group", "id", "the episodes that share a seed or task"),
        Column("agent", "id", "who decided"),
        Column("game", "id", "the game's name"),
        Column("task", "id", "the task's id, in a game that has tasks: the row's own, if it has one"),
        Column("split", "id", "the set of tasks that it is from, such as `test`", coerced=False),
        Column("task_fields", "text", "on one row of an episode, JSON of its task's fields, the answer among them"),
        Column("episode_metrics", "text", "on one row of an episode, JSON of its reward's parts and its metrics"),
        Column("policy", "id", "the policy that played the agent"),
        Column("turn", "number", "the decision's position in its episode"),
        Column("tick", "number", "the game's step; simultaneous actions and retries share one"),
        Column("round", "number", "the round of a repeated game, which may take several steps"),
        Column("observation", "text", "the bare state that the agent saw", dense=True),
        Column("legal", "list", "the legal actions"),
        Column("action", "text", "the action; a continuous one is a list of floats"),
        Column("invalid", "flag", "the action was not legal"),
        Column("features", "numbers", "the observation as numbers, where the game has them"),
        Column("global_features", "numbers", "the state as numbers, for a critic"),
        Column("action_features", "numbers", "the features by which `linucb` judged its action", coerced=False),
        Column("view", "text", "JSON of the rules, tools and messages new since the agent's last row", coerced=False),
        Column("terminated", "flag", "on an agent's last row: the episode ended"),
        Column("truncated", "flag", "on an agent's last row: a limit cut the episode off"),
        Column("failed", "flag", "missing data: the episode gets advantage 0, and joins no baseline"),
        Column("error", "text", "why the episode failed"),
        Column("next_observation", "text", "on a truncated row or a segment's last, what the agent would see next"),
        Column("next_legal", "list", "likewise for `legal`"),
        Column("next_features", "numbers", "likewise for `features`"),
        Column("next_global_features", "numbers", "likewise for `global_features`"),
        Column("next_view", "text", "likewise for `view`", coerced=False),
        Column("final_messages", "list", "on an agent's last row, the messages that came after its reply"),
        Column("call_ids", "list", "on that row of an imported chat, the ids of the reply's calls if it has several"),
        Column("logprob", "number", "the action's log-probability; a network's is at temperature 1", dense=True),
        Column("entropy", "number", "the entropy of the decision, likewise", dense=True),
    ],
    Provider.LANGUAGE_MODEL: [
        Column("messages", "list", "the conversation that the model was shown"),
        Column("response", "text", "the model's reply"),
        Column("reasoning", "text", "the model's reasoning before its reply"),
        Column("finish_reason", "text", "why the reply ended"),
        Column("prompt_tokens", "numbers", "the token ids of the prompt"),
        Column("next_prompt_tokens", "numbers", "on a truncated row, those of the prompt that would have come next"),
        Column("tokens", "numbers", "the token ids that were sampled", dense=True),
        Column("token_texts", "list", "the text of each token; a character in parts is its last one's", coerced=False),
        Column("token_logprobs", "numbers", "the log-probability of each token", dense=True),
        Column("token_entropies", "numbers", "the entropy at each token", dense=True),
        Column("forced_tokens", "numbers", "the positions in `tokens` that a thinking budget put in"),
    ],
    Provider.API: [
        Column("input_tokens", "number", "the request's prompt tokens", coerced=False),
        Column("output_tokens", "number", "the request's completion tokens", coerced=False),
        Column("cached_tokens", "number", "the prompt tokens that the server had cached", coerced=False),
        Column("reasoning_tokens", "number", "the completion tokens that were reasoning", coerced=False),
        Column("cost", "number", "what the request cost", coerced=False),
        Column("seconds", "number", "how long the request took", coerced=False),
        Column("cached", "flag", "the reply was reused, and cost 0"),
    ],
    Provider.STEERING: [
        Column("calls", "number", "calls to the base policy, whose tokens and cost are summed", coerced=False),
        Column("failed_calls", "number", "how many of them failed", coerced=False),
        Column("scorer_calls", "number", "calls to the scorer", coerced=False),
    ],
    Provider.EVALUATION: [
        Column("evaluated", "id", "the policy under test", coerced=False),
        Column("evaluation", "text", "on one row of an episode, JSON of its results and of the settings of `eval`"),
    ],
    Provider.IMPORTER: [
        Column(
            "loss_weight", "number", "its weight in the loss, if not 1: an imported reply's, or that of `exploration`"
        ),
        Column("pair", "id", "the two episodes that a preference compares", coerced=False),
        Column("preferred", "flag", "the episode is the better of its `pair`", coerced=False),
    ],
    Provider.TRAINING: [
        Column("update", "number", "the update that the row was used in"),
        Column("matchup", "id", "in a run's evaluation, what its metrics start with: `vs_random`", coerced=False),
        Column("trained", "flag", "the row is of a policy that was being trained"),
        Column("raw_reward", "number", "the reward before the recipe's `transforms`", coerced=False),
        Column("relabelled", "flag", "the row is of a copy that `hindsight` made", coerced=False),
        Column("replayed", "flag", "the row is from a store of past episodes", coerced=False),
        Column("reflected", "flag", "the agent's group was shown a stored failure", coerced=False),
        Column("policy_version", "number", "how many updates the sampling weights had had"),
        Column("progress", "number", "the share of the planned updates that is done", dense=True),
    ],
    Provider.CRITIC: [
        Column("value", "number", "a critic's value before the action", dense=True),
        Column("next_value", "number", "on a truncated row, a critic's value of what came next"),
        Column("token_values", "numbers", "a critic's value before each token", dense=True),
        Column("value_high", "number", "a critic's value before the subgoal is chosen", dense=True),
        Column("value_switch", "number", "a critic's value before the choice to keep or switch", dense=True),
    ],
    Provider.HIDDEN_STATES: [
        Column("embedding", "numbers", "the hidden state after the prompt; a run does not store it", dense=True)
    ],
    Provider.REFERENCE: [
        Column("ref_logprob", "number", "the reference policy's log-probability of the action", dense=True),
        Column("ref_token_logprobs", "numbers", "the reference's log-probability of each token", dense=True),
    ],
    Provider.TEACHER: [
        Column("teacher_logprob", "number", "the teacher's log-probability of the action", dense=True),
        Column("teacher_token_logprobs", "numbers", "the teacher's log-probability of each token", dense=True),
        Column("verdict", "number", "its judge's verdict on the reply, from -1 to 1", dense=True, coerced=False),
        Column("teacher_hint", "text", "its judge's hint, which only the teacher read", coerced=False),
    ],
    Provider.PROBE: [
        Column("potential", "number", "from -1, sure and wrong after this turn, to 1", dense=True, coerced=False)
    ],
    Provider.HINTS: [
        Column("hinted", "flag", "the agent had help in this episode", coerced=False),
        Column("forced", "number", "how many of its positions a prefix supplied", dense=True, coerced=False),
    ],
    Provider.GREEDY_ROLLOUTS: [
        Column("greedy_return", "number", "the return of a greedy rollout of the same task", dense=True)
    ],
    Provider.REFERENCE_ROLLOUTS: [
        Column("ref_return", "number", "the return of the reference policy on the same task", dense=True)
    ],
    Provider.BRANCH_ROLLOUTS: [
        Column("branch_values", "numbers", "for each token, null or the mean return of rollouts from before it")
    ],
    Provider.TREE_ROLLOUTS: [
        Column("parent_episode", "id", "the episode that this one branches from"),
        Column("parent_turn", "number", "the first turn that was played afresh"),
        Column("parent_token", "number", "the first token of that turn that was sampled afresh"),
    ],
    Provider.ESTIMATOR: [
        Column("advantage", "number", "the advantage of the decision"),
        Column("token_advantages", "numbers", "each token's advantage, if they differ; `advantage` is their mean"),
        Column("teacher_advantages", "numbers", "the part of `token_advantages` that comes from a teacher"),
        Column("token_mask", "list", "whether each token is in the loss", coerced=False),
        Column("token_blocks", "numbers", "the number of each token's block, for the loss", coerced=False),
        Column("value_target", "number", "what a critic should have predicted", coerced=False),
    ],
    Provider.GAME: [
        Column("switch", "flag", "whether the agent takes a new subgoal"),
        Column("stratum", "id", "the outcome of the earlier blocks", coerced=False),
        Column("prefix", "id", "on any row of an episode, which prefix it started from", coerced=False),
        Column("strategy", "id", "on any row of an episode, which strategy it follows", coerced=False),
        Column("writes_strategy", "flag", "the decision is the choice of that strategy", coerced=False),
        Column("off_strategy", "flag", "the action neither followed the strategy nor made progress", coerced=False),
    ],
    Provider.MARKERS: [
        Column("token_markers", "list", "for each token, null or the marker that ends its block", coerced=False)
    ],
}
OF_A_TASK = ("game", "split", "task")  # what tells tasks apart, as two games or splits may use the same ids
COLUMNS = {column.name: replace(column, provider=provider) for provider in _COLUMNS for column in _COLUMNS[provider]}
# What a reader converts: those, and three columns of the result table.
TYPES = {name: column.type for name, column in COLUMNS.items() if column.coerced}
TYPES |= {"seed": "id", "outcome": "id", "return": "number"}


@dataclass(frozen=True)
class Raw:
    """A table as its file has it.

    Attributes:
        untyped: The columns that are text only because the file has no types.
        decimal: The file's decimal mark, or None if it does not show.
        files: The number of rows from each file, if there are several.
        captions: The title rows above the table and the notes below it.
    """

    table: pa.Table
    untyped: Collection[str] = ()
    decimal: str | None = "."
    files: Mapping[Path, int] = field(default_factory=dict)
    captions: Sequence[str] = ()


def check_own_column(name: str, source: str) -> None:
    """Refuse a column of a game or a marker that something else fills."""
    if name in COLUMNS and COLUMNS[name].provider is not Provider.GAME:
        raise SparringError(f"{source} cannot give the column {name!r}: it comes from {COLUMNS[name].provider.value}.")


def own_cell(name: str, value: Any, source: str) -> Any:
    """A game's value for one of its columns, in the type that every row of that column has."""
    check_own_column(name, source)
    if not isinstance(value, str | int | float | np.generic | None):
        raise SparringError(f"{source} gave the column {name!r} as {value!r:.60}. Give text, a number or a bool.")
    if value is None or name not in COLUMNS:
        return value
    return bool(value) if COLUMNS[name].type == "flag" else str(value)


def plain(name: str) -> str:
    """A column's name without regard to case and spaces."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def clean(raw: Raw, mapping: Mapping[str, str], needs: Collection[str], *, typed: bool = True) -> pa.Table:
    """Copy the columns of `mapping` (ours to theirs), respell ours, and if `typed` give each its type."""
    names = raw.table.column_names
    check_distinct(names)
    theirs = {name: cells.plain_typed(raw.table[name]) for name in names}
    found = {name: (column, name in raw.untyped) for name, column in theirs.items()}
    for ours in (TYPES.keys() | needs) - mapping.keys() if typed else ():
        if name := _spelling(ours, names):
            found = {ours if key == name else key: value for key, value in found.items()}
    for key, source in mapping.items():
        ours = plain(key) if plain(key) in TYPES else key
        if ours in found and source != ours:
            found[f"original_{ours}"] = found[ours]
        found[ours] = _mapped(ours, source, theirs, raw), _spelling(source, names) in raw.untyped
    if not typed:
        return pa.table({name: _as_text_if_json(column) for name, (column, _) in found.items()})
    strict = {*_STRICT, *needs}
    table = pa.table({name: _typed(name, *found[name], raw.decimal, name in strict) for name in found})
    if raw.files and "episode" in found and "turn" not in found:
        _check_episodes_apart(table, raw.files)
    return table


def check_distinct(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise SparringError(f"There are two columns named {name!r}. Rename one.")


def _as_text_if_json(column: Array) -> Array:
    return cells.as_json(column.to_pylist()) if cells.is_json(column) else column


def _check_episodes_apart(table: pa.Table, files: Mapping[Path, int]) -> None:
    """Refuse shards that reuse episode ids, which would be merged. With turns, `Steps` notices by itself."""
    keys = zip(*(table[name].to_pylist() for name in ("episode", "group") if name in table.column_names), strict=True)
    homes: dict[str, Path] = {}
    for key, file in zip(keys, (file for file, size in files.items() for _ in range(size)), strict=True):
        home = homes.setdefault(repr(key), file)
        if home != file:
            raise SparringError(
                f"The episode {key[0]!r} is in both {home} and {file}. If these are two episodes, give them different "
                "ids. If they are one, add a column 'turn'."
            )


def _spelling(wanted: str, names: Collection[str]) -> str | None:
    alike = [wanted] if wanted in names else [name for name in names if plain(name) == plain(wanted)]
    if len(alike) > 1:
        raise SparringError(f"Both {alike[0]!r} and {alike[1]!r} could be the column {wanted!r}. Rename one.")
    return alike[0] if alike else None


def _mapped(ours: str, source: str, theirs: Mapping[str, Array], raw: Raw) -> Array:
    """The column that `source` names: `score`, the field `info.score`, the sum `a + 0.5*b`, or the list `x,y`."""
    if name := _spelling(source, theirs):
        return theirs[name]
    if source == ROW_NUMBER:
        return pa.array(np.arange(1, len(raw.table) + 1))
    if "," in source:
        names = [part.strip() for part in source.split(",") if part.strip()] or [""]
        parts = np.array([_floats(name, _mapped(ours, name, theirs, raw), raw.decimal) for name in names])
        lists = pa.FixedSizeListArray.from_arrays(parts.T.ravel(), len(names), mask=pa.array(np.isnan(parts).all(0)))
        return lists.cast(pa.list_(pa.float64()))
    if "+" in source or "*" in source:
        terms = [match.groups() for term in source.split("+") if (match := _TERM.fullmatch(term))]
        parts = np.array([_floats(name, _mapped(ours, name, theirs, raw), raw.decimal) for _, name in terms])
        weighted = parts * np.array([[float(weight or 1)] for weight, _ in terms])
        # As in TRL, a part that has no value in some row does not apply to that row.
        return pa.array(np.nansum(weighted, axis=0), mask=np.isnan(parts).all(axis=0))
    return _field(ours, source, theirs)


def _field(ours: str, source: str, theirs: Mapping[str, Array]) -> Array:
    rows = {name: column.to_pylist() for name, column in theirs.items() if source.startswith(f"{name}.")}
    fields = {name: [dict(_flattened(name, value)) for value in values] for name, values in rows.items()}
    for own in fields.values():
        if any(source in row for row in own):
            return cells.array([row.get(source) for row in own])
    known = {*theirs, *(path for own in fields.values() for row in own for path in row)}
    raise SparringError(f"--column {ours}={source}: {unknown('column', source, known)}")


def _flattened(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A value and all its fields, each with its dotted path. In CSV an object is text."""
    yield path, value
    value = cells.decoded(value)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(f"{path}.{key}", inner)


def _floats(name: str, column: Array, decimal: str | None) -> Any:
    return cells.numbers(name, column, decimal).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _typed(name: str, column: Array, untyped: bool, decimal: str | None, strict: bool) -> Array:
    try:
        return _convert(name, column, untyped, decimal)
    except SparringError as error:
        if strict or isinstance(error, OverLimit):
            raise
        return column


def _convert(name: str, column: Array, untyped: bool, decimal: str | None) -> Array:
    match TYPES.get(name):
        case "number":
            return cells.numbers(name, column, decimal)
        case "flag" if column.type != pa.bool_():
            return cells.flags(name, column)
        case "list" | "numbers" if cells.is_text(column):
            return cells.lists(name, column)
        case "id" | "text" if "struct<" in str(column.type) or cells.is_json(column):  # rows are compared by these
            return cells.as_json(cells.unpadded(column))
        case "id" if untyped:
            return cells.labels(column)
        case "text" if untyped and pc.all(pc.match_substring_regex(column, _FLOATS)).as_py():
            with suppress(SparringError):  # a continuous action, unlike the text "[4]"
                return cells.lists(name, column)
        case None if untyped:
            return cells.infer(column, decimal)
    return column
