"""A user's script for `accelerate launch`. Starting one is slow, so it does a file's runs and then a command."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch

import sparring
from sparring.cli import main
from sparring.distributed import replicas
from sparring.learn.optim import Optimizer
from sparring.policies.lm.policy import LanguageModel

# A model with this token budget breaks down in that process.
FIRST_FAILS, SECOND_FAILS, SECOND_DIES = 601, 602, 603


def observed(keep_all=False, **arguments):
    """Train. Returns the gradient of each step, and the reply tokens in each process's share of each batch."""
    seen, step, share_out = {"gradients": [], "tokens": []}, Optimizer.step, replicas.share_out

    def noted_step(self, *settings):
        weights = self._weights()
        seen["gradients"].append({name: x.grad.clone() for name, x in weights.items() if x.grad is not None})
        return step(self, *settings)

    def noted_shares(replies, count):
        shares = [list(range(len(replies))), []] if keep_all else share_out(replies, count)
        seen["tokens"].append([sum(len(replies[index].tokens) for index in share) for share in shares])
        return shares

    with (
        patch.object(Optimizer, "step", noted_step),
        patch.object(replicas, "share_out", noted_shares),
        patch("sparring.learn.api.write_report"),  # which takes longer than the run
    ):
        try:
            seen["history"] = sparring.train(**arguments).history
        except sparring.SparringError as error:
            seen["error"] = str(error)
    return seen


def breaking(self, replies, score=LanguageModel.score_here, **what):
    for part in score(self, replies, **what):
        if (self.token_budget, os.environ["RANK"]) == (FIRST_FAILS, "0"):
            raise sparring.SparringError("The first has failed.")
        if (self.token_budget, os.environ["RANK"]) == (SECOND_FAILS, "1"):
            raise MemoryError("none left")
        if (self.token_budget, os.environ["RANK"]) == (SECOND_DIES, "1"):
            os.kill(os.getpid(), signal.SIGKILL)
        yield part


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher sends it when a process dies
    with patch.object(LanguageModel, "score_here", breaking):
        for name, arguments in json.loads(Path(sys.argv.pop(1)).read_text()).items():
            torch.save(observed(**arguments), f"{name}.pt")
            print(name, flush=True)
        main()
