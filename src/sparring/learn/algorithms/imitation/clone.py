from sparring.core.errors import SparringError
from sparring.learn.algorithms.base import configurable
from sparring.learn.algorithms.common.demonstrations import demonstrations
from sparring.learn.algorithms.common.minibatch_learner import MinibatchLearner
from sparring.learn.sources.warm_start import report_failures, report_left_out, returns_of
from sparring.tables import Steps
from sparring.tables.table import Ints, sum_by


@configurable
class Clone(MinibatchLearner):
    """Behaviour cloning (SFT): makes the actions in the data likelier, for a network, a language model or a table.

        loss = mean of -logprob + l2 * sum(weights^2)

    The mean is over decisions, or over the tokens at which a language model has a say. An example is one row. Invalid
    actions are left out.

    Paper: none.
    Follows: the textbook method.

    Attributes:
        min_return: Imitate an agent only in the episodes where its return is at least this. None: in all of them.
    """

    min_return: float | None = None

    def read(self, steps: Steps) -> int:
        if self.min_return is not None:
            if not self.context.rewarded:
                raise SparringError("learner.min_return needs rewards. Name them with --column reward=NAME.")
            report_left_out(returns_of(steps), self.min_return)
        elif self.context.rewarded:
            report_failures(returns_of(steps), self.context.games, "learner.min_return")
        self._data = demonstrations(self.policy, self._reaching(steps, "episode"), self.context)
        return len(self._data.sizes)

    def read_held_out(self, steps: Steps) -> None:
        super().read_held_out(self._reaching(steps, "held-out episode"))

    def backward(self, examples: Ints) -> dict[str, float]:
        positions = max(int(self._data.sizes[examples].sum()), 1)
        return {"loss": self._data.backward(self.model, examples, positions)}

    def _reaching(self, steps: Steps, noun: str) -> Steps:
        """The episodes in which an agent reaches `min_return`. The rows of those that fell short are marked invalid."""
        if self.min_return is None:
            return steps
        returns, episode = returns_of(steps), steps.ids("group", "episode")
        reached = (returns >= self.min_return)[steps.trajectories()]
        if not reached.any():
            raise SparringError(
                f"No {noun} reaches learner.min_return={self.min_return:g}. The best has {returns.max():g}."
            )
        marked = steps.with_columns({"invalid": steps.flag("invalid") | ~reached})
        return marked.take(sum_by(episode, reached)[episode] > 0)
