"""Times Sparring's updates, through the same parts that `sparring train` uses. Reads its job from stdin."""

import gc
import itertools
import json
import random
import sys
import time
from statistics import median
from types import SimpleNamespace

import numpy as np
from workloads import MODEL, PROMPT_TOKENS, REPLY_TOKENS, WORKLOADS, peak_gb

from sparring import Outcome, View, load_game, load_policy
from sparring.learn.algorithms.policy_gradient.learner import PolicyGradient
from sparring.learn.build import build_source
from sparring.learn.config import Config
from sparring.learn.roles import Roles


class FreeText:
    """One turn, with a prompt of random words. Every reply is cut at the limit, so it is the forfeit that varies."""

    agents = ("writer",)

    def __init__(self, chat):
        self.losses = itertools.cycle(range(7))
        vocabulary = sorted(chat.renderer.tokenizer.get_vocab())
        self.words = [
            " " + word[1:] for word in vocabulary if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha()
        ]
        self.count = PROMPT_TOKENS - len(chat.prompt(View(observation="", rules="Go on.")).tokens)

    def start(self, seed):
        view = View(observation="".join(random.Random(seed).choices(self.words, k=self.count)), rules="Go on.")
        return SimpleNamespace(
            to_act=lambda: self.agents,
            view=lambda agent: view,
            step=lambda actions: Outcome(terminated=True),
            forfeit=lambda agents: Outcome(rewards={"writer": -next(self.losses)}, terminated=True),
        )


class Trainer:
    def __init__(self, workload, **settings):
        self.workload = workload
        if not workload.game:
            settings |= {"mode": "reason", "max_new_tokens": REPLY_TOKENS}
        self.policy = load_policy({"kind": "hf", "model": MODEL, "device": "cpu", **settings})
        if not workload.game:
            self.policy._ends = [0]  # hardly ever sampled, so that replies have the full length on both sides
        self.learner = PolicyGradient(loss="ppo-clip", learning_rate=1e-6, betas=(0.9, 0.999))
        self.game = load_game(workload.game or FreeText(self.policy._chat))
        self.roles = Roles(Config(game="", policy=self.policy, learner=self.learner), [self.game])
        self.update(1, episodes=1, group_size=1)  # to warm up
        gc.freeze()

    def update(self, number, **changes):
        """Seconds taken, and the steps that were learnt from."""
        size = {"episodes": self.workload.episodes, "group_size": self.workload.group_size} | changes
        source = build_source(Config(game="", **size), self.roles, {}).source
        start = time.perf_counter()
        with self.policy.learning():
            steps = source.next(number)
            # Whole episodes overshoot. We pay for sampling all of them, and TRL only for those that are kept.
            steps = steps.take(np.arange(min(len(steps), self.workload.decisions)))
            self.learner.update(self.learner.credit(steps))
        return time.perf_counter() - start, steps


def main(workload, layers, repeats):
    trainer = Trainer(WORKLOADS[workload], layers=layers)
    seconds, batches = {}, []
    cached = layers and trainer.workload.game  # prompts that are always new never meet a warm cache
    for number in range(1, repeats + 1):
        for cache in ("cold", "warm") if cached else ("cold" if layers else "none",):
            timings = []
            while len(timings) < 5 and sum(timings) < 5:  # a short timing is noisy, so it is taken again
                if cache == "cold":
                    trainer.policy._trainable.engine.frozen_cache.clear()
                taken, steps = trainer.update(number)
                timings.append(taken)
            assert len(steps) == trainer.workload.decisions, len(steps)
            seconds.setdefault(cache, []).append(median(timings))
        batches.append([row["messages"] for row in steps.rows()])
    # An action is one token and the end token; TRL is let off with the one.
    reply = {"reply_tokens": 1 if trainer.workload.game else REPLY_TOKENS}
    print(json.dumps({"seconds": seconds, "peak_gb": peak_gb(), "batches": batches, "reply": reply}))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
