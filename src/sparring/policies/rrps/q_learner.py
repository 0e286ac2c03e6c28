"""The benchmark's tabular baseline."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.core.seeding import derive
from sparring.games.matrix.rrps import RRPS, Throw, payoff
from sparring.policies.baselines import Bot
from sparring.policies.rrps.player import Cue, Mind, Player

_Table = dict[tuple[Throw, ...], tuple[float, ...]]
_UNTRIED = (0.0, 0.0, 0.0)


@dataclass(frozen=True, config=STRICT)
class QLearner(Player):
    """Tabular Q-learning for rrps, whose state is the last few throws of both agents.

        Q(s, a) += learning_rate * (reward + gamma * max Q(s', .) - Q(s, a))

    It learns after every throw, and breaks ties at random. Each episode starts from the same table, and what it
    learns there ends with it. That table is empty, or comes from `training` against the 33 bots of the train split.

    The baseline of Lanctot et al. 2023 (arXiv:2303.03196). How it is trained, and the defaults, are our own reading.

    Attributes:
        recall: How many throws make a state. It remembers them itself, whatever the game's `recall`.
        learning_rate: The step size.
        gamma: The weight of the next state's value.
        epsilon: The share of its actions that are random.
        training: How many episodes of 1,000 throws it first plays against each training bot, in turn.
        seed: The seed of that training.
    """

    recall: NonNegativeInt = 2
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.1
    gamma: Annotated[float, Field(ge=0, lt=1)] = 0.5
    epsilon: Annotated[float, Field(ge=0, le=1)] = 0.05
    training: NonNegativeInt = 0
    seed: int = 0

    def mind(self, episodes: int) -> Mind:
        return _Learners([_Learner(self, self._trained) for _ in range(episodes)])

    @cached_property
    def _trained(self) -> _Table:
        game, table = RRPS(), _Table()
        for lap in range(self.training):
            for name in game.bot_splits["train"]:
                learner, bot = _Learner(self, table), Bot(name, game=game).mind(1)
                throws: Sequence[Throw | None] = (None, None)
                for step in range(game.rounds):
                    cues: list[Cue] = [(throws[side], derive(self.seed, lap, name, side, step)) for side in (0, 1)]
                    own, [other] = learner.act(*cues[0]), bot(cues[1:])
                    throws = (own, other), (other, own)
                table |= learner.learnt
        return table


class _Learner:
    """One episode. It never writes to the table that it starts from."""

    def __init__(self, settings: QLearner, start: _Table) -> None:
        self._settings, self._start = settings, start
        self._state: tuple[Throw, ...] = ()
        self.learnt: _Table = {}

    def act(self, throw: Throw | None, seed: int) -> int:
        if throw:
            self._learn(throw)
        values, (draw, coin) = self._values(self._state), divmod(derive(seed), 2**32)
        exploring, best = coin < self._settings.epsilon * 2**32, max(values)
        actions = [action for action, value in enumerate(values) if exploring or value == best]
        return actions[draw % len(actions)]

    def _learn(self, throw: Throw) -> None:
        settings, before = self._settings, self._state
        self._state = (*before, throw)[-settings.recall :] if settings.recall else ()
        values, target = list(self._values(before)), payoff(*throw) + settings.gamma * max(self._values(self._state))
        values[throw[0]] += settings.learning_rate * (target - values[throw[0]])
        self.learnt[before] = tuple(values)

    def _values(self, state: tuple[Throw, ...]) -> tuple[float, ...]:
        return self.learnt.get(state) or self._start.get(state, _UNTRIED)


class _Learners(NamedTuple):
    learners: list[_Learner]

    def __call__(self, cues: Sequence[Cue]) -> list[int]:
        return [learner.act(*cue) for learner, cue in zip(self.learners, cues, strict=True)]
