"""Set asynchronous training against the synchronous loop.

    python benchmarks/asynchronous.py simulated [--latency 1] [--updates 20] [--repeats 3]
    python benchmarks/asynchronous.py learning [--recipe maze-lm] [--seeds 0 1 2] [--set KEY=VALUE]

`simulated` gives the sampler and the update the same latency, and counts updates an hour: the median of alternating
runs. Each is timed from its first rollout to its last checkpoint, so it includes filling the queue. All else is real.

`learning` trains a recipe with the local sampler, and compares the evaluations' scores seed by seed.
"""

import argparse
import asyncio
import json
import tempfile
import time
from statistics import fmean, median

from workloads import MODEL

import sparring
from sparring.learn import configurable
from sparring.learn.algorithms.policy_gradient.learner import PolicyGradient
from sparring.policies.lm.samplers import Completion
from sparring.stats import Figure

BOUNDS = (0, 2)


class SlowSampler:
    """Finds all continuations alike, after a wait. The calls of a batch wait together."""

    def __init__(self, latency):
        self.latency, self.version = latency, 0

    def set_weights(self, weights, version):
        self.version = version

    async def logprobs(self, prompt, continuations):
        version = self.version
        await asyncio.sleep(self.latency)
        return [Completion(tokens=x, logprobs=[-1.0] * len(x), version=version) for x in continuations]

    async def generate(self, prompt, params):
        raise NotImplementedError


@configurable
class SlowLearner(PolicyGradient):
    """Makes a real update, and waits for the rest of its latency."""

    latency: float = 0.0

    def learn(self, steps):
        until = time.monotonic() + self.latency
        metrics = super().learn(steps)
        time.sleep(max(until - time.monotonic(), 0))
        return metrics


def train(recipe, settings):
    """The rows of metrics from update 1 on, each with its `seconds`."""
    rows = []
    with tempfile.TemporaryDirectory() as out:
        sparring.train(recipe, settings=settings, out=out, progress=lambda row, updates: rows.append(row))
    return rows[1:]


def mean_of(name, rows):
    return fmean(row[name] for row in rows) if name in rows[0] else 0.0


def tiny_model(folder):
    """So small that its own work is a small part of the latency."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def simulated(options):
    runs = {bound: [] for bound in BOUNDS}
    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "game": "ipd(rounds=1)",  # so that a batch waits for the sampler once
            "episodes": 16,
            "updates": options.updates,
            "policy": {"kind": "hf", "model": tiny_model(folder), "sampler": SlowSampler(options.latency)},
            "learner": {"kind": SlowLearner, "latency": options.latency},
            "evaluate": {"every": 0},
        }
        for bound in BOUNDS * options.repeats:
            runs[bound].append(train(recipe, {"max_staleness": bound}))
    rates = {bound: [3600 / mean_of("seconds", rows) for rows in own] for bound, own in runs.items()}
    print(
        "| `max_staleness` | updates an hour | range | staleness | trainer idle, s | sampler idle, s |\n"
        + "|---" * 6
        + "|"
    )
    for bound, own in rates.items():
        rows = [row for run in runs[bound] for row in run]
        rest = [f"{mean_of(name, rows):.2f}" if bound else "" for name in ("staleness", "trainer_idle", "sampler_idle")]
        print(f"| {bound} | {median(own):,.0f} | {min(own):,.0f} to {max(own):,.0f} | {' | '.join(rest)} |")
    synchronous, overlapping = map(median, rates.values())
    print(f"\n{overlapping / synchronous:.2f} times the updates an hour.")


def learning(options):
    settings = {"policy.model": MODEL} | {key: json.loads(x) for key, x in (text.split("=", 1) for text in options.set)}
    last, average = {bound: [] for bound in BOUNDS}, {bound: [] for bound in BOUNDS}
    print("| seed | `max_staleness` | last score | mean score | staleness | seconds |\n" + "|---" * 6 + "|")
    for seed in options.seeds:
        for bound in BOUNDS:
            rows = train(options.recipe, settings | {"seed": seed, "max_staleness": bound})
            scores = [row["score"] for row in rows if "score" in row]
            last[bound].append(scores[-1])
            average[bound].append(fmean(scores))
            rest = f"{mean_of('staleness', rows):.2f} | {sum(row['seconds'] for row in rows):.0f}"
            print(f"| {seed} | {bound} | {scores[-1]:.3f} | {fmean(scores):.3f} | {rest} |", flush=True)
    for name, scores in {"last": last, "mean": average}.items():
        gap = Figure.of([after - before for before, after in zip(*scores.values(), strict=True)])
        margin = "" if gap.high is None else f" ± {gap.high - gap.mean:.3f}"
        print(f"\nAsynchronous minus synchronous, {name} score: {gap.mean:+.3f}{margin}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=["simulated", "learning"])
    parser.add_argument("--latency", type=float, default=1.0, help="in seconds")
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--recipe", default="maze-lm")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="the value is JSON")
    options = parser.parse_args()
    {"simulated": simulated, "learning": learning}[options.part](options)


if __name__ == "__main__":
    main()
