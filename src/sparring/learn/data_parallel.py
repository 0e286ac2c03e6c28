"""Training under `accelerate launch`: the first process does the run, and the others help with its update."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

from sparring.core import registry
from sparring.core.errors import SparringError, extras_explained
from sparring.learn.roles import TrainedRole

if TYPE_CHECKING:
    from sparring.distributed.replicas import Processes
    from sparring.policies.lm.policy import LanguageModel

_SHARDING = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM"}


@cache
def lead_or_follow() -> "Processes | None":
    """None without a launcher. Under one it returns only in the first process: the others serve it, and exit."""
    if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    _refuse_sharding()
    with extras_explained():
        from sparring.distributed.replicas import Processes, Replica

    processes = Processes(Replica)
    if not processes.leads:
        processes.follow()
        sys.exit(0)
    del os.environ["LOCAL_RANK"]  # or a process that this one starts would take itself for one of the launcher's
    return processes


@contextmanager
def data_parallel(trained: Sequence[TrainedRole]) -> Iterator[None]:
    """Inside, all of the launcher's processes score for these policies."""
    with ExitStack() as stack:
        if processes := lead_or_follow():
            from sparring.distributed.replicas import Replicas

            models = list(map(_language_model, trained))
            for model, replicas in zip(models, Replicas.of(models, processes), strict=True):
                stack.enter_context(model.scoring_with(replicas.score))
        yield


def _language_model(role: TrainedRole) -> "LanguageModel":
    from sparring.policies.lm.policy import LanguageModel

    if not getattr(role.learner, "data_parallel", False):
        what = f"The learner {registry.name_of('learner', type(role.learner))}"
    elif not isinstance(role.policy, LanguageModel):
        what = f"The policy {registry.name_of('policy', type(role.policy))}"
    else:
        return role.policy
    raise SparringError(
        f"{what} cannot be trained data-parallel. That takes a language model that plays, and a learner such as "
        "policy-gradient or clone. Start this run without `accelerate launch`."
    )


def _refuse_sharding() -> None:
    for key, name in _SHARDING.items():
        if os.environ.get(f"ACCELERATE_USE_{key}", "").lower() == "true":
            if os.environ.get("RANK") != "0":
                sys.exit(0)  # one message is enough
            raise SparringError(f"Each process holds the whole model, so {name} is not used. Launch with --multi_gpu.")
