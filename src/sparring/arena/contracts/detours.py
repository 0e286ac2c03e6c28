"""Replays that leave the record: another move, a forfeit, a truncation, a branch."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

from sparring.arena.contracts.bench import Bench, random_moves
from sparring.arena.contracts.findings import Fault, Moves
from sparring.arena.contracts.record import Record
from sparring.arena.contracts.walk import Stop, Walk
from sparring.errors import SparringError
from sparring.games.descriptions import contrast
from sparring.games.interface import cast_of, players_of, scoring_of

_NEW_MOVES = 10  # tried for each episode
_FOLDS = 100  # moves, among which one is sought that pays what a forfeit does
_ROUNDING = 1e-9
_ONWARD = 30  # steps of a branch, or of the cast after a truncation
_SHARING = Fault(
    "branch",
    "Playing on in a branch changed the episode that it came from",
    "Copy all that a step changes, the generator too, as copy.deepcopy does.",
)


def detour(bench: Bench, record: Record, step: int, *moves: Moves) -> Record | None:
    """The episode with other moves from this step on, or None if they could not all be played."""
    with Walk(bench, record.seed) as walk:
        walk.follow(record, step)
        for move in moves:
            if move.keys() != set(walk.now.movers):
                return None
            walk.step(move)
        return walk.record
    return None


def unplayed_moves(bench: Bench, records: Sequence[Record]) -> None:
    played = {move for record in records for moves in record.moves for move in moves.values()}
    for record in records:
        fresh = (
            (step, agent, move)
            for step in range(record.steps)
            for agent, view in record.moments[step].views.items()
            for move in view.actions or ()
            if move not in played
        )
        for step, agent, move in islice(fresh, _NEW_MOVES):
            played.add(move)
            detour(bench, record, step, record.moves[step] | {agent: move})


def forfeits(bench: Bench, records: Sequence[Record]) -> None:
    """A forfeit may pay more than the episode went on to pay only if a legal move, such as a fold, does so at once."""
    game = bench.game
    for record, step in _places(records):
        for offender in (agent for agent in record.moments[step].movers if agent not in cast_of(game)):
            with Walk(bench, record.seed) as walk:
                walk.follow(record, step)
                if not hasattr(walk.state, "forfeit"):
                    bench.notes["forfeit"] = (
                        "The state has no forfeit(agents), so an invalid move stops a run. Add one before a model "
                        "that writes plays it" + (", or set invalid=random." if _lists_moves(record) else ".")
                    )
                    return
                walk.cut_short("forfeit", [offender])
            if walk.record.ended and record.ended and not hasattr(game, "score_group") and not bench.found("forfeit"):
                _weigh_forfeit(walk, record, step, offender)


def truncations(bench: Bench, records: Sequence[Record]) -> None:
    for record, step in _places(records):
        with Walk(bench, record.seed) as walk:
            walk.follow(record, step)
            if not hasattr(walk.state, "wind_up"):
                return
            if set(walk.now.movers) - cast_of(bench.game).keys():
                walk.cut_short("wind_up")
                _play_on(walk, cast_of(bench.game))


def branches(bench: Bench, records: Sequence[Record]) -> None:
    for record, step in _places(records):
        with Walk(bench, record.seed) as parent:
            parent.follow(record, step)
            if not getattr(parent.state, "branch", None) or "branch" in bench.notes:
                return
            child = Walk(bench, record.seed)
            with suppress(Stop):  # nobody closes a branch in real play either
                child.record.moves += record.moves[:step]
                child.start(partial(_branch, parent, agent := parent.now.movers[step % len(parent.now.movers)]))
                seen = child.now.views.get(agent) if agent in child.now.movers else None
                if difference := contrast(agent, parent.now.views[agent], seen) if seen else f"{agent} is not to move":
                    fix = "Redraw only what the agent cannot see."
                    child.stop(Fault("branch", f"branch() changed what its agent knows: {difference}.", fix))
                _play_on(child, bench.game.agents)
            parent.blame = _SHARING
            parent.follow(record, record.steps)


def _branch(parent: Walk, agent: str) -> object:
    try:
        return parent.state.branch(agent, parent.record.seed + 1)
    except SparringError as refusal:
        parent.bench.notes["branch"] = str(refusal)
        raise Stop from None


def _weigh_forfeit(walk: Walk, record: Record, step: int, offender: str) -> None:
    bench = walk.bench
    for agent in players_of(bench.game) if scoring_of(bench.game) == "team" else [offender]:
        paid, legal = walk.record.total(agent), record.total(agent)
        if paid <= legal + _ROUNDING:
            continue
        moves = (record.moments[step].views[offender].actions or ("",))[:_FOLDS]
        ends = (_ending(bench, record, step, record.moves[step] | {offender: move}) for move in moves)
        if not any(end.ended and end.total(agent) >= paid - _ROUNDING for end in ends):
            message = (
                f"A forfeit by {offender} leaves {agent} with {paid:g}, and legal play from there left it with "
                f"{legal:g}. A policy would learn to make invalid moves."
            )
            walk.report(Fault("forfeit", message, "Pay the game's worst return for a forfeit, or what a fold pays."))


def _ending(bench: Bench, record: Record, step: int, moves: Moves) -> Record:
    """Where these moves lead without another by a player."""
    with Walk(bench, record.seed) as walk:
        walk.follow(record, step)
        walk.step(moves)
        _play_on(walk, cast_of(bench.game))
    return walk.record


def _play_on(walk: Walk, agents: Collection[str]) -> None:
    """At random, for as long as only these agents are to move."""
    for step in range(_ONWARD):
        if walk.now.movers and all(agent in agents for agent in walk.now.movers):
            walk.step(random_moves(walk.now.views, walk.record.seed, step))


def _places(records: Sequence[Record]) -> list[tuple[Record, int]]:
    return [(record, step) for record in records for step in record.some_steps()]


def _lists_moves(record: Record) -> bool:
    return all(view.actions is not None for view in record.moments[0].views.values())
