"""Reward transforms, and the curriculum of moves."""

from functools import partial

from scipy.stats import entropy

import sparring
from claims import Claim


def crossings(seed, folder, small, **settings):
    """Without a bonus nothing moves the table before its first success, so the baseline has nothing to tune."""
    settings |= {"evaluate.every": 1000, "evaluate.episodes": 20, "steps_every": 0}
    settings |= {"updates": 2, "episodes": 2, "evaluate.episodes": 2} if small else {}
    return sparring.train("lake-novelty", out=folder, seed=seed, settings=settings).metrics["score"]


def shortfall(seed, folder, small, *, eta):
    settings = {"transforms.eta": eta, "evaluate.every": 0} | ({"updates": 2, "episodes": 8} if small else {})
    policy = sparring.train("resource-primal-dual", out=folder, seed=seed, settings=settings).policy
    game = sparring.load_game("resource(players=3)")
    requests = [sparring.Request(view=game.start(0).view(agent), agent=agent) for agent in game.agents]
    return sum(max(0, 0.5 - entropy(chances)) for chances in policy.probabilities(requests)) / len(requests)


def blackjack(seed, folder, small, *, stages, rate, epsilon):
    """Each side has the best of seven settings, on the seeds 100 and 101."""
    from tests.methods.blackjack import Blackjack, exact_return

    settings = {"game": Blackjack, "action_curriculum": stages, "evaluate.every": 0}
    settings |= {"learner.learning_rate": rate, "learner.epsilon": epsilon} | ({"episodes": 4} if small else {})
    return exact_return(
        Blackjack(), sparring.train("action-curriculum", out=folder, seed=seed, settings=settings).policy
    )


CLAIMS = [
    Claim(
        "`novelty`",
        "no bonus",
        "FrozenLake, 8 by 8",
        "share of crossings",
        crossings,
        partial(crossings, transforms=[]),
    ),
    Claim(
        "`primal-dual`",
        "no constraint, `eta=0`",
        "`resource`",
        "entropy short of its bound",
        partial(shortfall, eta=30),
        partial(shortfall, eta=0),
        lower_is_better=True,
    ),
    Claim(
        "`action-curriculum`",
        "`q-learning` with all moves",
        "blackjack with doubling",
        "exact return",
        partial(
            blackjack,
            stages=[{"moves": ["stick", "hit"], "updates": 5}, {}],
            rate={"start": 0.3, "end": 0.05},
            epsilon={"start": 0.3, "end": 0.05},
        ),
        partial(blackjack, stages=[], rate={"start": 0.2, "end": 0.05}, epsilon={"start": 0.6, "end": 0}),
    ),
]
