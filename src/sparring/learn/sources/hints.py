"""Hinted rollouts: a wrapper that sees how each group went, and plays its task again with a demonstration's help."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby, islice
from math import ceil
from statistics import fmean

from sparring.core.errors import SparringError
from sparring.core.seeding import uniform
from sparring.games import Game
from sparring.games.base import GameInfo, name_of, scoring_of
from sparring.learn.config import Config
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.demonstrator import Demonstration, FieldDemonstrator, PolicyDemonstrator
from sparring.learn.sources.hinted_play import Try, play_hinted, returns_of, with_hinted
from sparring.learn.sources.providers import needs_forks
from sparring.learn.sources.rollouts import RolloutBatch, RolloutPlan, RolloutSource, RolloutWrapper
from sparring.play.config import EpisodeSpec, PolicyMapping
from sparring.play.episode import Episode
from sparring.policies.base import HasPrompts, knows_probabilities
from sparring.policies.hinted import Hint


@dataclass
class _Group:
    """A group on its way through an update. `shown` is the share of its demonstration that it gets."""

    episodes: list[Episode]
    demonstration: Demonstration = field(default_factory=dict)
    shown: float = 0.0

    @property
    def spec(self) -> EpisodeSpec:
        return self.episodes[0].spec

    @property
    def length(self) -> int:
        return max(map(len, self.demonstration.values()), default=0)


@dataclass
class _Extra:
    """What an update plays beyond its first tries, and the episode numbers that are left for that."""

    plan: RolloutPlan
    numbers: Iterator[int]
    episodes: list[Episode] = field(default_factory=list)


class HintedRollouts(RolloutWrapper):
    """Plays each group's first tries without help, and leaves the rest to a subclass.

    Attributes:
        resolved: Its settings, with the demonstrator written out.
    """

    def __init__(
        self, source: RolloutSource, config: Config, policies: Sequence[PolicyMapping], trained: Sequence[TrainedPolicy]
    ) -> None:
        super().__init__(source)
        assert config.hints
        self._settings, self._size, self._trained = config.hints, config.group_size, trained
        self._first_update = config.warm_updates + 1
        for obstacle in self._obstacles(config, policies):
            raise SparringError(obstacle)
        kind = PolicyDemonstrator if self._settings.field is None else FieldDemonstrator
        self._demonstrator = kind(self._settings, self.games, trained)
        self.resolved = self._settings.model_dump() | {"demonstrator": self._demonstrator.resolved}

    @property
    def _unhinted(self) -> int:
        """How many of a group's episodes are played first."""
        return self._size

    def play(self, plan: RolloutPlan) -> RolloutBatch:
        first = [spec for index, spec in enumerate(plan.specs) if index % self._size < self._unhinted]
        batch = replace(self.source.play(replace(plan, specs=first)), plan=plan)
        groups = [_Group([*own]) for _, own in groupby(batch.episodes, lambda episode: episode.spec.group)]
        extra = _Extra(plan, count(max(spec.episode for spec in plan.specs) + 1))
        self._help(groups, extra)
        episodes = [episode for group in groups for episode in group.episodes]
        batch = with_hinted(batch, episodes, extra.episodes, self._trained)
        return replace(batch, metrics={**batch.metrics, "hints/share": fmean(group.shown for group in groups)})

    @abstractmethod
    def _help(self, groups: Sequence[_Group], extra: _Extra) -> None:
        """Give each group the episodes that it is to be trained on."""

    def _demonstrate(self, groups: Sequence[_Group], extra: _Extra) -> None:
        specs = [group.spec._replace(episode=next(extra.numbers)) for group in groups]
        demonstrations, episodes = self._demonstrator(specs, extra.plan.rollout_config)
        extra.episodes += episodes
        for group, demonstration in zip(groups, demonstrations, strict=True):
            group.demonstration = demonstration
        if groups and not any(demonstrations) and extra.plan.update == self._first_update:
            logging.getLogger("sparring").warning(
                "No task of the first batch has a demonstration with a return above hints.hard_below=%g, so none got "
                "a hint.",
                self._settings.hard_below,
            )

    def _play(self, tries: Sequence[Try], extra: _Extra) -> Iterator[Episode]:
        episodes = play_hinted(tries, extra.plan, self._trained)
        extra.episodes += episodes
        return iter(episodes)

    def _obstacles(self, config: Config, policies: Sequence[PolicyMapping]) -> Iterator[str]:
        if config.resample:
            yield "`hints` and `resample` both decide what becomes of a group that all failed. Set resample=0."
        if config.max_staleness:
            yield "Hinted rollouts cannot overlap the update. Set max_staleness=0."
        if any(map(needs_forks, self._trained)):
            yield "This estimator branches off from its episodes, which a hint cannot follow. Choose another."
        for game, mapping in zip(self.games, policies, strict=True):
            students = [label for label, _ in mapping.values() if any(label == own.name for own in self._trained)]
            yield from _obstacles_in(game, len(students))


class AdaptivePrefixes(HintedRollouts):
    """ADHint's rollouts: the harder a task proves for half of its group, the longer the other half's prefix.

        w = w_min + (w_max - w_min) * D + noise,  D = 1 - mean(R of the unhinted)

    The first floor(w * L) of a demonstration's L moves are forced. In free text, so is the share of the next reply
    that is left over.

    Paper: arXiv:2512.13095.
    Follows: a summary of the paper; the defaults, and counting in moves, are our own.
    """

    @property
    def _unhinted(self) -> int:
        return ceil(self._size / 2)

    def _help(self, groups: Sequence[_Group], extra: _Extra) -> None:
        shares = {group.spec.group: self._share(group) for group in groups}
        self._demonstrate([group for group in groups if shares[group.spec.group]], extra)
        tries: list[Try] = []
        for index, group in enumerate(groups):
            group.shown = shares[group.spec.group] if group.demonstration else 0.0
            hints = {agent: Hint(moves=x, forced=group.shown * len(x)) for agent, x in group.demonstration.items()}
            tries += [(spec, hints) for spec in extra.plan.specs[index * self._size :][self._unhinted : self._size]]
        played = self._play(tries, extra)
        for group in groups:
            group.episodes += map(_unhinted_unless_forced, islice(played, self._size - self._unhinted))

    def _share(self, group: _Group) -> float:
        settings, returns = self._settings, returns_of(group.episodes, self._trained)
        if not returns:
            return 0.0
        difficulty = _clipped(1 - fmean(returns))
        noise = settings.noise * (2 * uniform(group.spec.group_seed, group.spec.group, "hint") - 1)
        return _clipped(settings.w_min + (settings.w_max - settings.w_min) * difficulty + noise)

    def _obstacles(self, config: Config, policies: Sequence[PolicyMapping]) -> Iterator[str]:
        yield from super()._obstacles(config, policies)
        if self._size < 2:
            yield "A prefix goes to half of each group, so set group_size to 2 or more, such as 8."


class ShortestPlans(HintedRollouts):
    """ActGuide's rollouts: a group that all failed is replaced by one that is shown the shortest plan that helps.

    A bisection finds how many of the demonstration's moves that takes. The rows keep the prompt without the plan, and
    the log-probabilities with it, so that

        ratio = policy(token | plain prompt) / old policy(token | prompt with the plan)

    Paper: arXiv:2605.12004.
    Follows: the authors' code; the wording of the plan, and the mixture that a table or network plays, are our own.
    """

    def _help(self, groups: Sequence[_Group], extra: _Extra) -> None:
        hard = [group for group in groups if self._succeeded(group.episodes) is False]
        self._demonstrate(hard, extra)
        hard = [group for group in hard if group.demonstration]
        lengths = self._shortest(hard, extra)
        for group, length, episodes in zip(hard, lengths, self._guided(hard, lengths, self._size, extra), strict=True):
            group.episodes, group.shown = episodes, length / group.length

    def _shortest(self, groups: Sequence[_Group], extra: _Extra) -> list[int]:
        """All groups are probed together, so that a model gets whole batches."""
        low, high = [0] * len(groups), [group.length for group in groups]
        for _ in range(self._settings.probes):
            middles = {i: (low[i] + high[i]) // 2 for i in range(len(groups)) if low[i] < high[i]}
            probes = self._guided([groups[i] for i in middles], [*middles.values()], self._settings.tries, extra)
            for (i, middle), episodes in zip(middles.items(), probes, strict=True):
                low[i], high[i] = (low[i], middle) if self._succeeded(episodes) else (middle + 1, high[i])
        return low

    def _guided(self, groups: Sequence[_Group], lengths: Sequence[int], n: int, extra: _Extra) -> list[list[Episode]]:
        """For each group, n episodes with a plan of its length. New numbers keep them from repeating its failures."""
        tries: list[Try] = []
        for group, length in zip(groups, lengths, strict=True):
            plans = {agent: moves[:length] for agent, moves in group.demonstration.items() if length}
            hints = {agent: Hint(moves=x, text=self._settings.prompt, hidden=True) for agent, x in plans.items()}
            tries += [(group.spec._replace(episode=next(extra.numbers)), hints) for _ in range(n)]
        played = self._play(tries, extra)
        return [[*islice(played, n)] for _ in groups]

    def _succeeded(self, episodes: Sequence[Episode]) -> bool | None:
        """None if all are missing data."""
        returns = returns_of(episodes, self._trained)
        return max(returns) > self._settings.hard_below if returns else None

    def _obstacles(self, config: Config, policies: Sequence[PolicyMapping]) -> Iterator[str]:
        yield from super()._obstacles(config, policies)
        if not all(isinstance(own.policy, HasPrompts) or knows_probabilities(own.policy) for own in self._trained):
            yield "A plan needs a policy that reads, or that picks among listed actions. Set hints.mode=prefix."


def with_hints(
    source: RolloutSource, config: Config, policies: Sequence[PolicyMapping], trained: Sequence[TrainedPolicy]
) -> HintedRollouts:
    kind = AdaptivePrefixes if config.hints and config.hints.mode == "prefix" else ShortestPlans
    return kind(source, config, policies, trained)


def check_hints(config: Config, trained: Sequence[TrainedPolicy]) -> None:
    if not config.hints and any("forced" in own.needs for own in trained):
        raise SparringError(
            "This estimator needs hinted rollouts. Add --set hints.demonstrator=POLICY, or for a field of the task's "
            "row --set hints.demonstrator=field:NAME."
        )


def _obstacles_in(game: Game, students: int) -> Iterator[str]:
    if GameInfo(game).outside_agent:
        yield "An outside agent writes its own prompts and makes its own moves, so `hints` cannot reach it."
    if GameInfo(game).score_group:
        yield f"{name_of(game)} scores a group as a whole, and `hints` plays it in parts. Leave out one of the two."
    if students > 1 and scoring_of(game) != "team":
        yield (
            f"`hints` helps where the trained agents fail, and in {name_of(game)} they are rivals. Give all but one a "
            "frozen policy, in [roles]."
        )


def _unhinted_unless_forced(episode: Episode) -> Episode:
    """A share too small for one move or token has forced nothing."""
    if not any("forced" in said for said in episode.columns):
        episode.columns = [{name: x for name, x in said.items() if name != "hinted"} for said in episode.columns]
    return episode


def _clipped(share: float) -> float:
    return min(max(share, 0.0), 1.0)
