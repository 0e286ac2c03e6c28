"""The fast path of `population` for rrps: results without views, requests or rows, where both agents are `Player`s."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sparring.core.seeding import derive
from sparring.games.base import GameInfo
from sparring.games.matrix.rrps import RRPS, Throw, payoff
from sparring.play.config import EpisodeSpec, RolloutConfig, batches, policies_of
from sparring.play.executor import Progress, spread
from sparring.play.tabulation import bounds_of
from sparring.policies import Policy
from sparring.policies.rrps.player import Player
from sparring.tables import Results

_FEW = 8  # episodes at once, unless a mind gains from more: many bots push each other out of the cache


def can_duel(spec: EpisodeSpec, rollout_config: RolloutConfig) -> bool:
    """Whether `duel` can play it. A `Player` has no invalid action or outage, so only `max_turns` could matter."""
    whole = type(spec.game) is RRPS and spec.game.decisions <= rollout_config.max_turns and not spec.opening
    return whole and all(_player(policy) for _, policy in spec.policies.values())


def duel(
    specs: Sequence[EpisodeSpec], rollout_config: RolloutConfig, progress: Progress = lambda episodes: None
) -> Results:
    """What `run` gives as its results, for specs of one game that all `can_duel`."""
    margins = spread(specs, progress, partial(_margins, rollout_config.at_once))
    first, second = RRPS.agents
    rows = []
    for spec, margin in zip(specs, margins, strict=True):
        rows += [_result(spec, first, margin), _result(spec, second, -margin)]
    return Results(rows)


def _margins(at_once: int, specs: Sequence[EpisodeSpec], progress: Progress) -> list[int]:
    """What the first agent wins in each episode."""
    margins, wanted = [], max(_player(policy).together for policy in policies_of(specs))
    for batch in batches(specs, min(at_once, max(wanted, _FEW))):
        margins += _play(batch)
        progress(len(batch))
    return margins


def _player(policy: Policy) -> Any:
    """The player that decides for it, also behind `bot:NAME`, if nothing but its mind does."""
    act: Any = policy.act
    return act.__self__ if getattr(act, "__func__", None) is Player.act else None


def _play(specs: Sequence[EpisodeSpec]) -> list[int]:
    """The first agent's return in each episode. Agents 2i and 2i + 1 face each other, so an opponent is `agent ^ 1`."""
    game: Any = specs[0].game
    paths = [(spec.group_seed, spec.episode, name) for spec in specs for name in RRPS.agents]
    players = [_player(spec.policy_of(name)) for spec in specs for name in RRPS.agents]
    agents, distinct = range(len(players)), {id(player): player for player in players}.values()
    teams = [[agent for agent in agents if players[agent] is player] for player in distinct]
    minds = [player.mind(len(team)) for player, team in zip(distinct, teams, strict=True)]
    throws: Sequence[Throw | None] = [None] * len(agents)
    actions, totals = [0] * len(agents), [0] * len(specs)
    for step in range(game.rounds):
        for mind, team in zip(minds, teams, strict=True):
            cues = [(throws[agent], derive(*paths[agent], step, 0)) for agent in team]  # the seed of a first try
            for agent, action in zip(team, mind(cues), strict=True):
                actions[agent] = action
        throws = [(actions[agent], actions[agent ^ 1]) for agent in agents]
        totals = [total + payoff(actions[2 * i], actions[2 * i + 1]) for i, total in enumerate(totals)]
    return totals


def _result(spec: EpisodeSpec, agent: str, total: int) -> dict[str, Any]:
    game: Any = spec.game
    about = {"game": game.name, "group": spec.group, "episode": spec.episode, "seed": spec.group_seed}
    about |= {"scoring": game.scoring, **bounds_of(GameInfo(game)), "agent": agent, "seat": RRPS.agents.index(agent)}
    ending = {"policy": spec.label_of(agent), "return": float(total), "outcome": "finished", "decisions": game.rounds}
    return about | ending | dict.fromkeys(("invalid_moves", "input_tokens", "output_tokens"), 0)
