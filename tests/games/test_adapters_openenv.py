"""Environments on OpenEnv's own server, which runs from the folder that `make test-all` installs it in."""

import json
import sys
from contextlib import closing
from pathlib import Path

import pytest

import sparring
from sparring import SparringError, load_game
from sparring.core import registry
from sparring.games.adapters.openenv import last_object
from tests.games.servers import dead_url, serving
from tests.helpers import Script, cli_here

FOLDER = Path(sys.prefix, "openenv")
slow = pytest.mark.slow


def server():
    if not FOLDER.is_dir():
        pytest.skip("OpenEnv's server is not installed")
    return serving("openenv_games.py", PYTHONPATH=str(FOLDER))


@pytest.fixture(scope="module")
def url():
    with server() as (url, _):
        yield url


def walker(view):
    seen = json.loads(view.observation)
    return f'Not {{"by": 0}}, but {json.dumps({"by": min(3, seen["goal"] - seen["at"])})}'


@slow
def test_episodes_side_by_side_have_their_own_seeds_and_states(url):
    played = sparring.play(f"openenv:{url}/walk(start=1)", walker, episodes=20)
    goals = [4 + seed % 2**31 % 5 for seed in played.results["seed"].tolist()]
    assert len(set(goals)) > 1
    assert list(played.results["return"]) == [{4: 9, 5: 8, 6: 8, 7: 8, 8: 7}[goal] for goal in goals]


@slow
def test_what_the_agent_is_shown(url):
    game = load_game(f'openenv:{url}/walk/(rules="Reach the goal.", ticks=2)')
    state = game.start(7)
    view = state.view("player_0")
    assert view.observation == '{"at": 0, "goal": 6}'
    assert view.rules.startswith("Reach the goal.\n\n")
    assert json.loads(view.rules.splitlines()[-1])["properties"].keys() == {"by"}
    outcomes = [state.step({"player_0": '{"by": 1}'}) for _ in range(2)]
    assert [(x.rewards["player_0"], x.truncated) for x in outcomes] == [(-1, False), (-1, True)]
    state.close()
    assert load_game(registry.describe("game", game)).rules == game.rules
    assert load_game(f"openenv:{url}/walk(show=[at])").start(7).view("player_0").observation == '{"at": 0}'
    with pytest.raises(SparringError, match="Did you mean 'goal'"):
        load_game(f"openenv:{url}/walk(show=[goals])").start(7)


@slow
@pytest.mark.parametrize("reply", ["three", '{"by": 4}', '{"by": 1, "jump": true}'])
def test_an_invalid_action_ends_on_the_worst_return(url, reply):
    played = sparring.play(f"openenv:{url}/walk(worst_return=-20)", Script('{"by": 1}', reply), episodes=1)
    assert list(played.steps["reward"]) == [-1, -19]
    assert played.results.metrics()["invalid_actions"] == 1
    with pytest.raises(SparringError, match="worst_return"):
        sparring.play(f"openenv:{url}/walk", Script(reply), episodes=1)


@slow
def test_a_server_with_one_session_plays_one_episode_after_another(url):
    game, script = f"openenv:{url}/password(worst_return=-1)", Script("please", "no", "raise", *["please"] * 20)
    played = sparring.play(game, script, episodes=23, at_once=1)
    assert list(played.results["return"]) == [1, 0, -1, *[1] * 20]
    assert script.requests[0].view.observation == "Say please."
    assert "What to say." in script.requests[0].view.rules
    # A session is held open, as of two episodes that start together one may end before the other has connected.
    with closing(sparring.load_game(game).start(0)), pytest.raises(SparringError, match=r"allows 1\. Raise its max_c"):
        sparring.play(game, lambda view: "please", episodes=1)


@slow
def test_an_environment_of_tools(url):
    script = Script('add("x")', "add(2)", "add(3)\nadd(1)")
    played = sparring.play(f"openenv:{url}/adder", script, episodes=1)
    assert list(played.steps["reward"]) == [0, 0, 1]
    first, second, third = (request.view for request in script.requests)
    assert [(tool.name, tool.description) for tool in first.tools] == [("add", "Add to the total.")]
    assert second.observation.startswith("Error: ")
    assert third.observation == "The total is 2."
    assert len(sparring.play(f"openenv:{url}/adder", Script("add(1)", "I give up."), episodes=1).steps) == 2


@slow
def test_a_server_that_goes_down_leaves_missing_episodes():
    with server() as (url, _):
        game = f"openenv:{url}/password(worst_return=-1)"
        played = sparring.play(game, Script("please", "exit"), episodes=3, at_once=1)
    assert list(played.results["outcome"]) == ["finished", "failed", "failed"]
    assert played.returns == {"player_0": 1}


@slow
def test_check_passes(url):
    done = cli_here("check", f"openenv:{url}/walk(worst_return=-100)")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("{url}", "No OpenEnv server answers"),
        ("{url}(seed=1)", "takes no seed"),
        ("{url}?key=1", "no password or query"),
        ("echo_env", "Give an OpenEnv server's URL"),
    ],
)
def test_refusals(spec, words):
    with dead_url() as url, pytest.raises(SparringError, match=words):
        load_game(f"openenv:{spec.format(url=url)}")


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ('{"a": 1} or rather\n```json\n{"a": {"b": "}"}}\n```', {"a": {"b": "}"}}),
        ('I weigh {x} and {"a", so {}', {}),
        ('{"a": 1', None),
        ("[1]", None),
    ],
)
def test_the_action_is_the_last_whole_object(reply, action):
    assert last_object(reply) == action
