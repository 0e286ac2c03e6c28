"""The tutorial's SQL agent: what training gains, what it scores when served, and what the endpoint costs.

    python benchmarks/outside_agent.py learn SEED... [--keep FOLDER]
    python benchmarks/outside_agent.py speed POLICY [--repeats 7]

`learn` runs the tutorial for each seed. The served score comes from the plain agent on threads, with no runner.
`speed` plays the same 16 questions through the endpoint and as a task in this process, in turns. Both are greedy, and
must write the same tokens.
"""

import argparse
import json
import os
import runpy
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import sparring
from sparring.stats import wilson

SQL = Path(__file__).parents[1] / "examples/sql"
AGENT, CORRECT = runpy.run_path(str(SQL / "agent.py")), runpy.run_path(str(SQL / "reward.py"))["correct"]
TASK = str(SQL / "task.toml")
REPEATS = 2


def shown(figure):
    return f"{figure.mean:.2f} [{figure.low:.2f}, {figure.high:.2f}]"


def served_score(run, tasks):
    rows = [json.loads(line) for line in (SQL / "test.jsonl").read_text().splitlines()][:tasks]
    with sparring.serve(run, port=0) as url, ThreadPoolExecutor(64) as pool:
        tries = [[pool.submit(AGENT["run"], row["question"], url, "unused") for _ in range(REPEATS)] for row in rows]
        right = [[CORRECT(x.result(), row["answer"]) for x in own] for row, own in zip(rows, tries, strict=True)]
    return wilson([sum(own) / REPEATS for own in right], REPEATS)


def learn(seeds, folder, small):
    short = {"updates": 1} if small else {}
    model = {"policy.model": os.environ["BENCHMARK_MODEL"], "policy.layers": 2} if small else {}
    few, tasks = ({"episodes": 8, "evaluate.episodes": 2}, 4) if small else ({}, None)
    print("| seed | SFT | RL | gain | greedy gain | served | minutes |\n|---|---|---|---|---|---|---|")
    for seed in seeds:
        sft, rl, start = folder / f"sft-{seed}", folder / f"rl-{seed}", time.perf_counter()
        sparring.train(SQL / "sft.toml", settings=short | model, seed=seed, out=sft)
        sparring.train(SQL / "rl.toml", settings=short | few | {"policy": str(sft)}, seed=seed, out=rl)
        minutes = (time.perf_counter() - start) / 60
        sampled = sparring.eval(TASK, str(rl), str(sft), repeats=REPEATS, tasks=tasks)
        greedy = sparring.eval(TASK, f"{rl}(temperature=0)", f"{sft}(temperature=0)", tasks=tasks)
        after, before = (score.mean_return for score in sampled.policies)
        gains = [evaluated.differences[0].difference for evaluated in (sampled, greedy)]
        figures = " | ".join(map(shown, [before, after, *gains, served_score(str(rl), tasks)]))
        print(f"| {seed} | {figures} | {minutes:.1f} |", flush=True)


def speed(spec, repeats):
    def sql(query: str):
        """Run a query."""
        return AGENT["sql"](query)

    rows, policy = str(SQL / "test.jsonl"), sparring.load_policy({"kind": spec, "temperature": 0})
    inside = sparring.Task(
        rows, CORRECT, tools=[sql], system=AGENT["SYSTEM"], prompt="question", turns=3, worst_return=0
    )
    tasks = {"in this process": inside, "through the endpoint": sparring.Task(rows, CORRECT, agent=AGENT["run"])}
    seconds, tokens = {name: [] for name in tasks}, {}
    for _ in range(repeats + 1):  # the first pays for imports
        for name, task in tasks.items():
            policy.forget()
            start = time.perf_counter()
            played = sparring.play(task, policy, episodes=16)
            seconds[name].append(time.perf_counter() - start)
            tokens[name] = [(row["prompt_tokens"], row["tokens"]) for row in played.steps.rows()]
    assert tokens["in this process"] == tokens["through the endpoint"]
    for name, times in seconds.items():
        print(f"{name}: {median(times[1:]):.2f} s")
    ratios = [outside / inside for inside, outside in zip(*seconds.values(), strict=True)][1:]
    print(f"{median(ratios):.2f} times as long, from {min(ratios):.2f} to {max(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["learn", "speed"])
    parser.add_argument("given", nargs="+", help="the seeds, or the policy")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    if options.what == "speed":
        speed(options.given[0], options.repeats)
        return
    with tempfile.TemporaryDirectory() as folder:
        learn(map(int, options.given), options.keep or Path(folder), options.small)


if __name__ == "__main__":
    main()
