"""The results of rrps without its views, requests and rows, where both seats are played by minds."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

from sparring.core.seeding import derive
from sparring.distributed.pieces import Progress, spread
from sparring.games.matrix.rrps import RRPS, Throw, payoff
from sparring.play.config import Plan, Referee, batches
from sparring.play.tabulation import bounds_of
from sparring.policies import Policy
from sparring.policies.rrps.player import Player
from sparring.tables import Results

_FEW = 8  # episodes at once, unless a mind gains from more: many bots push each other out of the cache


def can_duel(plan: Plan, referee: Referee) -> bool:
    """A mind makes no invalid move and has no outage, so only the turn limit could call for a referee."""
    whole = type(plan.game) is RRPS and plan.game.decisions <= referee.max_turns and not plan.opening
    return whole and all(_player(policy) for _, policy in plan.seats.values())


def duel(plans: Sequence[Plan], referee: Referee, progress: Progress = lambda episodes: None) -> Results:
    """What `run` gives as its results, for plans of one game that all `can_duel`."""
    margins = spread(plans, progress, partial(_margins, referee.at_once))
    seats = ((plan, dict(zip(RRPS.agents, (x, -x), strict=True))) for plan, x in zip(plans, margins, strict=True))
    return Results([_result(plan, agent, total) for plan, totals in seats for agent, total in totals.items()])


def _margins(at_once: int, plans: Sequence[Plan], progress: Progress) -> list[int]:
    """What the first seat wins in each episode."""
    margins, wanted = [], max(_player(policy).together for plan in plans for _, policy in plan.seats.values())
    for batch in batches(plans, min(at_once, max(wanted, _FEW))):
        margins += _returns([(plan, agent) for plan in batch for agent in RRPS.agents])[::2]
        progress(len(batch))
    return margins


def _player(policy: Policy) -> Any:
    """The player that decides for it, also behind `bot:NAME`, if nothing but its mind does."""
    act: Any = policy.act
    return act.__self__ if getattr(act, "__func__", None) is Player.act else None


def _returns(seats: Sequence[tuple[Plan, str]]) -> list[int]:
    """Seats 2i and 2i + 1 face each other, so a seat's opponent is `seat ^ 1`."""
    game: Any = seats[0][0].game
    players, places = [_player(plan.seats[agent][1]) for plan, agent in seats], range(len(seats))
    teams = [[*compress(places, (p is player for p in players))] for player in {id(p): p for p in players}.values()]
    minds = [players[team[0]].mind(len(team)) for team in teams]
    paths = [(plan.group_seed, plan.episode, agent) for plan, agent in seats]
    throws: Sequence[Throw | None] = [None] * len(seats)
    moves, totals = [0] * len(seats), [0] * len(seats)
    for tick in range(game.rounds):
        for mind, team in zip(minds, teams, strict=True):
            cues = [(throws[seat], derive(*paths[seat], tick, 0)) for seat in team]  # the seed of a first try
            for seat, move in zip(team, mind(cues), strict=True):
                moves[seat] = move
        throws = [(moves[seat], moves[seat ^ 1]) for seat in places]
        totals = [totals[seat] + payoff(moves[seat], moves[seat ^ 1]) for seat in places]
    return totals


def _result(plan: Plan, agent: str, total: int) -> dict[str, Any]:
    game: Any = plan.game
    about = {"game": game.name, "group": plan.group, "episode": plan.episode, "seed": plan.group_seed}
    about |= {"scoring": game.scoring, **bounds_of(game), "agent": agent, "seat": RRPS.agents.index(agent)}
    ending = {"policy": plan.seats[agent][0], "return": float(total), "outcome": "finished", "decisions": game.rounds}
    return about | ending | dict.fromkeys(("invalid_moves", "input_tokens", "output_tokens"), 0)
