from dataclasses import dataclass, replace
from itertools import product
from math import log

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

import sparring
from sparring import Request, SparringError, load_game, load_policy
from sparring.games.matrix.diagnostic import Resource
from sparring.learn.algorithms.online.mra import diversity
from sparring.learn.build import build_trainer
from sparring.learn.config import configure
from sparring.policies.network.relational import Scene
from tests.networks.toys import Arms, recipe

SPREAD = "pettingzoo:mpe/simple_spread-v4(N={})"
POLICY = {"kind": "relational-network", "hidden": [16]}


@dataclass
class Relay(Arms):
    """Two steps. In the first no action matters, and in the second the first agent has `pays`, and the other gets 3."""

    players: int = 2
    ticks: int = 2
    entities = (("self", 1, 2), ("agents", 1, 0))

    def features(self, states):
        return np.stack(np.broadcast_arrays(states, np.arange(2)), -1)

    def advance(self, states, actions, seeds):
        rewards = states * np.stack([np.array(self.pays)[actions[:, 0]], np.full(len(states), 3.0)], 1)
        return np.ones_like(states), rewards, (states[:, 0] == 1) & self.terminates


def after(updates, game, policy=POLICY, **learner):
    """The learner after so many updates, which needs no folder."""
    table = recipe(game, {"kind": "mra", "batch_size": 32, **learner}, policy=policy, updates=updates, episodes=24)
    trainer = build_trainer(configure(table, {}, ""))
    learner = trainer.roles.trained[0].learner
    with trainer.roles.learning():
        for update in range(1, updates + 1):
            with learner.exploring():
                steps = trainer.source.next(update)
            learner.update(steps)
    return learner


def opinionated(game, **settings):
    """A policy whose moves depend on all that it sees, and whose latents are not equally likely."""
    policy = load_policy(POLICY | settings, game)
    policy.module.actor.weight1.detach().mul_(200)
    policy.module.actor.bias1.detach()[..., 1] += 2  # so that no action is all but certain in the resource game
    policy.module.prior.bias1.detach().copy_(4 * torch.arange(1.0, 7).log())
    policy.module.prior.weight1.detach().zero_()
    return policy


def first_request(game):
    game = load_game(game)
    return Request(view=game.start(0).view(game.agents[0]), agent=game.agents[0])


def judged(players, large):
    return Resource(players).exact_metrics(lambda agent, views: [[1 - large, large]])


@pytest.mark.parametrize(("n", "large"), [(2, 1), (3, 0.8074), (4, 0.7397), (6, 0.6918), (12, 0.6684)])
def test_nothing_is_gained_at_the_closed_form_equilibrium(n, large):
    root = 1 if n == 2 else brentq(lambda p: 2 * (1 - (1 - p) ** n) / p - (1 - p**n) / (1 - p), 0.5, 0.99)
    assert root == pytest.approx(large, abs=5e-5)
    assert judged(n, root)["gain"] == pytest.approx(0, abs=1e-9)
    assert judged(n, root - 0.1)["gain"] > 0.01


def test_the_policy_for_two_leaves_two_thirds_to_gain_among_six():
    assert judged(6, 1) == pytest.approx({"gain": 2 / 3, "score": -2 / 3, "return": 1 / 3, "large": 1})


def test_the_judge_agrees_with_the_rules_when_the_seats_differ():
    game, large = Resource(3), np.array([0.1, 0.5, 0.8])
    moves = np.array([*product((0, 1), repeat=3)])
    paid, probs = game.advance(np.zeros((8, 1)), moves, None)[1], np.where(moves, large, 1 - large)
    assert paid[3].tolist() == [1, 1, 1]
    assert paid[1].tolist() == [0.5, 0.5, 2]
    earned = probs.prod(1) @ paid
    best = [
        max(np.delete(probs, i, 1).prod(1) * (moves[:, i] == move) @ paid[:, i] for move in (0, 1)) for i in range(3)
    ]
    found = game.exact_metrics(lambda agent, views: [[1 - large[int(agent[-1])], large[int(agent[-1])]]])
    assert (found["gain"], found["return"]) == pytest.approx(((best - earned).mean(), earned.mean()))


def test_only_an_announced_game_tells_a_plain_network_its_size():
    seen = {told: {first_request(Resource(n, announced=told)).view.features for n in (2, 6)} for told in (False, True)}
    assert (len(seen[False]), len(seen[True])) == (1, 2)


def test_diversity_is_summed_over_all_latents_by_their_probabilities():
    even, apart = torch.full((6,), 1 / 6), (100 * torch.eye(6)).log_softmax(-1)[:, None]
    assert diversity(torch.tensor([0.2, 0.8]).log().expand(6, 1, 2), even).item() == pytest.approx(0, abs=1e-6)
    assert diversity(apart, even).item() == pytest.approx(log(6))
    assert diversity(apart, torch.tensor([0.5, 0.25, 0.25, 0, 0, 0])).item() == pytest.approx(1.5 * log(2))


def test_diversity_moves_the_graph_alone_and_rises():
    learner = after(1, "resource", graph_rate=100, gradient_steps=1)
    learner.policy.module.load_state_dict(opinionated("resource").module.state_dict())
    before = {name: x.clone() for name, x in learner.policy.weights().items()}
    first, *_, last = (learner.diversify("resource(players=3)")["diversity"] for _ in range(10))
    assert last > first + 1e-4
    assert [name for name, x in learner.policy.weights().items() if not x.equal(before[name])] == ["attention.forms"]


def test_the_order_of_the_other_agents_changes_nothing():
    policy, request = opinionated(SPREAD.format(3)), first_request(SPREAD.format(3))
    features = np.array(request.view.features)

    def probs(*changed):
        view = replace(request.view, features=np.r_[features[:10], features[[*changed]], features[14:]])
        return policy.probabilities([replace(request, view=view)])[0]

    assert probs(12, 13, 10, 11) == pytest.approx(probs(10, 11, 12, 13), abs=1e-6)
    assert probs(11, 10, 12, 13) != pytest.approx(probs(10, 11, 12, 13), abs=1e-3)


def test_the_critic_follows_the_agents_when_they_change_seats():
    learner, generator = after(0, SPREAD.format(3)), torch.Generator().manual_seed(0)
    places, latent, action = torch.randn(3, 2, generator=generator), torch.tensor([0, 4, 2]), torch.tensor([1, 0, 3])

    def values(order, action=action):
        at = places[order]
        others = torch.stack([at[torch.arange(3) != seat] - at[seat] for seat in range(3)])[None]
        scene = Scene(at.repeat(1, 2)[None], {"landmarks": torch.ones(1, 3, 3, 2), "agents": others})
        graph = learner.policy.module.attention(scene, latent[order][None])
        return learner.critic(scene, graph, latent[order][None], action[order][None])[:, 0].detach()

    plain, moved = values([0, 1, 2]), values([0, 1, 2], torch.tensor([2, 0, 3]))
    torch.testing.assert_close(values([2, 0, 1]), plain[:, [2, 0, 1]])
    assert [plain[:, seat].equal(moved[:, seat]) for seat in range(3)] == [True, False, False]


def test_an_agent_sees_its_own_features_where_the_graph_is_trivial():
    policy, request = opinionated(Relay()), first_request(Relay())
    policy.module.reader.values[0].weight0.detach().zero_()
    one, other = policy.probabilities([request, replace(request, view=replace(request.view, features=(1, 1)))])
    assert one != pytest.approx(other, abs=0.01)


def test_the_entities_of_spread_are_what_the_world_holds():
    state = load_game(SPREAD.format(4)).start(0)
    view, world = state.view("agent_1"), state.env.unwrapped.world
    scene, here = Scene.of(torch.tensor(view.features), view.entities), world.agents[1].state.p_pos
    for kind, things in {"landmarks": world.landmarks, "agents": [world.agents[i] for i in (0, 2, 3)]}.items():
        assert scene.kinds[kind].numpy() == pytest.approx(np.array([x.state.p_pos - here for x in things]), abs=1e-6)


def test_play_is_the_mixture_that_the_judge_is_given():
    policy, request = opinionated("resource"), first_request("resource")
    each = [opinionated("resource", latent=z).probabilities([request])[0][1] for z in range(6)]
    [[_, mixed]], steps = policy.probabilities([request]), sparring.play(Resource(20), policy, episodes=60).steps
    assert np.ptp(each) > 0.2
    assert mixed == pytest.approx(np.arange(1, 7) @ each / 21)
    assert np.bincount(steps["latent"]) / 1200 == pytest.approx(np.arange(1, 7) / 21, abs=0.04)
    assert (steps["action"] == "large").mean() == pytest.approx(mixed, abs=0.04)


def test_a_saved_policy_plays_any_number_and_keeps_its_latent_for_an_episode(tmp_path):
    policy = load_policy(table := opinionated(SPREAD.format(2)).save(tmp_path) | {"start": str(tmp_path)})
    steps = sparring.play(SPREAD.format(5), table, episodes=3, max_turns=20).steps
    drawn = {(row["episode"], row["agent"], row["latent"]) for row in steps.rows()}
    assert (len(steps), len(drawn)) == (60, 15)
    assert len({(episode, latent) for episode, _, latent in drawn}) > 3
    requests = [first_request(SPREAD.format(n)) for n in (1, 4, 2, 4)]
    alone = [policy.probabilities([request])[0] for request in requests]
    assert np.array(policy.probabilities(requests)) == pytest.approx(np.array(alone), abs=1e-6)


@pytest.mark.parametrize("terminates", [True, False])
def test_each_agent_gets_its_own_soft_value_and_bootstraps_only_on_truncation(terminates):
    """The policy differs between the ticks, so the next move has to be drawn at the next observation."""
    settings = {"entropy_coef": 0.5, "gamma": 0.5, "target_rate": 0.5, "learning_rate": {"start": 0.02, "end": 0.001}}
    learner = after(5, Relay(terminates=terminates), POLICY | {"latents": 1}, gradient_steps=25, **settings)
    scene, zeros = (
        Scene.of(torch.tensor(Relay().features(np.array([[0], [1]]))).float(), Relay.entities),
        torch.zeros(2, 2).long(),
    )
    q = learner.critic(scene, scene.even(), zeros, zeros).mean(0).detach().numpy()
    rewards = np.array([[1.0, 0, -1], [3, 3, 3]])
    later = 0.5 * np.log(np.exp(rewards / 0.5).sum(1, keepdims=True)) / (1 if terminates else 1 - 0.5)
    assert q[0] == pytest.approx(0.5 * later.repeat(3, 1), abs=0.08)
    assert q[1] == pytest.approx(rewards + (0 if terminates else 0.5 * later), abs=0.08)


@pytest.mark.parametrize("heads_differ", [True, False])
def test_the_game_is_identified_from_the_graph_and_never_from_the_latent(heads_differ):
    learner = after(1, [Resource(2), Resource(6)], learning_rate=0.002, latent_rate=30, gradient_steps=1)
    assert [replay.sample(1, learner.rng).action.shape[1] for replay in learner.replays.values()] == [2, 6]
    learner.policy.module.attention.forms.detach().mul_(heads_differ)
    *_, loss = (learner.identify()["identification_loss"] for _ in range(25))
    overlap = learner.policy.prior(2).minimum(learner.policy.prior(6)).sum()
    assert (loss < 0.1 and overlap < 0.1) if heads_differ else loss > log(2) - 1e-5


def test_reptile_keeps_a_share_of_a_visit():
    start, quarter, whole = (
        after(1, "resource", reptile_rate=rate, gradient_steps=3).policy.module.actor.weight1 for rate in (0, 0.25, 1)
    )
    assert start.equal(after(0, "resource").policy.module.actor.weight1)
    assert not start.equal(whole)
    torch.testing.assert_close(quarter - start, (whole - start) / 4, atol=1e-8, rtol=1e-3)


def test_the_policy_waits_for_the_critics():
    new, waiting, learning = (
        after(n, "resource", critic_warmup=1, gradient_steps=1).policy.weights() for n in range(3)
    )
    assert all(new[name].equal(waiting[name]) for name in new)
    assert not new["actor.weight1"].equal(learning["actor.weight1"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": "network"}, "Set policy=relational-network"),
        ({"learner": "sac(warmup=0)"}, "Only mra can train"),
        ({"game": Arms()}, "gives all agents the same `entities`"),
        ({"game": SPREAD.format("3, num_agent_neighbors=1")}, "gives all agents the same `entities`"),
        ({"game": SPREAD.format("2, continuous_actions=true")}, "needs listed actions"),
        ({"game": SPREAD.format('2, entities=[["self", 1, 4]]')}, "list the others as 'agents'"),
        ({"game": SPREAD.format('2, entities=[["self", 1, 4], ["agents", 1, 9]]')}, "take 13 features"),
        ({"game": SPREAD.format('2, entities=[["self", 1, 4], ["agents", 2, 2]]')}, "all 1 other agents"),
        ({"game": ["resource", Relay()]}, "was made for the entities self"),
        ({"policy": "relational-network(latent=6)"}, "no latent 6"),
        ({"roles": {"player_0": {"policy": "random"}}}, "takes no roles"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe("resource", "mra", policy=POLICY, updates=1) | settings, out=tmp_path)
