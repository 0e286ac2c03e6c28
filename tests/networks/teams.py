"""What the tests of the learners for teams share."""

from itertools import product

import torch

from sparring import Steps
from tests.networks.toys import trained


def every_play(game, ticks=1, moves=None):
    """One episode for each way to play these moves: uniform data without the noise of sampling."""
    rows, joint = [], [*product(moves or game.moves, repeat=len(game.agents))]
    for episode, line in enumerate(product(joint, repeat=ticks)):
        state = game.start(0)
        for made in (dict(zip(game.agents, x, strict=True)) for x in line):
            before, outcome = {agent: state.view(agent).features for agent in made}, state.step(made)
            ends = {"episode": episode, "terminated": outcome.terminated, "truncated": outcome.truncated}
            for agent, move in made.items():
                seen = {"features": before[agent], "next_features": state.view(agent).features}
                rows.append({"agent": agent, "action": move, "reward": outcome.rewards[agent], **seen, **ends})
    return Steps(rows)


def untrained(path, game, learner, data, count, **settings):
    """A learner whose rate falls over `count` steps."""
    rate = {"learning_rate": {"start": 0.03, "end": 0, "over": count}, "target_rate": 0.5}
    return trained(path, game, rate | learner, updates=0, data={"path": data}, **settings)


def fitted(path, game, learner, data, count, **settings):
    """After so many steps on all of the data at once."""
    learner = untrained(path, game, learner, data, count, **settings)
    for learner.updates in range(count):
        learner.step(learner.logged)
    return learner


@torch.no_grad()
def set_outputs(network, outputs):
    """Whatever its inputs are."""
    for stack in network.stacks:
        *_, weight, bias = stack.parameters()
        weight.zero_()
        bias.copy_(torch.tensor(outputs))


@torch.no_grad()
def table(learner, features):
    """A Q-learner's value for each pair of actions, where both agents see these features."""
    seen = torch.tensor([[features] * 2], dtype=torch.float32)
    first, second = learner.policy.module(seen, torch.tensor([[0, 1]]))[0, 0]
    return learner.mix(torch.cartesian_prod(first, second)[None], seen.flatten(1)).view(len(first), -1).numpy()
