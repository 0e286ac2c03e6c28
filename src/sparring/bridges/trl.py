"""TRL's GRPOTrainer with any of our estimators. TRL has no hook for advantages, so this overrides private methods."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trl
from accelerate.utils import gather_object

from sparring.bridges.episodes import TokenEpisode, find_turns, pad_advantages, token_advantages
from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.io import read_json, write_json
from sparring.credit.estimator import asked_for
from sparring.tables.table import Floats

Row = dict[str, Any]
_TOTALS = {"token_logprobs": "logprob", "token_entropies": "entropy", "ref_token_logprobs": "ref_logprob"}
_TESTED_TRL = "1.20"
_FROM_POLICY = {"token_logprobs", "logprob", "token_entropies", "entropy"}
_FROM_REFERENCE = {"ref_token_logprobs", "ref_logprob"}
_STATE_FILE = "estimator_state.json"
_REMEDY = "Give it for each turn, through `turns` or `turn_func`, or for each completion, as a column of the dataset."


@dataclass(frozen=True)
class _Rollout:
    """One of TRL's completions, without padding. The mask is 1 at the tokens that the model generated."""

    prompt: list[int]
    tokens: list[int]
    mask: list[int]

    @property
    def turns(self) -> list[slice]:
        return find_turns(self.mask)

    def rows(
        self, per_token: Mapping[str, Sequence[float]], decode: Callable[[list[int]], str], ends: Collection[int]
    ) -> list[Row]:
        """A row of the step table for each turn. Its observation is what came in since the model's last turn."""
        rows: list[Row] = []
        end = 0
        for turn in self.turns:
            seen = ([] if rows else self.prompt) + self.tokens[end : turn.start]
            reply, end = self.tokens[turn], turn.stop
            row: Row = {"observation": decode(seen), "action": decode(reply), "tokens": reply, "truncated": False}
            for column, values in per_token.items():
                row |= {column: values[turn], _TOTALS[column]: sum(values[turn])}
            rows.append(row)
        if rows:
            rows[-1]["truncated"] = self.tokens[end - 1] not in ends
        return rows


def _with_rewards(rows: list[Row], given: Any, score: float) -> list[Row]:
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


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's trainer, with advantages from a Sparring estimator. Other arguments are TRL's.

    A completion is an episode, and each run of the model's tokens in it is a turn.

    Args:
        estimator: A name such as "gigpo(gamma=1)", or anything else that the catalogue takes.
        turn_func: Called like a reward function. For each completion it returns one dict per turn, with that
            turn's `reward` and any other columns. Without it, they come from the `turns` of a `rollout_func`.
    """

    def __init__(
        self, *args: Any, estimator: Any, turn_func: Callable[..., Sequence[Any]] | None = None, **kwargs: Any
    ) -> None:
        if not trl.__version__.startswith(f"{_TESTED_TRL}."):
            warnings.warn(f"This trainer is tested with TRL {_TESTED_TRL}, not {trl.__version__}.", stacklevel=2)
        self.estimator, self.turn_func = registry.build("estimator", estimator), turn_func
        super().__init__(*args, **kwargs)
        if self.scale_rewards != "group" or self.multi_objective_aggregation != "sum_then_normalize":
            raise SparringError(
                "The estimator takes the place of scale_rewards and multi_objective_aggregation. Leave those at "
                "their defaults, and set the estimator, as in estimator='grpo(scale=none)'."
            )
        if _FROM_REFERENCE & self._asked and (self.beta == 0 or self.mask_truncated_completions):
            raise SparringError(
                f"The estimator {type(self.estimator).__name__} reads the reference's log-probabilities. TRL has them "
                "for every completion only if beta is not 0 and mask_truncated_completions is off."
            )

    @property
    def _asked(self) -> set[str]:
        return asked_for(self.estimator)

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        """Keep the masks from here: later, `mask_truncated_completions` blanks them."""
        generated = super()._generate(prompts)
        prompt_ids, completion_ids, masks, _, _, _, extra_fields, *_ = generated
        masks = masks or [[1] * len(ids) for ids in completion_ids]
        self._completions = [
            _Rollout(*map(list, parts)) for parts in zip(prompt_ids, completion_ids, masks, strict=True)
        ]
        self._given = extra_fields.get("turns", [None] * len(prompts))
        return generated

    def _calculate_rewards(self, inputs: list[Row], prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        per_function = rewards.double().cpu()  # [completions of all processes, functions]
        scores = (per_function * self.reward_weights.cpu()).nansum(1)
        self._scores = scores.masked_fill(per_function.isnan().all(1), torch.nan).tolist()
        if self.turn_func is not None:
            arguments: Row = {key: [row[key] for row in inputs] for key in inputs[0].keys() - {"prompt", "completion"}}
            arguments |= {"prompts": prompts, "completions": completions, "completion_ids": completion_ids_list}
            arguments |= {"trainer_state": self.state}
            if self.environments is not None:
                arguments["environments"] = self.environments
            self._given = self.turn_func(**arguments)
        if not isinstance(self._given, Sequence) or len(self._given) != len(prompts):
            raise SparringError(f"The turns must be a list with an entry for each of the {len(prompts)} completions.")
        return rewards

    def _generate_and_score_completions(self, inputs: list[Row]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        start = self.accelerator.process_index * len(inputs)
        # A group can span processes. Each one estimates the whole batch, which keeps their estimators' states equal.
        episodes = gather_object(self._episodes(inputs, batch, start))
        learns = hasattr(self.estimator, "state_dict")
        estimator = copy.deepcopy(self.estimator) if learns and not self.model.training else self.estimator
        advantages = token_advantages(estimator, episodes, _REMEDY)
        self._log_credit(episodes, advantages)
        local = pad_advantages(advantages[start : start + len(inputs)], batch["completion_ids"].size(1))
        return batch | {"advantages": torch.from_numpy(local).to(batch["advantages"].device)}

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        """TRL trims each micro-batch's padding from its tokens, but not from advantages per token."""
        batch = super()._prepare_inputs(generation_batch)
        return batch | {"advantages": batch["advantages"][:, : batch["completion_ids"].size(1)]}

    def _episodes(self, inputs: list[Row], batch: dict[str, Any], start: int) -> list[TokenEpisode]:
        """This process's completions. `start` is the place of its first one among those of all processes."""
        group_size = self.num_generations if self.model.training else self.num_generations_eval
        progress = min(self.state.global_step / max(self.state.max_steps, 1), 1.0)
        ends = {*self.eos_token_ids, self._tokenizer.pad_token_id}
        per_token = self._token_columns(batch)
        episodes = []
        for index, (example, completion) in enumerate(zip(inputs, self._completions, strict=True)):
            shared = {column: example[column] for column in self._asked & example.keys()} | {"progress": progress}
            own = {column: values[index].tolist() for column, values in per_token.items()}
            rows = [shared | row for row in completion.rows(own, self._tokenizer.decode, ends)]
            rows = _with_rewards(rows, self._given[index], self._scores[start + index])
            episodes.append(TokenEpisode((start + index) // group_size, completion.turns, rows))
        return episodes

    def _token_columns(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        """The columns with a number per token, [completions, tokens]. Ours cost a forward pass, so only on request."""
        columns = {"ref_token_logprobs": batch["ref_per_token_logps"]} if _FROM_REFERENCE & self._asked else {}
        if _FROM_POLICY & self._asked:
            prompt_mask, width = batch["prompt_mask"], batch["completion_ids"].size(1)
            lengths = prompt_mask.new_tensor([len(completion.tokens) for completion in self._completions])
            unpadded = torch.arange(width, device=lengths.device) < lengths[:, None]
            score = self._get_per_token_logps_and_entropies
            args = self.args
            batch_size = args.per_device_train_batch_size if self.model.training else args.per_device_eval_batch_size
            with torch.no_grad():
                columns["token_logprobs"], columns["token_entropies"], _ = score(
                    self.model,
                    torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1),
                    torch.cat([prompt_mask, unpadded], dim=1),
                    width,
                    batch_size=batch_size,
                    compute_entropy=True,
                    **{key: batch[key] for key in inspect.signature(score).parameters if key in batch},  # images
                )
        return columns

    def _log_credit(self, episodes: list[TokenEpisode], advantages: list[Floats]) -> None:
        logged = self._logs["advantages"]
        for _ in range(min(len(episodes), len(logged))):  # TRL has already put its own there
            logged.pop()
        for episode, values in zip(episodes, advantages, strict=True):
            logged.append(float(values.sum()) / max(sum(turn.stop - turn.start for turn in episode.turns), 1))
        returns = [sum(row["reward"] for row in episode.rows) for episode in episodes if not episode.missing]
        signal = np.bincount([episode.group for episode in episodes], [values.any() for values in advantages])
        metrics = self._metrics["train" if self.model.training else "eval"]
        metrics["sparring/return"].append(float(np.mean(returns)) if returns else np.nan)
        metrics["sparring/frac_missing"].append(1 - len(returns) / len(episodes))
        metrics["sparring/frac_groups_without_signal"].append(float(np.mean(signal == 0)))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # First, because the parent may push the folder to the Hub.
        if hasattr(self.estimator, "state_dict") and self.args.should_save:
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            write_json(folder / _STATE_FILE, self.estimator.state_dict())
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if hasattr(self.estimator, "state_dict") and checkpoint is not None:
            self.estimator.load_state_dict(read_json(Path(checkpoint, _STATE_FILE)))
