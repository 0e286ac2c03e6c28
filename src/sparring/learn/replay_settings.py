"""The `[replay]` table of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from sparring.core import registry
from sparring.credit.estimator import Fraction


class ReplaySettings(BaseModel):
    """The `[replay]` table: past episodes are stored by task, and learnt from again.

    Attributes:
        mode: What joins a batch. `failed`: a group without a success gains stored successes of its task, as in RAPO.
            `tied`: also, a group without a failure gains stored failures, as in R3. `all`: the whole store, with one
            group for each task. `off`: nothing.
        count: How many a group gains. They are its task's latest, and no others are kept.
        replace: They take the place of members drawn at random, so that the group keeps its size.
        success_above: A return above this is a success.
        capacity: The most episodes in the store. The oldest go first.
        tasks: A game without a list of tasks cycles through so many seeds, so that each comes again. 0: none does.
        prune: A task is no longer posed once this share of a group has succeeded. When none is left, all come back.
        reflect_below: A task whose mean return so far is below this also gets a group in which a language model is
            shown its latest failure, and is asked to find the mistake. It needs the mode `tied`.
        tries: A task whose whole group has failed is played again with exploration, up to so many times. Its first
            success joins the group, as in A3T.
        epsilon: The share of the listed actions that such a try takes at random.
        reasons: A model in `reason` mode is asked why such an action is right, and its answer stands before the action.
    """

    model_config = registry.STRICT
    mode: Literal["failed", "tied", "all", "off"] = "tied"
    count: PositiveInt = 1
    replace: bool = False
    success_above: float = 0.0
    capacity: PositiveInt = 1024
    tasks: NonNegativeInt = 0
    prune: Annotated[float, Field(gt=0, le=1)] | None = None
    reflect_below: float | None = None
    tries: NonNegativeInt = 0
    epsilon: Fraction = 0.5
    reasons: bool = False

    @property
    def fills_groups(self) -> bool:
        return self.mode in ("failed", "tied")

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        idle = {} if self.fills_groups else dict.fromkeys(["count", "replace"], f"in the mode {self.mode}")
        idle |= {"capacity": "in the mode off"} if self.mode == "off" else {}
        idle |= {} if self.tries else dict.fromkeys(["epsilon", "reasons"], "without replay.tries")
        idle |= {} if self.mode == "tied" else {"reflect_below": f"in the mode {self.mode}; set replay.mode=tied"}
        for key, when in idle.items():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"replay.{key} has no effect {when}")
        return self
