"""The `[hints]` table of a recipe."""

from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveInt, model_validator

from sparring.core import registry
from sparring.credit.estimator import Fraction
from sparring.policies.hinted import PLAN

FIELD = "field:"
_OF_MODE = {"prefix": ("w_min", "w_max", "noise"), "text": ("probes", "tries", "prompt")}


class HintSettings(BaseModel):
    """The `[hints]` table: a group's task is played again with the beginning of a demonstration as help.

    Attributes:
        demonstrator: Any policy, which plays the task first. Or `field:NAME`, a field of the task's row that holds a
            reply, a list of moves or a chat.
        mode: `prefix`, as in ADHint: half of each group has its first moves made for it. `text`, as in ActGuide: a
            group that all failed is played again, with the shortest plan that helps in its prompt.
        hard_below: A return of at most this is a failure. A demonstration that fails is not used.
        w_min, w_max: The share of the demonstration that a prefix has, where the unhinted half's mean return is 1,
            and where it is 0.
        noise: A uniform draw within so much of 0 is added to that share.
        probes: The most plans that the bisection for the shortest one tests.
        tries: Episodes for each of them. One success is enough.
        prompt: The text that shows a plan, with a move on each line in place of `{plan}`.
    """

    model_config = registry.STRICT
    demonstrator: Any
    mode: Literal["prefix", "text"] = "prefix"
    hard_below: float = 0.0
    w_min: Fraction = 0.0
    w_max: Fraction = 0.7
    noise: Fraction = 0.0
    probes: PositiveInt = 5
    tries: PositiveInt = 2
    prompt: str = f"Hint: these next moves, in this order, lead towards a solution.\n{PLAN}"

    @property
    def field(self) -> str | None:
        """The field of the task's row that holds the demonstration, if no policy makes it."""
        named = isinstance(self.demonstrator, str) and self.demonstrator.startswith(FIELD)
        return self.demonstrator.removeprefix(FIELD) if named else None

    @model_validator(mode="after")
    def _settings_suit_the_mode(self) -> Self:
        for key in (key for mode, keys in _OF_MODE.items() if mode != self.mode for key in keys):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"hints.{key} has no effect in the mode {self.mode}")
        if self.w_min > self.w_max:
            raise ValueError(f"hints.w_min ({self.w_min:g}) cannot be above hints.w_max ({self.w_max:g})")
        if PLAN not in self.prompt:
            raise ValueError(f"hints.prompt needs {PLAN}, where the moves go")
        return self
