"""Customer support with tools, a policy to keep to, and a simulated user."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT
from sparring.games.desk.bots import customer, solver
from sparring.games.desk.records import POLICY, Desk, make_ticket, reward
from sparring.games.tasks.generated import Generated
from sparring.games.tasks.task import Task

_INSTRUCTIONS = (
    "You are a shop's customer, and want only what your first message asks for. Your email is {email}.{details} "
    "You do not know your order number. Give a detail only when you are asked for it. Accept a refusal."
)


@dataclass(frozen=True, config=STRICT)
class SupportDesk(Generated):
    """Serve a simulated customer within a shop's policy. The reward is 1 if the database ends as it should.

    A third of the requests must be declined, and that too is recorded, so doing nothing scores 0.

    Attributes:
        user: The policy that plays the customer.
        turns: The most moves of the agent.
    """

    name = "support-desk"
    bots: ClassVar[dict[str, Any]] = {"solver": solver, "customer": customer}
    user: Any = "bot:customer"
    turns: PositiveInt = 12
    split: Literal["train", "test"] = "train"

    def build(self) -> Task:
        cast = {"user": self.user, "instructions": _INSTRUCTIONS}
        return Task(make_ticket, reward, Desk, system=POLICY, split=self.split, turns=self.turns, **cast)

    def as_table(self) -> dict[str, Any]:
        return {key: self._task.as_table()[key] for key in ("user", "turns", "split")}
