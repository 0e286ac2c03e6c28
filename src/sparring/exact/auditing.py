"""`audit`: compares the policy gradients that estimators give with the exact one."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from itertools import pairwise
from typing import Any, overload

import numpy as np

from sparring.core import registry
from sparring.core.errors import SparringError, unknown
from sparring.core.seeding import derive
from sparring.credit.estimator import BrokenEstimator, Estimator, asked_for, needs_of, run
from sparring.credit.invariances import Violation, check_invariances
from sparring.exact.findings import Audited, Finding, Gauge, Moments, finding
from sparring.exact.graph import MAX_STATES, GameGraph
from sparring.exact.simulation import Batches, BatchSampler
from sparring.exact.staleness import STEP_SIZE, StalenessAudit, audit_staleness
from sparring.exact.values import exact_gradient
from sparring.games import load_game
from sparring.play.config import check_groups
from sparring.policies.loading import load_policy_mapping
from sparring.tables import Steps
from sparring.tables.schema import COLUMNS
from sparring.tables.table import Floats, Ints

Runner = Callable[[Estimator, Steps, Ints], Floats]

ORACLE = "oracle"
_BATCHES_TRIED = 8
_DEFAULT_EPISODES = 2**19  # over all batches
_BLOCKS = 40
_WARMUP_BLOCK = 2**14  # episodes that are drawn at once
_LARGEST_BLOCK = 2**22  # batches times choices


@overload
def audit(game: Any, *methods: Any, staleness: None = None, **settings: Any) -> Audited: ...
@overload
def audit(game: Any, *methods: Any, staleness: int, **settings: Any) -> StalenessAudit: ...
def audit(  # type: ignore[misc]
    game: Any,
    *methods: Any,
    policy: Any = "random",
    episodes: int = 64,
    group_size: int = 8,
    batches: int | None = None,
    warmup: int = 100,
    against: str = "reinforce",
    value_noise: float = 0.0,
    seed: int = 0,
    staleness: int | None = None,
    step_size: float = STEP_SIZE,
    max_states: int = MAX_STATES,
    progress: Callable[[int, int], None] = lambda done, batches: None,
) -> Audited | StalenessAudit:
    """Measure how well estimators point along the exact policy gradient, all on the same batches.

    With `staleness`, give instead the exact bias and noise of each correction for a stale sampler.

    Args:
        game: One that can be enumerated.
        methods: Names such as `gigpo(gamma=1)` or `file.py:Class`, or estimators. By default the whole catalogue.
            `reinforce` and `oracle`, the exact advantage, are always there.
        policy: One whose probabilities are known, or a list with one for each agent.
        episodes: In each batch.
        group_size: How many episodes share one seed.
        batches: By default as many as hold half a million episodes.
        warmup: An estimator with a `state_dict` first learns from so many other batches, which are not measured.
        against: The method from which paired differences are taken.
        value_noise: The standard deviation of the error in each state's value, for methods with a critic.
        seed: The same seed gives the same batches.
        staleness: `policy` plays the episodes, and the gradient is wanted so many exact updates later.
        step_size: How far each of those updates moves the logit that moves most.
        max_states: A larger game is refused.
        progress: Told how many of the batches are done.
    """
    if staleness is not None:
        unused = {"group_size": group_size, "batches": batches, "against": against, "value_noise": value_noise}
        unused |= {"warmup": warmup}
        _refuse("with staleness, which sums over all histories with one exact baseline", method=methods, **unused)
        return audit_staleness(game, policy, staleness, step_size, episodes, max_states)
    _refuse("without staleness", step_size=step_size)
    check_groups(episodes, group_size)
    batches = max(_DEFAULT_EPISODES // episodes, _BLOCKS) if batches is None else batches
    if batches < 3 or warmup < 0 or not 0 <= value_noise < np.inf:
        raise SparringError(
            f"batches ({batches}) must be 3 or more, and warmup ({warmup}) and value_noise ({value_noise}) 0 or more."
        )
    trials = _trials(methods or list(registry.names("estimator")))
    if against not in trials:
        raise unknown("method to compare against:", against, trials)
    game = load_game(game)
    graph = GameGraph(game, max_states, best_responses=False)
    named = load_policy_mapping(policy if isinstance(policy, list | tuple) else [policy], game)
    policies = {agent: loaded for agent, (_, loaded) in named.items()}
    profile = graph.profile(policies)
    exact = exact_gradient(graph, profile)
    sampler = BatchSampler(graph, profile, exact, value_noise, derive(seed, "audit"))
    gauge = Gauge(graph, profile, exact)
    for trial in trials.values():
        if "embedding" in asked_for(trial.estimator):
            trial.embeddings = sampler.embeddings(policies, getattr(trial.estimator, "layer", -1))
    learners = {name: trial for name, trial in trials.items() if warmup and hasattr(trial.estimator, "state_dict")}
    apart = partial(BatchSampler, graph, profile, exact, value_noise, derive(seed, "audit", "warmup"))
    _warm_up(learners.values(), apart, warmup, episodes, group_size)

    blocks: dict[str, list[Moments]] = {name: [] for name in trials}
    count = min(batches, max(_BLOCKS, batches * graph.choices // _LARGEST_BLOCK))
    numbered = [] if gauge.flat[0] else np.array_split(np.arange(batches), count)  # a zero gradient has no direction
    for block in numbered:
        sample = sampler.draw(len(block), episodes, group_size)
        for name, trial in trials.items():
            advantage = exact.advantage[sample.choice] if name == ORACLE else trial.advantages(sample)
            if advantage is not None:
                blocks[name].append(gauge.measure(sample, advantage, len(block), episodes))
        progress(int(block[-1]) + 1, batches)

    if reason := trials[against].obstacle:
        raise SparringError(f"Cannot compare against {against}: {reason}")
    return Audited(
        game=graph.name,
        episodes=episodes,
        group_size=group_size,
        batches=batches,
        against=against,
        policies={agent: name for agent, (name, _) in named.items()},
        zero_gradient=[agent for agent, flat in zip(graph.agents, gauge.flat[1:], strict=True) if flat],
        methods=_findings(trials, blocks, gauge, graph.agents, against),
        not_applicable={name: trial.obstacle for name, trial in trials.items() if trial.obstacle},
        warmed_up={name: warmup for name, trial in learners.items() if blocks[name] and not trial.obstacle},
    )


def _refuse(where: str, **settings: Any) -> None:
    """A setting that was changed, and would have no effect."""
    defaults = {"method": ()} | {name: given.default for name, given in signature(audit).parameters.items()}
    for name, value in settings.items():
        if value != defaults[name]:
            raise SparringError(f"{name} has no use {where}. Leave it out.")


@dataclass
class _Trial:
    """One estimator's way through the batches. `obstacle` says why it dropped out."""

    estimator: Any
    embeddings: Any = None
    obstacle: str = ""
    invariances: Mapping[str, Violation] | None = None
    _runner: Runner | None = None

    def advantages(self, sample: Batches, *, warming_up: bool = False) -> Floats | None:
        steps = sample.steps
        if self.embeddings is not None:
            steps = steps.with_columns({"embedding": self.embeddings.take(sample.choice)})
        if missing := [name for name in needs_of(self.estimator) if name not in steps]:
            about = f" ({COLUMNS[missing[0]].meaning})" if missing[0] in COLUMNS else ""
            self.obstacle = "It works on tokens." if "token" in missing[0] else f"It needs {missing[0]}{about}."
        if self.obstacle:
            return None
        try:
            if warming_up:  # the claims are checked afterwards, when it has a state to break them with
                return one_by_one(self.estimator, steps, sample.batch)
            if self._runner is None:
                self._runner = fastest_runner(self.estimator, steps, sample.batch)
                self.invariances = check_invariances(self.estimator, steps.take(steps["group"] < 64))
            return self._runner(self.estimator, steps, sample.batch)
        except BrokenEstimator:
            raise
        except SparringError as error:
            self.obstacle = str(error)
            return None


def _warm_up(
    trials: Collection[_Trial], new_sampler: Callable[[], BatchSampler], batches: int, episodes: int, group_size: int
) -> None:
    """The draws are a sampler's own, so that the batches which are measured stay the same."""
    if not trials:
        return
    sampler, size = new_sampler(), max(_WARMUP_BLOCK // episodes, 1)
    for done in range(0, batches, size):
        sample = sampler.draw(min(size, batches - done), episodes, group_size)
        for trial in trials:
            trial.advantages(sample, warming_up=True)


def _trials(methods: Sequence[Any]) -> dict[str, _Trial]:
    trials = {"reinforce": _Trial(registry.build("estimator", "reinforce")), ORACLE: _Trial(None)}
    for method in methods:
        if isinstance(method, str):
            name = method
        else:
            name = getattr(method, "__name__", None) or type(method).__name__
            name = str(method) if isinstance(method, Mapping) else name
            name += f" #{len(trials) - 1}" if name in trials else ""
        if name not in trials:
            trials[name] = _Trial(registry.build("estimator", method))
    return trials


def _findings(
    trials: Mapping[str, _Trial], blocks: Mapping[str, list[Moments]], gauge: Gauge, agents: Sequence[str], against: str
) -> list[Finding]:
    figures = {name: gauge.figures(blocks[name]) for name in trials if blocks[name] and not trials[name].obstacle}
    return [finding(name, own, figures[against], agents, trials[name].invariances) for name, own in figures.items()]


def fastest_runner(estimator: Estimator, steps: Steps, batch: Ints) -> Runner:
    """A way to run all batches in one call, if a trial shows that it changes nothing; else one call each.

    No trial can vouch for an estimator with state. It must say that it `streams`, episode by episode.
    """
    tried, twin = batch < _BATCHES_TRIED, copy.deepcopy(estimator)
    steps, batch, before = steps.take(tried), batch[tried], repr(getattr(twin, "__dict__", None))
    expected = one_by_one(twin, steps, batch)
    runners: list[Runner] = [_as_policies, _in_a_row]
    if hasattr(twin, "state_dict") or repr(getattr(twin, "__dict__", None)) != before:
        runners = [_in_a_row] if getattr(twin, "streams", False) else []
    if batch.max() + 1 < _BATCHES_TRIED or not expected.any():  # too little to try them on
        return one_by_one
    for runner in runners:
        try:
            if np.allclose(runner(copy.deepcopy(estimator), steps, batch), expected, rtol=1e-7, atol=1e-9):
                return runner
        except SparringError:
            continue
    return one_by_one


def one_by_one(estimator: Estimator, steps: Steps, batch: Ints) -> Floats:
    bounds = pairwise([0, *np.flatnonzero(np.diff(batch)) + 1, len(batch)])
    return np.concatenate([_in_a_row(estimator, steps.slice(*bound), batch) for bound in bounds])


def _as_policies(estimator: Estimator, steps: Steps, batch: Ints) -> Floats:
    """For one that never pools the rows of different policies, and keeps no state."""
    return run(estimator, steps.with_columns({"policy": batch}))["advantage"]


def _in_a_row(estimator: Estimator, steps: Steps, batch: Ints) -> Floats:
    """For one that looks only within a group, or only back."""
    return run(estimator, steps)["advantage"]
