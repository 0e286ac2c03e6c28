"""Times TRL's GRPOTrainer on given prompts, with every setting in its favour. Reads its job from stdin."""

import copy
import gc
import json
import os
import sys
import tempfile
from functools import partial

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import MODEL, now, peak_gb


class InOrder(GRPOTrainer):
    """Takes the prompts as they are listed. TRL's own sampler would repeat each one to form its groups."""

    def _get_train_sampler(self, dataset=None):
        size, passes = self.args.generation_batch_size, self.args.steps_per_generation
        starts = range(0, len(self.train_dataset), size)
        return [row for start in starts for _ in range(passes) for row in range(start, start + size)]


class Clock(TrainerCallback):
    def __init__(self, device):
        self.device = device

    def on_train_begin(self, *args, **kwargs):
        gc.freeze()
        self.start = now(self.device)

    def on_step_end(self, *args, **kwargs):
        self.seconds = now(self.device) - self.start


def load(layers, device, dtype):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype)).to(device)
    depth = model.config.num_hidden_layers
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        layers_to_transform=list(range(depth - (layers or depth), depth)),
    )
    return get_peft_model(model, lora)


def rollouts(conversations, prompts, trainer, *, generate):
    """Each conversation as one sequence, with a mask on what the model did not write.

    Generation goes as in TRL's own loop for tools: each turn is one call, on all conversations from their start, until
    the longest reply has ended. What it writes is then replaced by what Sparring wrote, so that the lengths agree.
    """
    model = trainer.model
    for turns in zip(*conversations, strict=True) if generate else ():
        rows = {"input_ids": [turn["prompt_tokens"] for turn in turns]}
        batch = trainer.processing_class.pad(rows, padding_side="left", return_tensors="pt").to(model.device)
        config = copy.deepcopy(trainer.generation_config)
        config.max_new_tokens = max(len(turn["tokens"]) for turn in turns)
        model.generate(**batch, generation_config=config)
    output = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "logprobs": None}
    for turns in conversations:
        start, whole = len(turns[0]["prompt_tokens"]), turns[-1]["prompt_tokens"] + turns[-1]["tokens"]
        written = {len(turn["prompt_tokens"]) + index for turn in turns for index in range(len(turn["tokens"]))}
        output["prompt_ids"].append(whole[:start])
        output["completion_ids"].append(whole[start:])
        output["env_mask"].append([int(index in written) for index in range(start, len(whole))])
    return output


def train(model, conversations, micro_batch, *, generate=True):
    """The seconds that one update takes."""
    device, one_turn = model.device.type, len(conversations[0]) == 1
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            use_cpu=device == "cpu",
            bf16=model.dtype == torch.bfloat16,  # on by default, and many times slower on most CPUs
            activation_checkpointing=False,  # on by default; it would add a forward pass
            beta=0.0,  # no reference pass
            disable_dropout=True,
            pad_to_multiple_of=None,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(conversations) // micro_batch,
            num_generations=min(8, len(conversations)),
            max_completion_length=max(len(turn["tokens"]) for turns in conversations for turn in turns),
            generation_kwargs={"eos_token_id": 0},  # as on our side, replies run to their full length
            max_steps=1,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = InOrder(
            model,
            lambda completions, **_: [float(index % 7) for index in range(len(completions))],
            args=config,
            train_dataset=Dataset.from_dict({"prompt": [turns[0]["messages"] for turns in conversations]}),
            rollout_func=None if generate and one_turn else partial(rollouts, conversations, generate=generate),
            callbacks=[clock := Clock(device)],
        )
        trainer.train()
    return clock.seconds


def main(layers, turns, micro_batches, device, dtype):
    """With several micro-batches, it times only the gradient of a few rows at each, as nothing else depends on it."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    conversations = {}
    for turn in turns:
        conversations.setdefault(turn["episode"], []).append(turn)
    conversations, model = list(conversations.values()), load(layers, device, dtype)
    sizes = [size for size in micro_batches if size <= len(conversations)]
    train(model, conversations[: max(2, sizes[0])], sizes[0], generate=False)  # to warm up, and to grow the heap
    if len(micro_batches) > 1:
        seconds = {size: train(model, conversations[: sizes[-1]], size, generate=False) for size in sizes}
        print(json.dumps({"best": min(seconds, key=seconds.get), "seconds": seconds}))
    else:
        print(json.dumps({"seconds": train(model, conversations, sizes[0]), "peak_gb": peak_gb(device)}))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
