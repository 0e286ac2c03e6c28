"""Plays many episodes side by side, so that each policy gets its requests in one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from sparring.errors import SparringError
from sparring.games import Game
from sparring.play.episode import Episode, Plan, Referee, Seats
from sparring.policies import Decision, Policy, Request
from sparring.seeds import derive
from sparring.tables import Results, Steps
from sparring.tables.table import from_rows

_EPISODES_AT_ONCE = 4096


@dataclass(frozen=True)
class Played:
    """What some episodes gave: a row per decision, and a row per agent and episode."""

    steps: Steps
    results: Results

    @property
    def returns(self) -> dict[str, float]:
        """Each agent's mean return."""
        return {agent: results.mean_return() for agent, results in self.results.split("agent").items()}


def check_groups(episodes: int, group_size: int) -> None:
    if episodes < 1 or group_size < 1 or episodes % group_size:
        raise SparringError(f"episodes ({episodes}) must be a positive multiple of group_size ({group_size}).")


def plan(seated: Sequence[tuple[Game, Seats]], episodes: int, group_size: int, seed: int, first: int = 0) -> list[Plan]:
    """Episodes numbered from `first`, in groups that take the games in turn."""
    check_groups(episodes, group_size)
    groups = ((episode // group_size, episode) for episode in range(first, first + episodes))
    return [Plan(*seated[group % len(seated)], group, episode, derive(seed, group)) for group, episode in groups]


def run(plans: Sequence[Plan], referee: Referee, advance: Callable[[int], None] = lambda episodes: None) -> Played:
    """Play the episodes. `advance` is told whenever some of them finish."""
    starts = range(0, len(plans), _EPISODES_AT_ONCE)
    parts = [tabulate(play_out(plans[start : start + _EPISODES_AT_ONCE], referee, advance)) for start in starts]
    if len(parts) == 1:
        return parts[0]
    steps = pa.concat_tables([part.steps.arrow for part in parts], promote_options="permissive")
    results = pa.concat_tables([part.results.arrow for part in parts], promote_options="permissive")
    return Played(Steps(steps), Results(results))


def play_out(
    plans: Sequence[Plan], referee: Referee, advance: Callable[[int], None] = lambda episodes: None
) -> list[Episode]:
    """Play all of the episodes side by side, and return them finished."""
    live = episodes = [Episode(plan, referee) for plan in plans]
    while live:
        asked = [(episode, request) for episode in live for request in episode.requests()]
        policies = [episode.plan.seats[request.agent][1] for episode, request in asked]
        decisions = _decide(policies, [request for _, request in asked])
        for (episode, request), decision in zip(asked, decisions, strict=True):
            episode.record(request, decision)
        for episode in live:
            if not episode.outcome:
                episode.advance()
        before, live = len(live), [episode for episode in live if not episode.outcome]
        advance(before - len(live))
    return episodes


def tabulate(episodes: list[Episode]) -> Played:
    return Played(Steps(_step_table(episodes)), Results([row for episode in episodes for row in episode.results()]))


def _decide(policies: list[Policy], requests: list[Request]) -> list[Decision]:
    """Ask each policy once, and return the decisions in the order of the requests."""
    answers = {}
    for key, policy in {id(policy): policy for policy in policies}.items():
        batch = [request for request, other in zip(requests, policies, strict=True) if other is policy]
        decisions = list(policy.act(batch))
        if len(decisions) != len(batch) or not all(isinstance(decision, Decision) for decision in decisions):
            raise SparringError(f"{type(policy).__name__}.act must return one Decision for each request.")
        answers[key] = iter(decisions)
    return [next(answers[id(policy)]) for policy in policies]


def _step_table(episodes: list[Episode]) -> pa.Table:
    table = from_rows([row for episode in episodes for row in episode.rows])
    # Equal decisions are one object, so a long prompt is converted once however many rows hold it.
    extras = [columns for episode in episodes for columns in episode.columns]
    distinct = {id(columns): columns for columns in extras}
    place = {key: index for index, key in enumerate(distinct)}
    source, rows = from_rows(list(distinct.values())), pa.array([place[id(columns)] for columns in extras])
    for name in source.column_names:
        if name in table.column_names:
            raise SparringError(f"A policy cannot add the column {name!r}, which every row already has.")
        table = table.append_column(name, source[name].take(rows))
    return table
