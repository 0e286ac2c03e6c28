"""The figures of docs/results/steering.md: a language model scores the actions of frozen players, on held-out starts.

    python benchmarks/language_scorer.py exact served [--seed 0] [--run FOLDER] [--small]

It trains `shop-step-q-lm`, unless FOLDER holds such a run. Each ± is a 95% interval over the 12 test wishes.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import psutil
from workloads import MODEL

import sparring
from sparring import Request
from sparring.core.seeding import derive
from sparring.games.classic.solo import AGENT
from sparring.policies.wrappers import spent
from sparring.stats import Figure
from sparring.steer.best_of_n import BestOfN
from sparring.steer.scorers.exact_q import ExactQ

GAME = sparring.load_game("shop(split=test)")
FROZEN = f"hf:{MODEL}(token_budget=1024)"
SMALL = {"updates": 1, "episodes": 2, "learner.gradient_steps": 1, "policy.base": "random"}
SERVE = "--host=127.0.0.1 --port=0 --device=cpu --dtype=float32 --max-model-len=512"


class Constant:
    """Best-of-n then takes the first valid try."""

    def scores(self, ballots):
        return [[0] * len(ballot.candidates) for ballot in ballots]


def train(out, seed, small):
    models = {"policy.base": FROZEN, "policy.scorer.model": f"hf:{MODEL}(layers=4, token_budget=1024)"}
    unjudged = {"evaluate.every": 0, "evaluate.hold_out": 0}  # the last checkpoint is used, so none is picked
    start, settings = time.process_time(), models | unjudged | (SMALL if small else {})
    sparring.train("shop-step-q-lm", out=out, seed=seed, settings=settings)
    print(f"Trained in {time.process_time() - start:.0f} CPU seconds.", flush=True)


def exact(scorer, options):
    bases = {"`random`": "random"}
    if not options.small:  # the reference is the frozen model, and has read every view by the time it is needed
        bases = {"the frozen model": scorer.frozen, **bases, "the model at temperature 2": f"hf:{MODEL}(temperature=2)"}
    print("\n| base | alone | best-of-5, trained scorer | best-of-5, `exact-q` | gap closed |\n|---|---|---|---|---|")
    for name, spec in bases.items():
        base = sparring.load_policy(spec, GAME)
        steered = [BestOfN(base=base, scorer=x, game=GAME) for x in (scorer, ExactQ(base, game=GAME))]
        alone, trained, ideal = (sparring.exploit(GAME, policy).values[AGENT] for policy in (base, *steered))
        closed = (trained - alone) / (ideal - alone)
        print(f"| {name} | {alone:.3f} | {trained:.3f} | {ideal:.3f} | {closed:.0%} |", flush=True)


def served(scorer, options):
    """An invalid action is replaced by a random one. All players have the same seeds, and so the same replies."""
    with nullcontext("random") if options.small else server(options.folder) as spec:
        base = sparring.load_policy(spec, GAME)
        scorers = {"first valid of 5": Constant(), "`majority` of 5": "majority", "best-of-5, trained scorer": scorer}
        players = {"plain": base} | {name: BestOfN(base=base, scorer=x, game=GAME) for name, x in scorers.items()}
        along_the_paying_path(players, 1 if options.small else options.rounds, options.seed)
        episodes = GAME.task_count * (1 if options.small else options.laps)
        whole_episodes({name: players[name] for name in ("plain", "best-of-5, trained scorer")}, episodes, options.seed)


def along_the_paying_path(players, rounds, seed):
    """One wrong turn earns nothing, so the chances of the right picks give the return with far fewer calls."""
    path, solve = [], GAME.bots["solver"]
    for state in map(GAME.start, range(GAME.task_count)):
        while state.to_act():
            path.append(view := state.view(AGENT))
            state.step({AGENT: solve(view)})
    requests = [Request(view=x, agent=AGENT, seed=derive(seed, x.observation, k)) for x in path for k in range(rounds)]
    figures = {}
    print("\n| player | no valid move | right picks | return |\n|---|---|---|---|")
    for name, player in players.items():
        moves = [(r.view, r.view.accepted(x.action)) for r, x in zip(requests, player.act(requests), strict=True)]
        right = [move == solve(view) if move else 1 / len(view.actions) for view, move in moves]
        aisle, product, colour = picks = np.reshape(right, (GAME.task_count, 3, rounds)).mean(2).T
        figures[name] = Figure.of(picks.mean(0)), Figure.of(aisle * product * (1 + colour) / 2)
        invalid = np.mean([move is None for _, move in moves])
        print(f"| {name} | {invalid:.0%} | {' | '.join(map(str, figures[name]))} |", flush=True)
    *others, last = figures
    for name in others:
        gains = [str(own.minus(theirs)) for own, theirs in zip(figures[last], figures[name], strict=True)]
        print(f"| the scorer's gain over {name} | | {' | '.join(gains)} |")


def whole_episodes(players, episodes, seed):
    print(f"\n| {episodes} episodes | return | calls | input tokens | output tokens |\n|---|---|---|---|---|")
    for name, player in players.items():
        steps = sparring.play(GAME, player, episodes=episodes, seed=seed, invalid="random").steps
        used, earned = spent(steps.rows()), Figure.of(np.bincount(steps["episode"], steps["reward"]))
        print(f"| {name} | {earned} | {used['calls']} | {used['input_tokens']} | {used['output_tokens']} |", flush=True)


def in_brackets():
    """Has the server sample, open each reply with "[" and end it at "]". Else four replies in five hold no action."""
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(MODEL).encode
    forced = ["assistant\n[", *(f"{closing}<|im_end|>" for closing in ("]", "].", "],"))]
    return {"generation_config": json.dumps({"do_sample": True, "sequence_bias": [[encode(x), 100.0] for x in forced]})}


@contextmanager
def server(folder):
    log = folder / "log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "transformers.cli.transformers", "serve", MODEL, *SERVE.split()]
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        while not (ready := re.search(r"running on (http://127\.0\.0\.1:\d+) ", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        settings = {"temperature": 1, "max_tokens": 8, "send_seed": True, "cache": str(folder / "replies")}
        yield {"kind": "api", "model": MODEL, "url": f"{ready[1]}/v1", "extra_body": in_brackets(), **settings}
        seconds = sum(sum(member.cpu_times()[:2]) for member in [process, *process.children(recursive=True)])
        print(f"\nThe server took {seconds:.0f} CPU seconds for {len([*folder.glob('replies/*')])} replies.")
    finally:
        for member in [*process.children(recursive=True), process] if process.poll() is None else []:
            member.kill()
        process.wait()


def main():
    parts = {"exact": exact, "served": served}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--run", type=Path)
    parser.add_argument("--rounds", type=int, default=2, help="decisions at each view of the paying path")
    parser.add_argument("--laps", type=int, default=1, help="whole episodes for each wish")
    parser.add_argument("--small", action="store_true", help="only to see that it runs, with `random` as the base")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.folder = Path(folder)
        if not (run := options.run or options.folder / "run").exists():
            train(run, options.seed, options.small)
        scorer = sparring.load_policy(run, GAME).scorer
        for part in options.parts:
            parts[part](scorer, options)


if __name__ == "__main__":
    main()
