"""An OpenSpiel episode in progress."""

import os
import sys
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pyspiel

from sparring.errors import SparringError
from sparring.games.interface import Outcome, View
from sparring.seeds import pick

if TYPE_CHECKING:
    from sparring.games.openspiel import OpenSpielGame


class OpenSpielState:
    """Always rests at a decision or at the end: chance is resolved on the way."""

    def __init__(self, game: "OpenSpielGame", spiel: Any, seed: int, paid: Sequence[float] = ()) -> None:
        self.game, self.spiel = game, spiel
        self._seed, self._draws = seed, 0
        # Rewards are changes in `returns()`, because `rewards()` repeats itself across chance nodes.
        self._paid = paid or [0.0] * len(game.agents)
        self._forfeited = False
        self._moves: dict[int, dict[str, int]] = {}

    def to_act(self) -> Sequence[str]:
        seat = self.spiel.current_player()
        if self._forfeited or self.spiel.is_terminal():
            return ()
        if seat >= 0:
            return (self.game.agents[seat],)
        return tuple(agent for seat, agent in enumerate(self.game.agents) if self.moves(seat))

    def view(self, agent: str) -> View:
        seat = self.game.agents.index(agent)
        observation, features = self.game.observe(self.spiel, seat), self.game.features(self.spiel, seat)
        return View(observation=observation, actions=tuple(self.moves(seat)), rules=self.game.rules, features=features)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        self._apply(self.spiel, actions)
        self._moves = {}
        self.deal()
        return self._pay(self.spiel.returns())

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """End the episode at the worst payoff for these agents, so that no legal play pays less."""
        game, worst = self.game, self.game.spiel.min_utility()
        others, innocent = list(self._paid), len(game.agents) - len(agents)
        if game.scoring == "team":
            others = [worst] * len(others)
        elif game.constant_sum and innocent:
            others = [(game.spiel.utility_sum() - worst * len(agents)) / innocent] * len(others)
        self._forfeited = True
        return self._pay([worst if name in agents else x for name, x in zip(game.agents, others, strict=True)])

    def branch(self, agent: str, seed: int) -> "OpenSpielState":
        if self.game.perfect_information:
            return OpenSpielState(self.game, self.spiel.clone(), seed, self._paid)
        sampler = pyspiel.UniformProbabilitySampler(seed % 2**31, 0.0, 1.0)
        try:
            with native_errors_hidden():
                redrawn = self.spiel.resample_from_infostate(self.game.agents.index(agent), sampler)
        except pyspiel.SpielError as error:
            raise SparringError(
                f"{self.game.name} cannot redraw what a player does not see, so a search would peek. "
                "Use a policy that does not search."
            ) from error
        return OpenSpielState(self.game, redrawn, seed, self._paid)

    def successors(self, actions: Mapping[str, str]) -> Iterator[tuple[float, "OpenSpielState", Outcome]]:
        moved = self.spiel.clone()
        self._apply(moved, actions)
        for probability, spiel in chance_paths(moved):
            state = OpenSpielState(self.game, spiel, self._seed, self._paid)
            yield probability, state, state._pay(spiel.returns())

    def key(self) -> Hashable:
        return self.game.key(self.spiel)

    def information_key(self, agent: str) -> Hashable:
        seat = self.game.agents.index(agent)
        if self.game.perfect_information:
            return self.key()
        if self.game.has_information_state:
            return self.spiel.information_state_string(seat)
        return tuple(self._recall(seat))

    def moves(self, seat: int) -> dict[str, int]:
        """OpenSpiel's id of each legal move, by name."""
        if seat not in self._moves:
            legal = () if self.spiel.is_terminal() else self.spiel.legal_actions(seat)
            names = [self.game.name_action(self.spiel, seat, action) for action in legal]
            if len(set(names)) < len(names) or "" in names:
                names = [f"{name} #{action}".strip() for name, action in zip(names, legal, strict=True)]
            self._moves[seat] = dict(zip(names, legal, strict=True))
        return self._moves[seat]

    def deal(self) -> None:
        """Play chance's moves until somebody has to decide."""
        while self.spiel.is_chance_node():
            outcomes, probabilities = zip(*self.spiel.chance_outcomes(), strict=True)
            self.spiel.apply_action(outcomes[pick(probabilities, self._seed, self._draws)])
            self._draws += 1

    def _apply(self, spiel: Any, actions: Mapping[str, str]) -> None:
        # OpenSpiel itself accepts many illegal moves without a word.
        ids = [0] * len(self.game.agents)
        if not (movers := self.to_act()):
            raise SparringError("The episode is over, so no move can be made.")
        for agent in movers:
            seat = self.game.agents.index(agent)
            moves = self.moves(seat)
            if actions.get(agent) not in moves:
                raise SparringError(f"{agent} cannot play {actions.get(agent)!r}. Legal: {', '.join(moves)}.")
            ids[seat] = moves[actions[agent]]
        if spiel.is_simultaneous_node():
            spiel.apply_actions(ids)
        else:
            spiel.apply_action(ids[seat])

    def _pay(self, returns: Sequence[float]) -> Outcome:
        rewards = {a: now - paid for a, now, paid in zip(self.game.agents, returns, self._paid, strict=True)}
        self._paid = returns
        return Outcome(rewards=rewards, terminated=self._forfeited or self.spiel.is_terminal())

    def _recall(self, seat: int) -> Iterator[Hashable]:
        """All that a seat has seen and done, for games that keep no such record themselves."""
        replay, history = self.game.spiel.new_initial_state(), self.spiel.history()
        while (done := len(replay.history())) < len(history):
            if not replay.is_chance_node():
                yield replay.observation_string(seat)
            if replay.is_simultaneous_node():
                yield history[done + seat]
                replay.apply_actions(history[done : done + len(self.game.agents)])
            else:
                if replay.current_player() == seat:
                    yield history[done]
                replay.apply_action(history[done])
        yield replay.observation_string(seat)


def chance_paths(spiel: Any) -> Iterator[tuple[float, Any]]:
    """Every state that chance alone leads to from here, with its probability."""
    if not spiel.is_chance_node():
        yield 1.0, spiel
        return
    for outcome, probability in spiel.chance_outcomes():
        for rest, state in chance_paths(spiel.child(outcome)):
            yield probability * rest, state


@contextmanager
def native_errors_hidden() -> Iterator[None]:
    """OpenSpiel prints each error from C++ before it raises it, which would double our message."""
    sys.stderr.flush()
    saved, sink = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(sink)
