from pydantic.dataclasses import dataclass

from sparring.learn.from_data.demonstrations import demonstrations
from sparring.learn.from_data.learner import FromData
from sparring.learn.learner import Lesson
from sparring.learn.networks.learner import SETTINGS
from sparring.tables import Steps
from sparring.tables.table import Ints


@dataclass(kw_only=True, config=SETTINGS)
class Clone(FromData):
    """Behaviour cloning: makes the moves in the data likelier, for a network, a language model or a table.

        loss = mean of -logprob + l2 * sum(weights^2)

    The mean is over decisions, or over the tokens at which a language model has a say. An example is one row. Rewards
    are not read, and invalid moves are left out.

    Paper: none.
    Follows: the textbook method.
    """

    def read(self, steps: Steps, lesson: Lesson) -> int:
        self._data = demonstrations(self.policy, steps, lesson)
        return len(self._data.sizes)

    def backward(self, examples: Ints) -> dict[str, float]:
        total, positions = 0.0, max(int(self._data.sizes[examples].sum()), 1)
        for logprobs in self._data.logprobs(examples):
            if (loss := -logprobs.sum() / positions).requires_grad:  # it does not where every move was forced
                loss.backward()
            total += loss.item()
        return {"loss": total}
