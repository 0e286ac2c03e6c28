"""What an audit returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparring.credit.invariances import Violation
from sparring.exact.moments import jackknife
from sparring.tables.table import Floats

_ROUNDING = 1e-9  # a bias that is no larger comes from the floats


@dataclass(frozen=True, kw_only=True)
class Figures:
    """With g the exact gradient and e one batch's estimate. A figure is None where it is undefined.

    Attributes:
        alignment: The mean of cos(e, g): does a batch of this size point the right way?
        bias: 1 - cos(mean e, g), corrected for sampling noise, so it can come out a little under 0.
        scale: The length of mean e along g, over that of g.
        noise: The variance of e, over the squared length of its mean.
        advantage_error: The share of the exact advantages' mean square that is left after the best rescaling.
        intervals: The 95% jackknife interval of each.
    """

    alignment: float | None
    bias: float | None
    scale: float | None
    noise: float | None
    advantage_error: float | None
    intervals: dict[str, tuple[float, float] | None]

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
        difference: Each figure less that of the method it is set against, paired by batch.
        invariances: Whether each of its claims held.
        violations: For each claim, the largest difference that it found in an advantage.
    """

    method: str
    agents: dict[str, Figures]
    difference: Figures
    invariances: dict[str, bool]
    violations: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Audited:
    """An audit. `audited["grpo"]` is one method's finding.

    Attributes:
        zero_gradient: The agents whose exact gradient is 0, as at an equilibrium. If all are, `methods` is empty.
        not_applicable: Why each method that is not in `methods` could not be run.
    """

    game: str
    episodes: int
    group_size: int
    batches: int
    against: str
    zero_gradient: list[str]
    methods: list[Finding]
    not_applicable: dict[str, str]

    def __getitem__(self, method: str) -> Finding:
        return {found.method: found for found in self.methods}[method]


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
