"""Log-probabilities, under a table, a network or a language model, of actions that another policy proposed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparring.core.errors import SparringError
from sparring.credit.tokens import token_counts
from sparring.games import View
from sparring.games.base import Action
from sparring.policies import Request
from sparring.policies.base import knows_probabilities
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints, sum_by


class Move(NamedTuple):
    """An action to score. The model reads the view alone, whatever the policy that proposed it remembers."""

    agent: str
    view: View
    action: Action


def rows_for(model: Any, actions: Sequence[Move]) -> tuple[Steps, Ints]:
    """A table that the model can `score`, and which action each of its positions belongs to."""
    rows = list[dict[str, Any]]()
    for agent, view, action in actions:
        followed = model.follow(Request(view=view, agent=agent), action)
        if followed.truncated:
            raise SparringError(f"The scorer cannot read this view. {followed.truncated}")
        seen = {"observation": view.observation, "features": view.features, "legal": view.actions}
        rows.append({"episode": len(rows), "reward": 0.0, "agent": agent, "action": action, **seen, **followed.columns})
    steps = Steps(rows)
    return steps, np.repeat(np.arange(len(rows)), token_counts(steps))


def token_logprobs(model: Any, actions: Sequence[Move]) -> tuple[Floats, Ints]:
    """The log-probability at each position, and the action that it belongs to."""
    import torch

    steps, owner = rows_for(model, actions)
    found = np.zeros(len(owner))
    with torch.no_grad():
        for scores in model.score(steps, entropy=False):
            found[scores.positions] = scores.logprob.cpu().numpy()
    return found, owner


def logprobs(model: Any, actions: Sequence[Move]) -> Floats:
    """The log-probability of each whole action. Listed ones need no more than the model's probabilities."""
    if actions and not (all(move.view.actions for move in actions) and knows_probabilities(model)):
        found, owner = token_logprobs(model, actions)
        return sum_by(owner, found, len(actions))
    places = list(dict.fromkeys((agent, view) for agent, view, _ in actions))
    asked = model.probabilities([Request(view=view, agent=agent) for agent, view in places]) if places else []
    chances = dict(zip(places, asked, strict=True))
    found = np.array([chances[agent, view][list(view.actions or ()).index(action)] for agent, view, action in actions])
    return np.log(found.clip(1e-300))
