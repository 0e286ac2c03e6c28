"""Our entry for the rrps benchmark: a mixture of experts, which are simple guesses from the throws so far.

Every array has one row for each episode. A side is 0 for the predictor and 1 for its opponent.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparring.core.seeding import derive
from sparring.games.matrix.rrps import payoff
from sparring.policies.rrps.player import Cue, Mind, Player
from sparring.tables.table import Ints

Singles = NDArray[np.float32]
ONE_HOT = np.eye(3, dtype=np.float32)

_DEPTH = 6  # the most throws that a context looks back
_FADING = (1.0, 0.7)  # what is left of a context's counts each time that it comes again
_WINDOW, _LONGEST_MATCH = 1000, 30
_ROTATIONS = (np.arange(3)[:, None] - np.arange(3)) % 3
_UNPLAYED = 9  # equal to no action and to no pair of actions

# A case of a context has one row of counts. These are its columns, and what each of the nine throws does to it.
_COLUMNS = list(product(range(3), range(2), _FADING))
_KEPT = np.array([fading for _, _, fading in _COLUMNS], np.float32)
_THROWS = list(product(range(3), repeat=2))
_ADDED = np.array([[throw[side] == action for action, side, _ in _COLUMNS] for throw in _THROWS], np.float32)

_PAYOFFS = payoff(np.arange(3), np.arange(3)[:, None]).astype(np.float32)  # [other's action, own action]
_DECAYS = np.array([[1.0], [0.98], [0.9], [0.7]], np.float32)  # a selector's memory of the experts' payoffs
_GREED = np.array([[0.5], [1.0], [1.5], [3.0]], np.float32)  # and its weight on them
_RATE = 0.004  # of the regression
_FINAL_DECAY, _FINAL_GREED = 0.997, 0.2
_OWN_DECAY, _LEAST_RECORD = 0.99, -5.0


class _Context(NamedTuple):
    """Which earlier actions of each side it holds, with 0 for the latest.

    A `relative` one counts every action from the other side's latest, so it learns one rule for all three.
    """

    own: range = range(0)
    other: range = range(0)
    relative: bool = False


_CONTEXTS = (
    _Context(),
    *(_Context(own=range(n)) for n in (1, 2, 3, 4, _DEPTH)),
    *(_Context(other=range(n)) for n in (1, 2, 3, 4, _DEPTH)),
    *(_Context(range(n), range(n)) for n in (1, 2, 3)),
    *(_Context(range(n, n + 1), range(n, n + 1)) for n in (1, 2, 3, 4)),
    *(_Context(range(n), range(1, n), relative=True) for n in (0, 1, 2, 3)),
)


def _place_values() -> Ints:
    """[relative, side, age, context], flat but for the last: it reads each context's actions as a number in base 3."""
    values = np.zeros((2, 2, _DEPTH, len(_CONTEXTS)), np.int64)
    for column, (*sides, relative) in enumerate(_CONTEXTS):
        for power, (side, age) in enumerate((side, age) for side, ages in enumerate(sides) for age in ages):
            values[int(relative), side, age, column] = 3**power
    return values.reshape(-1, len(_CONTEXTS))


_PLACE_VALUES = _place_values()
_SIZES = 2 * _PLACE_VALUES.sum(0) + 1
_RELATIVE = np.array([context.relative for context in _CONTEXTS])


class Experts:
    """Each guesses one side's next action, and advises a reply to it and that reply's two rotations.

    Guessing the predictor's own action serves against an opponent that does the same, and the rotations against one
    that thinks a step further.
    """

    def __init__(self, episodes: int) -> None:
        self._past = np.full((episodes, 3, _WINDOW), _UNPLAYED, np.int8)  # own, other's and both; the latest first
        self._matched = np.zeros_like(self._past)  # for how many throws the past has repeated itself at each distance
        self._counts = np.zeros((episodes * _SIZES.sum(), len(_KEPT)), np.float32)
        self._firsts = np.arange(episodes)[:, None] * _SIZES.sum() + _SIZES.cumsum() - _SIZES
        self._look_up()

    def see(self, throws: Ints) -> None:
        """`throws` is [episode, side]."""
        own, other = (throws.T[:, :, None] - self._origins) % 3
        self._counts[self._cases] = self._current * _KEPT + _ADDED.take(3 * own + other, axis=0)
        latest = np.column_stack([throws, throws @ (3, 1)]).astype(np.int8)[:, :, None]
        self._matched = (self._matched + (self._matched < _LONGEST_MATCH)) * (self._past == latest)
        self._past = np.concatenate([latest, self._past[:, :, :-1]], axis=2)
        self._look_up()

    def advice(self) -> Singles:
        """[episode, action, expert]. An expert's votes sum to 0, and are all 0 if it has no opinion."""
        votes = np.concatenate([*self._by_counts(), self._by_longest_match()], axis=2) - np.float32(1 / 3)
        return votes.take(_ROTATIONS, axis=1).reshape(len(votes), 3, -1)

    def _look_up(self) -> None:
        recent = self._past[:, :2, :_DEPTH] % 3
        origin = recent[:, 1:, :1]
        digits = np.concatenate([recent, (recent - origin) % 3], axis=1).reshape(len(recent), -1)
        self._cases, self._origins = self._firsts + digits @ _PLACE_VALUES, origin[:, 0] * _RELATIVE
        self._current = self._counts.take(self._cases, axis=0)

    def _by_counts(self) -> list[Singles]:
        """The best replies if a side does as it did in this context, and if it avoids that. Equals share the vote."""
        episodes, contexts = self._cases.shape
        counted_as = (np.arange(3)[:, None] - self._origins[:, None]) % 3  # [episode, action, context]
        places = 3 * np.arange(episodes * contexts).reshape(episodes, 1, contexts) + counted_as
        counts = self._current.reshape(places.size, -1).take(places, axis=0).reshape(episodes, 3, -1)
        beaten, beating = counts.take((2, 0, 1), axis=1), counts.take((1, 2, 0), axis=1)
        gains = beaten - beating
        bests = [(gains == pick(gains, axis=1, keepdims=True)).astype(np.float32) for pick in (np.max, np.min)]
        return [best / best.sum(1, keepdims=True) for best in bests]

    def _by_longest_match(self) -> Singles:
        """What each side did next, the last time that the latest throws came for longest in just this order."""
        followed = np.take_along_axis(self._past[:, :2], self._matched.argmax(2)[:, None], axis=2)
        return ONE_HOT[(followed.reshape(len(followed), -1) + 1) % 3].swapaxes(1, 2)


class Predictor(Player):
    """A mixture of sequence predictors for rrps. It starts each episode knowing nothing of its opponent.

    1. Experts advise actions, from what followed each context before and from the longest repeat in the past.
    2. Four selectors take a vote among them, with weights exp(greed * decayed payoff), as in Hedge. A fifth fits the
       opponent's next action by online softmax regression on the advice, which can combine experts that fail alone.
    3. A last such vote among the selectors gives the action. While those actions have been losing, it plays at random.

    Our own design. Its constants were chosen against the 33 bots of the train split.
    """

    together = 128

    def mind(self, episodes: int) -> Mind:
        return _Mixture(episodes)


class _Mixture:
    """No array mixes two episodes, not even in its rounding."""

    def __init__(self, episodes: int) -> None:
        self._experts = Experts(episodes)
        count = self._experts.advice().shape[2]
        self._expert_records = np.zeros((episodes, len(_DECAYS), count), np.float32)
        self._coefficients = np.zeros((episodes, 1, count), np.float32)
        self._selector_records = np.zeros((episodes, 1, len(_DECAYS) + 1), np.float32)
        self._own_record = np.zeros(episodes)

    def __call__(self, cues: Sequence[Cue]) -> list[int]:
        throws = [throw for throw, _ in cues]
        if throws[0]:
            self._learn(np.array(throws))
        self._decide()
        trusted = (self._own_record > _LEAST_RECORD).tolist()
        actions = zip(self._actions.tolist(), trusted, cues, strict=True)
        return [action if trust else derive(seed) % 3 for action, trust, (_, seed) in actions]

    def _decide(self) -> None:
        self._advice = self._experts.advice()
        by_expert = self._advice.swapaxes(1, 2)
        self._forecast = _softmax(self._coefficients @ by_expert)
        votes = _softmax(_GREED * self._expert_records) @ by_expert
        self._choices = ONE_HOT[np.concatenate([votes, self._forecast @ _PAYOFFS], axis=1).argmax(2)]
        self._actions = (_softmax(_FINAL_GREED * self._selector_records) @ self._choices)[:, 0].argmax(1)

    def _learn(self, throws: Ints) -> None:
        other = throws[:, 1:]
        self._expert_records *= _DECAYS
        self._expert_records += _PAYOFFS[other] @ self._advice
        self._coefficients += _RATE * (ONE_HOT[other] - self._forecast) @ self._advice
        self._selector_records = _FINAL_DECAY * self._selector_records + _PAYOFFS[other] @ self._choices.swapaxes(1, 2)
        self._own_record = _OWN_DECAY * self._own_record + payoff(self._actions, other[:, 0])
        self._experts.see(throws)


def _softmax(logits: Singles) -> Singles:
    odds = logits - logits.max(-1, keepdims=True)
    np.exp(odds.clip(-30, 0, out=odds), out=odds)  # smaller numbers change nothing, and are slow
    odds /= odds.sum(-1, keepdims=True)
    return odds
