"""Checks of determinism: the same seed and actions must give the same episode in any setting."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sparring.arena.checks.findings import Fault
from sparring.arena.checks.walk import Bench, Trace, Walk, bench_for
from sparring.games import load_game

_AGAIN = Fault(
    "seed",
    "The same seed and actions gave another episode",
    "Draw only from random.Random(seed), read no clock, and keep nothing from one episode to the next on the "
    "game object, its class or its module.",
)
_GLOBAL = Fault(
    "global-generator",
    "The episode depends on the global generator of `random` or `numpy.random`",
    "Keep a random.Random(seed) or numpy.random.default_rng(seed) on the state, and draw from that. Seeding the "
    "global one is not enough, as episodes run side by side.",
)
_SHARED = Fault(
    "shared-state",
    "An episode changed when another ran beside it",
    "Return a new object from start(), and keep all that changes on it: not on the game, a class or a module.",
)
_ASKING = Fault(
    "view-order",
    "The episode changed when the agents' views were asked for in another order, or out of turn",
    "Let view() only read, so that nothing passes from one agent's view to another's.",
)
_HASH = Fault(
    "hash-seed",
    "The same seed and actions gave another episode in a new process",
    "Python hashes strings anew in each process. Sort a set before you use its order, seed nothing from hash(), and "
    "draw no random numbers when the game is imported or made.",
)


def repeats(bench: Bench, records: Sequence[Trace]) -> bool:
    """Every other experiment rests on this one. Going backwards gives each episode another one before it."""
    _replay(bench, records[::-1], _AGAIN)
    return not bench.found(_AGAIN.kind)


def with_other_global_seeds(bench: Bench, records: Sequence[Trace]) -> None:
    _replay(bench, records, _GLOBAL, global_seed=1)


def with_more_looks(bench: Bench, records: Sequence[Trace]) -> None:
    _replay(bench, records, _ASKING, nosy=True)


def side_by_side(bench: Bench, records: Sequence[Trace]) -> None:
    for pair in zip(records, [*records[1:], *records[:1]], strict=True):
        with Walk(bench, pair[0].seed, _SHARED) as first, Walk(bench, pair[1].seed, _SHARED) as second:
            for moment in range(min(record.steps for record in pair) + 1):
                first.follow(pair[0], moment)
                second.follow(pair[1], moment)


def in_new_processes(bench: Bench, records: Sequence[Trace], spec: str) -> None:
    """Two of them, with hash seeds of their own. They load the game by its name."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()", spec]
    unable = {"hash": "The episodes could not be replayed in a new process."}
    try:
        packed = pickle.dumps((bench.timeout, bench.problems, records))
    except (pickle.PicklingError, AttributeError, TypeError):  # a view holds an object of the game's own
        bench.notes |= unable
        return
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        (job := Path(scratch, "job")).write_bytes(packed)
        children = {}
        for hash_seed in "12":
            env = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": os.pathsep.join(sys.path)}
            answer, mute = Path(scratch, hash_seed), subprocess.DEVNULL
            child = subprocess.Popen([*command, job, answer], env=env, stdin=mute, stdout=mute, stderr=mute)
            children[answer] = stack.enter_context(child)
            stack.callback(child.kill)
        for answer, child in children.items():
            child.wait()
            if not answer.exists():
                bench.notes |= unable
            elif problem := pickle.loads(answer.read_bytes()):
                bench.problems.setdefault((problem.kind, problem.fix), problem)


def _serve() -> None:
    spec, job, answer = sys.argv[1:]
    game = load_game(spec)  # first, as the records may name its classes
    timeout, known, records = pickle.loads(Path(job).read_bytes())
    with bench_for(game, timeout) as bench:
        bench.problems |= known  # or each would be blamed on the new process
        _replay(bench, records, _HASH)
    Path(answer).write_bytes(pickle.dumps(bench.problems.get((_HASH.kind, _HASH.fix))))


def _replay(bench: Bench, records: Sequence[Trace], blame: Fault, **manner: Any) -> None:
    for record in records:
        with Walk(bench, record.seed, blame, **manner) as walk:
            walk.follow(record, record.steps)
