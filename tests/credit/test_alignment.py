import random

import pytest

import sparring
from sparring import Steps
from sparring.runs import Run
from tests.credit.tables import advantages


def rounds_of(seed, agents="ab"):
    """Episodes of unequal length in two groups, with two rows for each agent and round."""
    draw = random.Random(seed)
    return [
        {"group": episode % 2, "episode": episode, "agent": agent, "round": t, "reward": draw.random()}
        for episode in range(7)
        for t in range(draw.randint(1, 4))
        for agent in agents * 2
    ]


def plain_loop(rows, weight, gamma=0.8):
    def to_go(episode, agent, t):
        own = [x for x in rows if (x["episode"], x["agent"]) == (episode, agent) and x["round"] >= t]
        return sum(gamma ** (x["round"] - t) * x["reward"] / 2 for x in own)

    def a(episode, agent, t):
        others = [e for e in range(episode % 2, 7, 2) if e != episode]
        return to_go(episode, agent, t) - sum(to_go(e, agent, t) for e in others) / len(others)

    agents = {x["agent"] for x in rows}
    for row in rows:
        episode, agent, t = row["episode"], row["agent"], row["round"]
        theirs = sum(a(episode, other, t) for other in agents - {agent})
        yield a(episode, agent, t) + weight([a(episode, agent, k) for k in range(t)]) * theirs


@pytest.mark.parametrize("agents", ["ab", "abc"])
@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        ("beta=3, align_gamma=0.7", lambda past: 3 * 0.7 * sum(0.7 ** (len(past) - k) * x for k, x in enumerate(past))),
        ("beta=0", lambda past: 0),
        ("variant=mean, beta=3", lambda past: 3 * sum(past) / max(len(past), 1)),
        ("variant=cooperative", lambda past: 1),
    ],
)
def test_against_a_plain_loop(agents, settings, weight):
    rows = rounds_of(0, agents)
    found = advantages(f"advantage-alignment(gamma=0.8, reward_scale=2, {settings})", rows)
    assert found == pytest.approx([*plain_loop(rows, weight)])


def test_groups_of_one_are_one_group_and_long_games_stay_finite():
    rows = [row | {"group": 0} for row in rounds_of(1)]
    alone = [row | {"group": row["episode"]} for row in rows]
    assert advantages("advantage-alignment", alone) == pytest.approx(advantages("advantage-alignment", rows))
    long = [{"episode": e, "agent": agent, "reward": e} for e in range(2) for _ in range(9000) for agent in "ab"]
    assert max(advantages("advantage-alignment", long)) == pytest.approx(10 + 0.5 * 0.9 * 90 * 10)


@pytest.mark.parametrize("seating", [{"pool.every": 1, "pool.share": 1}, {"roles.player_1.policy": "random"}])
def test_in_training_it_sees_the_agents_that_are_not_trained(tmp_path, seating):
    learner = {"estimator": "advantage-alignment"}
    recipe = {"game": "ipd(rounds=3)", "policy": "trainable-table", "learner": learner, "episodes": 32, "group_size": 4}
    sparring.train(recipe, out=tmp_path, settings={"updates": 2, "evaluate.every": 0} | seating)
    steps = Steps.read(Run(tmp_path).step_files()[-1])
    whole, own = steps.with_columns({"expected": advantages("advantage-alignment", steps)}), steps["trained"]
    assert 0 < own.mean() < 1
    assert whole["advantage"][own] == pytest.approx(whole["expected"][own])
    assert whole["advantage"][own] != pytest.approx(advantages("advantage-alignment", steps.take(own)))
