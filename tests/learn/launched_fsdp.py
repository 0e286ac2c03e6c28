"""A user's script for a launcher, which trains a file's runs and notes what FSDP does in them."""

import gc
import json
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_forward_hook
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import sparring
from sparring.distributed import fsdp
from sparring.learn import Learner, configurable
from sparring.learn.optim import Optimizer
from sparring.policies.lm.engines.packed import Packed
from sparring.policies.lm.samplers.vllm import VLLM
from tests.learn import launched

ASK = [sparring.Request(view=sparring.View(observation="pot", actions=("pass", "bet")), agent="player_0")]


@configurable
class Direct(Learner):
    """It goes around the trainable model."""

    data_parallel = True

    def learn(self, steps):
        return {"parts": len(list(self.policy.score(steps)))}


def bytes_held():
    """Of all tensors in this process, whoever holds them."""
    gc.unfreeze()  # or what is older than the training loop would not be listed
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


def measured(**arguments):
    """Train. Returns the bytes that are held before each optimiser step, and after it."""
    step, held, before = Optimizer.step, [], bytes_held()

    def noted_step(self, *settings):
        for weight in self.weights:
            weight.grad  # noqa: B018 - only now does it become an object of Python's
        held.append(bytes_held() - before)
        norm = step(self, *settings)
        held.append(bytes_held() - before)
        return norm

    with patch.object(Optimizer, "step", noted_step), patch("sparring.learn.api.write_report"):
        trained = sparring.train(**arguments)
    return {"held": held, "plays": trained.policy.probabilities(ASK)}


def breaking(how):
    """The second rank breaks down in a layer, or the first as it gathers the model. The other is in a collective."""

    def fail(*_):
        if how == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        raise sparring.SparringError("None is left.")

    def after(module, inputs, output):
        if isinstance(module, LlamaDecoderLayer) and output.requires_grad:
            if how == "backward":
                inputs[0].register_hook(fail)
            else:
                fail()

    if (how, os.environ.get("RANK")) == ("gathering", "0"):
        return patch.object(fsdp, "_whole", fail)
    if how in ("forward", "backward", "death") and os.environ.get("RANK") == "1":
        return register_module_forward_hook(after)
    return nullcontext()


def observed(breaks=None, measure=False, **arguments):
    """As `launched.observed`, with how often this rank made an empty pass, connected to a server and ran trees."""
    if measure:
        return measured(**arguments)
    with (
        breaking(breaks),
        patch.object(fsdp.ShardedLM, "_pad", autospec=True, side_effect=fsdp.ShardedLM._pad) as pad,
        patch.object(VLLM, "connect", autospec=True, side_effect=VLLM.connect) as connect,
        patch.object(Packed, "forward", autospec=True, side_effect=Packed.forward) as trees,
    ):
        seen = launched.observed(**arguments)
    return seen | {"padded": pad.call_count, "connected": connect.call_count, "trees": trees.call_count}


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher sends it when a process dies
    for name, arguments in json.loads(Path(sys.argv[1]).read_text()).items():
        torch.save(observed(**arguments), f"{name}.{os.environ['RANK']}.pt")
        if os.environ["RANK"] == "0":
            print(name, flush=True)
