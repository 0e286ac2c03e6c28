"""One of TRL's completions as rows of a step table."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparring.bridges.episodes import find_turns
from sparring.errors import SparringError

Row = dict[str, Any]
_TOTALS = {"token_logprobs": "logprob", "token_entropies": "entropy", "ref_token_logprobs": "ref_logprob"}


@dataclass(frozen=True)
class Completion:
    """The tokens of one rollout, without padding. The mask is 1 where the model wrote them."""

    prompt: list[int]
    tokens: list[int]
    mask: list[int]

    @property
    def turns(self) -> list[slice]:
        return find_turns(self.mask)

    def rows(
        self, per_token: Mapping[str, Sequence[float]], decode: Callable[[list[int]], str], ends: Collection[int]
    ) -> list[Row]:
        """What the tokens say of each turn. Its observation is what came in since the model last spoke."""
        rows: list[Row] = []
        end = 0
        for turn in self.turns:
            heard = ([] if rows else self.prompt) + self.tokens[end : turn.start]
            said, end = self.tokens[turn], turn.stop
            row: Row = {"observation": decode(heard), "action": decode(said), "tokens": said, "truncated": False}
            for column, values in per_token.items():
                row |= {column: values[turn], _TOTALS[column]: sum(values[turn])}
            rows.append(row)
        if rows:
            rows[-1]["truncated"] = self.tokens[end - 1] not in ends
        return rows


def with_rewards(rows: list[Row], given: Any, score: float) -> list[Row]:
    """Lay the user's columns over the rows, and add the reward functions' score to the last reward."""
    if given is None:
        given = [{}] * len(rows)
    if not isinstance(given, Sequence) or not all(isinstance(turn, Mapping) for turn in given):
        raise SparringError(f"A completion's turns must be a list of dicts, such as [{{'reward': 1}}]. Got {given!r}.")
    if math.isnan(score):  # first, since an outage may have cut the user's record short
        return [row | {"reward": math.nan} for row in rows]
    if len(given) != len(rows):
        raise SparringError(
            f"A completion has {len(rows)} turns (runs of the model's tokens), but columns were given for "
            f"{len(given)}. Give one dict for each turn; it may be empty."
        )
    rows = [{**row, **turn, "reward": _reward(turn)} for row, turn in zip(rows, given, strict=True)]
    if rows:
        rows[-1]["reward"] += score
    return rows


def _reward(turn: Mapping[str, Any]) -> float:
    reward = turn.get("reward", 0.0)
    try:
        return math.nan if reward is None else float(reward)
    except (TypeError, ValueError):
        raise SparringError(f"A turn's reward must be a number or None, not {reward!r}.") from None
