"""Grows episodes into trees of rollouts, between turns or inside a reply."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from sparring.credit.forks import Fork, Move
from sparring.play.config import RolloutConfig
from sparring.play.episode import Episode
from sparring.play.runner import play_out

_BY_TOKEN = ("tokens", "token_texts", "token_logprobs", "token_entropies")
_SUMS = {"logprob": "token_logprobs", "entropy": "token_entropies"}


class Origin(NamedTuple):
    """The columns that say where a branch comes from."""

    parent_episode: int
    parent_turn: int
    parent_token: int


def grow(
    episodes: Sequence[Episode],
    policy: str,
    forks: Callable[[Sequence[Move]], Sequence[Fork]],
    numbers: Iterator[int],
    rollout_config: RolloutConfig,
) -> dict[Episode, Origin]:
    """The branches of these episodes, level by level: each line, new or old, takes its next fork."""
    lines, origins = list(episodes), dict[Episode, Origin]()
    for level in count():
        due = [(line, fork) for line in lines for fork in forks(_moves(line, policy))[level : level + 1]]
        if not due:
            break
        starts = [(line, fork) for line, fork in due for _ in range(fork.width - 1)]
        specs = [line.fork(fork.turn, next(numbers), _said(line, fork)) for line, fork in starts]
        for branch, (line, fork) in zip(play_out(specs, rollout_config, forkable=True), starts, strict=True):
            if branch.failed or (fork.token and len(branch.rows) <= fork.turn):  # its context was full
                continue
            if fork.token:
                branch.columns[fork.turn] = _whole(branch.columns[fork.turn], line.columns[fork.turn], fork.token)
            lines.append(branch)
            origins[branch] = Origin(line.spec.episode, fork.turn, fork.token)
    return origins


def _moves(line: Episode, policy: str) -> list[Move]:
    return [
        Move(row["agent"], len(columns.get("tokens", [None])) if row["policy"] == policy else 0)
        for row, columns in zip(line.rows, line.columns, strict=True)
    ]


def _said(line: Episode, fork: Fork) -> tuple[int, ...]:
    return tuple(line.columns[fork.turn].get("tokens", ())[: fork.token])


def _whole(own: Mapping[str, Any], parent: Mapping[str, Any], repeated: int) -> Mapping[str, Any]:
    """The row of a reply that was made to start as its parent's did, with those tokens in the reply.

    A model that writes has them at the end of its prompt instead. One that chooses an action has all of it already.
    """
    if tuple(own["prompt_tokens"]) == tuple(parent["prompt_tokens"]):
        return own
    whole = {name: [*parent[name][:repeated], *own[name]] for name in _BY_TOKEN if name in own}
    if "forced_tokens" in own:
        early = [place for place in parent["forced_tokens"] if place < repeated]
        whole["forced_tokens"] = [*early, *(place + repeated for place in own["forced_tokens"])]
    sums = {name: sum(whole[each]) for name, each in _SUMS.items() if each in whole}
    return {**own, **whole, **sums, "prompt_tokens": own["prompt_tokens"][:-repeated]}
