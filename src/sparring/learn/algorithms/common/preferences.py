"""Preference pairs: which side of which pair an episode is, and the loss on their scores."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from sparring.learn.sources.dataset import has_pairs
from sparring.tables import Steps
from sparring.tables.steps import BadRow, row_error
from sparring.tables.table import Ints, first_rows, sum_by


def preference_loss(better: Tensor, worse: Tensor) -> Tensor:
    """The negative log-likelihood of the preferences, under Bradley and Terry's model."""
    return -logsigmoid(better - worse).mean()


def accuracy(better: Tensor, worse: Tensor) -> float:
    """A tie counts as half right, so it starts at 0.5."""
    return (((better - worse).sign() + 1) / 2).mean().item()


def sides(steps: Steps) -> Ints:
    """For each trajectory, twice its pair's number, plus 1 if it was rejected."""
    if not has_pairs(steps):
        raise BadRow(
            "There are no preference pairs. They need the columns 'chosen' and 'rejected', and usually 'prompt'. For "
            "other names: --column chosen=NAME --column rejected=NAME."
        )
    first = first_rows(steps.trajectories())
    pair, preferred = steps.ids("pair", "agent")[first], steps.flag("preferred")[first]
    odd = (sum_by(pair, preferred) != 1) | (sum_by(pair, ~preferred) != 1)
    if odd.any():
        raise row_error(
            steps, first[odd[pair].argmax()], "is in a pair that does not have two episodes, of which one is preferred."
        )
    return 2 * pair + ~preferred
