"""What an audit measures and returns: each estimator's alignment, bias and noise, with jackknife intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sparring.credit.invariances import Violation
from sparring.exact.graph import GameGraph
from sparring.exact.simulation import Batches
from sparring.exact.values import ExactGradient
from sparring.results import Chart, Intervals, Result, Rows, Scatter, columns_of
from sparring.results.charts import MEANS
from sparring.stats import Figure, t_quantile
from sparring.tables.table import Floats

_NEGLIGIBLE = 1e-9
_ROUNDING = 1e-9  # a bias that is no larger comes from the floats
_CLEAR = 10  # the mean has a direction only once its square is this many times its own variance
AXES = {
    "alignment": "alignment (mean cosine with the exact gradient)",
    "bias": "bias (1 - cosine of the mean estimate)",
    "scale": "scale (1 is the exact gradient's length)",
    "noise": "noise (variance over squared mean)",
    "advantage_error": "advantage error (share of the exact mean square)",
}


class Moments(NamedTuple):
    """Sums over a block of batches. Each field is [blocks, scopes], but `estimates` is [blocks, choices]."""

    batches: Floats
    cosines: Floats
    squares: Floats
    own_squares: Floats  # these three are about the advantages, row by row
    products: Floats
    exact_squares: Floats
    estimates: Floats


def scopes_of(graph: GameGraph) -> Floats:
    """[choices, scopes]: 1 where a choice counts. Scope 0 is all agents together, and then comes each."""
    situation = graph.situation_of_choice()
    owner = np.array([graph.agents.index(agent) for agent, _ in graph.situations])[situation]
    scopes = np.column_stack([owner >= 0, owner[:, None] == np.arange(len(graph.agents))]) * 1.0
    scopes[situation < 0] = 0
    return scopes


def negligible(graph: GameGraph, length: Any) -> Any:
    """Whether a gradient of this length is 0 but for rounding."""
    return length <= _NEGLIGIBLE * np.abs(graph.reward).max()


class Gauge:
    """Compares estimated gradients with the exact one, in each scope."""

    def __init__(self, graph: GameGraph, profile: Floats, exact: ExactGradient) -> None:
        self._profile, self._exact = profile, exact
        self._situation, self._first = graph.situation_of_choice(), graph.first_choice
        self._scopes = scopes_of(graph)
        self._toward = exact.gradient[:, None] * self._scopes
        length = np.linalg.norm(self._toward, axis=0)
        self.flat = negligible(graph, length)
        self._length = np.where(self.flat, np.nan, length)

    def measure(self, sample: Batches, advantage: Floats, batches: int, episodes: int) -> Moments:
        """One block's sums. The gradient of log softmax is 1 at the action, minus the probabilities."""
        size = len(self._profile)
        taken = np.bincount(sample.batch * size + sample.choice, advantage / episodes, batches * size).reshape(-1, size)
        estimates = taken - self._profile * np.add.reduceat(taken, self._first, axis=1)[:, self._situation]
        squares = estimates**2 @ self._scopes
        cosines = estimates @ self._toward / self._length / np.sqrt(squares).clip(1e-300)
        exact = self._exact.advantage[sample.choice]
        rows = [np.bincount(sample.choice, x, size) @ self._scopes for x in (advantage**2, advantage * exact, exact**2)]
        counts = np.full(len(self.flat), batches)
        return Moments._make([counts, cosines.sum(0), squares.sum(0), *rows, estimates.sum(0)])

    def figures(self, blocks: list[Moments]) -> dict[str, Floats]:
        """[1 + blocks, scopes] for each figure: from all blocks, and then with each left out. NaN: undefined."""
        stacked = (np.array(field) for field in zip(*blocks, strict=True))
        sums = Moments(*(np.vstack([field.sum(0), field.sum(0) - field]) for field in stacked))
        with np.errstate(divide="ignore", invalid="ignore"):
            mean = sums.estimates / sums.batches[:, :1]
            along, raw_square = mean @ self._toward / self._length, mean**2 @ self._scopes
            variance = (sums.squares - sums.batches * raw_square).clip(0) / (sums.batches - 1)
            square = raw_square - variance / sums.batches  # or noise in the mean would pass for bias
            clear = square[0] > _CLEAR * variance[0] / sums.batches[0]
            square = np.where(clear & (square > 0) & ~self.flat, square, np.nan)
            fit = np.nan_to_num(sums.products.clip(0) ** 2 / (sums.own_squares * sums.exact_squares))
            return {
                "alignment": sums.cosines / sums.batches,
                "bias": 1 - along / np.sqrt(square),
                "scale": along / self._length,
                "noise": variance / square,
                "advantage_error": np.where(self.flat, np.nan, 1 - fit),
            }


def jackknife(values: Floats) -> tuple[float | None, tuple[float, float] | None]:
    """A figure and its 95% confidence interval, from its value on all blocks and then with each left out."""
    whole, others = float(values[0]), values[1:]
    if not np.isfinite(values).all():
        return whole if np.isfinite(whole) else None, None
    margin = float(t_quantile(len(others) - 1) * others.std() * np.sqrt(len(others) - 1))
    return whole, (whole - margin, whole + margin)


@dataclass(frozen=True, kw_only=True)
class Figures:
    """How an estimate compares with the exact gradient g, with e one batch's estimate. An undefined figure is None.

    Attributes:
        alignment: The mean of cos(e, g): does a batch of this size point the right way?
        bias: 1 - cos(mean e, g), corrected for sampling noise, so it can come out a little under 0.
        scale: The length of mean e along g, over that of g.
        noise: The variance of e, over the squared length of its mean.
        advantage_error: The share of the exact advantages' mean square that is left after the best rescaling.
        intervals: The 95% confidence interval, by the jackknife, of each.
    """

    alignment: float | None
    bias: float | None
    scale: float | None
    noise: float | None
    advantage_error: float | None
    intervals: dict[str, tuple[float, float] | None]

    def figure(self, name: str) -> Figure | None:
        """One of them with its interval."""
        value = getattr(self, name)
        return None if value is None else Figure(value, *self.intervals.get(name) or ())

    @property
    def biased(self) -> bool:
        """Whether the interval of the bias leaves out 0."""
        interval = self.intervals["bias"]
        return interval is not None and interval[0] > _ROUNDING

    @property
    def bias_decimals(self) -> int:
        """How many to print, so that the bias reads larger than its ± exactly if it is `biased`."""
        decimals, interval = 4, self.intervals["bias"]
        if self.bias is not None and interval and self.biased:
            while round(self.bias, decimals) == round(self.bias - interval[0], decimals):
                decimals += 1
        return decimals


@dataclass(frozen=True, kw_only=True)
class Finding(Figures):
    """One method's figures, over all agents together.

    Attributes:
        method: Its name.
        agents: The same for each agent.
        difference: Each figure minus that of the method it is compared with, paired by batch.
        invariances: Whether each of its claims held.
        violations: For each claim, the largest difference that it found in an advantage.
    """

    method: str
    agents: dict[str, Figures]
    difference: Figures
    invariances: dict[str, bool]
    violations: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Audited(Result):
    """An audit. `audited["grpo"]` is one method's finding.

    Attributes:
        zero_gradient: The agents whose exact gradient is 0, as at an equilibrium. If all are, `methods` is empty.
        not_applicable: Why each method that is not in `methods` could not be run.
        warmed_up: For each method that keeps state, how many other batches it learnt from before it was measured.
        policies: The name of each agent's policy. Empty in an audit that was saved without them.
    """

    game: str
    episodes: int
    group_size: int
    batches: int
    against: str
    zero_gradient: list[str]
    methods: list[Finding]
    not_applicable: dict[str, str]
    warmed_up: dict[str, int] = field(default_factory=dict)
    policies: dict[str, str] = field(default_factory=dict)

    def __getitem__(self, method: str) -> Finding:
        return {found.method: found for found in self.methods}[method]

    @property
    def warmup_note(self) -> str:
        """A sentence that says who was warmed up, or nothing."""
        if not self.warmed_up:
            return ""
        batches = max(self.warmed_up.values())
        return (
            f"Warmed up on {batches:,} earlier {'batch' if batches == 1 else 'batches'}: {', '.join(self.warmed_up)}."
        )

    def _rows(self) -> Rows:
        rows = []
        for found in self.methods:
            row: dict[str, Any] = {"method": found.method}
            for name in AXES:
                row |= columns_of(found.figure(name), name)
            rows.append(row | {"biased": found.biased})
        return rows

    def _charts(self) -> dict[str, Chart]:
        title, charts = f"Audit on {self.game}", dict[str, Chart]()
        ranked = sorted(self.methods, key=lambda found: -(found.alignment or 0))
        figures = {name: {x.method: figure for x in ranked if (figure := x.figure(name))} for name in AXES}
        for name, own in figures.items():
            if own:
                charts[name] = Intervals(title=title, x_label=AXES[name], y_label="estimator", series={MEANS: own})
        noise, bias = figures["noise"], figures["bias"]
        if points := {method: (noise[method], bias[method]) for method in noise if method in bias}:
            charts["bias-noise"] = Scatter(title=title, x_label=AXES["noise"], y_label=AXES["bias"], points=points)
        return charts

    def _notes(self) -> list[str]:
        flat = [f"The exact gradient of {agent} is 0, so there is none to estimate." for agent in self.zero_gradient]
        return [*flat, self.warmup_note] if self.warmed_up else flat


def finding(
    method: str,
    own: Mapping[str, Floats],
    other: Mapping[str, Floats],
    agents: Sequence[str],
    invariances: Mapping[str, Violation] | None,
) -> Finding:
    return Finding(
        method=method,
        **_figures(own, 0),
        agents={agent: Figures(**_figures(own, scope)) for scope, agent in enumerate(agents, 1)},
        difference=Figures(**_summary({name: own[name] - other[name] for name in own}, 0)),
        invariances={claim: found.holds for claim, found in (invariances or {}).items()},
        violations={claim: found.size for claim, found in (invariances or {}).items()},
    )


def _figures(figures: Mapping[str, Floats], scope: int) -> dict[str, Any]:
    """No bias is below 0. When the mean happens to fall very near g, the jackknife alone would say that it is."""
    summary = _summary(figures, scope)
    if interval := summary["intervals"]["bias"]:
        summary["intervals"]["bias"] = (interval[0], max(interval[1], 0.0))
    return summary


def _summary(figures: Mapping[str, Floats], scope: int) -> dict[str, Any]:
    results = {name: jackknife(values[:, scope]) for name, values in figures.items()}
    return {name: x for name, (x, _) in results.items()} | {"intervals": {n: i for n, (_, i) in results.items()}}
