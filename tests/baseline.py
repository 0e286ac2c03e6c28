"""Shows that a change to the code has left training as it was.

    python -m tests.baseline record before.json     # on the commit before the change
    python -m tests.baseline compare before.json    # on the change; names of runs may follow

Rounding depends on the machine and on the number of threads, so both steps need the same, and no file is kept.
"""

import hashlib
import json
import logging
import sys
import tempfile
from pathlib import Path

import sparring
from tests.helpers import RECIPES, ROOT, WITH_A_NETWORK, shortened
from tests.tiny_models import save_tiny_model

MODEL = "TINY"  # stands for the folder of a tiny model
BRIEF = {"updates": 4, "episodes": 32, "evaluate.episodes": 4}
LM = BRIEF | {"policy.model": MODEL, "policy.layers": 2, "max_turns": 6}
FREE_TEXT = LM | {"updates": 2, "episodes": 8, "policy.max_new_tokens": 12, "learner.invalid_penalty": 1}
FROM_DATA = {"updates": 2, "data.episodes": 6, "learner.gradient_steps": 2, "evaluate.episodes": 2, "max_turns": 8}
LM_FROM_DATA = FROM_DATA | {"policy.model": MODEL, "policy.layers": 1}
SCORER = {"updates": 2, "evaluate.episodes": 2, "max_turns": 8}
RUNS = {
    "table": ("kuhn-table", BRIEF),
    "roles": (ROOT / "examples/roles/hint.toml", BRIEF),
    "pool": (ROOT / "examples/roles/league.toml", BRIEF | {"updates": 8, "pool.every": 2}),
    "resample": ("kuhn-table", BRIEF | {"group_size": 4, "resample": 2, "learner.estimator": "grpo"}),
    "horizon": ("maze-table", BRIEF | {"horizon": {"limits": [4, 12], "every": 2}}),
    "warm-start": ("kuhn-table", BRIEF | {"warm_start": {"teacher": "cfr", "updates": 2}, "learner.kl_coef": 0.1}),
    "stale": ("kuhn-table", BRIEF | {"learner.sync_every": 3, "learner.loss": "ppo-clip", "learner.importance": {}}),
    "critic": ("kuhn-table", BRIEF | {"learner.estimator": "gae"}),
    "greedy-baseline": ("kuhn-table", BRIEF | {"learner.estimator": "remax"}),
    "opponent-shaping": ("ipd-table", BRIEF | {"group_size": 8}),
    "lm-choose": ("kuhn-lm", LM),
    "lm-padded": ("kuhn-lm", LM | {"policy.tuned": False}),
    "lm-reason": ("kuhn-reason-lm", FREE_TEXT),
    "lm-chat": ("kuhn-reason-lm", FREE_TEXT | {"policy.history": True}),
    "lm-tools": ("tool-lm", FREE_TEXT | {"max_turns": 3, "policy.max_context": 2048}),
    "lm-gspo": ("kuhn-lm", LM | {"learner.loss": "gspo", "learner.epochs": 2, "learner.kl_coef": 0.1}),
    "lm-stale": ("kuhn-lm", LM | {"learner.loss": "ppo-clip", "learner.sync_every": 2}),
    "lm-token-critic": ("vapo", LM | {"game": "kuhn", "learner.critic.warmup": 1}),
    "lm-branches": ("kuhn-reason-lm", FREE_TEXT | {"learner.estimator": "spo-chain", "updates": 1}),
    "kuhn-clone": ("kuhn-clone", FROM_DATA),
    **{name: (name, LM_FROM_DATA) for name in ("kuhn-clone-lm", "maze-shiq-lm", "maze-inverse-soft-q-lm")},
    **{name: (name, SCORER | {"episodes": 2}) for name in ("tic-tac-toe-step-q", "maze-step-q", "maze-qlass")},
    **{
        name: (name, SCORER | ({"data.episodes": 16} if "data.policy" in RECIPES[name] else {}))
        for name in ("maze-mc-value", "maze-digi-q", "trap-read", "mini-gems-equilibrium-fit")
    },
    **{name: (name, shortened(name)) for name in WITH_A_NETWORK},
}


def measure(name, model, out):
    """Every number that the run logs, and a hash of each file of weights in its last checkpoint."""
    recipe, settings = RUNS[name]
    run = sparring.train(recipe, out=out, settings={k: model if v == MODEL else v for k, v in settings.items()})
    figures = {f"{row['update']}/{key}": value for row in run.history for key, value in row.items()}
    last = max((run.path / "checkpoints").iterdir())
    for file in [*last.rglob("*.safetensors"), *last.rglob("logits.json")]:
        figures[str(file.relative_to(last))] = hashlib.sha256(file.read_bytes()).hexdigest()
    return figures


def differences(before, after):
    if lost := [key for key in before if key not in after]:
        yield f"lacks {lost[:4]}"
    changed = [key for key in before if key in after and repr(before[key]) != repr(after[key])]
    gaps = {key: abs(after[key] - before[key]) for key in changed if isinstance(before[key], float | int)}
    if gaps:
        key = max(gaps, key=lambda key: gaps[key] / (1 + abs(before[key])))
        yield f"{len(gaps)} figures differ, most of all {key}: {before[key]!r} became {after[key]!r}"
    if files := [key for key in changed if key not in gaps]:
        yield f"other bytes in {files}"


def main(command, file, *names):
    logging.getLogger("sparring").setLevel(logging.ERROR)
    recorded, same = json.loads(Path(file).read_text()) if command == "compare" else {}, True
    with tempfile.TemporaryDirectory() as scratch:
        model = save_tiny_model("llama", Path(scratch, "model"))
        for name in names or RUNS:
            figures = measure(name, model, Path(scratch, name))
            found = list(differences(recorded.setdefault(name, figures), figures))
            print(f"{name}: {'; '.join(found) or f'{len(figures)} figures, as recorded'}", flush=True)
            same &= not found
    if command == "record":
        Path(file).write_text(json.dumps(recorded, indent=1))
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
