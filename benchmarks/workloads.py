"""What one update consists of, in each benchmark."""

import os
import resource
import sys
from typing import NamedTuple

MODEL = os.environ.get("BENCHMARK_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT_TOKENS, REPLY_TOKENS = 200, 64


class Workload(NamedTuple):
    game: str | None  # None: free text, with new prompts in every update
    episodes: int
    group_size: int
    decisions: int


WORKLOADS = {
    "kuhn": Workload("kuhn", episodes=32, group_size=1, decisions=64),
    "tic-tac-toe": Workload("tic-tac-toe", episodes=10, group_size=1, decisions=64),
    "free-text": Workload(None, episodes=32, group_size=8, decisions=32),
    "nothing-shared": Workload(None, episodes=16, group_size=1, decisions=16),
}


def gigabytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def peak_gb():
    return gigabytes(resource.getrusage(resource.RUSAGE_SELF))
