import json
import subprocess
import sys

import pyarrow as pa
import pytest

import sparring
from sparring import SparringError, Steps
from sparring.credit import MARS
from tests.helpers import cli, cli_here, make_steps

ROWS = [
    {"group": "a", "episode": 0, "score": 1.0, "failed": False},
    {"group": "b", "episode": 0, "score": 3.0, "failed": False},
    {"group": "a", "episode": 1, "score": None, "failed": True},
    {"group": "a", "episode": 2, "score": 0.0, "failed": False},
    {"group": "b", "episode": 1, "score": 3.0, "failed": False},
]
ADVANTAGES = [0.5, 0, 0, -0.5, 0]


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps(ROWS))
    return tmp_path / "log.json"


def test_the_command_writes_the_same_rows_with_advantages(log, tmp_path):
    out = tmp_path / "out.csv"
    arguments = ["credit", log, "--method", "grpo", "--set", "scale=none", "--column", "reward=score", "-o", out]
    counts = {"rows": 5, "episodes": 5, "groups": 2, "groups_without_signal": 1, "failed_episodes": 1}
    assert counts.items() <= json.loads(cli(*arguments, "--json").stdout).items()
    expected = [row | {"reward": row["score"], "advantage": x} for row, x in zip(ROWS, ADVANTAGES, strict=True)]
    assert Steps.read(out).rows() == expected
    assert "--force" in cli_here(*arguments).stderr
    assert "Groups: 2 (1 without signal)" in cli_here(*arguments, "--force").stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--column reward=score"),
        (["--column", "reward"], "OURS=THEIRS"),
        (["--column", "reward=a", "--column", "reward=b"], "'reward' twice"),
        (["--set", "scal=none"], "Did you mean 'scale'"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(log, tmp_path, flags, message):
    result = cli_here("credit", log, "--method", "grpo", "-o", tmp_path / "out.csv", "--json", *flags)
    assert (result.returncode, result.stdout, list(tmp_path.iterdir())) == (2, "", [log])
    assert message in result.stderr


@pytest.mark.parametrize("kind", ["rows", "arrow", "pandas", "polars"])
def test_the_function_takes_rows_and_frames(kind):
    makers = {"rows": iter, "arrow": pa.Table.from_pylist}
    source = (makers.get(kind) or pytest.importorskip(kind).DataFrame)([row | {"legal": ["a"]} for row in ROWS])
    result = sparring.credit(source, "grpo(scale=none)", columns={"reward": "score"})
    assert result.steps["advantage"].tolist() == ADVANTAGES


def test_settings_go_over_those_in_the_name_but_not_over_an_object():
    steps = make_steps([[0, 4], [0]])  # with gamma 0.5 the returns are 2, 4 and 0
    assert sparring.credit(steps, "mars(gamma=1)", settings={"gamma": 0.5}).steps["advantage"].tolist() == [0, 2, -2]
    with pytest.raises(SparringError, match="already made"):
        sparring.credit(steps, MARS(), settings={"gamma": 0.5})


class Silent:
    needs = ()

    def __call__(self, steps):
        return {"advantage": [0] * len(steps)}


@pytest.mark.parametrize(
    ("rewards", "groups", "method", "why"),
    [
        ([[1], [2]], "ab", "grpo", "no group has two episodes of the same agent and policy to compare."),
        ([[0.5, 0.5], [1]], "aa", "grpo", "every return is 1."),
        ([[1], [1], [2], [2]], "aabb", "grpo", "within each group, an agent's return is the same in every episode."),
        ([[1], [2]], "aa", Silent(), "the returns differ, but this method gives every row an advantage of 0."),
    ],
)
def test_a_log_without_signal_says_why(rewards, groups, method, why):
    assert sparring.credit(make_steps(rewards, group=groups), method).notes == (f"No learning signal: {why}",)


def test_an_agent_that_changes_policy_within_an_episode_is_explained_too():
    rows = [{"group": 0, "episode": e, "policy": p, "reward": r} for e, p, r in [(0, "a", 1), (0, "b", 0), (1, "c", 2)]]
    assert "no group has two episodes" in sparring.credit(rows, Silent()).notes[0]


def test_a_missing_group_is_pointed_out():
    [note] = sparring.credit(make_steps([[1], [2]]), "grpo").notes
    assert "all episodes are one group" in note


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no rows"),
        (7, "Expected a path"),
        ("absent.parquet", "absent.parquet: No such file"),
        ([{"episode": 0, "reward": None, "failed": "yes", "error": "timeout"}], "Every episode failed.*timeout"),
    ],
)
def test_nothing_to_credit_is_an_error(source, message):
    with pytest.raises(SparringError, match=message):
        sparring.credit(source, "grpo")


def test_the_package_stays_callable_whatever_was_imported_first():
    code = (
        "import sparring.credit.estimator, sparring; print(sparring.credit([dict(episode=0, reward=1)], 'grpo').rows)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"
