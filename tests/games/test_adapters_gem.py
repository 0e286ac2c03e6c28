"""GEM's games against the bare library, from the folder that `make test-all` installs it in. None may download."""

import logging
import re
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest

import sparring
from sparring import SparringError, load_game
from sparring.core import registry
from sparring.games.adapters.gem import load_gem
from tests.helpers import Script

FOLDER = Path(sys.prefix, "gem")
GUESS = "gem:game:GuessTheNumber-v0-easy"
OFFLINE = "Crosswords FifteenPuzzle Game2048 GuessTheNumber Mastermind Minesweeper Sokoban Sudoku TowerofHanoi".split()  # noqa: SIM905
BROKEN = {"game:Crosswords-v0-random", "game:FifteenPuzzle-v0-random"}  # the library cannot make them
TOO_SLOW = {"game:Sokoban-v0-hard", "game:Sokoban-v0-random"}  # to make a level
MOVES = {  # of the games that draw none themselves, or none that they can read
    "Crosswords": [f"\\boxed{{{row} {column} e}}" for row, column in product(range(7), repeat=2)],
    "FifteenPuzzle": [f"\\boxed{{{way}}}" for way in ("up", "left", "down", "right")] * 20,
    "Sudoku": [f"\\boxed{{{row} {column} {digit}}}" for row, column, digit in product(range(1, 5), repeat=3)],
    "TowerofHanoi": [f"\\boxed{{{pegs}}}" for pegs in ("A C", "A B", "C B", "A C", "B A", "B C", "A C")] * 30,
}
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def gem(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    if not find_spec("gem"):
        pytest.skip("GEM is not installed")
    return load_gem()


@pytest.mark.parametrize("family", OFFLINE)
def test_every_offline_game_agrees_with_the_library(family, gem):
    ids = [name for name in gem.envs.registration.ENV_REGISTRY if name.startswith(f"game:{family}-")]
    assert len(ids) >= 3
    for name in sorted(set(ids) - BROKEN - TOO_SLOW):
        bare = gem.make(name)
        bare.reset(seed=5)
        replies = MOVES.get(family) or [bare.sample_random_action() for _ in range(200)]
        bare = gem.make(name)
        observation, info = bare.reset(seed=5)
        expected, over = [], False
        while not over:
            shown = observation, info.get("suffix", "")
            observation, reward, terminated, truncated, info = bare.step(replies[len(expected)])
            expected.append((shown, reward))
            over = terminated or truncated
        assert len(expected) > 1 or expected[0][1] != -0.1, name
        state = load_game(f"gem:{name}").start(5)
        for reply, (shown, reward) in zip(replies, expected, strict=False):
            assert state.view("player_0").observation.split() == " ".join(shown).split(), name
            assert state.step({"player_0": reply}).rewards == {"player_0": reward}, name
        assert not state.to_act()
        unreadable = load_game(f"gem:{name}").start(5).step({"player_0": "Pass."})
        assert (unreadable.rewards, unreadable.terminated) == ({"player_0": -0.1}, True), name


def test_every_other_id_is_refused_with_a_reason(gem, monkeypatch):
    monkeypatch.setattr("nltk.data.path", [])
    for name in gem.envs.registration.ENV_REGISTRY:
        if name.removeprefix("game:").partition("-")[0] not in OFFLINE or name in BROKEN:
            with pytest.raises(SparringError, match=r"NLTK's|is a data set|Use reasoning-gym:|Cannot make .*, line"):
                load_game(f"gem:{name}")


def test_a_binary_search_always_wins():
    def search(view):
        heard = " ".join(message.content for message in view.messages)
        low = max(map(int, re.findall(r"higher than (\d+)", heard)), default=0)
        high = min(map(int, re.findall(r"lower than (\d+)", heard)), default=101)
        return f"\\boxed{{{(low + high) // 2}}}"

    game = load_game(f"{GUESS}(max_number=100, max_turns=8)")
    played = sparring.play(load_game(registry.describe("game", game)), search, episodes=20)
    assert set(played.results["return"]) == {1}
    assert len(set(played.steps["action"])) > 20


def test_your_own_environment(tmp_path):
    (tmp_path / "own.py").write_text(
        "import gem\n"
        "class Once(gem.Env):\n"
        "    def reset(self, seed=None): return 'Say a.', {'prefix': 'Hello.'}\n"
        "    def step(self, action): return 'Again.', action == 'a', False, False, {}\n"
    )
    script = Script("a", "b", "a")
    assert sparring.play(f"gem:{tmp_path}/own.py:Once(ticks=3)", script, episodes=1).returns == {"player_0": 2}
    assert script.requests[0].view.observation == "Hello.\nSay a."


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("gem:GuessTheNumber-v0-easy", "Did you mean 'game:GuessTheNumber-v0-easy'"),
        (f"{GUESS}(max_numbers=5)", "Did you mean 'max_number'"),
        ("gem:builtins:dict", "must give a gem.Env"),
    ],
)
def test_refusals(spec, words):
    with pytest.raises(SparringError, match=words):
        load_game(spec)


def test_the_import_leaves_logging_as_it_is():
    code = f"import logging, sys, sparring; sys.path.insert(0, {str(FOLDER)!r}); sparring.load_game({GUESS!r})\n"
    code += f"assert (logging.root.level, logging.root.handlers) == ({logging.WARNING}, [])"
    subprocess.run([sys.executable, "-c", code], check=True)
