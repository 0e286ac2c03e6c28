"""Sources on their own: they need no learner, their wrappers compose, and each trained row has its version."""

from dataclasses import replace

import numpy as np
import pytest

import sparring
from sparring import Steps
from sparring.learn.config import Config, HorizonSettings
from sparring.learn.sources.base import Source, TrainedPolicy, Versioned
from sparring.learn.sources.providers import PROVIDERS
from sparring.learn.sources.rollouts import Rollouts, RolloutWrapper
from sparring.learn.sources.wrappers import GrowingHorizon
from sparring.learn.weights import WeightVersions
from sparring.runs import Run
from sparring.tables.schema import COLUMNS, Provider
from tests.helpers import shortened

TABLE = {"game": "kuhn", "policy": "trainable-table", "episodes": 8, "evaluate": {"every": 0}}


def table_in_training(game, needs=()):
    policy = sparring.load_policy("trainable-table", game)
    return TrainedPolicy("ours", policy, WeightVersions(policy, keep_reference=True), needs)


def rollouts(name, needs=()):
    game = sparring.load_game(name)
    trained = table_in_training(game, needs)
    policies = dict.fromkeys(game.agents, (trained.name, trained.policy))
    return Rollouts([game], [policies], [trained], Config(game=name, episodes=8))


def stored_steps(recipe, out, settings=None):
    return [Steps.read(file) for file in Run(sparring.train(recipe, out=out, settings=settings).path).step_files()]


@pytest.mark.parametrize("needs", [(), ("greedy_return",), ("ref_return", "token_logprobs")])
def test_a_source_supplies_just_the_columns_that_it_is_given(needs):
    steps = rollouts("kuhn", needs).next(1)
    assert {name for name in ("greedy_return", "ref_return", "token_logprobs") if name in steps} == set(needs)


def test_the_schema_names_the_provider_that_runs(monkeypatch):
    def turns(steps, context):
        return steps.with_columns({"value": [float(turn) for _, turn in context.places()]})

    assert COLUMNS["value"].provider == Provider.CRITIC
    monkeypatch.setitem(PROVIDERS, Provider.CRITIC, turns)
    steps = rollouts("kuhn", ["value"]).next(1)
    assert steps["value"].tolist() == steps["turn"].tolist()


def test_a_new_wrapper_composes_with_ours_in_either_order():
    class FirstHalf(RolloutWrapper):
        def plan(self, update, games):
            plan = self.source.plan(update, games)
            return replace(plan, specs=plan.specs[:4])

    horizon = HorizonSettings(limits=[1, 2], every=1)
    inside, outside = (
        GrowingHorizon(FirstHalf(rollouts("maze")), horizon),
        FirstHalf(GrowingHorizon(rollouts("maze"), horizon)),
    )
    for source in (inside, outside):
        assert [len(source.next(update)) for update in (1, 2)] == [4, 8]
        assert (source.metrics["max_turns"], source.metrics["decisions"]) == (2, 8)


def test_rows_have_the_version_of_the_weights_that_sampled_them(tmp_path):
    learner = {"sync_every": 2, "loss": "ppo-clip"}
    recipe = TABLE | {"updates": 6, "learner": learner, "warm_start": {"teacher": "random", "updates": 1}}
    versions = [set(steps["policy_version"]) for steps in stored_steps(recipe, tmp_path)]
    assert versions == [{0}, {1}, {1}, {3}, {3}, {5}]


def test_only_trained_rows_have_a_version(tmp_path):
    recipe = TABLE | {"updates": 2, "roles": {"player_1": {"policy": "random"}}}
    rows = stored_steps(recipe, tmp_path)[-1].rows()
    assert {(row["agent"], row.get("policy_version")) for row in rows} == {("player_0", 1), ("player_1", None)}


def test_an_episode_that_spans_segments_has_the_version_of_each(tmp_path):
    settings = shortened("spread-qmix") | {"updates": 3, "segment": 2, "steps_every": 1, "evaluate.every": 0}
    steps = Steps.joined(stored_steps("spread-qmix", tmp_path, settings))
    first = steps.take(steps["episode"] == 0)
    assert set(first["policy_version"]) == {0, 1, 2}
    assert np.array_equal(first["policy_version"], first["tick"] // 2)


def test_a_version_that_the_sampler_reports_stands():
    class Served(Source):
        def next(self, update):
            return Steps({"episode": [0, 1], "reward": [0.0, 1.0], "policy": ["ours"] * 2, "policy_version": [3, None]})

    trained = table_in_training(sparring.load_game("kuhn"))
    trained.weights.sync(5)
    assert Versioned(Served(), [trained]).next(6)["policy_version"].tolist() == [3, 5]
