import json
import os
import subprocess
import sysconfig
from importlib import metadata

import pytest
from typer.testing import CliRunner

from sparring import Steps
from sparring.cli.app import app
from sparring.core import registry
from sparring.learn.config import read_recipe
from tests.helpers import cli, cli_here, run_contents


def as_json(*arguments):
    done = cli(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_version_is_the_installed_one():
    assert cli_here("--version").stdout == f"sparring {metadata.version('sparring')}\n"


@pytest.mark.slow
def test_bash_completes_commands_flags_and_names():
    lines = ["expl", "train --resu", "train kuhn-t", "play tic-tac", "play kuhn mct", "credit x --method gig"]
    script = 'eval "$(_SPARRING_COMPLETE=source_bash sparring)"' + "".join(
        f"\nCOMP_WORDS=(sparring {line}); COMP_CWORD={len(line.split())}"
        "\n_sparring_completion sparring; echo $COMPREPLY"
        for line in lines
    )
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    offered = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True)
    assert offered.split() == ["exploit", "--resume", "kuhn-table", "tic-tac-toe", "mcts", "gigpo"]


def test_recipe_prints_each_as_it_is_written_but_for_where_its_files_are(tmp_path):
    for name, path in registry.recipes().items():
        text = cli_here("recipe", name).stdout
        assert text.replace(f"{path.parent.resolve()}/", "") == path.read_text("utf-8")
        (tmp_path / "my.toml").write_text(text, "utf-8")
        assert read_recipe(tmp_path / "my.toml") == read_recipe(name)
    assert json.loads(cli_here("recipe", "kuhn-table", "--json").stdout)["game"] == "kuhn"


def test_a_printed_recipe_trains_as_its_name_does(tmp_path):
    (tmp_path / "my.toml").write_text(cli_here("recipe", "kuhn-table").stdout)
    for recipe, out in (("my.toml", "printed"), ("kuhn-table", "named")):
        assert (
            cli_here("train", recipe, "--set=updates=2", "--set=episodes=16", "-o", out, cwd=tmp_path).returncode == 0
        )
    assert run_contents(tmp_path / "printed") == run_contents(tmp_path / "named")


def test_an_unknown_recipe_gets_a_suggestion_and_nothing_on_stdout():
    done = cli_here("recipe", "kuhn-tabel")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "Error: Unknown recipe 'kuhn-tabel'. Did you mean 'kuhn-table'?\n"


def test_exploit():
    result = as_json("exploit", "kuhn", "random")
    assert (result["nash_conv"], result["exploitability"]) == pytest.approx((11 / 12, 11 / 24))
    assert result["values"] == pytest.approx({"player_0": 0.125, "player_1": -0.125})
    assert result["gains"] == pytest.approx({"player_0": 0.375, "player_1": 13 / 24})


def test_play_writes_the_steps_that_it_reports(tmp_path):
    result = as_json("play", "kuhn", "cfr", "random", "--episodes", 50, "-o", tmp_path / "steps.csv")
    steps = Steps.read(tmp_path / "steps.csv")
    assert result["returns"]["player_0"] == pytest.approx(steps["reward"][steps["policy"] == "cfr"].sum() / 50)


def test_play_names_the_non_player_agents_apart_from_the_players():
    arguments = ["play", "support-desk", "bot:solver", "--episodes", "2"]
    result = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert (result["returns"], result["policies"]) == ({"player_0": 1}, {"player_0": "bot:solver"})
    assert result["cast"] == {"user": "bot:customer"}
    assert CliRunner().invoke(app, arguments).stdout.splitlines()[2] == "Non-player agents: bot:customer as user"


def test_list():
    listed = as_json("list")
    assert list(listed) == [
        "games",
        "policies",
        "estimators",
        "losses",
        "learners",
        "transforms",
        "scorers",
        "ratings",
        "schedules",
        "recipes",
    ]
    parameters = {entry["name"]: entry["parameters"] for entry in listed["estimators"]}
    assert parameters["mars"] == {"gamma": 1.0, "by_agent": True}
    assert parameters["dr-grpo"] == parameters["grpo"] | {"scale": "none"}
    assert all(entry["summary"] for entries in listed.values() for entry in entries)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("play chess random", "Unknown game 'chess'"),
        ("play kuhn random -o steps.xlsx", "Cannot tell the format"),
        ("exploit connect-four random", "too large to enumerate"),
        ("list gmes", "Did you mean 'games'"),
        ("train kuhn --out run", "Unknown recipe 'kuhn'"),
        ("train kuhn-table", "--out"),
        ("train kuhn-table --out run --set updates", "Expected key=value"),
        ("train --resume run", "run: it has no config.toml"),
    ],
)
def test_bad_input_exits_2_with_one_line(tmp_path, command, message):
    run = cli if "chess" in command else cli_here  # one shows that a new process prints nothing else
    done = run(*command.split(), "--json", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
    assert not list(tmp_path.iterdir())
