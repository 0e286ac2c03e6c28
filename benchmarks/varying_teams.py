"""How MRA does with numbers of agents that it was not trained on.

    python benchmarks/varying_teams.py resource spread [--seeds SEED...] [--small]

resource: the exact gain from deviating with 4 and 12 agents, beside plain networks that SAC trains at the same
temperature, on as many episodes and gradient steps. To adapt, MRA takes its best latent, and all are fine-tuned.
spread: the return of one run, beside random play.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import sparring
from sparring.learn.config import read_recipe

SEEN, UNSEEN = (2, 3, 6), (4, 12)
SAC = {
    "kind": "sac",
    "entropy_coef": 1 / 30,
    "tune_entropy_coef": False,
    "warmup": 0,
    "gradient_steps": 12,
    "batch_size": 256,
}
PLAIN = {
    "policy": {"kind": "network", "hidden": [32, 32], "seat_input": False},
    "learner": SAC | {"buffer": 1000, "learning_rate": {"start": 2e-3, "end": 0}},
}
FINE_TUNING = {"updates": 30, "episodes": 64, "learner.gradient_steps": 8}
GENTLY = {"critic_warmup": 12, "learning_rate.start": 5e-4, "critic_rate": 16, "batch_size": 64}  # for MRA
SMALL = {"updates": 1, "episodes": 3, "learner.gradient_steps": 1, "evaluate.episodes": 2, "max_turns": 2}


def games(sizes, announced=False):
    return [f"resource(players={n}, announced={str(announced).lower()})" for n in sizes]


def gain(policy, game):
    policy, game = sparring.load_policy(policy), sparring.load_game(game)
    ask = lambda agent, views: policy.probabilities([sparring.Request(view=v, agent=agent) for v in views])  # noqa: E731
    return game.exact_metrics(ask)["gain"]


def resource(folder, seeds, small):
    variants = {"MRA on 2, 3 and 6": ({}, SEEN, False)}
    variants |= {f"plain, on {n}": (PLAIN, [n], False) for n in (SEEN[:0] if small else SEEN)}
    variants |= {"plain, on 2, 3 and 6, told the number": (PLAIN, SEEN, True)}

    def train(name, seed, settings):
        settings = settings | {"evaluate": {"every": 0}} | (SMALL if small else {})
        return sparring.train("resource-mra", out=folder / name, seed=seed, settings=settings, force=True).path

    columns = [f"{n}{stage}" for n in UNSEEN for stage in ("", ", best latent", ", fine-tuned")]
    print(f"| policy | {' | '.join(columns)} | CPU seconds |\n" + "|---" * 8 + "|")
    for name, (settings, sizes, announced) in variants.items():
        gains, seconds = defaultdict(list), []
        for seed in seeds:
            start = time.process_time()
            run = train("first", seed, settings | {"game": games(sizes, announced)})
            seconds.append(time.process_time() - start)
            for n, game in zip(UNSEEN, games(UNSEEN, announced), strict=True):
                gains[f"{n}"].append(gain(best := str(run), game))
                tuning = settings | FINE_TUNING
                if latents := getattr(sparring.load_policy(best), "latents", 0):
                    least, best = min((gain(x, game), x) for x in (f"{run}(latent={z})" for z in range(latents)))
                    gains[f"{n}, best latent"].append(least)
                    tuning |= {f"learner.{key}": value for key, value in GENTLY.items()}
                tuned = train("tuned", seed, tuning | {"game": game, "policy": best})
                gains[f"{n}, fine-tuned"].append(gain(str(tuned), game))
        cells = [f"{np.mean(x):.3f} ({min(x):.3f}-{max(x):.3f})" if (x := gains[key]) else "" for key in columns]
        print(f"| {name} | {' | '.join(cells)} | {np.mean(seconds):.0f} |", flush=True)


def spread(folder, seeds, small):
    start, recipe = time.process_time(), read_recipe("spread-mra")
    settings = {"evaluate": {"every": 0}} | (SMALL if small else {})
    run = sparring.train("spread-mra", out=folder / "spread", seed=seeds[0], settings=settings)
    print(f"Trained in {time.process_time() - start:.0f} CPU seconds.\n\n| game | MRA | random |\n|---|---|---|")
    for game in map(sparring.load_game, recipe["evaluate"]["held_out"]):
        cells = []
        for policy in (run.policy, "random"):
            played = sparring.play(game, policy, episodes=2 if small else 60, max_turns=2 if small else 1000, seed=1)
            returns = np.array([own["return"].mean() for own in played.results.split("episode").values()])
            cells.append(f"{returns.mean():.1f} ± {returns.std(ddof=1) / len(returns) ** 0.5:.1f}")
        print(f"| spread, {len(game.agents)} agents | {' | '.join(cells)} |", flush=True)


def main():
    parts = {"resource": resource, "spread": spread}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--small", action="store_true", help="only see that it runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts:
            parts[part](Path(folder), options.seeds[:1] if options.small else options.seeds, options.small)


if __name__ == "__main__":
    main()
