from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.estimator import OPPONENTS, ORDER, Formula, Fraction, pools
from sparring.credit.history_keys import Keys, Timeline, distinct, history_keys
from sparring.tables import Floats, Ints, Steps, cells, combine, first_rows, sum_by

_LEAST_PROBABILITY = 1e-9  # dividing by less would drown the other rows in rounding


@dataclass(kw_only=True, config=STRICT)
class HistoryBaseline(Formula):
    """A critic that sees every agent's view, as a baseline and as a control variate for each later action.

        R_t = G_t - sum over the later rows u, of any agent, of p'(a_u) / p(a_u) * (Q(h_u, a_u) - V(h_u))
        A_t = R_t - V(h_t) - sum(R_t - Q(h_t, a_t) over the group's n other episodes) / (n + 1)

    A history h is the episode's rows so far and the present observation, so in self-play it holds the hidden cards. Q
    is a table of running means of R for each agent, p is from `logprob`, p' is what p was when last seen, and V is the
    mean of Q under p'. All but p come from earlier batches, so it is unbiased however wrong they are, as long as an
    action that a history has had is still possible there. A row without a `logprob` adds nothing to the first sum. The
    second takes out the luck that a group shares, such as a card that is yet to be seen. Q and that sum are weighted by
    `loss_weight`, where the table has it.

    Paper: none.
    Follows: our own design, on the control variate of VR-MCCFR (arXiv:1809.03057).

    Attributes:
        decay: How much of what is known of a history survives each visit to it.
        capacity: How many pairs of history and action are kept. The history that was seen longest ago goes first.
    """

    needs = ("observation", "action")
    wants = (OPPONENTS,)
    claims = (ORDER,)
    decay: Fraction = 0.99
    capacity: PositiveInt = 50_000

    def __post_init__(self) -> None:
        self._agents: list[str] = []
        self._memory = _Decisions.unknown(np.zeros(0, np.uint64), np.zeros(0, np.uint64), agents=0)

    def advantages(self, steps: Steps) -> Floats:
        timeline = Timeline(steps)
        order = timeline.order
        agent, probability = self._number_agents(steps)[order], _probabilities(steps)[order]
        critic = _Critic(self._memory, *history_keys(steps, timeline))
        returns = _rewards_to_go(steps["reward"][order], agent, len(self._agents), timeline)
        returns -= timeline.after(critic.luck(probability))
        own = returns[agent, np.arange(len(steps))]
        weight = np.nan_to_num(_numbers(steps, "loss_weight"), nan=1.0)[order]
        value, action_value = critic.values(agent)
        advantage = np.empty(len(steps))
        advantage[order] = own - value - _luck_of_group(steps, timeline, own - action_value, weight)
        self._memory = critic.fitted(returns, weight, probability, self.decay).take(slice(self.capacity))
        return advantage

    def state_dict(self) -> dict[str, Any]:
        return {"agents": list(self._agents)} | {name: x.tolist() for name, x in self._memory._asdict().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._agents = list(state["agents"])
        history, key = (np.array(state[name], np.uint64) for name in ("history", "key"))
        probability, weight, q = (np.array(state[name], float) for name in ("probability", "weight", "q"))
        self._memory = _Decisions(history, key, probability, weight, q.reshape(len(self._agents), len(key)))

    def _number_agents(self, steps: Steps) -> Ints:
        """Each row's agent, as a row of Q, which grows by those that are new."""
        codes, agents = distinct(steps, "agent") if "agent" in steps else (steps.ids("agent"), [None])
        names = {int(code): str(agents[code]) for code in np.flatnonzero(np.bincount(codes % len(agents)))}
        if new := sorted(set(names.values()) - set(self._agents)):
            self._agents += new
            self._memory = self._memory._replace(q=np.pad(self._memory.q, ((0, len(new)), (0, 0))))
        numbers = np.zeros(len(agents), np.int64)
        numbers[list(names)] = [self._agents.index(name) for name in names.values()]
        return numbers[codes]


class _Decisions(NamedTuple):
    """What is known of some pairs of history and action. Each field is [pairs], but `q` is [agents, pairs]."""

    history: Keys
    key: Keys
    probability: Floats
    weight: Floats
    q: Floats

    @classmethod
    def unknown(cls, history: Keys, key: Keys, agents: int) -> "_Decisions":
        return cls(history, key, np.zeros(len(key)), np.zeros(len(key)), np.zeros((agents, len(key))))

    def take(self, pairs: Any) -> "_Decisions":
        fields: list[Any] = [field[..., pairs] for field in self]
        return _Decisions(*fields)

    def followed_by(self, *others: "_Decisions") -> "_Decisions":
        return _Decisions(*(np.concatenate(fields, axis=-1) for fields in zip(self, *others, strict=True)))


class _Critic:
    """The part of the memory that is about one batch's histories, with a blank for each decision that is new."""

    def __init__(self, memory: _Decisions, history: Keys, key: Keys) -> None:
        met = pc.is_in(memory.history, pc.unique(history)).to_numpy(zero_copy_only=False)
        known, self._rest = memory.take(np.flatnonzero(met)), memory.take(np.flatnonzero(~met))
        pair = _codes(np.concatenate([known.key, key]))
        new = first_rows(pair)[len(known.key) :] - len(known.key)
        self._pairs = known.followed_by(_Decisions.unknown(history[new], key[new], len(memory.q)))
        self._pair = pair[len(known.key) :]  # of each row
        self._history = _codes(self._pairs.history)  # of each pair
        self._expected = self._mean(self._pairs.probability)

    def luck(self, probability: Floats) -> Floats:
        """[agents, rows]: how much better for each agent the row's action was than expected. Its mean is 0."""
        pairs = self._pairs
        return (pairs.probability * (pairs.q - self._expected)).take(self._pair, axis=1) * maths.ratio(1.0, probability)

    def values(self, agent: Ints) -> tuple[Floats, Floats]:
        """V and Q of each row, for its own agent. Frequencies stand in for unknown probabilities, and V for a new Q."""
        pairs = self._pairs
        covered = self._total(pairs.probability)
        value = covered * self._expected + (1 - covered) * self._mean(pairs.weight)
        own = agent * len(covered) + self._pair
        return value.take(own), np.where(pairs.weight > 0, pairs.q, value).take(own)

    def fitted(self, returns: Floats, weight: Floats, probability: Floats, decay: float) -> _Decisions:
        """The whole memory after these rows, with the pairs that they hold first."""
        old, pair, size = self._pairs, self._pair, len(self._history)
        visits = np.bincount(pair, minlength=size)
        total = old.weight * decay ** self._total(visits) + sum_by(pair, weight, size)
        errors = np.array([sum_by(pair, weight * own, size) for own in returns]) - old.q * sum_by(pair, weight, size)
        seen, taken = maths.ratio(sum_by(pair, probability, size), visits), visits > 0
        # The actions that were not taken can have no more probability than is left.
        unseen = np.where(taken, 0.0, old.probability)
        unseen *= maths.ratio(1 - self._total(seen), self._total(unseen)).clip(0, 1)
        pairs = _Decisions(old.history, old.key, seen + unseen, total, old.q + maths.ratio(errors, total))
        return pairs.take(np.argsort(~taken, kind="stable")).followed_by(self._rest)

    def _total(self, values: np.ndarray) -> Floats:
        """For each pair, the sum over the pairs of its history."""
        return sum_by(self._history, values)[self._history]

    def _mean(self, weights: Floats) -> Floats:
        return maths.ratio(np.array([self._total(weights * q) for q in self._pairs.q]), self._total(weights))


def _rewards_to_go(reward: np.ndarray, agent: Ints, agents: int, timeline: Timeline) -> Floats:
    """[agents, rows]: each agent's rewards from its latest row on. That row's may come after the present one."""
    own = agent == np.arange(agents)[:, None]
    rewards = own * reward.astype(float)
    latest = np.maximum.accumulate(np.where(own, np.arange(len(agent)), timeline.start), axis=1)
    return np.array([to_go[rows] for to_go, rows in zip(rewards + timeline.after(rewards), latest, strict=True)])


def _luck_of_group(steps: Steps, timeline: Timeline, errors: Floats, weight: Floats) -> Floats | float:
    """The critic's mean error at the same place in the group's other episodes, which were dealt the same cards."""
    if steps.ids("group").max() == steps.ids("group", "episode").max():
        return 0.0
    pool = combine(pools(steps)[timeline.order], timeline.position)
    return (maths.total(weight * errors, pool) - weight * errors) / (maths.total(weight, pool) - weight + 1)


def _probabilities(steps: Steps) -> Floats:
    """Of each row's decision, or 0 if it is not known: a density is none, and a substitute had another."""
    if cells.is_nested(steps.arrow["action"]):
        return np.zeros(len(steps))
    probability = np.exp(_numbers(steps, "logprob"))
    return np.where((probability >= _LEAST_PROBABILITY) & ~steps.flag("invalid"), probability, 0.0)


def _numbers(steps: Steps, column: str) -> Floats:
    """NaN where there is none."""
    return steps[column].astype(float) if column in steps else np.full(len(steps), np.nan)


def _codes(keys: Keys) -> Ints:
    return pa.array(keys).dictionary_encode().indices.to_numpy().astype(np.int64)
