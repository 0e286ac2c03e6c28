"""Plays many episodes side by side, so that each policy gets its requests in one batch."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import closing
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from sparring.core.errors import CRASH, Fatal, Outage, Quit, SparringError, crashes_ignored
from sparring.distributed.pieces import Progress, spread
from sparring.play.config import EpisodeSpec, PolicyMapping, RolloutConfig, batches, repeat_for_seatings
from sparring.play.episode import PAUSED, Episode
from sparring.play.forfeits import Forfeits
from sparring.play.replay import check_repeatable
from sparring.play.tabulation import Played, tabulate
from sparring.play.timeout import Timeout, is_self_contained, timed
from sparring.policies.base import HasStates, forget
from sparring.policies.dispatch import decide
from sparring.tables import Results, Steps

_Table = TypeVar("_Table", Steps, Results)


def score_group(group: Sequence[Episode]) -> None:
    """Pay ended episodes of one group by their game's `score_group`. Only those that make it raise bear the crash."""
    if not (group := [episode for episode in group if not episode.fault and not episode.failed]):
        return
    game: Any = group[0].spec.game
    try:
        outcomes = list(game.score_group([episode.state for episode in group]))
    except CRASH as error:
        culprits = [] if isinstance(error, Outage | Fatal) else [e for e in group if _crashes_alone(game, e)]
        for episode in culprits or group:
            episode.crashed(error)
        score_group(group)
        return
    if len(outcomes) != len(group):
        raise SparringError(f"score_group gave {len(outcomes)} outcomes for {len(group)} episodes.")
    for episode, outcome in zip(group, outcomes, strict=True):
        episode.guarded(partial(episode.pay, outcome))


def _crashes_alone(game: Any, episode: Episode) -> bool:
    with crashes_ignored():
        list(game.score_group([episode.state]))
        return False
    return True


TIMEOUT = ContextVar(
    "TIMEOUT", default=RolloutConfig().timeout
)  # of the episodes in progress, for a policy that searches
_FAILED_AT_FIRST = 32  # episodes, after which no more are tried
_STUCK_AT_FIRST = 5  # groups, after which no more are waited for


class AllFailed(SparringError):
    """Not one episode of a batch could be played."""


def run(
    specs: Sequence[EpisodeSpec],
    rollout_config: RolloutConfig,
    progress: Progress = lambda episodes: None,
    *,
    steps: bool = True,
) -> Played:
    """Play the episodes, and report those that fail. `progress` is told whenever some of them end.

    Without `steps` only the results are kept.
    """
    forfeits, parts = _forfeits(rollout_config), list[Played]()
    troubled: list[Episode] = []
    waiting: list[Episode] = []  # for the price of a forfeit, which all episodes bear on
    count = 0
    for batch in batches(specs, rollout_config.at_once):
        try:
            episodes = _play(batch, rollout_config, progress, forkable=False)
        except Quit as reason:
            if not count:
                raise
            logging.getLogger("sparring").warning("%s The %d that were finished are kept.", reason, count)
            break
        forfeits.observe(episodes)
        troubled += [episode for episode in episodes if episode.failed or episode.debtors]
        count += len(episodes)
        if len(troubled) == count >= _FAILED_AT_FIRST and all(episode.failed for episode in troubled):
            break
        if waiting or any(episode.debtors for episode in episodes):
            waiting += episodes
        else:
            parts.append(tabulate(episodes, steps=steps, whole=True))
    if waiting:
        forfeits.settle(waiting)
        parts.append(tabulate(waiting, steps=steps, whole=True))
    report_failures(troubled, count)
    return Played(Steps.joined([part.steps for part in parts]), Results.joined([part.results for part in parts]))


def run_from_each_seat(
    specs: Sequence[EpisodeSpec],
    seatings: Sequence[PolicyMapping],
    rollout_config: RolloutConfig,
    progress: Progress = lambda episodes: None,
    *,
    steps: bool = True,
) -> Played:
    """Play the specs, whose groups count from 0, once with each seating.

    In the tables, the episodes of one seed share their `group`, so that a confidence interval counts it once.
    """
    played = run(repeat_for_seatings(specs, seatings), rollout_config, progress, steps=steps)
    groups = specs[-1].group + 1

    def regrouped(table: _Table) -> _Table:
        return table.with_columns({"group": table["group"] % groups}) if len(table) else table

    return Played(regrouped(played.steps), regrouped(played.results))


def play_out(specs: Sequence[EpisodeSpec], rollout_config: RolloutConfig, *, forkable: bool = False) -> list[Episode]:
    """Play the episodes, and return them ended. Some may have failed.

    Only if they are to be `forkable` do the policies' memories come back from a worker.
    """
    parts = (
        _play(batch, rollout_config, lambda episodes: None, forkable=forkable)
        for batch in batches(specs, rollout_config.at_once)
    )
    episodes = [episode for part in parts for episode in part]
    if any(episode.debtors for episode in episodes):
        forfeits = _forfeits(rollout_config)
        forfeits.observe(episodes)
        forfeits.settle(episodes)
    return episodes


def report_failures(episodes: Sequence[Episode], played: int) -> None:
    """Warn of those that failed or broke the game, or stop with the commonest cause if all that were played failed."""
    log = logging.getLogger("sparring")
    if broken := [episode for episode in episodes if episode.fault]:
        said = _commonest_cause(broken)[1]
        log.warning(
            "In %d of %d episodes a reply broke the game, and is an invalid move. %s", len(broken), played, said
        )
    if failed := [episode for episode in episodes if episode.failed]:
        example, said = _commonest_cause(failed)
        if len(failed) == played:
            raise AllFailed(f"Every episode failed ({played} of {played}). {said}") from example.crash
        log.warning("%d of %d episodes failed, and are missing data. %s", len(failed), played, said)


def _commonest_cause(episodes: Sequence[Episode]) -> tuple[Episode, str]:
    """An episode that has it, and a sentence that names it."""
    [(cause, count)] = Counter(episode.reason for episode in episodes).most_common(1)
    said = f"{'The cause' if count == len(episodes) else f'The cause of {count}'}: {(cause or '').rstrip('.')}."
    return next(episode for episode in episodes if episode.reason == cause), said


def _forfeits(rollout_config: RolloutConfig) -> Forfeits:
    return Forfeits(partial(_play, progress=lambda episodes: None, forkable=False), rollout_config)


def _play(
    specs: Sequence[EpisodeSpec], rollout_config: RolloutConfig, progress: Progress, *, forkable: bool
) -> list[Episode]:
    for spec in specs:
        if spec.opening or spec.traced or spec.prefix:
            check_repeatable(spec.game)
    rules = rollout_config.alone()
    episodes = spread(specs, progress, partial(_here, rules), partial(_on_worker, rules, forkable))
    for episode, spec in zip(episodes, specs, strict=True):
        episode.spec = spec
    return episodes


def _here(rollout_config: RolloutConfig, specs: Sequence[EpisodeSpec], progress: Progress) -> list[Episode]:
    token = TIMEOUT.set(rollout_config.timeout)
    try:
        return _Batch(specs, rollout_config).play(progress)
    finally:
        TIMEOUT.reset(token)


def _on_worker(
    rollout_config: RolloutConfig, forkable: bool, specs: Sequence[EpisodeSpec], progress: Progress
) -> list[Episode]:
    """What a worker happened to play before must not change its rounding."""
    for policy in {id(policy): policy for spec in specs for _, policy in spec.seats.values()}.values():
        forget(policy)
    return [episode.books(forkable=forkable) for episode in _here(rollout_config, specs, progress)]


class _Batch:
    """Episodes in step with each other."""

    def __init__(self, specs: Sequence[EpisodeSpec], rollout_config: RolloutConfig) -> None:
        self._episodes = [Episode(spec, rollout_config) for spec in specs]
        self._lanes = [index % getattr(spec.game, "concurrency", 1) for index, spec in enumerate(specs)]
        policies = {id(policy): policy for spec in specs for _, policy in spec.seats.values()}
        self._policies = {key: timed(policy, rollout_config.timeout) for key, policy in policies.items()}
        ours = all(map(is_self_contained, {id(spec.game): spec.game for spec in specs}.values()))
        self._timeout = Timeout(0 if ours else rollout_config.timeout, max(self._lanes) + 1)

    def play(self, progress: Progress) -> list[Episode]:
        episodes, live = self._episodes, list(range(len(self._episodes)))
        with closing(self._timeout):
            try:
                while live:
                    self._advance(live)
                    before, live = len(live), [index for index in live if not episodes[index].outcome]
                    progress(before - len(live))
                    self._ask([episodes[index] for index in live])
                self._in_game((group, partial(score_group, [episodes[i] for i in group])) for group in self._groups())
            finally:
                self._in_game(([i], e.close) for i, e in enumerate(episodes) if hasattr(e.state, "close"))
        for episode in episodes:
            if episode.last_views and not episode.failed:
                _show_the_end(episode)
        return episodes

    def _advance(self, indices: list[int]) -> None:
        """An episode that gets stuck and has not ended is advanced once more, which is its forfeit."""
        while indices:
            stuck = self._in_game(([index], self._episodes[index].advance) for index in indices)
            indices = [index for index in stuck if not self._episodes[index].outcome]

    def _in_game(self, work: Iterable[tuple[list[int], Callable[[], None]]]) -> list[int]:
        """Do each piece of work. If one gets stuck, the episodes that it names are abandoned, and returned."""
        episodes, pieces, stuck = self._episodes, list(work), []
        with closing(self._timeout.run((self._lanes[indices[0]], call) for indices, call in pieces)) as given_up:
            for number, cause in given_up:
                for index in pieces[number][0]:
                    episodes[index] = episodes[index].abandoned(cause)
                    stuck.append(index)
                if len({episodes[i].spec.group for i in stuck}) >= _STUCK_AT_FIRST and not self._timeout.progressed:
                    self._stop_unless_any_ended_well(cause)
        return stuck

    def _stop_unless_any_ended_well(self, cause: str) -> None:
        if all(episode.outcome in (None, "failed") or episode.fault for episode in self._episodes):
            for episode in self._episodes:
                episode.state = None  # or closing each might wait as long
            raise SparringError(f"Every episode so far is stuck: {cause}")

    def _ask(self, episodes: list[Episode]) -> None:
        asked = [(episode, request) for episode in episodes for request in episode.requests()]
        policies = [self._policies[id(episode.spec.seats[request.agent][1])] for episode, request in asked]
        for (episode, request), decision in zip(asked, decide(policies, [r for _, r in asked]), strict=True):
            episode.record(request, decision)

    def _groups(self) -> Iterable[list[int]]:
        """Of the games that score a whole group at once."""
        groups: dict[Hashable, list[int]] = {}
        for index, episode in enumerate(self._episodes):
            if hasattr(episode.spec.game, "score_group") and episode.outcome not in ("failed", PAUSED):
                groups.setdefault((episode.spec.group, episode.spec.group_seed), []).append(index)
        return groups.values()


def _show_the_end(episode: Episode) -> None:
    for agent, view in episode.last_views.items():
        policy = episode.spec.seats[agent][1]
        if episode.outcome == "truncated" and agent in episode.latest and isinstance(policy, HasStates):
            episode.latest[agent]["next_prompt_tokens"] = policy.prompt_tokens(view, episode.memory[agent])
        if hasattr(policy, "ended"):
            policy.ended(agent, view, episode.returns[agent])
