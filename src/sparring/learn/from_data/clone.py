from typing import Any

import numpy as np
import torch
from pydantic.dataclasses import dataclass

from sparring.learn.from_data.examples import Encoded
from sparring.learn.from_data.learner import FromData
from sparring.learn.learner import Lesson
from sparring.learn.networks.learner import SETTINGS
from sparring.tables.table import Ints


@dataclass(kw_only=True, config=SETTINGS)
class Clone(FromData):
    """Behaviour cloning: makes the moves in the data likelier, for a network, a language model or a table.

        loss = mean of -logprob + l2 * sum(weights^2)

    The mean is over decisions, or over a language model's tokens. An example is one row. Rewards are not read,
    and invalid moves are left out. The textbook method.
    """

    def read(self, lesson: Lesson) -> int:
        policy: Any = self.policy
        self._data, self._held_out = (x and Encoded(policy, x, lesson) for x in (lesson.data, lesson.held_out))
        return len(self._data.sizes)

    def backward(self, examples: Ints) -> dict[str, float]:
        total, positions = 0.0, int(self._data.sizes[examples].sum())
        for logprobs in self._data.logprobs(examples):
            if (loss := -logprobs.sum() / positions).requires_grad:  # it does not where every move was forced
                loss.backward()
            total += loss.item()
        return {"loss": total}

    @torch.no_grad()
    def held_out_logprob(self) -> float:
        rows = np.arange(len(self._held_out.sizes))
        return sum(part.sum().item() for part in self._held_out.logprobs(rows)) / len(rows)
