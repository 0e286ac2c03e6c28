"""A part of benchmarks/library_coverage.py: each game's row rewards sum to what its own library reports."""

import runpy

import pytest

from sparring.games.adapters.base import AdapterState
from sparring.games.base import Outcome
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")

SWEEP = runpy.run_path(str(ROOT / "benchmarks/library_coverage.py"))
BROKEN = ("CharacterConclave", "PublicGoodsGame", "Santorini")  # in the library itself
SLOW = ("bridge", "colored_trails", "yacht", "RushHour", "Sokoban")  # a second or more each


def kinds_of(names):
    """One id of each game, as its other ids differ only in their settings."""
    return {name.partition("-v")[0]: name for name in reversed(names)}.values()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "at_least"), [("openspiel", 114), ("pettingzoo", 9), ("gym", 6), ("textarena", 65)]
)
def test_every_game_agrees_with_its_library_or_is_refused(library, at_least):
    names = [name for name in kinds_of(SWEEP["LIBRARIES"][library][0]()) if not name.startswith(BROKEN + SLOW)]
    found = {name: SWEEP["judge"](library, name, max_turns=100) for name in names}
    assert {name: judged for name, judged in found.items() if judged[0] not in ("agree", "refused")} == {}
    assert sum(verdict == "agree" for verdict, _ in found.values()) >= at_least


def test_the_sweep_notices_a_lost_reward(monkeypatch):
    step = AdapterState.step
    monkeypatch.setattr(AdapterState, "step", lambda *given: Outcome(terminated=step(*given).terminated))
    assert SWEEP["judge"]("gym", "CliffWalking-v1", max_turns=5)[0] == "differ"


def test_a_game_whose_actions_cannot_be_listed_is_refused():
    assert SWEEP["judge"]("openspiel", "crossword", max_turns=5)[0] == "refused"
