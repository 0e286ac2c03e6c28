"""Bonuses for reaching states that are new: in the run, in the episode, or both."""

from hashlib import blake2b
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from sparring import SparringError, Steps
from sparring.learn import RewardTransform, Schedule, configurable

_RIDGE = 0.1
Row = dict[str, Any]


@configurable
class Novelty(RewardTransform):
    """An exploration bonus for the state that each move reaches, by its visits in the run or in the episode.

        reward = r + coef * bonus
        global: 1 / sqrt(N)     episodic: [N_e = 1]     product: both multiplied
        elliptical: phi' C^-1 phi,  C = 0.1 * I + the sum of phi phi' over the episode's earlier steps

    N counts an agent's visits in all of training, and N_e in this episode, this one included. A state is what the agent
    sees next: its `observation`, or in a vector env its features. Continuous features never repeat, so they need
    `elliptical`. An invalid move earns no bonus. The metrics are the mean `bonus`, and how many `states` N has met.

    Paper: arXiv:2306.03236.
    Follows: the authors' code for the bonuses, without its learnt embedding, its random network and its division by a
    running std. Ours: phi is the game's features. And no row holds the state after a termination, so the counts take
    the last state and move for it, and its elliptical bonus is 0.

    Attributes:
        bonus: `global` suits games whose episodes are alike, and `episodic` or `elliptical` those where they vary.
        coef: A number or a schedule. Bonuses for staying alive can outweigh an ending that pays, so let it fall to 0.
    """

    bonus: Literal["global", "episodic", "product", "elliptical"] = "global"
    coef: Schedule = 1.0  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self.needs_features = self.bonus == "elliptical"

    def rewards(self, steps: Steps) -> ArrayLike:
        seen = "features" if self.needs_features or "observation" not in steps else "observation"
        if seen not in steps:
            raise SparringError("The bonus elliptical needs `features`, and these rows have none. Try bonus=episodic.")
        columns = ("game", "episode", "agent", "action", "invalid", "terminated", "truncated", seen, f"next_{seen}")
        rows = steps.arrow.select([name for name in columns if name in steps]).to_pylist()
        owners = [f"{row['episode']} {row.get('agent')}" for row in rows]
        reached, following = dict[int, Any](), dict[str, Any]()
        for index, row in reversed([*enumerate(rows)]):
            reached[index] = following.get(owners[index], row.get(f"next_{seen}"))
            following[owners[index]] = row[seen]

        carried, memories, bonus = self.state.get("episodes", {}), dict[str, Any](), np.zeros(len(rows))
        for index, (row, owner) in enumerate(zip(rows, owners, strict=True)):
            if owner not in memories:
                memories[owner] = dict(carried.get(owner, {}))
            if not row.get("invalid"):
                rule = self._elliptical if self.needs_features else self._counted
                bonus[index] = rule(row, seen, reached[index], memories[owner])
            if row.get("terminated") or row.get("truncated"):
                del memories[owner]
        # What is left belongs to the episodes that `segment` has cut.
        self.state["episodes"] = {
            owner: {key: np.asarray(value).tolist() for key, value in memory.items()}
            for owner, memory in memories.items()
        }
        self.metrics["bonus"] = bonus.mean()
        if "visits" in self.state:
            self.metrics["states"] = len(self.state["visits"])
        return steps["reward"] + self.current(self.coef) * bonus

    def _counted(self, row: Row, seen: str, reached: Any, memory: dict[str, Any]) -> float:
        state = (row[seen], row.get("action")) if reached is None else reached
        key = blake2b(repr((row.get("game"), row.get("agent"), state)).encode(), digest_size=8).hexdigest()
        bonus = 1.0
        if self.bonus != "global":
            bonus, memory[key] = float(key not in memory), True
        if self.bonus != "episodic":
            visits = self.state.setdefault("visits", {})
            visits[key] = visits.get(key, 0) + 1
            bonus /= visits[key] ** 0.5
        return bonus

    def _elliptical(self, row: Row, seen: str, reached: Any, memory: dict[str, Any]) -> float:
        if reached is None:
            return 0.0
        phi = np.array(reached, float)
        inverse = np.asarray(memory["inverse"]) if memory else np.eye(len(phi)) / _RIDGE
        solved = inverse @ phi
        bonus = float(phi @ solved)
        memory["inverse"] = inverse - np.outer(solved, solved) / (1 + bonus)  # Sherman and Morrison's formula
        return bonus
