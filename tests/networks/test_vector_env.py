"""Play in a vector env against the plain runner, which is given the same actions."""

import random
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
from pettingzoo import ParallelEnv
from scipy.stats import kstest

import sparring
from sparring import Decision, SparringError
from sparring.games import ArrayGame, rng
from sparring.play.config import RolloutConfig, episode_specs
from sparring.play.runner import run
from sparring.play.vector import play_vectorised
from sparring.tables import Steps
from tests.networks.toys import Arms, assert_resumes_exactly, recipe

SHARED = ["episode", "tick", "agent", "action", "reward", "terminated", "truncated"]
SHARED += [prefix + name for prefix in ("", "next_") for name in ("features", "legal", "global_features")]


@dataclass
class Stroll(ArrayGame):
    """With luck, masks, global features and episodes of different lengths."""

    agents, moves, ticks, worst_return = ("a", "b"), ("back", "stay", "on"), 6, -100.0

    def initial(self, seeds):
        return (3 * self.uniforms(seeds, 2)).astype(int)

    def advance(self, states, actions, seeds):
        states = states + actions - 1 + 0.5 * (self.uniforms(seeds, 2) < 0.5)
        return states, states[:, ::-1], states.sum(1) > 5

    def features(self, states):
        return states[..., None]

    def legal(self, states):
        return np.stack([states >= 1, states > -9, states > -9], -1)

    def global_features(self, states):
        return states**2


class Leaving(ParallelEnv):
    """Its agents have different features and moves, and the first leaves early."""

    possible_agents, metadata = ("short", "long"), {}

    def observation_space(self, agent):
        return gymnasium.spaces.Box(0, 9, (len(agent),))

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(len(agent))

    def reset(self, seed=None, options=None):
        self.agents, self.clock = list(self.possible_agents), 0
        return {agent: np.zeros(len(agent), np.float32) for agent in self.agents}, {}

    def step(self, actions):
        self.clock += 1
        seen = {agent: np.full(len(agent), self.clock, np.float32) for agent in actions}
        ended, cut = {agent: agent == "short" and self.clock == 2 for agent in actions}, {"long": self.clock == 4}
        self.agents = [agent for agent in actions if not (ended[agent] or cut.get(agent))]
        return seen, {agent: float(move) for agent, move in actions.items()}, ended, cut, {}


class Replaying:
    def __init__(self, steps):
        self.moves = {(row["episode"], row["agent"], row["tick"]): row["action"] for row in steps.rows()}

    def act(self, requests):
        return [Decision(self.moves[r.episode, r.agent, r.memory or 0], memory=(r.memory or 0) + 1) for r in requests]


def plans_of(game, policy, episodes):
    return episode_specs([(game, dict.fromkeys(game.agents, ("own", policy)))], episodes, 1, 7)


def rows(steps, names=SHARED):
    found = sorted(steps.rows(), key=lambda row: (row["episode"], row["tick"], row["agent"]))
    return [{name: row.get(name) for name in names} for row in found]


@pytest.mark.parametrize(
    ("game", "max_turns"),
    [
        (Stroll(), 100),
        (Stroll(), 5),
        ("gym:CartPole-v1(ticks=15)", 100),
        ("gym:Pendulum-v1", 4),
        ("gym:Taxi-v4", 8),
        ("gym:Blackjack-v1", 100),
        ("pettingzoo:mpe/simple_speaker_listener-v4(max_cycles=3)", 100),
    ],
    ids=str,
)
def test_a_vector_env_gives_the_rows_of_the_runner(game, max_turns):
    game = sparring.load_game(game)
    fast = play_vectorised(plans_of(game, sparring.load_policy("network", game), 8), max_turns)
    again = [planned._replace(features=True) for planned in plans_of(game, Replaying(fast.steps), 8)]
    plain = run(again, RolloutConfig(max_turns=max_turns))
    names = [name for name in SHARED if name != "next_legal" or isinstance(game, Stroll)]  # a library lists none then
    assert rows(fast.steps, names) == rows(plain.steps, names)
    assert sorted(fast.returns.ravel()) == pytest.approx(sorted(plain.results["return"]))


def test_an_agent_that_leaves_early_has_its_own_ending():
    game = sparring.load_game({"kind": "pettingzoo", "env": Leaving})
    steps = play_vectorised(plans_of(game, sparring.load_policy("network", game), 40), 100).steps
    first = [(row["agent"], len(row["features"]), row["terminated"], row["truncated"]) for row in rows(steps)[:6]]
    goes_on = [("long", 4, False, False), ("short", 5, False, False), ("long", 4, False, False)]
    assert first == [*goes_on, ("short", 5, True, False), ("long", 4, False, False), ("long", 4, False, True)]
    assert set(steps["action"][steps["agent"] == "long"]) == set("0123")


def test_an_episode_does_not_depend_on_its_neighbours():
    specs = plans_of(game := Stroll(), sparring.load_policy("network", game), 6)
    together = [row for row in rows(play_vectorised(specs, 100).steps) if row["episode"] == 4]
    assert rows(play_vectorised(specs[4:5], 100).steps) == together


def test_segments_join_into_whole_episodes(tmp_path):
    still = {"kind": "ppo", "learning_rate": 0, "epochs": 1}
    runs = {
        name: sparring.train(recipe(Stroll(), still, steps_every=1, **settings), out=tmp_path / name).path
        for name, settings in {"whole": {"updates": 1}, "cut": {"updates": 8, "episodes": 3, "segment": 4}}.items()
    }
    whole, cut = (Steps.joined([*map(Steps.read, sorted(path.glob("steps/*")))]) for path in runs.values())
    assert len(cut) == 8 * 3 * 4 * 2
    assert rows(cut.take(cut["episode"] < 10), SHARED[:10]) == rows(whole.take(whole["episode"] < 10), SHARED[:10])
    following = {(row["episode"], row["agent"], row["tick"] - 1): row["features"] for row in whole.rows()}
    pending = [row for row in cut.rows() if row["next_features"] and not row["truncated"]]
    assert len(pending) > 10
    assert all(row["next_features"] == following[row["episode"], row["agent"], row["tick"]] for row in pending)


def test_episodes_in_progress_are_resumed(tmp_path):
    learner = {"kind": "sac", "gradient_steps": 2, "batch_size": 8, "warmup": 30, "buffer": 70, "n_step": 2}
    assert_resumes_exactly(tmp_path, recipe(Stroll(), learner, updates=5, episodes=3, segment=4, steps_every=1))


class Careless(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([random.random()]), float(action), False, False, {}


def test_a_game_that_uses_the_global_generators_is_played_episode_by_episode(tmp_path):
    game = {"kind": "gym", "env": f"{__name__}:Careless", "ticks": 3}
    assert_resumes_exactly(tmp_path, recipe(game, "ppo", updates=4, episodes=4, steps_every=1))
    with pytest.raises(SparringError, match="`segment` needs"):
        sparring.train(recipe(game, "ppo", segment=2), out=tmp_path / "cut")


@pytest.mark.parametrize(
    ("method", "broken", "message"),
    [
        ("features", lambda self, states: states, r"features\(\) of arms gave the shape \(2, 1\), not \(2, 1, width\)"),
        ("features", lambda self, states: states[..., None] * np.nan, "a feature that is not finite"),
        ("advance", lambda self, states, *_: (states, states[:, 0], False), "rewards of the shape"),
        ("advance", lambda self, states, *_: (states, states + np.inf, False), "a reward that is not finite"),
        ("advance", lambda self, *_: 1 / 0, r"arms crashed: ZeroDivisionError.*test_vector_env.py"),
    ],
)
def test_a_faulty_array_game_is_named(tmp_path, monkeypatch, method, broken, message):
    monkeypatch.setattr(Arms, method, broken)
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(Arms(), "ppo"), out=tmp_path)


def test_an_array_game_keeps_the_contract_of_any_game():
    assert sparring.check(Stroll()).problems == []


def test_the_rng_is_splitmix64():
    assert rng.mixed(np.array([1234567], np.uint64), [0, 1]).tolist() == [6457827717110365317, 3203168211198807973]
    draws = rng.uniforms(np.arange(4000, dtype=np.uint64), 2)
    assert kstest(draws.ravel(), "uniform").pvalue > 0.01
    assert abs(np.corrcoef(draws.T)[0, 1]) < 0.05
