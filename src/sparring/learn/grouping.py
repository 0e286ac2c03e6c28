"""The size of a run's groups, which depends on whether its estimators compare within them."""

from collections.abc import Iterable

from sparring.core.errors import SparringError
from sparring.credit.estimator import compares_within_groups
from sparring.learn.algorithms.base import Learner
from sparring.learn.config import Config

_USUAL = 8


def with_group_size(config: Config, learners: Iterable[Learner]) -> Config:
    """In a group of one, an estimator that compares within groups gives only zeros.

    Its default is the divisor of `episodes` above 1 that is nearest to 8.
    """
    grouped = any(x.plays and compares_within_groups(x.estimator) for x in learners)
    if not grouped or config.group_size > 1:
        return config
    if "group_size" in config.model_fields_set or config.episodes == 1:
        raise SparringError(
            "This estimator compares the episodes of a group, so it would learn nothing from groups of 1. "
            f"Set group_size to 2 or more, such as {_USUAL}, and episodes to a multiple of it."
        )
    sizes = [size for size in range(2, config.episodes + 1) if config.episodes % size == 0]
    return config.model_copy(update={"group_size": min(sizes, key=lambda size: abs(size - _USUAL))})
