"""The estimator interface, the base classes of our estimators, and the checks round any estimator's call."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Protocol, TypeVar, dataclass_transform

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.user_code import user_code
from sparring.credit.tokens import Tokens, as_lists, token_counts
from sparring.tables import Floats, Steps
from sparring.tables.schema import COLUMNS, Column, Provider

Fraction = Annotated[float, Field(ge=0, le=1)]
Scale = Literal["group", "none"]
ORDER, CONSTANT, SHIFT = ALL = ("row-order", "constant-groups", "shifted-rewards")
OPPONENTS = "opponents"  # in `wants`: training also gives it the rows of the agents that it does not train
_NEEDED = {"number": "a number", "numbers": "a list of numbers"}
_Class = TypeVar("_Class")


class BrokenEstimator(SparringError):
    """The fault is in the estimator, and not in the table."""


class Estimator(Protocol):
    """An advantage estimator: turns a step table's rewards into advantages.

    It may also have `wants` (columns that it uses if they are there), `invariances` (its claims, which the
    audit checks), `grouped` (true if it compares the episodes of a group, so that training needs groups of two or
    more), `clones` (true if it picks what to imitate, so that it does not matter which policy sampled a row), and
    `state_dict` with `load_state_dict`.
    """

    @property
    def needs(self) -> Collection[str]:
        """The columns that it reads, beyond the defaults."""

    def __call__(self, steps: Steps) -> Mapping[str, Any]:
        """New columns in row order: `advantage`, and any others."""


@dataclass_transform(kw_only_default=True)
def with_settings(cls: type[_Class]) -> type[_Class]:
    """Make a class's fields its settings: given by keyword, validated and frozen."""
    return dataclass(cls, frozen=True, kw_only=True, config=registry.STRICT)  # type: ignore[return-value]


class Formula(ABC):
    """The base of our estimators. `advantages` never sees a failed episode, which is missing data and gets 0."""

    claims: Collection[str] = ALL
    grouped = False

    @property
    def needs(self) -> Collection[str]:
        return ()

    @property
    def wants(self) -> Collection[str]:
        return ()

    @property
    def invariances(self) -> Collection[str]:
        """A discount makes the same return worth more the sooner it comes, which leaves only the order."""
        return [claim for claim in self.claims if claim == ORDER or getattr(self, "gamma", 1) == 1]

    def __call__(self, steps: Steps) -> dict[str, Any]:
        check_columns(steps, self.needs, self.wants)
        sound = ~steps.in_failed_episode()
        result = self.advantages(steps.take(sound)) if sound.any() else np.zeros(0)
        columns = dict(result) if isinstance(result, Mapping) else {"advantage": result}
        return columns if sound.all() else {name: _with_zeros(x, sound, steps) for name, x in columns.items()}

    @abstractmethod
    def advantages(self, steps: Steps) -> Floats | Mapping[str, Any]: ...


def needs_of(method: Any) -> Collection[str]:
    """The `needs` of an estimator or a loss term. Without its comma, a tuple of one would be read letter by letter."""
    needs = getattr(method, "needs", ())
    if isinstance(needs, str):
        raise BrokenEstimator(f'{type(method).__name__}.needs must be a tuple, with a comma: ("{needs}",).')
    return needs


def asked_for(estimator: Estimator) -> set[str]:
    """The columns that it needs or wants."""
    return {*needs_of(estimator), *getattr(estimator, "wants", ())}


def compares_within_groups(estimator: Estimator | None) -> bool:
    """Whether a group of one episode leaves it without its baseline. `singleton=raw` says what to do with those."""
    return bool(getattr(estimator, "grouped", False)) and getattr(estimator, "singleton", None) != "raw"


def pools(steps: Steps, *columns: str) -> NDArray[np.int64]:
    """Number the rows that may be compared: one agent's rollouts of one seed or task, split further by `columns`."""
    return steps.ids("policy", "game", "group", "agent", *columns)


def batches(steps: Steps) -> NDArray[np.int64]:
    """What "the whole batch" means in a formula: the rows of one policy."""
    return steps.ids("policy")


def run(estimator: Estimator, steps: Steps) -> dict[str, Any]:
    """Call any estimator, a user's own included, and check its input and the columns that it returns."""
    label = getattr(estimator, "__name__", type(estimator).__name__)
    if not callable(estimator):
        raise BrokenEstimator(f"{label} is not an estimator: it needs a __call__(steps) method.")
    if not isinstance(estimator, Formula):
        check_columns(steps, needs_of(estimator))
    with user_code(f"The estimator {label}"):
        columns = estimator(steps)
    rule = f"{label} must return a dict whose 'advantage' has a finite number for each row."
    if not isinstance(columns, Mapping) or "advantage" not in columns:
        raise BrokenEstimator(f"{rule} It returned a {type(columns).__name__} without that key.")
    advantage = np.asarray(columns["advantage"], float)
    if advantage.shape != (len(steps),):
        raise BrokenEstimator(f"{rule} It has the shape {advantage.shape}, for {len(steps)} rows.")
    if unfit := int((~np.isfinite(advantage)).sum()):
        raise BrokenEstimator(f"{rule} It is NaN or infinite in {unfit} of {len(steps)} rows.")
    for name, column in columns.items():
        if not hasattr(column, "__len__") or len(column) != len(steps):
            raise BrokenEstimator(f"{label} returned a {name!r} without one entry for each row.")
    return {**columns, "advantage": advantage}


def estimate(estimator: Estimator, steps: Steps, others: Steps | None = None) -> Steps:
    """`steps` with the estimator's columns. Token-level results of an earlier estimator are dropped.

    The estimator also sees the rows of `others`, and what it says of them is not kept.
    """
    columns = run(estimator, Steps.joined([steps, others]) if others else steps)
    columns = {name: column[: len(steps)] for name, column in columns.items()} if others else columns
    return steps.without("token_advantages", "teacher_advantages", "token_mask", "token_blocks").with_columns(columns)


def groups_without_signal(steps: Steps) -> int:
    return int((~_groups_with_signal(steps)).sum())


def in_group_with_signal(steps: Steps) -> NDArray[np.bool_]:
    return _groups_with_signal(steps)[steps.ids("group")]


def _groups_with_signal(steps: Steps) -> NDArray[np.bool_]:
    """For each group, whether any row or token has an advantage other than 0."""
    signal = steps["advantage"] != 0
    if "token_advantages" in steps:
        tokens = Tokens(steps, "token_advantages")
        signal |= np.bincount(tokens.row, tokens["token_advantages"] != 0, len(steps)) > 0
    return np.bincount(steps.ids("group"), signal) > 0


def _with_zeros(column: Any, sound: NDArray[np.bool_], steps: Steps) -> Any:
    """A column of the sound rows, with zeros put in for the others."""
    if not isinstance(column, pa.Array):
        whole = np.zeros(len(sound))
        whole[sound] = column
        return whole
    counts = token_counts(steps)
    counts[sound] = column.value_lengths().to_numpy()
    entries = column.flatten().to_numpy(zero_copy_only=False)
    whole = np.zeros(counts.sum(), entries.dtype)
    whole[np.repeat(sound, counts)] = entries
    return as_lists(whole, counts)


class Wrapper(Formula):
    """An estimator that post-processes another, which keeps its needs, its settings and its state."""

    estimator: Any
    own_needs: Collection[str] = ()

    def __post_init__(self) -> None:
        self.estimator = registry.build("estimator", self.estimator)
        self.grouped = getattr(self.estimator, "grouped", False)

    @property
    def needs(self) -> Collection[str]:
        return (*needs_of(self.estimator), *self.own_needs)

    @property
    def wants(self) -> Collection[str]:
        return getattr(self.estimator, "wants", ())

    @property
    def invariances(self) -> Collection[str]:
        return getattr(self.estimator, "invariances", ())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "estimator":
            raise AttributeError(name)
        return getattr(self.estimator, name)


def check_columns(steps: Steps, needs: Collection[str], wants: Collection[str] = ()) -> None:
    """Raise unless `needs` are there, and they and any of `wants` are filled in every episode that has not failed."""
    for name in needs:
        if name not in steps:
            known = COLUMNS.get(name)
            about = f" ({known.meaning}). It comes from {known.provider.value}" if known else ""
            raise SparringError(
                f"The table has no column {name!r}, which this estimator needs{about}. "
                f"If a file has it under another name, pass --column {name}=THAT."
            )
    for name in (*needs, *wants):
        if name in steps and name in COLUMNS and COLUMNS[name].dense:
            _check_filled(steps, COLUMNS[name])


def check_trainable(needs: Collection[str], *, has_tokens: bool) -> None:
    """Raise if training could never supply one of these columns."""
    for name in needs:
        if name in COLUMNS and COLUMNS[name].provider is Provider.GAME:
            raise SparringError(
                f"This estimator needs the column {name!r} ({COLUMNS[name].meaning}). Let the game list it in its "
                f"`columns` and give it in `Outcome.columns`, or find it in replies with learner.markers.{name}=REGEX."
            )
        if name in ("tokens", "token_entropies", "potential") and not has_tokens:
            raise SparringError(f"This estimator needs the column {name!r}, so the policy must be a language model.")


def _check_filled(steps: Steps, column: Column) -> None:
    unfit = _unfit(steps, column) & ~steps.in_failed_episode()
    if unfit.any():
        row = int(unfit.argmax())
        value = steps.arrow[column.name][row].as_py()
        found = "nothing" if value is None else repr(value)[:60]
        needed = _NEEDED.get(column.type, "a value")
        raise SparringError(f"Row {row + 1} has {found} as its {column.name}, where {needed} is needed.")


def _unfit(steps: Steps, column: Column) -> NDArray[np.bool_]:
    """The rows that are empty, or that hold something other than the column's type."""
    array = steps.arrow[column.name]
    missing = pc.is_null(array).to_numpy()
    if column.type not in _NEEDED or missing.all():
        return missing
    if column.type == "number":
        values = array.to_numpy()
        return ~np.isfinite(values) if values.dtype.kind in "iuf" else missing | _not_numbers(values)
    if not isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return np.ones(len(steps), bool)
    tokens = Tokens(steps, column.name)
    values = tokens[column.name]
    bad = ~np.isfinite(values) if values.dtype.kind in "iuf" else np.ones(len(values))
    return missing | (np.bincount(tokens.row, bad, len(steps)) > 0)


def _not_numbers(values: np.ndarray) -> np.ndarray:
    """In a column of text, the cells that made it so; if each reads as a number, all of them."""
    wrong = np.array([not str(x).lstrip("+-").replace(".", "", 1).isdecimal() for x in values])
    return wrong if wrong.any() else ~wrong
