import subprocess
import sys

import numpy as np
import pytest
import torch

from sparring import Steps
from sparring.games.layout import Layout
from sparring.learn.optim import build_optimizer
from sparring.learn.transitions import ReplayBuffer, Trajectories
from sparring.policies.network.layers import TargetNetwork

LAYOUT = Layout({"a": 1, "b": 1}, {"a": ("x", "y"), "b": ("x", "y")})


def table(*rows):
    """Each row's feature and reward are its number, from 1."""
    common = {"episode": 0, "agent": "a", "action": "x"}
    return Steps([common | {"features": [n], "reward": n, "turn": n} | row for n, row in enumerate(rows, 1)])


def summary(transitions):
    columns = transitions.features[..., 0], transitions.reward, transitions.discount, transitions.next_features[..., 0]
    return [
        (now, reward, discount, after * (discount > 0))
        for now, reward, discount, after in zip(*map(torch.Tensor.tolist, columns), strict=True)
    ]


@pytest.mark.parametrize(
    ("ending", "last"),
    [
        ({}, [(2, 2, 0, 0)]),
        ({"terminated": True, "next_features": [9]}, [(2, 2, 0, 0)]),
        ({"terminated": True, "truncated": True, "next_features": [9]}, [(2, 2, 0, 0)]),
        ({"truncated": True, "next_features": [9]}, [(2, 2, 0.5, 9)]),
        ({"terminated": False, "next_features": [9]}, [(2, 2, 0.5, 9)]),
        ({"truncated": True}, []),
        ({"terminated": False}, []),
    ],
    ids=str,
)
def test_what_is_bootstrapped(ending, last):
    assert summary(Trajectories(table({}, ending), LAYOUT, 0.5).transitions()) == [(1, 1, 0.5, 2), *last]


def test_the_next_state_is_the_same_agents_in_any_order_of_rows():
    steps = table({}, {"agent": "b"}, {"episode": 1}, {"legal": ["x"]}, {"agent": "b"})
    expected = [(1, 1, 0.5, 4), (2, 2, 0.5, 5), (3, 3, 0, 0), (4, 4, 0, 0), (5, 5, 0, 0)]
    assert summary(found := Trajectories(steps, LAYOUT, 0.5).transitions()) == expected
    assert found.next_legal[:2].tolist() == [[True, False], [True, True]]
    assert summary(Trajectories(steps.take(np.arange(5)[::-1]), LAYOUT, 0.5).transitions()) == expected[::-1]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({}, [(1, 2.75, 0.125, 4), (2, 4.5, 0, 0), (3, 5, 0, 0), (4, 4, 0, 0)]),
        ({"truncated": True}, [(1, 2.75, 0.125, 4), (2, 3.5, 0.25, 4), (3, 3, 0.5, 4)]),
        (
            {"truncated": True, "next_features": [9]},
            [(1, 2.75, 0.125, 4), (2, 4.5, 0.125, 9), (3, 5, 0.25, 9), (4, 4, 0.5, 9)],
        ),
    ],
)
def test_three_steps_at_once(ending, expected):
    assert summary(Trajectories(table({}, {}, {}, ending), LAYOUT, 0.5).transitions(3)) == expected


def test_a_teams_rows_are_put_side_by_side():
    team = Trajectories(table({"agent": "b"}, {}, {}, {"agent": "b"}), LAYOUT, 0.5).transitions(team=True)
    assert team.seat.tolist() == [[0, 1], [0, 1]]
    assert team.states()[0].tolist() == [[2, 1], [3, 4]]
    assert team.states()[1][0].tolist() == [3, 4]


def test_a_replay_buffer_keeps_the_latest():
    rows, replay, kept = Trajectories(table(*[{}] * 40), LAYOUT, 0.5).transitions(), ReplayBuffer(7), []
    for start, stop in [(0, 2), (2, 3), (3, 3), (3, 9), (9, 13), (13, 30), (30, 33)]:
        replay.add(rows.take(torch.arange(start, stop)))
        kept = [*kept, *range(start + 1, stop + 1)][-7:]
        assert set(replay.sample(200, torch.Generator().manual_seed(0)).reward.tolist()) == set(kept)


def test_a_target_follows_at_its_rate():
    source = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(source.weight)
    target = TargetNetwork(source)
    torch.nn.init.constant_(source.weight, 5.0)
    target.soft_update(0.25)
    assert target(torch.ones(1)).item() == 2
    assert not target(torch.ones(1)).requires_grad


def test_adam_is_pytorchs_with_clipping():
    ours, theirs = (torch.linspace(-3, 3, 20).requires_grad_() for _ in range(2))
    fast = build_optimizer(lambda: {"w": ours}, weight_decay=0.1, decoupled=False)
    plain = torch.optim.Adam([theirs], 0.3, weight_decay=0.1)
    for _ in range(12):
        for weight in (ours, theirs):
            weight.pow(4).sum().backward()
        assert fast.step(0.3, 20.0) == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs, 20.0).item(), rel=1e-4)
        plain.step()
        plain.zero_grad()
    torch.testing.assert_close(ours, theirs)


def test_adam_does_not_import_torchs_compiler():
    """That would take longer than a small run."""
    step = "w = torch.ones(1, requires_grad=True); w.sum().backward(); build_optimizer(lambda: {'w': w}).step(1, 0)"
    code = f"import sys, torch; from sparring.learn.optim import build_optimizer; {step}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch.optim.adamw" in modules
    assert "torch._dynamo" not in modules
