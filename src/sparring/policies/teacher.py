from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparring.games.interface import any_move
from sparring.policies.interface import Decision, Policy, Request, Trainable
from sparring.seeds import uniform


@dataclass(frozen=True)
class Taught:
    """Plays the teacher's moves, and records each as if the student had made it, so that it can learn from them."""

    teacher: Policy
    student: Trainable
    epsilon: float = 0.0

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        memories = [request.memory or (None, None) for request in requests]
        shown = self.teacher.act([replace(r, memory=memory[0]) for r, memory in zip(requests, memories, strict=True)])
        return [self._follow(replace(r, memory=m[1]), d) for r, m, d in zip(requests, memories, shown, strict=True)]

    def _follow(self, request: Request, shown: Decision) -> Decision:
        paid = {key: x for key, x in shown.columns.items() if key == "cost"}
        if (action := request.view.accepted(shown.action)) is None:
            return replace(shown, columns=paid, memory=(shown.memory, request.memory))
        slips = uniform(request.seed, "slip") < self.epsilon
        slip = any_move(request.view, request.seed, "to") if slips else None
        followed = self.student.follow(request, slip or action)
        return replace(followed, columns={**followed.columns, **paid}, memory=(shown.memory, followed.memory))
