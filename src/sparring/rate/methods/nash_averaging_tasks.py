import numpy as np

from sparring.errors import SparringError, listed
from sparring.rate.equilibrium import equilibrium
from sparring.rate.evidence import Evidence
from sparring.rate.method import Ratings
from sparring.rate.methods.nash_averaging import TIED


class NashAveragingTasks:
    """The mean score on the hardest mixture of tasks. Entering a task twice changes no rating.

    Each task is scaled to [0, 1] over the agents. The agents maximise that score and the tasks minimise it, and the
    mixture is the equilibrium with the most entropy.

    Paper: arXiv:1806.02643.
    Follows: OpenSpiel's code, but a task on which all agents score the same is left out.
    """

    def __call__(self, evidence: Evidence) -> Ratings:
        table, tasks = evidence.table()
        if not (varies := np.ptp(table, axis=0) > 0).any():
            raise SparringError("All agents have the same score on every task, so there is nothing to rank.")
        table, tasks = table[:, varies], np.array(tasks)[varies].tolist()
        scaled = (table - table.min(0)) / np.ptp(table, axis=0)
        agents, mixture = equilibrium(scaled)
        ratings = scaled @ mixture
        ratings[agents > 0] = ratings.max()
        details = {
            "agent_nash": dict(zip(evidence.names, agents.tolist(), strict=True)),
            "task_nash": dict(zip(tasks, mixture.tolist(), strict=True)),
            "task_rating": dict(zip(tasks, (-agents @ scaled).tolist(), strict=True)),
        }
        used = [task for task, weight in zip(tasks, mixture, strict=True) if weight]
        notes = [f"{len(used)} of {len(varies)} tasks decide these ratings: {listed(used)}."]
        notes += [TIED] * bool(agents.max() < 1)
        return Ratings(ratings, "the scaled score on the hardest mixture of tasks", details=details, notes=notes)
