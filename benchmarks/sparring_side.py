"""Times Sparring's updates, through the same parts that `sparring train` uses. Reads its job from stdin."""

import gc
import itertools
import json
import random
import sys
from dataclasses import replace
from statistics import median

import numpy as np
import torch
from workloads import MODEL, PROMPT_TOKENS, REPLY_TOKENS, RESULT_TOKENS, TURN_TOKENS, WORKLOADS, now, peak_gb

from sparring import Outcome, View, load_game, load_policy
from sparring.learn.algorithms.policy_gradient.learner import PolicyGradient
from sparring.learn.build import build_source
from sparring.learn.config import Config
from sparring.learn.roles import Roles
from sparring.policies.lm.model import decoder_layers


class FreeText:
    """A prompt of random words, and after each reply but the last a few more. The rewards are arbitrary."""

    agents = ("writer",)
    worst_return = -6

    def __init__(self, chat, turns):
        self.losses, self.turns = itertools.cycle(range(7)), turns
        vocabulary = sorted(chat.renderer.tokenizer.get_vocab())
        self.words = [
            " " + word[1:] for word in vocabulary if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha()
        ]
        self.count = PROMPT_TOKENS - len(chat.prompt(View(observation="", rules="Go on.")).tokens)

    def start(self, seed):
        return Conversation(self, seed)


class Conversation:
    def __init__(self, game, seed):
        self.game, self.turn = game, 0
        self.text = "".join(random.Random(seed).choices(game.words, k=game.count))

    def to_act(self):
        return self.game.agents

    def view(self, agent):
        return View(observation=self.text, rules="Go on.")

    def step(self, actions):
        self.turn += 1
        self.text = "".join(random.Random(self.text + actions["writer"]).choices(self.game.words, k=RESULT_TOKENS))
        return self.forfeit(actions) if self.turn == self.game.turns else Outcome()

    def forfeit(self, agents):
        """What a reply gets that is cut at the limit."""
        return Outcome(rewards={"writer": -next(self.game.losses)}, terminated=True)


def end_replies_unevenly(policy):
    """Each reply is made to end after a drawn number of tokens, whatever the model says."""
    generate, ending = policy.local_sampler.generate_batch, policy._renderer.ending[0]

    def generate_batch(samples, sampler):
        for sample in samples:
            length = random.Random(sample.seed).choice(TURN_TOKENS)
            sample.forced, sample.suffices = {length - 1: ending}, lambda tokens, length=length: len(tokens) == length
        completions = generate(samples, sampler)
        return [replace(completion, finish_reason="stop") for completion in completions]

    policy.local_sampler.generate_batch = generate_batch


class Trainer:
    def __init__(self, workload, device="cpu", **settings):
        self.workload, self.device = workload, device
        if not workload.game:
            settings |= {"mode": "reason", "max_new_tokens": REPLY_TOKENS}
        if workload.turns > 1:
            settings |= {"history": True, "max_new_tokens": max(TURN_TOKENS)}
        self.policy = load_policy({"kind": "hf", "model": MODEL, "device": device, **settings})
        if not workload.game:
            self.policy._ends = [0]  # hardly ever sampled, so that replies have the same length on both sides
        if workload.turns > 1:
            end_replies_unevenly(self.policy)
        self.learner = PolicyGradient(loss="ppo-clip", learning_rate=1e-6, betas=(0.9, 0.999))
        self.game = load_game(workload.game or FreeText(self.policy._chat, workload.turns))
        self.roles = Roles(Config(game="", policy=self.policy, learner=self.learner), [self.game])
        self.update(1, episodes=1, group_size=1, max_turns=2)  # to warm up
        gc.freeze()

    def update(self, number, **changes):
        """Seconds taken, and the steps that were learnt from."""
        size = {"episodes": self.workload.episodes, "group_size": self.workload.group_size} | changes
        source = build_source(Config(game="", **size), self.roles, {}).source
        start = now(self.device)
        with self.policy.learning():
            steps = source.next(number)
            # Whole episodes overshoot. We pay for sampling all of them, and TRL only for those that are kept.
            steps = steps.take(np.arange(min(len(steps), self.workload.decisions)))
            self.learner.update(self.learner.credit(steps))
        return now(self.device) - start, steps

    def operations(self, steps):
        """Those of the update's matrix products, if each distinct prefix is computed once in each pass.

        Generated text takes three: sampling, and the trained layers' forward and backward pass. A choice takes two,
        as its sampling is a forward pass, and it needs next to nothing of the head.
        """
        network = self.policy._model.network
        sequences = [(*row["prompt_tokens"], *row["tokens"][:-1]) for row in steps.rows()]
        if self.workload.game:
            sequences = steps["prompt_tokens"]
        tokens = len({tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))})
        sizes = [sum(w.numel() for w in x.parameters() if not w.requires_grad) for x in decoder_layers(network)]
        trained = sum(sizes[-self.policy.layers :])
        if self.workload.game:
            return 2 * tokens * (sum(sizes) + trained)
        head = network.get_output_embeddings().weight.numel()
        return 2 * tokens * (sum(sizes) + 2 * trained) + 6 * head * sum(map(len, steps["tokens"]))

    def matrix_rate(self):
        """Operations a second in a large product, at its best."""
        size = 1536 if self.device == "cpu" else 8192
        a, b, product = torch.randn(3, size, size, device=self.device, dtype=self.policy._model.network.dtype)
        timings = []
        for _ in range(10):
            start = now(self.device)
            torch.mm(a, b, out=product)
            timings.append(now(self.device) - start)
        return 2 * size**3 / min(timings)


def main(workload, layers, device="cpu"):
    trainer = Trainer(WORKLOADS[workload], device, layers=layers)
    seconds = {}
    cached = layers and trainer.workload.game  # prompts that are always new never meet a warm cache
    for cache in ("cold", "warm") if cached else ("cold" if layers else "none",):
        timings = []
        while len(timings) < 5 and sum(timings) < 5:  # a short timing is noisy, so it is taken again
            if cache == "cold":
                trainer.policy._trainable.engine.frozen_cache.clear()
            taken, steps = trainer.update(1)
            timings.append(taken)
        assert len(steps) == trainer.workload.decisions, len(steps)
        seconds[cache] = median(timings)
    peak = peak_gb(device)
    # An action is one token and the end token; TRL is let off with the one.
    turns = steps.arrow.select(["episode", "messages", "prompt_tokens", "tokens"]).to_pylist()
    if trainer.workload.game:
        turns = [turn | {"episode": index, "tokens": turn["tokens"][:1]} for index, turn in enumerate(turns)]
    dtype = str(trainer.policy._model.network.dtype).removeprefix("torch.")
    floor = trainer.operations(steps) / trainer.matrix_rate()
    print(json.dumps({"seconds": seconds, "peak_gb": peak, "floor": floor, "turns": turns, "dtype": dtype}))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
