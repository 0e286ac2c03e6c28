"""Tables of values and counted models. Every return is exact."""

import re

import numpy as np

from claims import Claim
from tests.methods.table_toys import DOORS, Mine, Steps3, lamps_among_two, train, value

LAKE = "gym:FrozenLake-v1"


def lake_return(policy):
    """The chance of reaching the goal within the limit of 100 steps, from Gymnasium's own table of the game."""
    import gymnasium

    ways, chances, values = gymnasium.make("FrozenLake-v1").unwrapped.P, np.full((16, 4), 0.25), np.zeros(16)
    for (_, seen), q in policy.values.items():
        row, column = map(int, re.findall(r"\d", seen))
        chances[4 * row + column] = policy.greedy([q[move] for move in ("left", "down", "right", "up")])
    for _ in range(100):
        q = [[sum(p * (r + (not end) * values[to]) for p, to, r, end in ways[s][a]) for a in range(4)] for s in ways]
        values = (chances * q).sum(1)
    return values[0]


def on_the_lake(learner):
    return lambda seed, out, small: lake_return(train(out, LAKE, learner, 2 if small else 30, 20, seed).policy)


def at_the_doors(rule):
    learner = f"rosac(next={rule}, gamma=0.9, learning_rate=0.5)"
    return lambda seed, out, small: value(DOORS, train(out, DOORS, learner, 2 if small else 10, 30, seed).policy)


def in_the_mine(learner, updates, episodes, judged_in="stopping"):
    def side(seed, out, small):
        return value(judged_in, train(out, "stopping", learner, 2 if small else updates, episodes, seed).policy)

    return side


def model_error(power):
    def side(seed, out, small):
        values = train(
            out, "stopping", f"rf-express(power={power}, gamma=1)", 2 if small else 100, 2, seed
        ).policy.values
        learnt = [values.get(("player_0", f"You are on level {n}."), {}).get("go", 0) for n in range(3)]
        return np.abs(np.subtract(learnt, [1.024, 1.28, 1.6])).max()

    return side


def lock_opened(learner):
    lock = "lock(length=10)"
    return lambda seed, out, small: value(lock, train(out, lock, learner, 2 if small else 11, 1, seed).policy)


def backups(lazy):
    def side(seed, out, small):
        data = {"policy": "bot:solver", "episodes": 20}
        run = train(out, "maze", f"lamps(lazy={lazy}, gamma=0.9)", 2 if small else 10, 16, seed, data=data)
        assert value("maze", run.policy) > 0.999, "fewer backups count only if the maze is solved"
        return sum(row["backups"] for row in run.history[1:])

    return side


def among_two(fit):
    return lambda seed, out, small: value(Steps3(), lamps_among_two(out, fit, 2 if small else 20, seed).policy)


TUNED = "(learning_rate=0.7, mix=0.4)"  # each side has the best of three settings
PLAIN = on_the_lake("q-learning(gamma=0.96, learning_rate=0.3)")
CLAIMS = [
    Claim("`mapped-q`", "`q-learning`", f"`{LAKE}`", "return", on_the_lake(f"mapped-q{TUNED}"), PLAIN),
    Claim("`log-q`", "`q-learning`", f"`{LAKE}`", "return", on_the_lake(f"log-q{TUNED}"), PLAIN),
    Claim("`rosac`", "`next=mean`", "two doors", "worst-case return", at_the_doors("min"), at_the_doors("mean")),
    Claim(
        "`sqirl`",
        "`q-learning`",
        "`stopping`",
        "return",
        in_the_mine("sqirl(depth=2, gamma=1)", 3, 100),
        in_the_mine("q-learning(gamma=1, learning_rate={start=0.8, end=0.02}, epsilon=1)", 10, 30),
    ),
    Claim(
        "`dr-sac`",
        "`radius=0`",
        "`stopping`",
        "return if twice as many tunnels collapse",
        in_the_mine("dr-sac(gamma=1)", 5, 200, Mine(0.4)),
        in_the_mine("dr-sac(gamma=1, radius=0)", 5, 200, Mine(0.4)),
    ),
    Claim("`rf-express`", "RF-UCRL", "`stopping`", "largest error of Q", model_error(1), model_error(0.5), True),
    Claim(
        "`rf-express`",
        "random play, and the same planner",
        "`lock(length=10)`",
        "return",
        lock_opened("rf-express"),
        lock_opened("dr-sac(radius=0, epsilon=1)"),
    ),
    Claim("`lamps`", "`lazy=false`", "`maze`", "backups", backups("true"), backups("false"), True),
    Claim("`lamps(fit=moments)`", "`fit=errors`", "three steps", "return", among_two("moments"), among_two("errors")),
]
