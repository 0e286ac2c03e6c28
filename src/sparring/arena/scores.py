"""From the results of several policies on the same tasks to what can be said of them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from sparring.games.interface import Scoring
from sparring.stats import Figure, Span, paired, pass_hat, student, wilson
from sparring.tables import Results

_ROUNDING = 1e-9  # ten rewards of 0.1 are a pass at 1
_ALWAYS = 6  # the fewest tasks on which the same sign is beyond chance: 2 / 2**6 < 0.05


@dataclass(frozen=True)
class Score:
    """One policy's figures. Failed episodes are in none of them but `outcomes`, `failures` and the usage.

    Attributes:
        mean_return: Each task counts equally, and within it each seat. None if no task was completed.
        pass_k: For each k, the chance that k tries at a task all pass.
        outcomes: How many episodes were finished, forfeit, truncated and failed.
        failures: How many failed for each cause.
        usage, others_usage: Tokens and cost: its own, and those of the opponent and the game's cast.
    """

    policy: str
    mean_return: Figure | None
    pass_k: dict[int, Figure]
    metrics: dict[str, float]
    outcomes: dict[str, int]
    failures: dict[str, int]
    invalid_rate: float
    usage: dict[str, float]
    others_usage: dict[str, float]


@dataclass(frozen=True)
class Difference:
    """The return of `first` less that of `second`, on the tasks that both completed.

    Attributes:
        better: The one that is ahead beyond chance, if either is.
    """

    first: str
    second: str
    difference: Figure | None
    better: str | None
    verdict: str


class Scoreboard:
    """`results` holds each policy's episodes. Their `group` is the task, which it plays from `seatings` seatings."""

    def __init__(self, results: Mapping[str, Results], seatings: int, repeats: int, scoring: Scoring) -> None:
        self._results, self._repeats, self._episodes = results, repeats, seatings * repeats
        self._returns = {name: _completed(own, name, seatings) for name, own in results.items()}
        seen = {x for tasks in self._returns.values() for seats in tasks.values() for tries in seats for x in tries}
        self._span: Span | None = None
        if scoring == "win-loss" and seen <= {-1, 0, 1}:
            self._span = (-1, 1)
        elif scoring != "margin" and seen <= {0, 1}:
            self._span = (0, 1)

    def score(self, name: str, pass_at: float) -> Score:
        results, means = self._results[name], list(self._means(name).values())
        own, others = results.take(results["policy"] == name), results.take(results["policy"] != name)
        failed = own.take(own["outcome"] == "failed")
        causes = dict(zip(failed["episode"], failed["reason"], strict=True)) if len(failed) else {}
        mean = None
        if means:
            mean = wilson(means, self._episodes, self._span) if self._span else student(means)
        return Score(
            policy=name,
            mean_return=mean,
            pass_k={k: figure for k in range(1, self._repeats + 1) if (figure := self._passes(name, k, pass_at))},
            metrics=own.metrics(),
            outcomes=dict.fromkeys(("finished", "forfeit", "truncated", "failed"), 0) | own.outcomes(),
            failures=dict(Counter(causes.values()).most_common()),
            invalid_rate=own.invalid_rate(),
            usage=own.usage(),
            others_usage=others.usage(),
        )

    def differences(self) -> list[Difference]:
        return [self._difference(*pair) for pair in combinations(self._results, 2)]

    def _means(self, name: str) -> dict[int, float]:
        return {task: fmean(map(fmean, seats)) for task, seats in self._returns[name].items()}

    def _passes(self, name: str, k: int, pass_at: float) -> Figure | None:
        chances = [
            fmean(pass_hat(sum(x >= pass_at - _ROUNDING for x in tries), len(tries), k) for tries in seats)
            for seats in self._returns[name].values()
            if min(map(len, seats)) >= k
        ]
        return wilson(chances, self._episodes) if chances else None

    def _difference(self, first: str, second: str) -> Difference:
        ours, theirs = self._means(first), self._means(second)
        if not (gaps := [ours[task] - theirs[task] for task in ours if task in theirs]):
            return Difference(first, second, None, None, f"{first} and {second} completed no task in common.")
        gap = paired(gaps, self._episodes, self._span)
        ahead, behind = (first, second) if gap.mean > 0 else (second, first)
        if not any(gaps):
            return Difference(first, second, gap, None, f"{first} and {second} earned the same on every task.")
        clear = len(gaps) >= _ALWAYS if gap.low is None or gap.high is None else gap.low > 0 or gap.high < 0
        if clear:
            return Difference(first, second, gap, ahead, f"{ahead} is better than {behind}.")
        return Difference(first, second, gap, None, f"These tasks cannot tell {first} from {second}.")


def _completed(results: Results, name: str, seatings: int) -> dict[int, list[list[float]]]:
    """The returns by task and seat. A task that lacks a seat is left out, since seats are not equally good."""
    own = results.take(results["policy"] == name).sound()
    episodes: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
    for task, episode, agent, total in zip(
        *(own[c].tolist() for c in ("group", "episode", "agent", "return")), strict=True
    ):
        episodes[task, episode][agent] = total
    tasks: dict[int, dict[tuple[str, ...], list[float]]] = defaultdict(lambda: defaultdict(list))
    for (task, _), returns in episodes.items():
        tasks[task][tuple(returns)].append(fmean(returns.values()))
    return {task: list(seats.values()) for task, seats in tasks.items() if len(seats) == seatings}
