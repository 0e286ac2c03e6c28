"""Flow policies, on `two-modes` with a right gap that pays 2, from a log of 400 episodes that earns 1.5.

The log hardly ever hits the wall, so a critic can only guess what that pays.

Every side has 500 gradient steps and the same layers. The one setting that is named for it is the best of three on
seeds 100 and 101. Each method chooses among candidates as its paper does.
"""

import sparring
from claims import Claim
from tests.methods.test_flows import RiskyGap, risky_log

GAME, PENALTY = "`two-modes`, unequal gaps", -1.0
SHARED = {"learning_rate": {"start": 0.01, "end": 0, "shape": "cosine"}, "target_rate": 0.05, "batch_size": 128}


def side(learner, policy, *, penalised=False, safely=False):
    """`safely` counts the unsafe gap as the penalty, and with `penalised` so does the log."""

    def run(seed, folder, small):
        log = [row | {"reward": PENALTY} if penalised and row["margin"] > 0 else row for row in risky_log(seed)]
        recipe = {
            "game": RiskyGap(),
            "data": {"path": log},
            "policy": {"kind": policy, "hidden": [32, 32]},
            "learner": SHARED | {"kind": learner, "gradient_steps": 2 if small else 50},
            "updates": 1 if small else 10,
            "seed": seed,
            "evaluate": {"every": 0},
        }
        sparring.train(recipe, out=folder)
        rewards = sparring.play(RiskyGap(), folder, episodes=10 if small else 500, seed=seed).steps["reward"]
        return sum(PENALTY if safely and reward == 2 else reward for reward in rewards) / len(rewards)

    return run


FQL = side("fql(imitation_coef=0.3)", "flow-network")
CLAIMS = [
    Claim(
        "`ofql`", "`fql`", GAME, "return", side("ofql(q_coef=1)", "choosing-network(pick=softmax, candidates=50)"), FQL
    ),
    Claim(
        "`meanflow-ql`",
        "`fql`",
        GAME,
        "return",
        side("meanflow-ql(q_coef=0.03)", "choosing-network(candidates=5)"),
        FQL,
    ),
    Claim("`bfq`", "`fql`", GAME, "return", side("bfq(q_coef=0.3)", "choosing-network(candidates=1)"), FQL),
    Claim(
        "`idql`",
        "`iql`",
        GAME,
        "return",
        side("idql(flow_steps=3)", "choosing-network"),
        side("iql(beta=10)", "network"),
    ),
    Claim(
        "`safe-fql`",
        "`fql` with a penalty in the reward",
        GAME,
        "return, at -1 for the unsafe gap",
        side("safe-fql(imitation_coef=10)", "flow-network", safely=True),
        side("fql(imitation_coef=0.3)", "flow-network", penalised=True, safely=True),
    ),
]
