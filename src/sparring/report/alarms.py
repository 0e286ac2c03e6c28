"""The warnings at the top of a report: no signal, invalid actions, failures, entropy collapse and divergence."""

from collections.abc import Iterator, Mapping, Sequence
from math import isfinite
from statistics import fmean
from typing import Any, NamedTuple

from sparring.core.errors import listed
from sparring.report.metrics import Rows
from sparring.report.text import counted, number, shortened

_SILENT = 0.5  # of the groups
_INVALID = 0.1  # of the actions
_COLLAPSED = 0.1  # of the highest entropy


class Alarm(NamedTuple):
    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title}. {self.text}"


def no_signal(share: float, where: str, *, alone: bool) -> Iterator[Alarm]:
    """Warn if many groups have no advantage but 0. `alone`: no episode has another in its group."""
    if share < _SILENT:
        return
    why = (
        "Each group has one episode, so there is nothing to compare it with. Play several episodes of each task."
        if alone
        else "Their episodes end alike: the task is solved, too hard, or always played in one way. Larger groups, "
        "other tasks or partial rewards would help."
    )
    yield Alarm(
        "Groups without a signal", f"In {share:.0%} of {where}, every advantage is 0, so they teach nothing. {why}"
    )


def invalid_actions(shares: Mapping[str, float], where: str) -> Iterator[Alarm]:
    """Warn if many actions were invalid. `shares` are by agent or policy."""
    many = [f"{share:.0%} by {shortened(who)}" for who, share in shares.items() if share >= _INVALID]
    if many:
        advice = "The returns then say more about the form of the replies than about the play. Read some of them."
        yield Alarm("Many invalid actions", f"Of the actions {where}, these were not legal: {listed(many)}. {advice}")


def failures(count: float, where: str, cause: str | None) -> Iterator[Alarm]:
    if count:
        why = f" The commonest cause: {shortened(cause, 200)}" if cause else ""
        meaning = "They are missing data: no mean counts them, and an interval allows for them."
        yield Alarm("Failed episodes", f"{counted(count, 'episode')} {where} failed. {meaning}{why}")


def collapse(entropies: Sequence[float], whose: str = "") -> Iterator[Alarm]:
    """Warn of entropy collapse. A continuous policy's entropy can be below 0, where a ratio means nothing."""
    if len(entropies) < 2 or min(entropies) < 0:
        return
    highest, last = max(entropies), fmean(_latest(entropies))
    if last < _COLLAPSED * highest:
        yield Alarm(
            "Entropy has collapsed",
            f"The entropy{whose} fell from {number(highest)} to {number(last, 2)} nats, so the policy now hardly tries "
            "anything new. That is fine if it has solved its task. If not, raise the entropy bonus or lower the "
            "learning rate.",
        )


def of_training(rows: Rows, config: Mapping[str, Any], cause: str | None = None) -> Iterator[Alarm]:
    """A run's warnings. What was wrong early on and has since been learnt away gives none, but a failure does."""
    size = config.get("group_size", 1)
    silent = [fmean(_latest(values)) for values in _series(rows, "groups_without_signal").values()]
    if silent:
        share = min(1, max(silent) / max(config["episodes"] // size, 1))
        yield from no_signal(share, "the latest updates' groups", alone=size == 1)
    for name, entropies in _series(rows, "entropy").items():
        role = name.rpartition("/")[0]
        yield from collapse(entropies, f" of {role}" if role else "")
    if rates := _series(rows, "invalid_rate").get("invalid_rate"):
        yield from invalid_actions({"the trained policy": fmean(_latest(rates))}, "in the latest updates")
    yield from failures(sum(map(sum, _series(rows, "failed_episodes").values())), "of this run", cause)
    diverged = next((row for row in rows if not isfinite(row.get("loss") or 0)), None)
    if diverged:
        text = f"The loss was {diverged['loss']} at update {diverged['update']}. Lower the learning rate."
        yield Alarm("Training diverged", text)


def _series(rows: Rows, leaf: str) -> dict[str, list[float]]:
    """A metric's values under each of its names, as a role or an opponent may come first. A game's own are left out."""
    names = dict.fromkeys(name for row in rows for name in row)
    found = {
        name: [row[name] for row in rows if name in row and isfinite(row[name])]
        for name in names
        if name.rpartition("/")[2] == leaf and not name.endswith(f"game/{leaf}")
    }
    return {name: values for name, values in found.items() if values}


def _latest(values: Sequence[float]) -> Sequence[float]:
    """The last tenth."""
    return values[-max(len(values) // 10, 1) :]
