"""Our entry for the rrps benchmark."""

from collections.abc import Sequence

import numpy as np

from sparring.games.rrps import payoff
from sparring.policies.rrps.experts import ONE_HOT, Experts, Singles
from sparring.policies.rrps.player import Cue, Mind, Player
from sparring.seeds import derive
from sparring.tables.table import Ints

_PAYOFFS = payoff(np.arange(3), np.arange(3)[:, None]).astype(np.float32)  # [the other's move, own move]
_DECAYS = np.array([[1.0], [0.98], [0.9], [0.7]], np.float32)  # a selector's memory of the experts' payoffs
_GREED = np.array([[0.5], [1.0], [1.5], [3.0]], np.float32)  # and its weight on them
_RATE = 0.004  # of the regression
_FINAL_DECAY, _FINAL_GREED = 0.997, 0.2
_OWN_DECAY, _LEAST_RECORD = 0.99, -5.0


class Predictor(Player):
    """A mixture of sequence predictors for rrps. It starts each episode knowing nothing of its opponent.

    1. Experts advise moves, from what followed each context before and from the longest repeat in the past.
    2. Four selectors take a vote among them, with weights exp(greed * decayed payoff), as in Hedge. A fifth fits the
       opponent's next move by online softmax regression on the advice, which can combine experts that fail alone.
    3. A last such vote among the selectors gives the move. While those moves have been losing, it plays at random.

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
        if cues[0][0]:
            self._learn(np.array([throw for throw, _ in cues]))
        self._decide()
        trusted = (self._own_record > _LEAST_RECORD).tolist()
        moves = zip(self._moves.tolist(), trusted, cues, strict=True)
        return [move if trust else derive(seed) % 3 for move, trust, (_, seed) in moves]

    def _decide(self) -> None:
        self._advice = self._experts.advice()
        by_expert = self._advice.swapaxes(1, 2)
        self._forecast = _softmax(self._coefficients @ by_expert)
        votes = _softmax(_GREED * self._expert_records) @ by_expert
        self._choices = ONE_HOT[np.concatenate([votes, self._forecast @ _PAYOFFS], axis=1).argmax(2)]
        self._moves = (_softmax(_FINAL_GREED * self._selector_records) @ self._choices)[:, 0].argmax(1)

    def _learn(self, throws: Ints) -> None:
        other = throws[:, 1:]
        self._expert_records *= _DECAYS
        self._expert_records += _PAYOFFS[other] @ self._advice
        self._coefficients += _RATE * (ONE_HOT[other] - self._forecast) @ self._advice
        self._selector_records = _FINAL_DECAY * self._selector_records + _PAYOFFS[other] @ self._choices.swapaxes(1, 2)
        self._own_record = _OWN_DECAY * self._own_record + payoff(self._moves, other[:, 0])
        self._experts.see(throws)


def _softmax(logits: Singles) -> Singles:
    odds = logits - logits.max(-1, keepdims=True)
    np.exp(odds.clip(-30, 0, out=odds), out=odds)  # smaller numbers change nothing, and are slow
    odds /= odds.sum(-1, keepdims=True)
    return odds
