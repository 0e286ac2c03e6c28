"""Random step tables, and plain ways to read them."""

import random

from sparring import Steps
from sparring.core import registry
from sparring.credit.estimator import estimate

EVERY = list(registry.names("estimator"))


def columns_of(spec, steps):
    steps = steps if isinstance(steps, Steps) else Steps(steps)
    return estimate(registry.build("estimator", spec), steps).arrow.to_pydict()


def advantages(spec, steps):
    return columns_of(spec, steps)["advantage"]


def random_rows(seed, groups=3):
    """Two seats, with returns of 0 or 1, and every column that any estimator reads."""
    draw, rows = random.Random(seed), []
    for group in range(groups):
        for episode in range(draw.randint(3, 5)):
            about = {"game": f"game{group % 2}", "group": group, "episode": episode, "progress": 0.1}
            about |= {"prefix": draw.choice("pq"), "strategy": draw.choice("st")}
            agents = ["a", "b", *draw.choices("ab", k=draw.randint(0, 5))]
            for turn, agent in enumerate(agents):
                last = agent not in agents[turn + 1 :]
                rows.append(about | {"agent": agent, "turn": turn, "reward": last * draw.randint(0, 1), **_more(draw)})
    return [row | {"hinted": row["episode"] % 2 == 1, "forced": int(row["turn"] < 2)} for row in rows]


def _more(draw):
    size = draw.randint(1, 3)
    numbers = ("value", "value_high", "value_switch", "greedy_return", "ref_return", "entropy")
    lists = ("token_values", "token_entropies", "branch_values")
    return {
        **{name: draw.random() for name in numbers},
        **{name: [draw.random() for _ in range(size)] for name in lists},
        **{name: [-draw.random() for _ in range(size)] for name in ("token_logprobs", "ref_token_logprobs")},
        **{name: -draw.random() for name in ("logprob", "ref_logprob")},
        "observation": draw.choice("uvw"),
        "action": draw.choice("xy"),
        "tokens": draw.choices(range(5), k=size),
        "switch": draw.random() < 0.4,
        "stratum": draw.randint(0, 1),
        "parent_episode": None,
        "parent_turn": None,
        "verdict": size - 2,
        "potential": (-0.5, 0.2, 0.95)[size - 1],
        "teacher_token_logprobs": [-0.3 * (place + 1) for place in range(size)],
    }


def like(rows, row, *keys):
    return [other for other in rows if all(other[key] == row[key] for key in keys)]


def with_returns(rows, gamma=1.0):
    """Add each row's step number t, its reward to go G, and its episode's return R."""
    for row in rows:
        own = like(rows, row, "group", "episode", "agent")
        row["t"], row["R"] = own.index(row), sum(other["reward"] for other in own)
        row["G"] = sum(gamma**k * other["reward"] for k, other in enumerate(own[row["t"] :]))
    return rows
