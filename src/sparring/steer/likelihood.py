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


class Proposal(NamedTuple):
    """An action to score. The model reads the view alone, whatever the policy that proposed it remembers."""

    agent: str
    view: View
    action: Action


def rows_for(model: Any, proposals: Sequence[Proposal]) -> tuple[Steps, Ints]:
    """A table that the model can `score`, and which proposal each of its positions belongs to."""
    rows = list[dict[str, Any]]()
    for agent, view, action in proposals:
        followed = model.follow(Request(view=view, agent=agent), action)
        if followed.truncated:
            raise SparringError(f"The scorer cannot read this view. {followed.truncated}")
        seen = {"observation": view.observation, "features": view.features, "legal": view.actions}
        rows.append({"episode": len(rows), "reward": 0.0, "agent": agent, "action": action, **seen, **followed.columns})
    steps = Steps(rows)
    return steps, np.repeat(np.arange(len(rows)), token_counts(steps))


def token_logprobs(model: Any, proposals: Sequence[Proposal]) -> tuple[Floats, Ints]:
    """The log-probability at each position, and the proposal that it belongs to."""
    import torch

    steps, owner = rows_for(model, proposals)
    found = np.zeros(len(owner))
    with torch.no_grad():
        for scores in model.score(steps, entropy=False):
            found[scores.positions] = scores.logprob.cpu().numpy()
    return found, owner


def logprobs(model: Any, proposals: Sequence[Proposal]) -> Floats:
    """The log-probability of each whole action. Listed ones need no more than the model's probabilities."""
    if proposals and not (all(x.view.actions for x in proposals) and knows_probabilities(model)):
        found, owner = token_logprobs(model, proposals)
        return sum_by(owner, found, len(proposals))
    situations = list(dict.fromkeys((x.agent, x.view) for x in proposals))
    rows = model.probabilities([Request(view=view, agent=agent) for agent, view in situations]) if situations else []
    chances = dict(zip(situations, rows, strict=True))
    found = np.array([chances[x.agent, x.view][list(x.view.actions or ()).index(x.action)] for x in proposals])
    return np.log(found.clip(1e-300))
