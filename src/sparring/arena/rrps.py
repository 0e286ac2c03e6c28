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
    return whole and all(_player(policy) for _, policy in spec.seats.values())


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
    """What the first seat wins in each episode."""
    margins, wanted = [], max(_player(policy).together for policy in policies_of(specs))
    for batch in batches(specs, min(at_once, max(wanted, _FEW))):
        margins += _returns(batch)[::2]
        progress(len(batch))
    return margins


def _player(policy: Policy) -> Any:
    """The player that decides for it, also behind `bot:NAME`, if nothing but its mind does."""
    act: Any = policy.act
    return act.__self__ if getattr(act, "__func__", None) is Player.act else None


def _returns(specs: Sequence[EpisodeSpec]) -> list[int]:
    """The return in each seat. Seats 2i and 2i + 1 face each other, so a seat's opponent is `seat ^ 1`."""
    seats = [(spec, agent) for spec in specs for agent in RRPS.agents]
    game: Any = specs[0].game
    players, places = [_player(spec.policy_of(agent)) for spec, agent in seats], range(len(seats))
    distinct = {id(player): player for player in players}.values()
    teams = [[seat for seat in places if players[seat] is player] for player in distinct]
    minds = [player.mind(len(team)) for player, team in zip(distinct, teams, strict=True)]
    paths = [(spec.group_seed, spec.episode, agent) for spec, agent in seats]
    throws: Sequence[Throw | None] = [None] * len(seats)
    actions, totals = [0] * len(seats), [0] * len(seats)
    for step in range(game.rounds):
        for mind, team in zip(minds, teams, strict=True):
            cues = [(throws[seat], derive(*paths[seat], step, 0)) for seat in team]  # the seed of a first try
            for seat, action in zip(team, mind(cues), strict=True):
                actions[seat] = action
        throws = [(actions[seat], actions[seat ^ 1]) for seat in places]
        totals = [totals[seat] + payoff(actions[seat], actions[seat ^ 1]) for seat in places]
    return totals


def _result(spec: EpisodeSpec, agent: str, total: int) -> dict[str, Any]:
    game: Any = spec.game
    about = {"game": game.name, "group": spec.group, "episode": spec.episode, "seed": spec.group_seed}
    about |= {"scoring": game.scoring, **bounds_of(GameInfo(game)), "agent": agent, "seat": RRPS.agents.index(agent)}
    ending = {"policy": spec.label_of(agent), "return": float(total), "outcome": "finished", "decisions": game.rounds}
    return about | ending | dict.fromkeys(("invalid_moves", "input_tokens", "output_tokens"), 0)
