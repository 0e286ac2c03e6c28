"""Times TRL's GRPOTrainer on given prompts, with every setting in its favour. Reads its job from stdin."""

import gc
import json
import sys
import tempfile
import time
from itertools import pairwise

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import MODEL, peak_gb


class InOrder(GRPOTrainer):
    """Takes the prompts as they are listed. TRL's own sampler would repeat each one to form its groups."""

    def _get_train_sampler(self, dataset=None):
        size, passes = self.args.generation_batch_size, self.args.steps_per_generation
        starts = range(0, len(self.train_dataset), size)
        return [row for start in starts for _ in range(passes) for row in range(start, start + size)]


class Clock(TrainerCallback):
    def __init__(self):
        self.ticks = []

    def on_train_begin(self, *args, **kwargs):
        gc.freeze()
        self.ticks.append(time.perf_counter())

    def on_step_end(self, *args, **kwargs):
        self.ticks.append(time.perf_counter())


def load(layers):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    depth = model.config.num_hidden_layers
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        layers_to_transform=list(range(depth - (layers or depth), depth)),
    )
    return get_peft_model(model, lora)


def train(model, batches, micro_batch, reply_tokens):
    """The seconds that each update took."""
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            use_cpu=True,
            bf16=False,  # on by default, and many times slower on most CPUs
            activation_checkpointing=False,  # on by default; it would add a forward pass
            beta=0.0,  # no reference pass
            disable_dropout=True,
            pad_to_multiple_of=None,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(batches[0]) // micro_batch,
            num_generations=min(8, len(batches[0])),
            max_completion_length=reply_tokens,
            generation_kwargs={"eos_token_id": 0},  # as on our side, replies run to their full length
            max_steps=len(batches),
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = InOrder(
            model,
            lambda completions, **_: [float(len(reply[0]["content"]) % 7) for reply in completions],
            args=config,
            train_dataset=Dataset.from_dict({"prompt": [prompt for batch in batches for prompt in batch]}),
            callbacks=[clock := Clock()],
        )
        trainer.train()
    return [end - start for start, end in pairwise(clock.ticks)]


def main(layers, batches, micro_batch, reply_tokens):
    model = load(layers)
    train(model, [batches[0][: max(2, micro_batch)]], micro_batch, reply_tokens)  # to warm up, and to grow the heap
    print(json.dumps({"seconds": train(model, batches, micro_batch, reply_tokens), "peak_gb": peak_gb()}))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
