from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.common.demonstrations import demonstrations
from sparring.learn.algorithms.common.minibatch_learner import MinibatchLearner
from sparring.tables import Ints, Steps


@configurable
class TargetedAcquisition(MinibatchLearner):
    """Targeted data acquisition: clones a partner, and asks an oracle where the agent in training has left the data.

        novelty of an episode = -min over the agent's actions of log clone(action | view)

    It is the learner of the partner's role, beside another role that learns to play against that partner. The first
    update clones every agent in the data. The clone then stays frozen for `every` updates. The most novel distinct
    episodes of the last of those are played again up to that action, and from there the oracle plays the partner. They
    join the data whole, and it is cloned again.

    Paper: "Targeted Data Acquisition for Evolving Negotiation Agents", arXiv:2106.07728.
    Follows: our own reading. The novelty score, the numbers, and querying a round's last batch are our own.

    Attributes:
        oracle: Any policy. It stands for the people whom the data came from.
        every: The updates between two rounds of queries.
        queries: The most episodes that the oracle plays in a round.
        capacity: The most of its episodes that are kept. The oldest go first.
        gradient_steps: In each round.
    """

    data_parallel: ClassVar = False
    models_every_player: ClassVar = True

    oracle: Any
    every: PositiveInt = 20
    queries: PositiveInt = 16
    capacity: PositiveInt = 1024
    gradient_steps: PositiveInt = 100
    batch_size: NonNegativeInt = 0

    def read(self, steps: Steps) -> int:
        self._parts = [demonstrations(self.policy, steps, self.context)]
        return len(self._parts[0].sizes)

    def learn(self, steps: Steps) -> Metrics:
        acquired = steps.take(steps.flag("replayed"))
        if len(acquired):
            self._parts[1:] = [demonstrations(self.policy, acquired, self.context)]
            self._count = sum(len(part.sizes) for part in self._parts)
        return super().learn(steps) if len(acquired) or not self.updates else {}

    def backward(self, examples: Ints) -> dict[str, float]:
        given = len(self._parts[0].sizes)
        shares = zip(self._parts, [examples[examples < given], examples[examples >= given] - given], strict=False)
        drawn = [(part, rows) for part, rows in shares if len(rows)]
        positions = max(sum(int(part.sizes[rows].sum()) for part, rows in drawn), 1)
        return {"loss": sum(part.backward(self.model, rows, positions) for part, rows in drawn)}
