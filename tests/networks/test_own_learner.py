"""The public learner interface, through the guide's Double DQN and through classes that get it wrong."""

import collections
import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import sparring
from sparring import SparringError
from sparring.core import registry
from sparring.games import ArrayGame
from sparring.learn import Learner, LearnerContext, NetworkLearner, OffPolicyLearner, ReplayBuffer, configurable
from sparring.play.tabulation import NO_STEPS
from tests.helpers import ROOT
from tests.networks.teams import every_play, set_outputs
from tests.networks.toys import ONE_STATE, Arms, assert_resumes_exactly, recipe, trained

EXAMPLE = ROOT / "examples/double_dqn.py"
DOUBLE_DQN = {"kind": f"{EXAMPLE}:DoubleDQN", "batch_size": 64, "gradient_steps": 2}
GUIDE = (ROOT / "docs/how-to/own-learner.md").read_text("utf-8")


class Corridor(ArrayGame):
    """Three rooms. To quit pays 0.5, 0.7 or 0, and to walk on from the last room pays 1."""

    name, agents, moves, worst_return = "corridor", ("walker",), ("quit", "on"), 0.0

    def initial(self, seeds):
        return np.zeros((len(seeds), 1), int)

    def features(self, states):
        return np.eye(4)[states]

    def advance(self, states, actions, seeds):
        rewards = np.array([[0.5, 0], [0.7, 0], [0, 1]])[states, actions]
        return states + 1, rewards, ((actions == 0) | (states == 2))[:, 0]


@pytest.mark.parametrize("seed", range(3))
def test_double_dqn_learns_the_optimal_q_values(tmp_path, seed):
    """At gamma 0.6, to walk on is worth 1 in the last room, 0.6 before it, and 0.6 * max(0.7, 0.6) in the first."""
    settings = {"gamma": 0.6, "gradient_steps": 40, "learning_rate": {"start": 0.02, "end": 0.001}, "target_rate": 0.1}
    learner = trained(tmp_path, Corridor(), DOUBLE_DQN | settings, updates=8, seed=seed)
    q = learner.policy.module(torch.eye(4)[:3], torch.zeros(3, dtype=torch.int64))[0]
    assert_allclose(q.detach(), [[0.5, 0.42], [0.7, 0.6], [0, 1]], atol=0.01)
    assert sparring.play(Corridor(), str(tmp_path), episodes=8).steps["action"].tolist() == ["quit"] * 8


def test_its_target_values_the_online_networks_choice(tmp_path):
    """The online network prefers a, which the target values at 2. Plain DQN would take the target's own best, 5."""
    game = Arms((0.0, 0.0), terminates=False)
    learner = trained(tmp_path, game, DOUBLE_DQN | {"gamma": 0.5}, updates=0)
    set_outputs(learner.policy.module, [4.0, 3.0])
    set_outputs(learner.target.copy, [2.0, 5.0])
    batch = learner.trajectories(every_play(game)).transitions()
    assert learner.step(batch)["loss"].item() == ((4 - 0.5 * 2) ** 2 + (3 - 0.5 * 2) ** 2) / 2


@configurable
class WithTorchsOwn(NetworkLearner):
    def build(self):
        self._rmsprop = torch.optim.RMSprop(self.policy.module.parameters(), momentum=0.9)

    def learn(self, steps):
        rows = self.trajectories(steps).transitions().sample(16, self.rng)
        (-rows.reward * self.policy.head(*rows.inputs).log_prob(rows.action)).mean().backward()
        self._rmsprop.step()
        self._rmsprop.zero_grad()
        return {}


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count, "table": torch.zeros(2)}

    def load_state_dict(self, state):
        self.count = state["count"]


class Crowded(Learner):
    """Its attributes have names that a checkpoint already uses, and two of its modules share a layer."""

    needs, sync_every, learning_rate = ("ref_logprob",), 3, 0.1

    def build(self):
        self.model = self.build_model(self.policy)
        trunk = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(trunk.weight)
        self.reference, self.critic = torch.nn.Sequential(trunk), torch.nn.Sequential(trunk)
        self.optimizer, self.sampler = self.adam(self.critic), Counter()

    def learn(self, steps):
        self.sampler.count += 1
        self.model.forward_backward(steps, lambda batch: (-batch.logprob.mean(), {}))
        self.model.optim_step(0.1, 0)
        self.minimize(self.optimizer, self.critic(torch.ones(1)).square().sum())
        with self.context.weights.scoring_as_reference():
            return {"count": self.sampler.count, "reference": self.model.forward(steps).logprob.mean()}


@pytest.mark.parametrize(
    "learner",
    [DOUBLE_DQN, f"{__name__}:WithTorchsOwn", f"{__name__}:Crowded"],
    ids=["double dqn", "torch.optim", "crowded"],
)
def test_a_learner_without_state_code_resumes_exactly(tmp_path, learner):
    assert_resumes_exactly(tmp_path, recipe(f"{__name__}:Corridor", learner, updates=4, episodes=16))


def test_the_same_class_learns_offline(tmp_path):
    class Offline(registry.parse("learner", DOUBLE_DQN)[0]):
        data_use, plays = "needed", False

    learner = Offline(gradient_steps=100, learning_rate=0.02, batch_size=16)
    policy = sparring.load_policy("network(hidden=[])", Arms())
    learner.attach(policy, LearnerContext([Arms()], ["p0"], data=every_play(Arms())))
    for _ in range(2):
        learner.update(sparring.Steps(NO_STEPS))
    assert_allclose(policy.module(*ONE_STATE).detach().flatten(), Arms().pays, atol=0.05)


def test_the_guide_shows_the_example_that_ships():
    assert EXAMPLE.read_text() in GUIDE
    assert EXAMPLE.with_suffix(".toml").read_text() in GUIDE


def test_the_guides_learner_for_any_policy_finds_the_arm_that_pays(tmp_path):
    (file := tmp_path / "rejection.py").write_text(re.search(r"# rejection.py\n(.*?)```", GUIDE, re.DOTALL)[1])
    learner = f"{file}:RejectionSampling(learning_rate=1)"
    run = sparring.train(recipe(Arms(), learner, policy="trainable-table", updates=4), out=tmp_path / "run")
    assert run.history[1]["kept"] < 0.6
    assert run.metrics["kept"] > 0.95


def test_a_package_can_name_a_learner(tmp_path, monkeypatch, request):
    (info := tmp_path / "dqn-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: dqn\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[sparring.learners]\ndouble-dqn = double_dqn:DoubleDQN\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    registry.names.cache_clear()
    request.addfinalizer(registry.names.cache_clear)
    learner = trained(tmp_path / "run", Arms(), "double-dqn(gradient_steps=1)", updates=1)
    assert (learner.name, learner.updates) == ("double-dqn", 1)


class Unrelated:
    def update(self, steps): ...

    def state_dict(self): ...


class Empty(Learner): ...


class WithoutStep(OffPolicyLearner): ...


class Overriding(Learner):
    def update(self, steps): ...


@dataclass(frozen=True)
class Frozen(Learner):
    def learn(self, steps): ...


class Given(Learner):
    """Holds and returns what a test has put into these."""

    make_part = result = None

    def build(self):
        self.part = self.make_part and self.make_part()

    def learn(self, steps):
        return self.result


class SilentStep(OffPolicyLearner):
    def step(self, batch): ...


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        ("Unrelated", r"Unrelated is not a learner: it lacks attach, credit, learn\. Subclass sparring.learn.Learner"),
        ("Empty", r"Empty lacks the method learn\(self, steps\)"),
        ("WithoutStep", r"WithoutStep lacks the method step\(self, batch\)"),
        ("Overriding", r"overrides update.*Name that method learn\(self, steps\)"),
        ("Frozen", "Frozen is frozen.*configurable"),
        ("SilentStep", "SilentStep.step must return a dict of metrics.*returned a NoneType"),
    ],
)
def test_a_class_is_told_what_it_lacks(tmp_path, learner, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(Arms(), f"{__name__}:{learner}", updates=1), out=tmp_path)


def scheduler(self):
    return torch.optim.lr_scheduler.StepLR(torch.optim.SGD(self.policy.module.parameters()), 1)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("result", (1, {}), "Given.learn must return a dict of metrics.*returned a tuple"),
        ("result", {"loss": torch.zeros(3)}, r"returned 'loss' with the shape \(3,\)"),
        ("result", {"update": 7}, "Given logs 'update', which is the run's own"),
        ("make_part", lambda self: self.context.weights.scoring_as_reference(), "reference is kept only for"),
        ("result", {"loss": "low"}, "returned 'loss' with 'low'"),
        ("result", {"loss": np.float32("nan")}, "diverged: loss is not finite"),
        ("make_part", lambda self: torch.nn.Parameter(torch.zeros(1)), "cannot hold Given.part"),
        ("make_part", lambda self: [torch.nn.Linear(1, 1)], "cannot hold Given.part"),
        ("make_part", lambda self: [self.adam(self.policy.module)], "cannot hold Given.part"),
        ("make_part", lambda self: {"player_0": ReplayBuffer(8)}, "cannot hold Given.part"),
        ("credit", lambda self, steps, others: None, "Given.credit must return the steps"),
        ("make_part", scheduler, "cannot hold Given.part"),
        ("sync_every", 0, "sync_every must be 1 or more, not 0"),
    ],
)
def test_wrong_metrics_and_parts_that_would_not_resume_are_refused(tmp_path, monkeypatch, name, value, message):
    monkeypatch.setattr(Given, name, value)
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(Arms(), f"{__name__}:Given", updates=1), out=tmp_path)


class RunningMean(NetworkLearner):
    def build(self):
        self.mean, self.count, self.scale = torch.zeros(()), 0, torch.ones((), requires_grad=True)
        self.name, self.q = "running mean", self.build_q_network()
        self.optimizer = torch.optim.SGD([self.scale], lr=0.1)

    def learn(self, steps):
        self.mean, self.count = self.mean + len(steps), self.count + 1
        self.optimizer.zero_grad()
        self.scale.square().backward()
        self.optimizer.step()
        return {"mean": self.mean, "count": self.count, "scale": self.scale}


def test_plain_tensors_and_numbers_are_resumed(tmp_path):
    recipe = {"game": "two-step", "policy": "network", "learner": f"{__name__}:RunningMean", "episodes": 2}
    sparring.train(recipe | {"updates": 2, "evaluate": {"every": 0}}, out=tmp_path)
    metrics = sparring.train(resume=tmp_path, settings={"updates": 3}).metrics
    assert (metrics["mean"], metrics["count"], metrics["scale"]) == (24, 3, pytest.approx(0.8**3))


class Hoarder(Learner):
    decay = 1.0

    def build(self):
        self.by_agent = collections.defaultdict(lambda: collections.defaultdict(float))
        self.seen, self.recent = collections.Counter(), collections.deque(maxlen=2)
        self.mean, self.first, self.activation = np.zeros(2, np.float32), None, np.tanh
        self.scales = [torch.ones((), requires_grad=True)]
        self.optimizer = torch.optim.SGD(self.scales, lr=0.1)

    def learn(self, steps):
        self.by_agent[np.str_("a"), 0][self.updates] += 2
        self.seen[self.updates] += 1
        self.recent.append({"n": np.int8(self.updates + 1)})
        self.mean += [1, 2]
        self.first, self.decay = self.first or {(self.updates + 7, "x")}, self.decay / 2
        self.optimizer.zero_grad()
        self.scales[0].square().backward()
        self.optimizer.step()
        assert (self.mean.dtype, type(self.recent[0]["n"]), self.first) == (np.float32, np.int8, {(7, "x")})
        sums = {"nested": sum(self.by_agent["a", 0].values()), "recent": sum(each["n"] for each in self.recent)}
        return sums | {"seen": self.seen.total(), "mean": self.mean[1], "decay": self.decay, "scale": self.scales[0]}


def test_arrays_and_collections_of_plain_data_are_resumed_as_their_own_kind(tmp_path):
    recipe = {"game": "kuhn", "policy": "trainable-table", "learner": f"{__name__}:Hoarder", "episodes": 2}
    sparring.train(recipe | {"updates": 2, "evaluate": {"every": 0}}, out=tmp_path)
    metrics = sparring.train(resume=tmp_path, settings={"updates": 3}).metrics
    expected = {"nested": 6, "recent": 2 + 3, "seen": 3, "mean": 6, "decay": 1 / 8, "scale": 0.8**3}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


class OwnReplay(NetworkLearner):
    def build(self):
        self.activations, self.memory = [torch.tanh], []

    def learn(self, steps):
        self.memory.append(self.trajectories(steps).transitions())
        return {}


class StoresItself(OwnReplay):
    def state_dict(self):
        return super().state_dict() | {"batches": len(self.memory)}


def test_a_collection_that_would_not_resume_is_refused_in_the_first_update(tmp_path):
    with pytest.raises(SparringError, match=r"cannot hold what OwnReplay\.memory collects"):
        sparring.train(recipe(Arms(), f"{__name__}:OwnReplay", updates=9), out=tmp_path)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 1
    run = sparring.train(recipe(Arms(), f"{__name__}:StoresItself", updates=2), out=tmp_path, force=True)
    assert run.metrics["update"] == 2


@pytest.mark.parametrize("model", [False, True], ids=["table", "language model"])
def test_the_guides_reinforce_takes_the_step_of_the_built_in_one(tiny, tmp_path, model):
    """Its baselines start at 0. So its first gradient is that of plain returns, over the number of rows."""
    (tmp_path / "reinforce.py").write_text(GUIDE.partition("# reinforce.py")[2].partition("```")[0])
    policy = {"kind": "hf", "model": tiny(), "token_budget": 64} if model else "trainable-table"
    recipe = {"game": "kuhn", "policy": policy, "episodes": 8, "updates": 1, "evaluate": {"every": 0}}
    built_in = {"estimator": "reinforce", "loss": "reinforce(aggregate=token-sum)"}
    own = sparring.train(recipe | {"learner": f"{tmp_path}/reinforce.py:Reinforce"}, out=tmp_path / "own").metrics
    ours = sparring.train(recipe | {"learner": built_in}, out=tmp_path / "ours").metrics
    assert own["grad_norm"] * own["decisions"] == pytest.approx(ours["grad_norm"], rel=1e-4)
    assert ours["grad_norm"] > 0


def test_the_guides_actor_critic_learns_to_agree(tmp_path):
    (tmp_path / "a2c.py").write_text(GUIDE.partition("# a2c.py")[2].partition("```")[0])
    learner = {"kind": f"{tmp_path}/a2c.py:A2C", "learning_rate": 0.01}
    recipe = {"game": "trap", "policy": "network", "learner": learner, "updates": 40, "episodes": 64}
    run = sparring.train(recipe | {"evaluate": {"every": 40}}, out=tmp_path / "run")
    assert run.history[0]["score"] < 0
    assert run.metrics["score"] > 4.5  # agreeing pays at least 5, and anything else -20
