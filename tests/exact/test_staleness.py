"""The audit of staleness against a plain loop over a game's own states, hand-worked cases, and training itself."""

import dataclasses
import json
from collections import defaultdict
from itertools import product
from math import log, prod

import numpy as np
import pytest
import torch

import sparring
from sparring import Outcome, SparringError, Steps, View
from sparring.credit.chain import rewards_to_go
from sparring.exact.graph import GameGraph
from sparring.exact.histories import count_decisions
from sparring.learn.algorithms.base import LearnerContext
from sparring.learn.algorithms.policy_gradient.learner import PolicyGradient
from sparring.learn.optim import Optimizer
from sparring.learn.weights import WeightVersions
from sparring.policies.tabular import TrainableTable
from tests.helpers import cli_here

IN_TRAINING = {
    "none": {},
    "dppo": {"loss": "dppo(aggregate=token-sum)"},
    "token-truncate": {"importance": {}},
    "token-mask": {"importance": {"mode": "mask"}},
    "sequence-truncate": {"importance": {"level": "sequence"}},
    "sequence-mask": {"importance": {"level": "sequence", "mode": "mask"}},
    "sequence-ratio": {"importance": {"level": "sequence", "upper": 1e9}},
}
NAMES = [*IN_TRAINING, "full-ratio"]


class Leaning:
    """Each action is `odds` times as likely as the one before it."""

    def __init__(self, odds):
        self.odds = odds

    def row(self, view):
        weights = float(self.odds) ** np.arange(len(view.actions))
        return weights / weights.sum()

    def probabilities(self, requests):
        return [self.row(request.view).tolist() for request in requests]

    def act(self, requests):
        raise AssertionError("an exact audit plays nothing")


@dataclasses.dataclass(frozen=True)
class Coins:
    """An agent calls x or y so many times, without remembering its calls, and is paid 1 for each x."""

    left: int = 1
    agents = ("a",)

    def start(self, seed):
        return Played(self)

    def starts(self):
        return [(1.0, self)]

    def to_act(self):
        return self.agents if self.left else ()

    def view(self, agent):
        return View(observation="call", actions=("x", "y"))

    def successors(self, actions):
        return [(1.0, Coins(self.left - 1), Outcome(rewards={"a": actions["a"].count("x")}, terminated=self.left == 1))]

    def key(self):
        return self.left

    def information_key(self, agent):
        return "call"


class Played:
    def __init__(self, state):
        self.state = state

    def __getattr__(self, name):
        return getattr(self.state, name)

    def step(self, actions):
        [(_, self.state, outcome)] = self.state.successors(actions)
        return outcome


def walk(state):
    """Each way on from a state: its chance, each agent's return, and (information state, action, reward-to-go)s."""
    acting = state.to_act()
    for joint in product(*(enumerate(state.view(agent).actions) for agent in acting)):
        for chance, after, outcome in state.successors({a: text for a, (_, text) in zip(acting, joint, strict=True)}):
            ended = outcome.terminated or outcome.truncated or not after.to_act()
            for luck, later, decisions in [(1, {}, [])] if ended else walk(after):
                earned = {a: outcome.rewards.get(a, 0) + later.get(a, 0) for a in {*acting, *outcome.rewards, *later}}
                own = [
                    ((a, state.information_key(a), state.view(a)), index, earned[a])
                    for a, (index, _) in zip(acting, joint, strict=True)
                ]
                yield chance * luck, earned, own + decisions


class Loop:
    """Shares no code with the audit. A policy maps each information state to its probabilities."""

    def __init__(self, game, sampler, staleness, step_size):
        starts = sparring.load_game(game).starts()
        self.ways = [(first * chance, rows) for first, state in starts for chance, _, rows in walk(state)]
        self.old = self.new = {seen: sampler.row(seen[2]) for _, rows in self.ways for seen, _, _ in rows}
        for _ in range(staleness):
            gradient = self.gradient()
            largest = max(np.abs(row).max() for row in gradient.values())
            weights = {seen: row * np.exp(step_size * gradient[seen] / largest) for seen, row in self.new.items()}
            self.new = {seen: row / row.sum() for seen, row in weights.items()}
        earned, visits = defaultdict(float), defaultdict(float)
        for probability, rows in self.episodes(self.old):
            for seen, _, to_go in rows:
                earned[seen] += probability * to_go
                visits[seen] += probability
        self.value = {seen: earned[seen] / visits[seen] for seen in self.old}

    def episodes(self, policy):
        return [(chance * prod(policy[seen][action] for seen, action, _ in rows), rows) for chance, rows in self.ways]

    def estimate(self, credited):
        total = {seen: 0 * row for seen, row in self.new.items()}
        for seen, action, credit in credited:
            total[seen] += credit * (np.eye(len(total[seen]))[action] - self.new[seen])
        return total

    def gradient(self):
        return self.estimate((seen, a, p * to_go) for p, rows in self.episodes(self.new) for seen, a, to_go in rows)

    def weight(self, name, rows, seen, action, advantage):
        """The weight, and whether it was clipped."""
        moved = self.new[seen][action] - self.old[seen][action]
        ratios = [(other[0], self.new[other][a] / self.old[other][a]) for other, a, _ in rows]
        token = self.new[seen][action] / self.old[seen][action]
        sequence = prod(ratio for agent, ratio in ratios if agent == seen[0])
        far = abs(moved) > 0.2 and moved * advantage > 1e-12
        return {
            "none": (1, False),
            "dppo": (0 if far else token, far),
            "token-truncate": (min(token, 2), token > 2),
            "token-mask": (0 if token > 2 else token, token > 2),
            "sequence-truncate": (min(sequence, 2), sequence > 2),
            "sequence-mask": (0 if sequence > 2 else sequence, sequence > 2),
            "sequence-ratio": (sequence, False),
            "full-ratio": (prod(ratio for _, ratio in ratios), False),
        }[name]

    def figures(self, name, agents, episodes):
        def flat(vector):
            return np.concatenate([row for seen, row in vector.items() if seen[0] in agents])

        estimates, clipped, decisions = [], 0, 0
        for probability, rows in self.episodes(self.old):
            credited = []
            for seen, action, to_go in (row for row in rows if row[0][0] in agents):
                weight, cut = self.weight(name, rows, seen, action, to_go - self.value[seen])
                credited.append((seen, action, weight * (to_go - self.value[seen])))
                clipped, decisions = clipped + probability * cut, decisions + probability
            estimates.append((probability, flat(self.estimate(credited))))
        mean, exact = sum(p * e for p, e in estimates), flat(self.gradient())
        variance = sum(p * (e - mean) @ (e - mean) for p, e in estimates) / episodes
        return {
            "bias": 1 - mean @ exact / np.linalg.norm(mean) / np.linalg.norm(exact),
            "scale": mean @ exact / (exact @ exact),
            "noise": variance / (mean @ mean),
            "error": ((mean - exact) @ (mean - exact) + variance) / (exact @ exact),
            "clipped": clipped / decisions,
        }


def figures_of(found):
    return {name: getattr(found, name) for name in ("bias", "scale", "noise", "error", "clipped")}


@pytest.mark.parametrize(
    ("game", "odds"),
    [("kuhn", 3), ("stopping", 1 / 3), ("maze(turns=3)", 3), ("openspiel:matrix_rps", 3), (Coins(3), 3)],
    ids=str,
)
def test_every_figure_matches_a_plain_loop_over_histories(game, odds):
    """Each sampler leans away from good play, so that the updates take it past the bounds."""
    sampler, agents = Leaning(odds), sparring.load_game(game).agents
    audited = sparring.audit(game, policy=sampler, staleness=3, step_size=0.7, episodes=5)
    loop = Loop(game, sampler, 3, 0.7)
    assert [correction.name for correction in audited.corrections] == NAMES
    assert audited.histories == len(loop.ways)
    assert count_decisions(GameGraph(sparring.load_game(game), best_responses=False)) == sum(
        len(rows) for _, rows in loop.ways
    )
    assert audited["token-mask"].clipped > 0 < audited["sequence-mask"].clipped
    for name in NAMES:
        assert figures_of(audited[name]) == pytest.approx(loop.figures(name, agents, 5), abs=1e-9)
        for agent in agents:
            assert figures_of(audited[name].agents[agent]) == pytest.approx(loop.figures(name, [agent], 5), abs=1e-9)


def test_one_coin_by_hand():
    # The sampler calls x 1 time in 4, so A is 3/4 or -1/4. One step takes that to 3 in 4, and the ratios to 3 and 1/3.
    # In x's logit g is 3/16, and an episode's estimate is its weight times 3/16 for x, and also 3/16 for y.
    audited = sparring.audit(Coins(), policy=Leaning(3), staleness=1, step_size=log(3), episodes=1)
    assert audited.largest_move == pytest.approx(0.5)
    for name, x, y, clipped in [
        ("none", 1, 1, 0),
        ("token-truncate", 2, 1 / 3, 1 / 4),
        ("token-mask", 0, 1 / 3, 1 / 4),
        ("full-ratio", 3, 1 / 3, 0),
    ]:
        mean, square = x / 4 + 3 * y / 4, x**2 / 4 + 3 * y**2 / 4
        expected = {"bias": 0, "scale": mean, "noise": square / mean**2 - 1, "error": square - 2 * mean + 1}
        assert figures_of(audited[name]) == pytest.approx(expected | {"clipped": clipped}, abs=1e-12)
    # Both calls have moved by 1/2 as their advantages want, so nothing is left to have a direction.
    assert figures_of(audited["dppo"]) == pytest.approx(
        {"bias": None, "scale": 0, "noise": None, "error": 1, "clipped": 1}
    )


@pytest.mark.parametrize("game", ["kuhn", "leduc"])
def test_a_fresh_sampler_needs_no_correction(game):
    audited = sparring.audit(game, staleness=0)
    for found in audited.corrections:
        assert (found.bias, found.clipped) == (0, 0)
        assert (found.scale, found.noise) == pytest.approx((1, audited["none"].error))


@pytest.mark.parametrize("staleness", [1, 8, 30])
@pytest.mark.parametrize(("game", "alone"), [("kuhn", False), ("leduc", False), ("maze(turns=4)", True)])
def test_only_the_ratio_of_all_agents_moves_has_no_bias(game, alone, staleness):
    audited = sparring.audit(game, staleness=staleness)
    assert (audited["full-ratio"].bias, audited["full-ratio"].scale) == pytest.approx((0, 1), abs=1e-9)
    assert (audited["sequence-ratio"].bias == 0) == alone
    assert audited["none"].bias > 0


def test_the_noise_is_that_of_the_sampled_audit():
    def with_exact_values(steps):
        return {"advantage": rewards_to_go(steps, 1.0) - steps["value"]}

    sampled = sparring.audit("kuhn", with_exact_values, group_size=1, batches=2000)["with_exact_values"]
    low, high = sampled.intervals["noise"]
    assert sampled.noise == pytest.approx(sparring.audit("kuhn", staleness=0)["none"].noise, abs=high - low)


@pytest.mark.parametrize("name", IN_TRAINING)
def test_the_mean_estimate_is_the_gradient_that_training_takes(name, monkeypatch):
    """The batch has each history once, with its probability in its advantage."""
    loop, policy, rows = Loop("kuhn", Leaning(3), 3, 0.7), TrainableTable(), []
    policy.start_training(0)
    for (agent, _, view), row in loop.new.items():
        for action, probability in zip(view.actions, row, strict=True):
            policy.assign(agent, view.observation, action, log(probability))
    for episode, (probability, decisions) in enumerate(loop.episodes(loop.old)):
        for seen, action, to_go in decisions:
            agent, _, view = seen
            rows.append(
                {"episode": episode, "agent": agent, "observation": view.observation, "legal": view.actions}
                | {"action": view.actions[action], "logprob": log(loop.old[seen][action]), "policy_version": -1}
                | {"reward": 0, "advantage": probability * (to_go - loop.value[seen])}
            )
    learner = PolicyGradient(**{"loss": "reinforce(aggregate=token-sum)"} | IN_TRAINING[name])
    learner.attach(policy, LearnerContext(updates=10, weights=WeightVersions(policy)))
    monkeypatch.setattr(Optimizer, "step", lambda *_: 0.0)  # so that the gradient stays on the weights
    metrics = learner.update(Steps(rows))
    ascent = -torch.cat([weight.grad for weight in policy.weights().values()]).numpy()
    slots = [policy._logits.slots[a, view.observation, action] for a, _, view in loop.new for action in view.actions]

    found = sparring.audit("kuhn", policy=Leaning(3), staleness=3, step_size=0.7)[name]
    taken, exact = ascent[slots], np.concatenate([*loop.gradient().values()])
    assert taken @ exact / (exact @ exact) == pytest.approx(found.scale, abs=1e-5)
    assert 1 - taken @ exact / np.linalg.norm(taken) / np.linalg.norm(exact) == pytest.approx(found.bias, abs=1e-5)
    clips = [
        loop.weight(name, rows, seen, action, to_go - loop.value[seen])[1]
        for _, rows in loop.ways
        for seen, action, to_go in rows
    ]
    logged = metrics.get("clip_fraction", metrics.get("importance_clip_fraction", 0))
    assert logged == pytest.approx(np.mean(clips))
    assert (logged > 0) == (name not in ("none", "sequence-ratio"))


def test_an_action_that_is_never_played_stays_so():
    audited = sparring.audit("kuhn", policy=[Leaning(0), "random"], staleness=4)
    assert audited.zero_gradient == ["player_0"]
    assert audited.histories == 6 * 2
    assert audited["none"].agents["player_0"].bias is None
    assert audited["sequence-ratio"].bias == 0  # the opponent has not moved


def test_a_runs_checkpoint_is_the_sampler(tmp_path):
    settings = {"updates": 2, "episodes": 16, "learner.learning_rate": 0.5}
    run = sparring.train("kuhn-table", out=tmp_path / "run", settings=settings).path
    first, last = (sparring.audit("kuhn", policy=policy, staleness=2) for policy in (f"{run}@0", run))
    assert figures_of(first["dppo"]) == pytest.approx(figures_of(sparring.audit("kuhn", staleness=2)["dppo"]))
    assert abs(last["none"].noise - first["none"].noise) > 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kuhn --staleness -1", "from 0 to 1000"),
        ("kuhn --staleness 1001", "from 0 to 1000"),
        ("kuhn --staleness 1 --step-size 0", "step_size"),
        ("kuhn --staleness 1 --step-size nan", "step_size"),
        ("kuhn --staleness 1 --episodes 0", "episodes"),
        ("kuhn --staleness 1 --method grpo", "method has no use with staleness"),
        ("kuhn --staleness 1 --group-size 4", "group_size has no use with staleness"),
        ("kuhn --step-size 0.5", "step_size has no use without staleness"),
        ("maze(turns=40) --staleness 1", "more decisions than the limit of 1,000,000"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    done = cli_here("audit", *arguments.split())
    assert done.returncode == 2
    assert message in " ".join(done.stderr.split())


def test_the_limit_counts_decisions():
    assert sparring.audit(Coins(4), staleness=1, max_states=4 * 2**4).histories == 2**4
    for game, limit in [(Coins(4), 4 * 2**4 - 1), (Coins(100), 10**6)]:
        with pytest.raises(SparringError, match="--max-states"):
            sparring.audit(game, staleness=1, max_states=limit)


def test_the_table_the_json_and_the_page_agree(tmp_path):
    found = sparring.audit("kuhn", staleness=8)["dppo"]
    cells = [f"{found.bias:.1e}", *(f"{x:.3f}" for x in (found.scale, found.noise, found.error))]
    printed = cli_here("audit", "kuhn", "--staleness", "8").stdout
    assert ["dppo", *cells, f"{found.clipped:.1%}"] in [line.split() for line in printed.splitlines()]
    assert "Other agents' moves are stale too" in printed
    (tmp_path / "saved.json").write_text(cli_here("audit", "kuhn", "--staleness", "8", "--json").stdout)
    assert dataclasses.asdict(found) in json.loads((tmp_path / "saved.json").read_text())["corrections"]
    page = sparring.report(tmp_path / "saved.json")
    assert page.kind == "staleness"
    assert all(f">{cell}<" in page.path.read_text() for cell in [*cells, f"{found.agents['player_1'].bias:.1e}"])


def test_an_equilibrium_has_no_gradient(tmp_path):
    audited = sparring.audit("openspiel:matrix_rps", staleness=3)
    assert (audited.corrections, audited.largest_move) == ([], 0)
    assert "is 0, as at an equilibrium" in sparring.report(audited, out=tmp_path / "page.html").warnings[0]
    assert "is 0, as at an equilibrium" in cli_here("audit", "openspiel:matrix_rps", "--staleness", "3").stdout
