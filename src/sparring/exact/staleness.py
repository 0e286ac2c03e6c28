"""`audit --staleness`: the exact bias and noise of each correction for a stale sampler, summed over all histories."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.credit import maths
from sparring.credit.importance import Importance, dppo_mask
from sparring.exact.findings import AXES, negligible, scopes_of
from sparring.exact.graph import GameGraph, NotEnumerable
from sparring.exact.histories import Histories, count_decisions, unfold
from sparring.exact.values import exact_gradient
from sparring.games import load_game
from sparring.policies.loading import load_policy_mapping
from sparring.results import Chart, Intervals, Result, Rows
from sparring.stats import Figure
from sparring.tables.table import Floats, sum_by

STEP_SIZE = 0.1
MAX_STALENESS = 1000
_ROUNDING = 1e-12  # a bias that is no larger comes from the floats
_AXES = {
    **{name: AXES[name] for name in ("bias", "scale", "noise")},
    "error": "error (mean squared, over the squared gradient)",
    "clipped": "share of decisions whose weight is truncated or masked",
}
_UNCAPPED = 1e9  # above any ratio that `Importance` gives
_IMPORTANCE = {
    "token-truncate": Importance(),
    "token-mask": Importance(mode="mask"),
    "sequence-truncate": Importance(level="sequence"),
    "sequence-mask": Importance(level="sequence", mode="mask"),
    "sequence-ratio": Importance(level="sequence", upper=_UNCAPPED),
}


@dataclass(frozen=True, kw_only=True)
class ExactFigures:
    """How one batch's estimate e compares with the exact gradient g. An undefined figure is None.

    Attributes:
        bias: 1 - cos(mean e, g).
        scale: The length of mean e along g, over that of g.
        noise: The variance of e, over the squared length of its mean.
        error: The mean squared length of e - g, over that of g. It has both bias and noise in it.
        clipped: The share of decisions whose weight is truncated or masked.
    """

    bias: float | None
    scale: float | None
    noise: float | None
    error: float | None
    clipped: float | None


@dataclass(frozen=True, kw_only=True)
class Correction(ExactFigures):
    """One correction's figures over all agents together, and under `agents` for each."""

    name: str
    agents: dict[str, ExactFigures]


@dataclass(frozen=True, kw_only=True)
class StalenessAudit(Result):
    """An audit of the corrections for a stale sampler. `audited["dppo"]` is one's figures.

    Attributes:
        histories: How many the sampler can play. Each figure is a sum over all of them.
        largest_move: The most that the updates changed an action's probability.
        zero_gradient: The agents whose exact gradient is 0 after the updates. If all are, `corrections` is empty.
    """

    game: str
    staleness: int
    step_size: float
    episodes: int
    histories: int
    largest_move: float
    zero_gradient: list[str]
    corrections: list[Correction]

    def __getitem__(self, name: str) -> Correction:
        return {correction.name: correction for correction in self.corrections}[name]

    def _rows(self) -> Rows:
        return [{"correction": x.name} | {name: getattr(x, name) for name in _AXES} for x in self.corrections]

    def _charts(self) -> dict[str, Chart]:
        title, charts = f"Corrections on {self.game}, at a staleness of {self.staleness}", dict[str, Chart]()
        for name, label in _AXES.items():
            if own := {x.name: Figure(value) for x in self.corrections if (value := getattr(x, name)) is not None}:
                charts[name] = Intervals(title=title, x_label=label, y_label="correction", series={"exact": own})
        return charts


def audit_staleness(
    game: Any, policy: Any, staleness: int, step_size: float, episodes: int, max_states: int
) -> StalenessAudit:
    """`policy` is the sampler's. The arguments are those of `audit`."""
    if not (isinstance(staleness, Integral) and 0 <= staleness <= MAX_STALENESS):
        raise SparringError(f"staleness must be a whole number from 0 to {MAX_STALENESS}, not {staleness!r}.")
    if not 0 < step_size <= 10 or episodes < 1:
        raise SparringError(f"step_size ({step_size}) must be over 0 and up to 10, and episodes ({episodes}) over 0.")
    game = load_game(game)
    graph = GameGraph(game, max_states, best_responses=False)
    if count_decisions(graph) > max_states:
        raise NotEnumerable(
            f"An audit of staleness goes through every history, and those of {graph.name} hold more decisions than "
            f"the limit of {max_states:,}. Raise it with --max-states, or shorten the game."
        )
    named = load_policy_mapping(policy if isinstance(policy, list | tuple) else [policy], game)
    with np.errstate(divide="ignore"):  # an action that is never played has the logit -inf, and keeps it
        old = _log_softmax(graph, np.log(graph.profile({agent: loaded for agent, (_, loaded) in named.items()})))
    new = updated(graph, old, staleness, step_size)

    histories = unfold(graph, np.exp(old))
    # A baseline is fitted to the batch, so it tends to the sampler's values, and not to the trained policy's.
    advantage = histories.reward_to_go - exact_gradient(graph, np.exp(old)).value[histories.choice]
    advantage[negligible(graph, np.abs(advantage))] = 0  # rounding must not give DPPO's mask a sign
    gauge = _Gauge(graph, histories, np.exp(new), episodes)
    corrections = []
    for name, weight, clipped in () if gauge.flat[0] else _weights(histories, old, new, advantage):
        whole, *each = gauge.figures(weight * advantage, clipped)
        corrections.append(Correction(name=name, agents=dict(zip(graph.agents, each, strict=True)), **vars(whole)))
    return StalenessAudit(
        game=graph.name,
        staleness=int(staleness),
        step_size=step_size,
        episodes=episodes,
        histories=len(np.unique(histories.history)),
        largest_move=float(np.abs(np.exp(new) - np.exp(old)).max()),
        zero_gradient=[agent for agent, flat in zip(graph.agents, gauge.flat[1:], strict=True) if flat],
        corrections=corrections,
    )


def updated(graph: GameGraph, logprob: Floats, updates: int, step_size: float) -> Floats:
    """[choices]: the log-probabilities after all agents have gone up their own exact gradients so many times.

    A step is scaled so that its largest entry is `step_size`, which then means the same whatever the rewards' unit.
    """
    for _ in range(updates):
        gradient = exact_gradient(graph, np.exp(logprob)).gradient
        if negligible(graph, np.linalg.norm(gradient)):
            break
        logprob = _log_softmax(graph, logprob + step_size * gradient / np.abs(gradient).max())
    return logprob


def _log_softmax(graph: GameGraph, logits: Floats) -> Floats:
    return logits - np.log(maths.total(np.exp(logits), graph.situation_of_choice() + 1))


def _weights(histories: Histories, old: Floats, new: Floats, advantage: Floats) -> Iterator[tuple[str, Floats, Any]]:
    """Each correction's name, its weight for each decision, and whether it truncated or masked that."""
    sampled, present = old[histories.choice], new[histories.choice]
    gap, never = present - sampled, np.zeros(len(advantage), bool)
    sequence = histories.history * (histories.agent.max() + 1) + histories.agent
    yield "none", np.ones(len(gap)), never
    masked = dppo_mask(np.exp(present) - np.exp(sampled), advantage)
    yield "dppo", Importance(upper=_UNCAPPED)(gap, sequence) * ~masked, masked
    for name, importance in _IMPORTANCE.items():
        yield name, importance(gap, sequence), importance.clips(gap, sequence)
    yield "full-ratio", np.exp(maths.total(gap, histories.history)), never


class _Gauge:
    """The exact mean and variance of an estimate of the gradient at `profile`, in each scope."""

    def __init__(self, graph: GameGraph, histories: Histories, profile: Floats, episodes: int) -> None:
        self._graph, self._histories, self._profile, self._episodes = graph, histories, profile, episodes
        self._situation, self._scopes = graph.situation_of_choice() + 1, scopes_of(graph)
        self._exact = exact_gradient(graph, profile).gradient[:, None] * self._scopes
        self.flat = negligible(graph, np.linalg.norm(self._exact, axis=0))
        # An agent that forgets can meet one information state twice in an episode, and the two terms then add up.
        self._same_choice, self._same_situation = (
            np.unique(histories.history * graph.choices + key, return_inverse=True)[1]
            for key in (histories.choice, self._situation[histories.choice])
        )

    def figures(self, credit: Floats, clipped: Any) -> list[ExactFigures]:
        """For each scope. `credit` is what multiplies the gradient of each decision's log-probability."""
        mean, square = self._moments(credit)
        variance = (square - mean**2).clip(0) @ self._scopes / self._episodes
        means = mean[:, None] * self._scopes
        length, exact_length = np.linalg.norm(means, axis=0), np.linalg.norm(self._exact, axis=0)
        length, exact_length = (np.where(negligible(self._graph, x), np.nan, x) for x in (length, exact_length))
        along = (means * self._exact).sum(0) / exact_length
        bias, decisions = 1 - along / length, self._expected(1.0) @ self._scopes
        figures = {
            "bias": np.where(bias < _ROUNDING, 0, bias),
            "scale": along / exact_length,
            "noise": variance / length**2,
            "error": (((means - self._exact) ** 2).sum(0) + variance) / exact_length**2,
            "clipped": self._expected(clipped) @ self._scopes / np.where(decisions > 0, decisions, np.nan),
        }
        return [
            ExactFigures(**{name: float(x[scope]) if np.isfinite(x[scope]) else None for name, x in figures.items()})
            for scope in range(len(self.flat))
        ]

    def _moments(self, credit: Floats) -> tuple[Floats, Floats]:
        """[choices]: the mean and the mean square of one episode's estimate.

        Its entry for a choice is T - p U: the episode's credit for that choice, less the choice's probability times
        the episode's credit for all choices of its information state.
        """
        p, t = self._profile, self._expected(credit)
        tt = self._expected(credit * maths.total(credit, self._same_choice))
        tu = self._expected(credit * maths.total(credit, self._same_situation))
        u, uu = maths.total(t, self._situation), maths.total(tu, self._situation)
        return t - p * u, tt - 2 * p * tu + p**2 * uu

    def _expected(self, values: Any) -> Floats:
        """[choices]: the mean over the sampler's episodes of the sum of `values` over the decisions with each."""
        return sum_by(self._histories.choice, self._histories.probability * values, self._graph.choices)
