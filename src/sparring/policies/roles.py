"""Several policies that act as one, each in its own seats."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from sparring.errors import SparringError
from sparring.games import Game
from sparring.policies.dispatch import decide
from sparring.policies.interface import Decision, Policy, Request, forget, knows_probabilities
from sparring.policies.loading import load_policy
from sparring.runs import Checkpoint


class ByAgent:
    def __init__(self, policies: Mapping[str, Policy]) -> None:
        self.policies = policies

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return decide([self._policy_of(request.agent) for request in requests], requests)

    def probabilities(self, requests: Sequence[Request]) -> list[Sequence[float]] | None:
        answers = {}
        for agent, policy in self.policies.items():
            if not knows_probabilities(policy):
                return None
            answers[agent] = iter(policy.probabilities([request for request in requests if request.agent == agent]))
        return [next(answers[request.agent]) for request in requests if self._policy_of(request.agent)]

    def check_game(self, game: Game) -> None:
        for agent, policy in self.policies.items():
            if agent in game.agents and hasattr(policy, "check_game"):
                policy.check_game(game)

    def forget(self) -> None:
        for policy in self.policies.values():
            forget(policy)

    def _policy_of(self, agent: str) -> Policy:
        if agent not in self.policies:
            raise SparringError(
                f"This run trained roles for {', '.join(self.policies)}, and none for {agent}. Give that seat "
                "another policy, such as one of the roles: RUN(role=NAME)."
            )
        return self.policies[agent]


class Roles(ByAgent):
    """What RUN stands for if it trained several roles: each plays the seats that it was trained in."""

    def __init__(self, folder: str, agents: Mapping[str, str], *, any_game: bool | None = None) -> None:
        self.folder, self.agents, self.any_game = folder, dict(agents), any_game
        loaded = {role: load_policy(Checkpoint(Path(folder)).role(role).policy) for role in set(agents.values())}
        super().__init__({agent: loaded[role] for agent, role in agents.items()})

    def check_game(self, game: Game) -> None:
        if not self.any_game:
            super().check_game(game)
