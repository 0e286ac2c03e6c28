"""The shipped recipes for networks."""

import pytest

import sparring
from sparring.core import registry
from sparring.learn.config import read_recipe
from tests.helpers import WITH_A_NETWORK, shortened
from tests.networks.toys import assert_resumes_exactly


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_A_NETWORK)
def test_a_recipe_changes_its_weights_and_resumes_exactly(tmp_path, name):
    run = assert_resumes_exactly(tmp_path, name, shortened(name) | {"updates": 4, "steps_every": 1})
    first, *_, last = sorted(run.path.glob("checkpoints/*/network.safetensors"))
    assert first.read_bytes() != last.read_bytes()
    assert "score" in run.metrics


class Learnt(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bar"),
    [
        ("cartpole-ppo", 475),  # Gymnasium's mark for solved
        ("cartpole-ppo-fast", 475),
        ("kuhn-clone", -0.05),  # an equilibrium scores 0, and uniform play -11/24
        *((f"mini-gems-{x}", 0.5) for x in ("clone", "iql", "riql", "porl", "ma-airl", "mamql")),  # the expert's is 1
        ("cartpole-dqn", 150),  # random play gets about 22
        *((f"mini-gems-{x}", 2) for x in ("mo-mix", "ma-usfa")),  # own gems alone give about 1.6
        ("mini-gems-idql", 0.5),
        ("two-modes-fql", 0.5),
        ("two-modes-ofql", 0.8),  # its log gets 0.65
        ("two-modes-safe-fql", 0.8),
        ("two-step-qmix", 7.5),  # the safe branch pays 7, and the best 8
        ("two-step-cfcql", 7.5),
        ("spread-qmix", -24),  # random play gets about -26.5
    ],
)
def test_a_recipe_learns_as_it_is_shipped(tmp_path, name, bar):
    def stop_at_the_bar(row, updates):
        if row.get("score", bar) > bar:
            raise Learnt(row["update"])

    with pytest.raises(Learnt) as reached:
        sparring.train(name, out=tmp_path, progress=stop_at_the_bar)
    assert reached.value.args[0] > 0


def test_every_learner_has_a_recipe():
    recipes = [*map(read_recipe, registry.recipes())]
    used = [table.get("learner", {}) for recipe in recipes for table in (recipe, *recipe.get("roles", {}).values())]
    kinds = {learner if isinstance(learner, str) else learner.get("kind", "policy-gradient") for learner in used}
    assert {registry.parse("learner", name)[0] for name in registry.names("learner")} == {
        registry.parse("learner", name)[0] for name in kinds
    }
