import random

import pytest
import torch
from numpy.testing import assert_allclose

import sparring
from tests.credit.tables import advantages
from tests.networks.toys import assert_resumes_exactly

GAMMA, LAM, TEMPERATURE, BETA, SCALE = 0.8, 0.7, 0.5, 1.5, 2
LEGAL = ["x", "y", "z"]


def episodes_of(agents):
    draw = random.Random(0)
    return [
        {"episode": episode, "agent": agent, "round": t, "reward": draw.random(), "legal": LEGAL}
        | {"observation": draw.choice("uvw"), "action": draw.choice(LEGAL[: 2 + t % 2])}
        for episode in range(6)
        for t in range(draw.randint(2, 4))
        for agent in agents
    ]


def mean(values, default=0.0):
    return sum(values) / len(values) if values else default


def with_critic(rows):
    """Each row's return G, its value V, and the Q of each action, by plain loops."""

    def alike(row, *keys):
        return [x for x in rows if all(x[key] == row[key] for key in ("agent", *keys))]

    for row in rows:
        later = [x for x in alike(row, "episode") if x["round"] >= row["round"]]
        row["G"] = sum(GAMMA**k * x["reward"] / SCALE for k, x in enumerate(later))
    for row in rows:
        row["base"] = mean([x["G"] for x in alike(row, "round")])
    for row in rows:
        peers = alike(row, "observation")
        row["V"] = row["base"] + mean([x["G"] - x["base"] for x in peers if x is not row])
        usual = mean([x["G"] - x["base"] for x in peers])
        row["Q"] = [row["base"] + mean([x["G"] - x["base"] for x in peers if x["action"] == a], usual) for a in LEGAL]
    return rows


def papers_loss(own, other, logprob):
    """The shaping part of one episode's loss, with the other's return made differentiable as in loaded DiCE."""
    for t, (theirs, td) in enumerate(zip(other, td_errors(own), strict=True)):
        moved = sum(
            GAMMA * (GAMMA * LAM) ** (k - t - 1) * (other[k]["G"] - other[k]["V"]) * (logprob[k] - logprob[k].detach())
            for k in range(t + 1, len(own))
        )
        taken = torch.eye(len(LEGAL))[LEGAL.index(theirs["action"])].bool()
        q = torch.where(taken, logprob.new_tensor(theirs["G"]) + moved, logprob.new_tensor(theirs["Q"]))
        yield -BETA * td * (q / TEMPERATURE).log_softmax(0)[taken].sum()


def td_errors(own):
    after = [x["V"] for x in own[1:]] + [0]
    return [x["reward"] / SCALE + GAMMA * value - x["V"] for x, value in zip(own, after, strict=True)]


@pytest.mark.parametrize("agents", ["ab", "abc"])
def test_the_advantages_are_the_gradient_of_the_papers_loss(agents):
    spec = f"loqa(gamma={GAMMA}, lam={LAM}, temperature={TEMPERATURE}, beta={BETA}, reward_scale={SCALE})"
    got, rows = advantages(spec, episodes_of(agents)), with_critic(episodes_of(agents))
    for episode in range(6):
        lines = {agent: [x for x in rows if (x["episode"], x["agent"]) == (episode, agent)] for agent in agents}
        for agent, own in lines.items():
            logprob = torch.zeros(len(own), dtype=torch.float64, requires_grad=True)
            loss = -logprob @ logprob.new_tensor(td_errors(own))
            loss = loss + sum(x for other in set(agents) - {agent} for x in papers_loss(own, lines[other], logprob))
            [gradient] = torch.autograd.grad(loss, logprob)
            assert_allclose([got[rows.index(x)] for x in own], -gradient, atol=1e-9)


def test_a_resume_is_exact(tmp_path):
    assert_resumes_exactly(tmp_path, "ipd-loqa", {"updates": 3, "episodes": 8, "evaluate.every": 0})


@pytest.mark.parametrize("estimator", ["loqa", "advantage-alignment"])
@pytest.mark.parametrize("policy", ["trainable-table", "network"])
def test_a_shaper_plays_the_coin_game(tmp_path, estimator, policy):
    settings = {"learner.estimator": estimator, "policy": policy, "game": "coin-game(rounds=5)", "evaluate.every": 0}
    trained = sparring.train("ipd-loqa", out=tmp_path, settings=settings | {"updates": 1, "episodes": 8})
    assert trained.metrics["grad_norm"] > 0


@pytest.mark.slow
def test_it_learns_tit_for_tat(tmp_path):
    trained = sparring.train("ipd-loqa", out=tmp_path, settings={"updates": 70, "evaluate.every": 0})
    assert sparring.probe("ipd", trained.policy).resembles == "tit-for-tat"
