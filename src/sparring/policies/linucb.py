"""LinUCB: a contextual bandit with a linear model for each listed action. It plays with NumPy alone."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np
from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.io import check_version, read_json, write_json
from sparring.core.registry import STRICT
from sparring.games import View
from sparring.policies.base import Decision, Request
from sparring.policies.distribution import legal_actions
from sparring.tables.table import Floats

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 1
ACTION = "action"  # the kind of a view's `entities` that has features for each of its actions
_FILE = "linucb.json"


@dataclass(kw_only=True, eq=False, config=STRICT)
class LinUCB:
    """Takes the action whose reward could be highest, by a linear model of each. The learner `linucb` fits those.

        argmax_a  theta_a . x_a + alpha * sqrt(x_a' M_a^-1 x_a),  theta_a = M_a^-1 b_a

    x_a is a 1 and the view's `features`. Where its `entities` have the kind `action`, one for each legal action, x_a
    has only its own of those. Each agent has its own models. M starts as I and b as 0, and a tie goes to the first.

    Paper: MACE, arXiv:2607.11250.
    Follows: a summary of the paper. The constant, the starting values and `alpha` are ours.

    Attributes:
        alpha: The bonus for what is uncertain, on the scale of the rewards. 0 never explores.
        start: A checkpoint folder to go on from.
    """

    internal: ClassVar[tuple[str, ...]] = ("start",)
    trained_by: ClassVar[str] = "linucb"
    batch_invariant: ClassVar[bool] = True

    alpha: NonNegativeFloat = 1.0
    start: str | None = None

    def __post_init__(self) -> None:
        self._sums: dict[tuple[str, str], Floats] = {}  # by agent and action: [width, width + 1], M - I beside b
        if self.start:
            self.start = str(Path(self.start).resolve())
            path = Path(self.start) / _FILE
            saved = read_json(path)
            check_version(path, saved, VERSION)
            self._sums = {(agent, action): np.array(sums, float) for agent, action, sums in saved["sums"]}

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return [self._decide(request.agent, request.view) for request in requests]

    def observe(self, agent: str, action: str, x: Sequence[float], reward: float) -> None:
        """M += x x' and b += reward * x, for this action."""
        self._sums[agent, action] = self._sums_for(agent, action, len(x)) + np.outer(x, [*x, reward])

    def estimate(self, agent: str, action: str, x: Sequence[float]) -> tuple[float, float]:
        """The predicted reward, and its uncertainty sqrt(x' M^-1 x)."""
        sums = self._sums_for(agent, action, len(x))
        solved = np.linalg.solve(np.eye(len(x)) + sums[:, :-1], x)
        return float(solved @ sums[:, -1]), float(np.sqrt(solved @ x))

    def start_training(self, seed: int) -> None:
        """Nothing to draw."""

    def learning(self) -> AbstractContextManager[None]:
        return nullcontext()

    def weights(self) -> dict[str, "Tensor"]:
        import torch

        return {f"model{index}": torch.from_numpy(sums) for index, sums in enumerate(self._sums.values())}

    def score(self, *arguments: Any, **options: Any) -> NoReturn:
        raise SparringError("The policy linucb has no probabilities to score or to imitate with.")

    follow = score

    def save(self, folder: Path) -> dict[str, Any]:
        write_json(folder / _FILE, {"version": VERSION, "sums": [[*key, x.tolist()] for key, x in self._sums.items()]})
        return {"kind": "linucb", "start": ".", "alpha": self.alpha}

    def _decide(self, agent: str, view: View) -> Decision:
        contexts = dict(zip(legal_actions(view), _contexts(view), strict=True))

        def bound(action: str) -> float:
            mean, uncertainty = self.estimate(agent, action, contexts[action])
            return mean + self.alpha * uncertainty

        best = max(contexts, key=bound)
        return Decision(best, columns={"legal": view.actions, "action_features": contexts[best]})

    def _sums_for(self, agent: str, action: str, width: int) -> Floats:
        sums = self._sums.get((agent, action), np.zeros((width, width + 1)))
        if len(sums) != width:
            raise SparringError(
                f"linucb has learnt {action!r} from {len(sums) - 1} features, and this view has {width - 1}. "
                "Play it in the game that it was trained on."
            )
        return sums


def _contexts(view: View) -> Iterable[list[float]]:
    """x for each legal action."""
    start, features, actions = 0, view.features, len(legal_actions(view))
    for kind, count, width in view.entities:
        end = start + count * width
        if kind == ACTION:
            if count != actions:
                raise SparringError(f"A view has {actions} legal actions, and {count} entities of the kind {ACTION!r}.")
            shared = [1.0, *features[:start], *features[end:]]
            return [[*shared, *features[start + n * width : start + (n + 1) * width]] for n in range(count)]
        start = end
    return [[1.0, *features]] * actions
