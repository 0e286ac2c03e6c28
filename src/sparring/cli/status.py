"""What training's progress says after an update: the reward or the loss, the latest evaluation and the time left."""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any

_TIMED_UPDATES = 100  # enough to span some evaluations, and few enough to follow a change of pace


class TrainingStatus:
    """Follows the rows that `train` or `compare` gives to its `progress`."""

    def __init__(self) -> None:
        # Few updates are evaluated, and in some no episode ends. So each run of a comparison keeps its latest figures.
        self._figures: dict[str, dict[str, str]] = defaultdict(dict)
        self._times: deque[float] = deque(maxlen=_TIMED_UPDATES + 1)

    def after(self, row: Mapping[str, Any], left: int, now: float) -> str:
        """The text for a row that came at the time `now`, with `left` updates to go."""
        run = f"{row['variant']}, seed {row['seed']}" if "variant" in row else ""
        figures = self._figures[run]
        if "return" in row:
            figures["training"] = f"reward {row['return']:z.4f}"
        elif (losses := loss_names(row)) and not figures.get("training", "").startswith("reward"):
            figures["training"] = f"loss {fmean(row[name] for name in losses):z.4f}"
        evaluation = figures.get("last", "")
        if "score" in row:
            name = "exploitability" if row.get("exploitability") == -row["score"] else "score"
            evaluation = f"{name} {row[name]:z.4f}{_interval_of_score(row)}"
            figures["last"] = f"last {evaluation}"
        return "  ".join(filter(None, [run, figures.get("training"), evaluation, self._time_left(row, left, now)]))

    def _time_left(self, row: Mapping[str, Any], left: int, now: float) -> str:
        """At the pace of the latest updates. Neither loading nor the updates before a resume have a part in that."""
        if not row["update"]:
            return ""
        if not self._times:
            self._times.append(now - row["seconds"])
        self._times.append(now)
        minutes, seconds = divmod(round(left * (now - self._times[0]) / (len(self._times) - 1)), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"


def interval_of(row: Mapping[str, Any], name: str) -> str:
    """What follows a match's return in print: its 95% interval, if it has one."""
    match = name.removesuffix("return")
    if not name.endswith("/return") or f"{match}low" not in row:
        return ""
    return f" [{row[f'{match}low']:z.3f}, {row[f'{match}high']:z.3f}]"


def _interval_of_score(row: Mapping[str, Any]) -> str:
    """The score is a mean over matches, so it has an interval only if there is one match."""
    matches = [name for name in row if re.fullmatch(r"(eval|vs_(?!.*/game/).+)/return", name)]  # of a run's only game
    return interval_of(row, matches[0]) if len(matches) == 1 else ""


def loss_names(row: Mapping[str, Any]) -> list[str]:
    """The loss of each trained role. A learner that logs only the parts of its loss has those."""
    names = [name for name in row if name.endswith("loss") and "game/" not in name]
    return [name for name in names if name.rpartition("/")[2] == "loss"] or names
