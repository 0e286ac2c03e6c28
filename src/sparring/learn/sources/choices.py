"""The row that each choice of an enumerated game would get from the runner, apart from its episode and reward."""

from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from typing import Any, cast

import numpy as np
import pyarrow as pa

from sparring.core.user_code import is_ours
from sparring.credit import maths
from sparring.exact.graph import GameGraph, probabilities_of
from sparring.play.config import PolicyMapping
from sparring.play.views import news
from sparring.policies import Policy, Request
from sparring.policies.base import ArrayPolicy, PolicyInfo, Trainable
from sparring.tables import Floats, Ints
from sparring.tables.table import Table, from_rows

_SMALLEST = 1e-300  # stands for a probability of 0 in a logarithm


class Choices:
    """Asks each policy about each of its distinct views: a trained one at every call, and a frozen one once.

    Attributes:
        row_of: [choices] The row that stands for each. Information states that look alike to a policy share rows.
        views: How many the trained policies are asked about.
        features: Whether a network is trained, so that rows have `features` and `view`.
    """

    def __init__(self, graph: GameGraph, policies: PolicyMapping, trained: Collection[str]) -> None:
        by_label = dict(policies.values())
        self.features = any(isinstance(by_label[label], ArrayPolicy) for label in trained)
        self._menus: list[_Menus] = []
        self.row_of: Ints = np.zeros(graph.choices, np.int64)
        size = 0
        for label, policy in by_label.items():
            # Our tables and language models read only words, in which Leduc has a third as many views.
            blind = label in trained and is_ours(policy) and not self.features
            first_row: dict[Any, int] = {}
            for (agent, view), choice in zip(graph.situations, graph.first_choice, strict=True):
                if policies[agent][0] == label:
                    key, count = (agent, replace(view, features=()) if blind else view), len(view.actions or ())
                    size += count * (key not in first_row)
                    self.row_of[choice : choice + count] = first_row.setdefault(key, size - count) + np.arange(count)
            if requests := [Request(view=view, agent=agent) for agent, view in first_row]:
                self._menus.append(_Menus(graph.name, label, policy, requests, label in trained, self.features))
        self.views = sum(len(menus.requests) for menus in self._menus if menus.trained)

    def __call__(self) -> tuple[Table, Floats]:
        """The rows and the profile, at the weights that the policies have now."""
        tables, chances = zip(*(menus() for menus in self._menus), strict=True)
        profile = np.concatenate(chances)[self.row_of]
        profile[0] = 1  # of not acting
        return Table(pa.concat_tables(tables, promote_options="permissive").combine_chunks()), profile


class _Menus:
    """One policy's rows: one for each legal action of each request."""

    def __init__(
        self, game: str, label: str, policy: Policy, requests: list[Request], trained: bool, features: bool
    ) -> None:
        self.requests, self.trained, self._label, self._policy = requests, trained, label, policy
        self._own_menus = PolicyInfo(policy).menus
        self._owner = np.repeat(np.arange(len(requests)), [len(request.view.actions or ()) for request in requests])
        rows = []
        for request in requests:
            view = request.view
            seen = {"game": game, "agent": request.agent, "policy": label, "observation": view.observation}
            told = {"features": view.features or None, "view": news(view, None)} if features else {}
            for action in view.actions or ():
                follows = trained and not self._own_menus
                own = cast(Trainable, policy).follow(request, action).columns if follows else {}
                rows.append({**seen, "action": action, **told, "legal": view.actions, **own})
        self._fixed = Table(from_rows(rows))
        self._frozen: tuple[pa.Table, Floats] | None = None

    def __call__(self) -> tuple[pa.Table, Floats]:
        result = self._frozen or self._ask()
        self._frozen = None if self.trained else result
        return result

    def _ask(self) -> tuple[pa.Table, Floats]:
        chances = np.fromiter(chain.from_iterable(probabilities_of(self._policy, self.requests, self._label)), float)
        if self._own_menus:
            said = from_rows([each.columns for menu in self._own_menus(self.requests) for each in menu.decisions])
            columns = dict(zip(said.column_names, said.columns, strict=True))
        else:
            logprob = np.log(chances.clip(_SMALLEST))
            columns = {"logprob": logprob, "entropy": -maths.total(chances * logprob, self._owner)}
        return self._fixed.with_columns(columns).arrow, chances
