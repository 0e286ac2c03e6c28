"""Any of our estimators as one of verl's advantage functions."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from sparring.bridges.episodes import TokenEpisode, find_turns, pad_advantages, token_advantages
from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.credit.estimator import Estimator

_REMEDY = (
    "verl gives a plug-in only rewards, masks and group ids. Choose an estimator that needs no more, such as "
    "sparring-grpo or sparring-mars."
)


def advantages(
    name: str | None,
    *,
    token_level_rewards: torch.Tensor,
    response_mask: torch.Tensor,
    index: Sequence[Any] | None = None,
    config: Any = None,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """verl's advantages and returns, each [sequences, tokens]. As with its own GRPO, the two are the same."""
    if index is None:
        raise SparringError("The batch has no 'uid', so it is not known which sequences share a prompt.")
    estimator = _build(json.dumps(_spec(name, config), sort_keys=True))
    rewards, masks = token_level_rewards.detach().cpu(), response_mask.bool().cpu().numpy()
    episodes = [
        _episode(str(group), reward.double().numpy(), mask)
        for group, reward, mask in zip(index, rewards, masks, strict=True)
    ]
    result = torch.from_numpy(pad_advantages(token_advantages(estimator, episodes, _REMEDY), masks.shape[1]))
    result = result.to(token_level_rewards.device)
    return result, result


def _episode(group: str, rewards: np.ndarray, mask: np.ndarray) -> TokenEpisode:
    """A turn earns all up to the next one, masked or not: verl's score may sit on a tool's token."""
    turns = find_turns(mask)
    earned = np.add.reduceat(rewards, [0, *(turn.start for turn in turns[1:])]).tolist() if turns else []
    return TokenEpisode(group, turns, [{"reward": reward} for reward in earned])


def _spec(name: str | None, config: Any) -> dict[str, Any]:
    options = None if config is None else config.get("sparring")
    if OmegaConf.is_config(options):
        options = OmegaConf.to_container(options, resolve=True)
    if not isinstance(options, Mapping | None):
        raise SparringError(f"algorithm.sparring is {options!r}. Set its keys, as in +algorithm.sparring.gamma=0.9.")
    spec = dict(options or {})
    if ("kind" in spec) == (name is not None):
        raise SparringError(
            "Name the estimator once: either algorithm.adv_estimator=sparring-NAME, or "
            "algorithm.adv_estimator=sparring with +algorithm.sparring.kind=NAME."
        )
    return {"kind": name} | spec


@cache
def _build(spec: str) -> Estimator:
    """Once for each spec, since an estimator may keep state from step to step."""
    return registry.build("estimator", json.loads(spec))
