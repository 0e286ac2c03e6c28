from sparring.core.errors import SparringError
from sparring.learn.algorithms.base import LearnerContext, configurable
from sparring.learn.algorithms.common.demonstrations import demonstrations
from sparring.learn.algorithms.common.minibatch_learner import MinibatchLearner
from sparring.learn.sources.warm_start import report_failures, report_left_out, returns_of
from sparring.policies.base import Trainable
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

    def attach(self, policy: Trainable, context: LearnerContext) -> None:
        if context.data is not None and self.min_return is not None:
            if not context.rewarded:
                raise SparringError("learner.min_return needs rewards. Name them with --column reward=NAME.")
            report_left_out(returns_of(context.data), self.min_return)
            context = context._replace(
                data=_reaching(context.data, self.min_return, "episode"),
                held_out=context.held_out and _reaching(context.held_out, self.min_return, "held-out episode"),
            )
        elif context.data is not None and context.rewarded:
            report_failures(returns_of(context.data), context.games, "learner.min_return")
        super().attach(policy, context)

    def read(self, steps: Steps, context: LearnerContext) -> int:
        self._data = demonstrations(self.policy, steps, context)
        return len(self._data.sizes)

    def backward(self, examples: Ints) -> dict[str, float]:
        positions = max(int(self._data.sizes[examples].sum()), 1)
        return {"loss": self._data.backward(self.model, examples, positions)}


def _reaching(steps: Steps, min_return: float, noun: str) -> Steps:
    """The episodes in which an agent reaches `min_return`. The rows of those that fell short are marked invalid."""
    returns, episode = returns_of(steps), steps.ids("group", "episode")
    reached = (returns >= min_return)[steps.trajectories()]
    if not reached.any():
        raise SparringError(f"No {noun} reaches learner.min_return={min_return:g}. The best has {returns.max():g}.")
    marked = steps.with_columns({"invalid": steps.flag("invalid") | ~reached})
    return marked.take(sum_by(episode, reached)[episode] > 0)
