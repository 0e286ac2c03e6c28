"""`make test-gpu`: the agreement tests, the demo's recipe and the speed benchmark, with no download.

python -m tests.gpu.run [--device cpu]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
AGREEMENT = [
    "tests/gpu/test_agreement.py",
    "tests/lm/test_paths_agree.py::test_architectures",
    "tests/lm/test_paths_agree.py::test_full_weights_and_tight_budgets",
    "tests/lm/test_paths_agree.py::test_gradient_checkpointing_gives_the_same_gradient",
    "tests/lm/test_generation.py::test_no_budget_changes_a_reply",
    "tests/lm/test_conversations.py::test_carried_and_merged_turns_give_what_a_stock_model_gives_row_by_row",
    "tests/lm/test_models.py::test_the_paths_agree_in_bfloat16",
]
DEMO_UPDATES = {"cuda": 40, "cpu": 2}  # random weights show that the recipe runs, and not how well it learns
WORKLOADS = {"cuda": ["kuhn", "free-text", "agent"], "cpu": ["kuhn", "--micro-batches", "8"]}


def run_all(device, scratch):
    from tests.gpu.random_model import save_random_model
    from tests.tiny_models import ARCHITECTURES

    on_cpu = device == "cpu"
    tiny = ARCHITECTURES["deep-llama"][1] | {"vocab_size": 4096}
    model = save_random_model(scratch / "model", **tiny if on_cpu else {})
    demo = ["train", "kuhn-lm", f"--set=policy.model={model}", f"--set=updates={DEMO_UPDATES[device]}"]
    stages = [
        ["-m", "pytest", "--quiet", *AGREEMENT],
        ["-m", "sparring", *demo, f"--set=policy.device={device}", f"--out={scratch / 'demo'}"],
        ["-m", "sparring", "exploit", "kuhn", str(scratch / "demo")],
        ["benchmarks/update_speed.py", "--device", device, "--repeats", "1", *WORKLOADS[device]],
    ]
    # The tests take CUDA if they see it.
    env = (
        os.environ
        | {"BENCHMARK_MODEL": model, "HF_HUB_OFFLINE": "1"}
        | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
    )
    failed = []
    for arguments in stages:  # a GPU is scarce, so one stage's failure does not hide what the others would show
        command, start = " ".join(["python", *arguments]), time.monotonic()
        print(f"\n$ {command}", flush=True)
        if subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env).returncode:
            failed.append(command)
        print(f"{time.monotonic() - start:.0f} s", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"PyTorch {torch.__version__} sees no GPU. `make test-gpu DEVICE=cpu` tries the same steps without one."
        )
    with tempfile.TemporaryDirectory() as scratch:
        failed = run_all(device, Path(scratch))
    sys.exit("\n".join(f"Failed: {command}" for command in failed) or 0)


if __name__ == "__main__":
    main()
