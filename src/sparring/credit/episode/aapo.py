import numpy as np
from pydantic import PositiveFloat

from sparring.credit.estimator import ORDER, Formula, with_settings
from sparring.credit.groups import Groups
from sparring.tables import Floats, Steps


@with_settings
class AAPO(Formula):
    """GRPO plus the clipped margin over the reference policy's return, so that tied groups keep a signal.

        A = z + clip(R - ref_return, lower, upper)

    Paper: arXiv:2505.14264.
    Follows: the authors' code, which we read but did not run.
    """

    needs = ("ref_return",)
    grouped = True
    claims = (ORDER,)
    lower: float = -0.2
    upper: float = 0.28
    eps: PositiveFloat = 1e-4

    def __post_init__(self) -> None:
        if self.lower > self.upper:
            raise ValueError("lower must not be above upper")

    def advantages(self, steps: Steps) -> Floats:
        groups = Groups(steps)
        margin = groups.returns[groups.trajectory] - steps["ref_return"]
        z = np.where(groups.alone, 0.0, groups.z(self.eps))[groups.trajectory]
        return z + margin.clip(self.lower, self.upper)
