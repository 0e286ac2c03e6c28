from typing import Any

import numpy as np

from sparring.credit import maths
from sparring.credit.estimator import ORDER, Formula, with_settings
from sparring.credit.groups import Groups
from sparring.credit.tokens import masked
from sparring.tables import Steps


@with_settings
class Signed(Formula):
    """A3T's contrastive self-training: under the loss `reinforce`, it clones every success and unlearns one failure.

        A = +1 for a success;  A = -1 for one failure of a group with two successes or more;  no other is in the loss

    So an action that the failure shares with the successes still gains. That failure is the one with the lowest id,
    which under replay is a fresh one. An invalid action is never cloned. The loss has no lower bound, so keep to one
    epoch.

    Paper: "ReAct Meets ActRe", arXiv:2403.14589.
    Follows: our own reading. Which failures count is our own choice, as are the `tries` and `epsilon` of the recipe
    `a3t`.

    Attributes:
        success_above: A return above this is a success.
    """

    claims = (ORDER,)
    clones = True
    success_above: float = 0.0

    def advantages(self, steps: Steps) -> dict[str, Any]:
        groups = Groups(steps)
        won = groups.succeeded(self.success_above)
        _, by_id = np.unique(steps["episode"][groups.first], return_inverse=True)
        failures_first = by_id + won * float(len(won))
        contrasted = ~won & (maths.rank(failures_first, groups.group) == 0) & (maths.total(won * 1.0, groups.group) > 1)
        cloned = won[groups.trajectory] & ~steps.flag("invalid")
        return masked(steps, cloned * 1.0 - contrasted[groups.trajectory])
