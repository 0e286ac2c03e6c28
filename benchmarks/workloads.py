"""What one update consists of, in each benchmark."""

import os
import resource
import sys
import time
from typing import NamedTuple

MODEL = os.environ.get("BENCHMARK_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT_TOKENS, REPLY_TOKENS = 200, 64
RESULT_TOKENS, TURN_TOKENS = (
    12,
    (4, 4, 6, 8, 12, 16, 24, 32),
)  # in a conversation: what comes back, and a reply's lengths


class Workload(NamedTuple):
    game: str | None  # None: free text, with new prompts in every update
    episodes: int
    group_size: int
    decisions: int
    turns: int = 1  # of free text. In a conversation, the replies have uneven lengths


WORKLOADS = {
    "kuhn": Workload("kuhn", episodes=32, group_size=1, decisions=64),
    "tic-tac-toe": Workload("tic-tac-toe", episodes=10, group_size=1, decisions=64),
    "free-text": Workload(None, episodes=32, group_size=8, decisions=32),
    "nothing-shared": Workload(None, episodes=16, group_size=1, decisions=16),
    "agent": Workload(None, episodes=32, group_size=8, decisions=192, turns=6),
}


def gigabytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def peak_gb(device="cpu"):
    """Of the process, or on a GPU of its tensors."""
    if device == "cpu":
        return gigabytes(resource.getrusage(resource.RUSAGE_SELF))
    import torch

    return torch.cuda.max_memory_allocated() / 1e9


def now(device):
    """The time, once a GPU has finished all that it was asked for."""
    if device != "cpu":
        import torch

        torch.cuda.synchronize()
    return time.perf_counter()
