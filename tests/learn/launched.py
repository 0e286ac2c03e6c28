"""A user's script for `accelerate launch`. Starting one is slow, so it does a file's runs and then a command."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import sparring
from sparring.cli import main
from sparring.credit.tokens import token_counts
from sparring.learn import model
from sparring.learn.optim import Optimizer
from sparring.policies.lm.policy import LanguageModel

# A model with this token budget breaks down in that process.
FIRST_FAILS, SECOND_FAILS, SECOND_DIES, SECOND_IS_STOPPED = 601, 602, 603, 604


def counted(view):
    """A policy. It counts in the environment, as naming this file runs it again."""
    os.environ["CALLS"] = str(int(os.environ["CALLS"]) + 1)
    return view.actions[-1]


def whole(tensor):
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach().clone()


def observed(keep_all=False, seed_by_rank=False, **arguments):
    """Train, or compare. Returns the gradient of each step, and the reply tokens in each rank's shard of each batch."""
    seen, step, shard = {"gradients": [], "tokens": [], "reports": 0, "history": None}, Optimizer.step, model.shard

    def noted_step(self, *settings):
        weights = self._weights()
        seen["gradients"].append({name: whole(x.grad) for name, x in weights.items() if x.grad is not None})
        norm = step(self, *settings)
        seen["weights"] = {name: whole(x) for name, x in weights.items()}
        return norm

    def noted_shards(steps, count):
        owners = np.zeros(len(steps), int) if keep_all else shard(steps, count)
        if count > 1:  # the first rank evaluates alone
            seen["tokens"].append(np.bincount(owners, token_counts(steps), count).tolist())
        return owners

    def progress(row, updates):
        seen["reports"] += 1

    if seed_by_rank:
        arguments["seed"] = int(os.environ["RANK"])
    with (
        patch.object(Optimizer, "step", noted_step),
        patch.object(model, "shard", noted_shards),
        patch("sparring.learn.api.write_report"),  # which takes longer than the run
        patch.dict(os.environ, CALLS="0"),
    ):
        try:
            if "seeds" in arguments:
                seen["history"] = [variant.name for variant in sparring.compare(**arguments).variants]
            else:
                seen["history"] = sparring.train(**arguments, progress=progress).history
        except (sparring.SparringError, sparring.Interrupted) as error:
            seen["error"], seen["signal"] = str(error), int(getattr(error, "signal", 0))
        seen["calls"] = int(os.environ["CALLS"])
    return seen


def breaking(self, steps, score=LanguageModel.score, **what):
    for part in score(self, steps, **what):
        if (self.token_budget, os.environ["RANK"]) == (FIRST_FAILS, "0"):
            raise sparring.SparringError("The first has failed.")
        if (self.token_budget, os.environ["RANK"]) == (SECOND_FAILS, "1"):
            raise LookupError("none left")
        if (self.token_budget, os.environ["RANK"]) == (SECOND_DIES, "1"):
            os.kill(os.getpid(), signal.SIGKILL)
        if (self.token_budget, os.environ["RANK"]) == (SECOND_IS_STOPPED, "1"):
            os.kill(os.getpid(), signal.SIGTERM)
        yield part


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher sends it when a process dies
    with patch.object(LanguageModel, "score", breaking):
        for name, arguments in json.loads(Path(sys.argv.pop(1)).read_text()).items():
            torch.save(observed(**arguments), f"{name}.{os.environ['RANK']}.pt")
            if os.environ["RANK"] == "0":
                print(name, flush=True)
        main()
