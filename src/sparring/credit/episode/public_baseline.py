import numpy as np

from sparring.core.errors import unknown
from sparring.credit import maths
from sparring.credit.estimator import Formula, with_settings
from sparring.credit.groups import Groups
from sparring.tables import Floats, Steps, combine, first_rows


@with_settings
class PublicBaseline(Formula):
    """Shared team baseline: the return minus the mean over a group's rollouts and a team's agents.

        A = R - mean(R over the group's episodes and the team's agents)

    `teams` gives each agent's team. The agents that it leaves out form one team together.

    Paper: "AdvEvo-MARL", arXiv:2510.01586.
    Follows: our own reading of the abstract.
    """

    grouped = True
    teams: dict[str, str | int] | None = None

    def advantages(self, steps: Steps) -> Floats:
        groups, agent = Groups(steps), steps.ids("agent")
        names = [str(name) for name in steps["agent"][first_rows(agent)]] if "agent" in steps else [""]
        if self.teams and self.teams.keys().isdisjoint(names):  # one absent agent may just not have acted
            raise unknown("agent in teams:", next(iter(self.teams)), names)
        teams = [(self.teams or {}).get(name) for name in names]
        team = np.array([teams.index(other) for other in teams])[agent]
        pool = combine(steps.ids("policy", "game", "group"), team)[groups.first]
        return maths.centre(groups.returns, pool)[groups.trajectory]
