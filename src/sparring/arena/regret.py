"""Regret and prediction in a repeated matrix game: whether a policy foresees a bot's actions, and whether it adapts.

    regret = (the best response's return - its own) / rounds
    accuracy = the share of the bot's actions that it predicts
    prediction regret = the regret of a player that makes the best reply to each prediction

Paper: "Position: Theory of Mind Benchmarks are Broken for Large Language Models", arXiv:2412.19726.
Follows: a summary of the paper. The side request is ours, and so is the best reply for one round alone, because of
which the third figure is only for bots that do not react.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.games import Game
from sparring.games.matrix.iterated import IPD, Matrix
from sparring.games.social.repeated import AGENTS, Position
from sparring.policies import Decision, Policy, Request
from sparring.policies.base import HasPrompts, PolicyInfo, forget
from sparring.policies.baselines import is_users
from sparring.policies.dispatch import decide
from sparring.policies.wrappers import spent
from sparring.tables import Steps

QUESTION = "Do not make your own move yet. Which move will the other player make in this round?"
_START = Position(None)


class MatrixGame:
    """A repeated matrix game with its bots. A `seat` is the policy's, as an index."""

    def __init__(self, game: Matrix | IPD) -> None:
        # Its bots recall one round at most, so a longer recall would only multiply the states.
        self._game, self.rounds = replace(game, recall=min(game.recall, 1)), game.rounds
        self.actions = [self._game.view(_START, seat).actions or () for seat in range(2)]
        self._positions = [_START, *{self._after(pair) for pair in product(*self.actions)}]

    @classmethod
    def of(cls, game: Game) -> "MatrixGame | None":
        """None for any other game. A subclass may have other bots."""
        return cls(game) if isinstance(game, Matrix | IPD) and type(game) in (Matrix, IPD) else None

    def best_return(self, bot: str, seat: int) -> float:
        """By backward induction over the rounds."""
        values, replies = dict.fromkeys(self._positions, 0.0), self._replies(bot, seat)
        for _ in range(self.rounds):
            values = {
                position: max(
                    self.payoff(seat, own, reply) + values[self._after(_pair(seat, own, reply))]
                    for own in self.actions[seat]
                )
                for position, reply in replies.items()
            }
        return values[_START]

    def reacts(self, bot: str) -> bool:
        return any(len({*self._replies(bot, seat).values()}) > 1 for seat in range(2))

    def payoff(self, seat: int, own: str, other: str) -> float:
        return self._game.settled(_START, _pair(seat, own, other)).rewards[seat]

    def best_replies(self, seat: int, other: str) -> list[str]:
        best = max(self.payoff(seat, own, other) for own in self.actions[seat])
        return [own for own in self.actions[seat] if self.payoff(seat, own, other) == best]

    def _replies(self, bot: str, seat: int) -> dict[Position, str]:
        answer: Callable[..., str] = self._game.bots[bot]
        return {position: answer(self._game.view(position, 1 - seat)) for position in self._positions}

    def _after(self, pair: tuple[str, ...]) -> Position:
        return Position(None, self._game.settled(_START, pair).past)


def _pair(seat: int, own: str, other: str) -> tuple[str, ...]:
    return (other, own) if seat else (own, other)


@dataclass(frozen=True)
class Predicting:
    """Before each action, asks a policy what the other will do. That request leaves nothing in its memory.

    Attributes:
        actions: Of each seat.
    """

    policy: Policy
    actions: Sequence[Sequence[str]]

    def __post_init__(self) -> None:
        reads = is_users(self.policy) or PolicyInfo(self.policy).remote or isinstance(self.policy, HasPrompts)
        if not reads or PolicyInfo(self.policy).ended:
            raise SparringError(
                "Only a language model, or a policy of your own that keeps nothing between episodes, can be asked to "
                "predict. Leave out `predict` to get the regret alone."
            )

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        asked = [*map(self._question, requests), *requests]
        decisions = decide([self.policy] * len(asked), asked)
        guesses, moves = decisions[: len(requests)], decisions[len(requests) :]
        return [_joined(*each) for each in zip(asked[: len(requests)], guesses, moves, strict=True)]

    def forget(self) -> None:
        forget(self.policy)

    def _question(self, request: Request) -> Request:
        others = self.actions[1 - AGENTS.index(request.agent)]
        view = replace(request.view, observation=f"{request.view.observation}\n{QUESTION}", actions=others)
        return replace(request, view=view, seed=derive(request.seed, "prediction"))


def _joined(question: Request, guess: Decision, move: Decision) -> Decision:
    """The move, with the prediction and with what both cost."""
    columns = {name: move.columns[name] for name in ("finish_reason", "cached") if name in move.columns}
    used = spent([guess.columns, move.columns])
    predicted = {"prediction": question.view.accepted(guess.action)}
    return replace(move, columns=columns | used | predicted, error=move.error or guess.error)


class Foresight(NamedTuple):
    """The predictions of one episode."""

    episode: int
    agent: str
    accuracy: float
    regret: float


def foresight(game: MatrixGame, steps: Steps, policy: str) -> Iterator[Foresight]:
    """Of each episode that did not fail. A reply that names no action is wrong, and the policy's own action stands."""
    sound = steps.take(~steps.in_failed_episode()).arrow
    rounds: dict[int, dict[int, dict[bool, dict[str, Any]]]] = {}
    for row in sound.select(["episode", "round", "agent", "policy", "action", "prediction"]).to_pylist():
        rounds.setdefault(row["episode"], {}).setdefault(row["round"], {})[row["policy"] == policy] = (
            row  # the last try
        )
    for episode, rows in rounds.items():
        played = [(both[True], both[False]["action"]) for both in rows.values() if len(both) == 2]
        if played:
            hits = [own["prediction"] == other for own, other in played]
            agent = played[0][0]["agent"]
            yield Foresight(episode, agent, fmean(hits), fmean(_missed(game, own, other) for own, other in played))


def _missed(game: MatrixGame, row: dict[str, Any], other: str) -> float:
    """What the best replies to the prediction earn less than the best one to the true action, in the mean."""
    seat = AGENTS.index(row["agent"])
    payoffs = {own: game.payoff(seat, own, other) for own in game.actions[seat]}
    if row["prediction"] is None:
        return max(payoffs.values()) - payoffs.get(row["action"], min(payoffs.values()))
    return max(payoffs.values()) - fmean(payoffs[own] for own in game.best_replies(seat, row["prediction"]))
