"""The rollout runner: plays episode specs in batches, here or on workers, prices forfeits and reports failures."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from sparring.core.errors import Quit, SparringError
from sparring.core.redaction import redactor
from sparring.play.batch import play_batch
from sparring.play.config import EpisodeSpec, PolicyMapping, RolloutConfig, batches, policies_of, repeat_for_seatings
from sparring.play.episode import Episode
from sparring.play.executor import Play, Progress, spread
from sparring.play.forfeits import Forfeits
from sparring.play.replay import check_repeatable
from sparring.play.tabulation import Played, tabulate
from sparring.policies.base import forget
from sparring.tables import Results, Steps
from sparring.tables.task_fields import fields_text, read_object

_Table = TypeVar("_Table", Steps, Results)
TIMEOUT = ContextVar("TIMEOUT", default=RolloutConfig().timeout)  # of the batch in progress, for a policy that searches
_FAILED_AT_FIRST = 32  # episodes, after which no more are tried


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
    forfeits, parts = Forfeits(_play, rollout_config), list[Played]()
    troubled: list[Episode] = []
    waiting: list[Episode] = []  # for the price of a forfeit, which all episodes bear on
    count = 0
    for batch in batches(specs, rollout_config.at_once):
        try:
            episodes = _play(batch, rollout_config, progress)
        except Quit as reason:
            if not count:
                raise
            logging.getLogger("sparring").warning("%s The %d that were finished are kept.", reason, count)
            break
        forfeits.observe(episodes)
        troubled += [episode for episode in episodes if episode.failed or episode.unpriced]
        count += len(episodes)
        if len(troubled) == count >= _FAILED_AT_FIRST and all(episode.failed for episode in troubled):
            break
        if waiting or any(episode.unpriced for episode in episodes):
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

    Only if they are `forkable` do they keep the policies' memory after each row, which `Episode.fork` needs.
    """
    episodes = []
    for batch in batches(specs, rollout_config.at_once):
        episodes += _play(batch, rollout_config, forkable=forkable)
    if any(episode.unpriced for episode in episodes):
        forfeits = Forfeits(_play, rollout_config)
        forfeits.observe(episodes)
        forfeits.settle(episodes)
    return episodes


def report_failures(episodes: Sequence[Episode], played: int) -> None:
    """Warn of those that failed or broke the game, or stop with the commonest cause if all that were played failed."""
    log = logging.getLogger("sparring")
    if broken := [episode for episode in episodes if episode.fault]:
        _, said = _commonest_cause(broken)
        log.warning(
            "In %d of %d episodes a reply broke the game, and is an invalid action. %s", len(broken), played, said
        )
    if failed := [episode for episode in episodes if episode.failed]:
        example, said = _commonest_cause(failed)
        if len(failed) == played:
            raise AllFailed(f"Every episode failed ({played} of {played}). {said}") from example.crash
        log.warning("%d of %d episodes failed, and are missing data. %s", len(failed), played, said)


def _commonest_cause(episodes: Sequence[Episode]) -> tuple[Episode, str]:
    """An episode with the commonest `reason`, and a sentence that names that."""
    [(cause, count)] = Counter(episode.reason for episode in episodes).most_common(1)
    whose = "The cause" if count == len(episodes) else f"The cause of {count}"
    said = f"{whose}: {(cause or '').rstrip('.')}."
    return next(episode for episode in episodes if episode.reason == cause), said


def _play(
    specs: Sequence[EpisodeSpec],
    rollout_config: RolloutConfig,
    progress: Progress = lambda episodes: None,
    *,
    forkable: bool = False,
) -> list[Episode]:
    for spec in specs:
        if spec.opening or spec.traced or spec.prefix:
            check_repeatable(spec.game)
    here = partial(_here, rollout_config.alone(), forkable=forkable)
    episodes = spread(specs, progress, here, partial(_on_worker, here))
    for episode, spec in zip(episodes, specs, strict=True):
        episode.spec = spec
    _hide_secrets(episodes)
    return episodes


def _hide_secrets(episodes: Sequence[Episode]) -> None:
    """A worker on another machine has masked only the secrets of its own environment."""
    with_fields = [(episode, episode.task_fields) for episode in episodes if episode.task_fields]
    if with_fields:
        hide = redactor()
        for episode, text in with_fields:
            if hide(text) != text:
                episode.task_fields = fields_text(read_object(text), hide)


def _here(
    rollout_config: RolloutConfig, specs: Sequence[EpisodeSpec], progress: Progress, *, forkable: bool
) -> list[Episode]:
    token = TIMEOUT.set(rollout_config.timeout)
    try:
        return play_batch(rollout_config, specs, progress, forkable=forkable)
    finally:
        TIMEOUT.reset(token)


def _on_worker(play: Play[Episode], specs: Sequence[EpisodeSpec], progress: Progress) -> list[Episode]:
    for policy in policies_of(specs):
        forget(policy)  # what a worker happened to play before must not change its rounding
    return [episode.portable() for episode in play(specs, progress)]
