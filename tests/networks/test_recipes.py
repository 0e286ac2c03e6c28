"""Every shipped recipe for a network, cut short."""

import pytest

from sparring import catalogue
from sparring.learn.config import read_recipe
from tests.helpers import WITH_A_NETWORK, shortened
from tests.networks.toys import assert_resumes_exactly


@pytest.mark.parametrize("name", WITH_A_NETWORK)
def test_a_recipe_learns_and_resumes_exactly(tmp_path, name):
    run = assert_resumes_exactly(tmp_path, name, shortened(name) | {"updates": 4, "steps_every": 1})
    first, *_, last = sorted(run.path.glob("checkpoints/*/network.safetensors"))
    assert first.read_bytes() != last.read_bytes()
    assert "score" in run.metrics


def test_every_learner_has_a_recipe():
    used = [read_recipe(name).get("learner", {}) for name in catalogue.recipes()]
    kinds = {learner if isinstance(learner, str) else learner.get("kind", "policy-gradient") for learner in used}
    assert {catalogue.parse("learner", name)[0] for name in catalogue.names("learner")} == {
        catalogue.parse("learner", name)[0] for name in kinds
    }
