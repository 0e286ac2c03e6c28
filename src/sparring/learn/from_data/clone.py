import logging

from pydantic.dataclasses import dataclass

from sparring.errors import SparringError
from sparring.games.interface import players_of, scoring_of
from sparring.learn.from_data.demonstrations import demonstrations
from sparring.learn.from_data.learner import FromData
from sparring.learn.learner import Lesson
from sparring.learn.networks.learner import SETTINGS
from sparring.policies.interface import Trainable
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints, sum_by


@dataclass(kw_only=True, config=SETTINGS)
class Clone(FromData):
    """Behaviour cloning: makes the moves in the data likelier, for a network, a language model or a table.

        loss = mean of -logprob + l2 * sum(weights^2)

    The mean is over decisions, or over the tokens at which a language model has a say. An example is one row. Invalid
    moves are left out.

    Paper: none.
    Follows: the textbook method.

    Attributes:
        min_return: Imitate an agent only in the episodes where its return is at least this. None: in all of them.
    """

    min_return: float | None = None

    def prepare(self, policy: Trainable, lesson: Lesson) -> None:
        if lesson.data is not None and self.min_return is not None:
            if not lesson.rewarded:
                raise SparringError("learner.min_return needs rewards. Name them with --column reward=NAME.")
            _report_left_out(_returns(lesson.data), self.min_return)
            lesson = lesson._replace(
                data=_reaching(lesson.data, self.min_return, "episode"),
                held_out=lesson.held_out and _reaching(lesson.held_out, self.min_return, "held-out episode"),
            )
        elif lesson.data is not None and lesson.rewarded:
            _report_failures(_returns(lesson.data), lesson)
        super().prepare(policy, lesson)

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


def _returns(steps: Steps) -> Floats:
    return sum_by(steps.trajectories(), steps["reward"]).round(9)  # ten rewards of 0.1 reach 1


def _reaching(steps: Steps, min_return: float, noun: str) -> Steps:
    """Episodes stay whole: where only some agents fell short, their rows stay as invalid moves."""
    returns, episode = _returns(steps), steps.ids("group", "episode")
    reached = (returns >= min_return)[steps.trajectories()]
    if not reached.any():
        raise SparringError(f"No {noun} reaches learner.min_return={min_return:g}. The best has {returns.max():g}.")
    marked = steps.with_columns({"invalid": steps.flag("invalid") | ~reached})
    return marked.take(sum_by(episode, reached)[episode] > 0)


def _has_rivals(lesson: Lesson) -> bool:
    return any(len(players_of(game)) > 1 and scoring_of(game) != "team" for game in lesson.games)


def _report_left_out(returns: Floats, min_return: float) -> None:
    if failed := int((returns < min_return).sum()):
        logging.getLogger(__name__).warning(
            f"{failed:,} of {len(returns):,} demonstrations have a return below {min_return:g}, and are left out."
        )


def _report_failures(returns: Floats, lesson: Lesson) -> None:
    """Where rivals play for points the best play often ends behind, so only a lost game is a failure."""
    if _has_rivals(lesson):
        decisive = all(scoring_of(game) == "win-loss" for game in lesson.games)
        failed, fault = decisive & (returns < 0), "lost their game"
    elif returns.max() < 0:  # all are costs, so nothing says which failed
        failed, fault = returns < returns.max(), f"fall short of the best, with returns down to {returns.min():g}"
    else:
        failed, fault = returns <= 0, "failed, with a return of 0 or less"
    if failed.any():
        fix = "" if failed.all() else f" To leave them out, set learner.min_return={returns[~failed].min()}."
        logging.getLogger(__name__).warning(
            f"{failed.sum():,} of {len(returns):,} demonstrations {fault}, and are imitated.{fix}"
        )
