"""A TRL trainer whose rollouts are written out by hand. Run as a script, it is one of several processes."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig

from sparring.bridges import GRPOTrainer

END = 1


def config(folder, **settings):
    defaults = {
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "optim": "sgd",  # unlike Adam, it shows a wrong scale
        "learning_rate": 0.1,
        "max_grad_norm": 0,
        "max_steps": 1,
        "max_completion_length": 12,
        "pad_to_multiple_of": None,
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return GRPOConfig(str(folder), **defaults | settings)


class Watched(GRPOTrainer):
    """Keeps what the loss was given: each completion's advantages, by its first token."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = {}

    def compute_loss(self, model, inputs, **kwargs):
        for ids, length, row in zip(
            inputs["completion_ids"], inputs["completion_mask"].sum(1), inputs["advantages"], strict=True
        ):
            self.seen[int(ids[0])] = row[:length].tolist()
        return super().compute_loss(model, inputs, **kwargs)

    def advantages(self):
        return [self.seen[token] for token in sorted(self.seen)]


def tokens(index, mask):
    return [10 * (index + 1) + place for place in range(len(mask) - 1)] + [END]


def scripted(model, folder, estimator, masks, scores, turns=None, group_size=None, processes=1, **settings):
    """One batch of completions, given as masks such as "11001". Each is a micro-batch, so each is trimmed."""
    group_size, local = group_size or len(masks), len(masks) // processes

    def rollout(prompts, trainer):
        own = [trainer.accelerator.process_index * local + index for index in range(len(prompts))]
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": [tokens(index, masks[index]) for index in own],
            "logprobs": None,
            "env_mask": [list(map(int, masks[index])) for index in own],
            "score": [scores[index] for index in own],
        } | ({} if turns is None else {"turns": [turns[index] for index in own]})

    groups = range(len(masks) // group_size)
    data = Dataset.from_list([{"prompt": f"Task {group}", "level": 5 + group} for group in groups])
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": local, "num_generations": group_size}
    return Watched(
        model,
        lambda score, **_: score,
        args=config(folder, **sizes | settings),
        train_dataset=data,
        eval_dataset=data,
        rollout_func=rollout,
        estimator=estimator,
    )


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    trainer = scripted(**job)
    trainer.train()
    report = {"advantages": trainer.advantages(), "logged": list(trainer._logs["advantages"])}
    Path(job["folder"], f"{trainer.accelerator.process_index}.json").write_text(json.dumps(report))
