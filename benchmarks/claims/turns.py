"""Teams that move in turn or get messages, and selfish players who share arms."""

from functools import partial
from random import Random
from statistics import fmean

import numpy as np

import sparring
from claims import Claim
from sparring import Decision
from sparring.policies.smaa import equilibrium


def trained(recipe, seed, folder, small, settings):
    brief = {"updates": 1, "episodes": 8, "evaluate.episodes": 4} if small else {}
    return sparring.train(recipe, out=folder, settings={"seed": seed, "evaluate.every": 1000, **settings, **brief})


def score(recipe, settings, seed, folder, small):
    return trained(recipe, seed, folder, small, settings).metrics["score"]


def in_order(order, seed, folder, small):
    """Both orders play one network, which is stopped early: with the recipe's 30 updates any order earns 12."""
    trained("seqcomm", seed, folder, small, {"updates": 6})
    chair = {"chair": {"kind": "seqcomm", "base": str(folder)}} if order == "intention" else {}
    game = {"kind": "in-turn", "base": "who-leads", "order": order, **chair}
    return sparring.play(game, folder, episodes=4 if small else 500, seed=seed).returns["player_0"]


def seqcomm_on_penalty(seed, folder, small):
    trained("seqcomm", seed, folder, small, {"game.base": "penalty"})
    chair = {"kind": "seqcomm", "base": str(folder)}
    game = {"kind": "in-turn", "base": "penalty", "order": "intention", "chair": chair}
    return sparring.play(game, folder, episodes=4 if small else 200, seed=seed).returns["player_0"]


class ExploreThenCommit:
    """A baseline in the authors' code: pull at random, and then take turns in the equilibrium of those estimates."""

    def __init__(self, game, rounds):
        self.game, self.rounds = game, rounds

    def act(self, requests):
        return [self.decide(request) for request in requests]

    def decide(self, request):
        game, (*pulled, paid, _) = self.game, request.view.features
        t, pulls, totals, places = request.memory or (0, 0, 0, None)
        if t <= self.rounds:
            pulls, totals = pulls + np.array(pulled), totals + paid * np.array(pulled)
        if t == self.rounds:
            places, _, _ = equilibrium(totals / pulls, game.players)
        if places:
            arm = places[(game.agents.index(request.agent) + t) % game.players]
        else:
            arm = t if t < len(pulled) else Random(request.seed).randrange(len(pulled))
        return Decision(game.moves[arm], memory=(t + 1, pulls, totals, places))


def regret(policy_for, seed, folder, small):
    """The mean over three games of 4 players and 5 arms, whose means are drawn from the seed."""
    regrets = []
    for means in np.random.default_rng(seed).uniform(0.05, 0.95, (3, 5)).tolist():
        game = sparring.load_game({"kind": "shared-arms", "means": means, "rounds": 10 if small else 2500})
        regrets.append(sparring.play(game, policy_for(game), episodes=1, seed=seed).results["regret"][0])
    return 2500 * fmean(regrets)


_SUM = {"game": "sum(players=3)", "evaluate.episodes": 2000}
_PPO = {
    "policy.kind": "network",
    "learner.kind": "ppo",
    "learner.epochs": 8,
    "learner.learning_rate": {"start": 0.003, "end": 0},
}

CLAIMS = [
    Claim(
        "`sequential-ppo`",
        "independent PPO",
        "`penalty`",
        "return",
        partial(score, "sequential-ppo", {}),
        partial(score, "sequential-ppo", {"game": "penalty"}),
    ),
    Claim(
        "`seqcomm`",
        "`mappo`",
        "`penalty`",
        "return",
        seqcomm_on_penalty,
        partial(score, "seqcomm", {"game": "penalty", "learner.kind": "mappo"}),
    ),
    Claim(
        "`seqcomm`",
        "a random order",
        "`who-leads`",
        "return after 6 updates",
        partial(in_order, "intention"),
        partial(in_order, "random"),
    ),
    Claim(
        "`hammer`",
        "`ppo`",
        "`sum(players=3)`",
        "return",
        partial(score, "sum-hammer", _SUM),
        partial(score, "sum-hammer", _SUM | _PPO),
    ),
    Claim(
        "`smaa`",
        "explore, then commit",
        "`shared-arms`",
        "regret in 2,500 rounds",
        partial(regret, lambda game: "smaa"),
        partial(regret, partial(ExploreThenCommit, rounds=200)),
        lower_is_better=True,
    ),
]
