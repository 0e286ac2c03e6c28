"""A tiny negotiation in which a cloned partner misleads: one agent demands a share of 10, and the other may refuse."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from sparring import Outcome, View

_RULES = "The proposer demands a share of 10 coins. If the partner accepts, it gets the rest. If not, both get nothing."
_FAIR = 6  # the most that people accept


def people(view: View) -> str:
    """They demand only 4, so their games never show what else they would accept."""
    if view.actions != ("accept", "refuse"):
        return "4"
    return "accept" if int(view.observation.split()[-1]) <= _FAIR else "refuse"


@dataclass
class _State:
    demand: int | None = None
    over: bool = False

    def to_act(self) -> Sequence[str]:
        return () if self.over else ("partner" if self.demand else "proposer",)

    def view(self, agent: str) -> View:
        if agent == "proposer":
            return View(observation="Make your demand.", actions=("4", "6", "9"), rules=_RULES)
        return View(observation=f"The proposer demands {self.demand}", actions=("accept", "refuse"), rules=_RULES)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        if self.demand is None:
            self.demand = int(actions["proposer"])
            return Outcome()
        self.over, shares = True, {"proposer": self.demand, "partner": 10 - self.demand}
        return Outcome(rewards=shares if actions["partner"] == "accept" else {}, terminated=True)

    def forfeit(self, agents: Sequence[str]) -> Outcome:
        self.over = True
        return Outcome(terminated=True)


class Demands:
    """Demand 4, 6 or 9 of 10 coins from a partner who may refuse."""

    name = "demands"
    agents = ("proposer", "partner")

    @property
    def bots(self) -> dict[str, Callable[[View], str]]:
        return {"people": people}

    def start(self, seed: int) -> _State:
        return _State()
