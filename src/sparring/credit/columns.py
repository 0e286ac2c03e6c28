"""The columns that estimators ask for: what each must hold, and how to get it."""

from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError
from sparring.credit.tokens import Tokens
from sparring.tables import Steps

_YOURS = "Only you can give it"


class Column(NamedTuple):
    holds: Literal["a number", "a list of numbers", "a value", "anything"]
    meaning: str
    source: str = _YOURS


_PLAYED = "`sparring play` and `train` record it"
_MODEL = "`sparring play` and `train` record it for a language model"
_TRAINED = "`sparring train` supplies it"
COLUMNS = {
    "observation": Column("a value", "the bare state that the agent saw", _PLAYED),
    "action": Column("anything", "the move", _PLAYED),
    "logprob": Column("a number", "the policy's log-probability of the move", _PLAYED),
    "entropy": Column("a number", "the entropy of the decision", _TRAINED),
    "tokens": Column("a list of numbers", "the ids that were sampled", _MODEL),
    "token_logprobs": Column("a list of numbers", "the log-probability of each token", _MODEL),
    "token_entropies": Column("a list of numbers", "the entropy at each token", _MODEL),
    "embedding": Column("a list of numbers", "the policy's hidden state for the observation", _TRAINED),
    "value": Column("a number", "a critic's value before the move", _TRAINED),
    "token_values": Column("a list of numbers", "a critic's value before each token", _TRAINED),
    "greedy_return": Column("a number", "the return of a greedy rollout of the same task", _TRAINED),
    "ref_return": Column("a number", "the return of the reference policy on the same task", _TRAINED),
    "ref_logprob": Column("a number", "the reference policy's log-probability of the move", _TRAINED),
    "ref_token_logprobs": Column("a list of numbers", "the reference's log-probability of each token", _TRAINED),
    "branch_values": Column("anything", "for each token, null or the mean return of rollouts from before it", _TRAINED),
    "parent_episode": Column("anything", "the episode that this one branches from", _TRAINED),
    "parent_turn": Column("anything", "the first turn that was played afresh", _TRAINED),
    "progress": Column("a number", "the share of training that is done", _TRAINED),
    "switch": Column("anything", "whether the agent takes a new subgoal"),
    "value_high": Column("a number", "a critic's value before the subgoal is chosen"),
    "value_switch": Column("a number", "a critic's value before the choice to keep or switch"),
    "stratum": Column("anything", "the outcome of the earlier blocks"),
    "prefix": Column("a value", "which prefix the episode started from"),
    "strategy": Column("a value", "which strategy the episode follows"),
}


def check_columns(steps: Steps, needs: Collection[str], wants: Collection[str] = ()) -> None:
    """Raise unless `needs` are there, and they and any of `wants` are filled in every episode that has not failed."""
    for name in needs:
        if name not in steps:
            about = f" ({COLUMNS[name].meaning}). {COLUMNS[name].source}" if name in COLUMNS else ""
            raise SparringError(
                f"The table has no column {name!r}, which this estimator needs{about}. "
                f"If a file has it under another name, pass --column {name}=THAT."
            )
    for name in (*needs, *wants):
        if name in steps and name in COLUMNS and (holds := COLUMNS[name].holds) != "anything":
            for row in np.flatnonzero(_unfit(steps, name, holds) & ~steps.in_failed_episode()):
                found = "nothing" if (x := steps.arrow[name][row].as_py()) is None else repr(x)[:60]
                raise SparringError(f"Row {row + 1} has {found} as its {name}, where {holds} is needed.")


def check_trainable(needs: Collection[str], *, has_tokens: bool) -> None:
    """Raise if training could never supply one of these columns."""
    for name in needs:
        if name in COLUMNS and COLUMNS[name].source == _YOURS:
            raise SparringError(
                f"This estimator needs the column {name!r} ({COLUMNS[name].meaning}), which only you can give. Run it "
                "on your own table with `sparring credit`, or train with a class of your own that adds the column."
            )
        if name in ("tokens", "token_entropies") and not has_tokens:
            raise SparringError(f"This estimator needs the column {name!r}, so the policy must be a language model.")


def _unfit(steps: Steps, name: str, holds: str) -> np.ndarray:
    column = steps.arrow[name]
    missing = pc.is_null(column).to_numpy()
    if holds == "a value" or missing.all():
        return missing
    if holds == "a number":
        values = column.to_numpy()
        return ~np.isfinite(values) if values.dtype.kind in "iuf" else missing | _not_numbers(values)
    if not (pa.types.is_list(column.type) or pa.types.is_large_list(column.type) or hasattr(column.type, "list_size")):
        return np.ones(len(steps), bool)
    tokens = Tokens(steps, name)
    values = tokens[name]
    bad = ~np.isfinite(values) if values.dtype.kind in "iuf" else np.ones(len(values))
    return missing | (np.bincount(tokens.row, bad, len(steps)) > 0)


def _not_numbers(values: np.ndarray) -> np.ndarray:
    """In a column of text, the cells that made it so; if each reads as a number, all of them."""
    wrong = np.array([not str(x).lstrip("+-").replace(".", "", 1).isdecimal() for x in values])
    return wrong if wrong.any() else ~wrong
