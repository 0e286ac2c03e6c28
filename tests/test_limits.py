"""Each limit in docs/reference/limits.md is refused when passed, names what raises it, and can be raised.

Every command here runs in a child process with a cap on its memory and CPU time.
"""

import inspect
import json
import os
import re
import shlex
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparring
from sparring.arena.matches import EvaluationSettings
from sparring.core.limits import LIMITS
from tests.helpers import ROOT, cli_capped

pytest.importorskip("resource")
pytestmark = pytest.mark.xdist_group("limits")

GB = 10**9
GAMES = """
import gymnasium as gym
import numpy as np
from sparring import Outcome, View
from sparring.games import ArrayGame

class Walk:
    '''Each step pays 1. Without a length it never ends.'''
    agents, scoring, bots = ("a", "b"), "margin", {"any": "random"}
    def __init__(self, length=None, loop=None, turn=0):
        self.length, self.loop, self.turn = length, loop, turn
    def start(self, seed): return Walk(self.length, self.loop)
    def starts(self): return [(1.0, self.start(0))]
    def to_act(self): return [] if self.turn == self.length else [self.agents[self.turn % 2]]
    def view(self, agent): return View(observation="Go on.", actions=["go"])
    def key(self): return self.turn % self.loop if self.loop else self.turn
    def information_key(self, agent): return self.key()
    def step(self, actions):
        self.turn += 1
        return Outcome(rewards={"a": 1, "b": -1}, terminated=self.turn == self.length)
    def successors(self, actions):
        after = Walk(self.length, self.loop, self.turn)
        return [(1.0, after, after.step(actions))]

class Wide(gym.Env):
    def __init__(self, moves=2, numbers=1):
        self.action_space, self.observation_space = gym.spaces.Discrete(moves), gym.spaces.Box(0, 1, (numbers,))
    def reset(self, seed=None, options=None): return self.observation_space.low, {}
    def step(self, action): return self.observation_space.low, 1.0, True, False, {}

class Vast(ArrayGame):
    '''It has 4 payoffs for each state.'''
    agents, moves = ("a", "b"), ("x", "y")
    def __init__(self, states=1): self.states = states
    def all_states(self): return np.arange(self.states)
    def reward_terms(self, states, actions): return {"y": actions}
    def initial(self, seeds): return np.zeros(len(seeds), int)
    def features(self, states): return np.repeat(states[:, None, None], 2, 1)
    def advance(self, states, actions, seeds): return states, actions * 1.0, np.ones(len(states), bool)

class Long(Vast):
    agents, scoring = tuple(f"p{i}" for i in range(20)), "team"
    def features(self, states): return np.zeros((len(states), 20, 1))
    def advance(self, states, actions, seeds): return states, actions * 1.0, np.zeros(len(states), bool)
"""
FIT = "train mini-gems-equilibrium-fit --out fit --set data.policy=random --set updates=0 --set evaluate.every=0"
# For each row of the page that refuses: an input that is just past the default, or far past it.
PAST = {
    "`--limit record_mb=N`": "credit giant.jsonl --method grpo",
    "`--limit nesting=N`": f"train kuhn-table --out run --set game={'[' * 41}{']' * 41}",
    "`--max-states`; `exact-q(max_states=N)`": "exploit connect-four random",
    "`--max-states`, to 100 times the steps": "exploit games.py:Walk random",
    "`cfr(max_histories=N)`": "play connect-four cfr",
    "`--limit payoffs=N`": f"{FIT} --set 'game=games.py:Vast(states=1250001)'",
    "`negotiation(max_deals=N)`": "play 'negotiation(options=[9,9,9,9,9,9,9,9,9,9])' random",
    "`--limit moves=N`": "play 'gym:games.py:Wide(moves=100001)' random",
    "`--limit features=N`": "play 'gym:games.py:Wide(numbers=10001)' random",
    "`--max-agents`": "rate ring-10001.csv",
    "`--max-matches`": "rate counts.csv --method elo-online",
    "`--limit votes=N`": "rate many-votes.csv",
    "`kemeny(max_ordered=N)`": "rate ring-21.csv --method kemeny",
    "nothing": "play 'rrps(rounds=10001)' bot:rockbot",
}
TURNS, ENDLESS = "`--max-turns`; in a recipe `max_turns`", "`check --max-turns`"
REQUEST = "`--limit request_mb=N`"  # tests/server passes it
JUDGED, PROBED, PAIRS = "`evaluate.max_states`", "`probe --max-states`", "`--max-pairs`"
ROWS = re.findall(
    r"^\| .+? \| ([\d,]+) \| (.+?) \|", (ROOT / "docs/reference/limits.md").read_text("utf-8"), re.MULTILINE
)
STATED = {raised_by: number for number, raised_by in ROWS}
GIANTS = {
    "giant.jsonl": '{"episode": 0}\n{"response": "',
    "giant.csv": "a,b,winner\n",
    "giant.json": '{"a": 1,\n"b": "',
}
ROW = {"episode": 0, "reward": 1, "a": "x", "b": "y", "winner": "a", "prompt": "Hi"}  # suits every reader
READERS = [
    "credit {} --method reinforce",
    "rate {}",
    "play 'task(data={},reward=builtins:len)' random",
    "play 'negotiation(table={})' random",
]


@pytest.fixture(scope="module")
def child():
    """One process for all commands, which spares the imports. If a cap kills it, the later tests fail too."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def run(child, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("games.py", GAMES)
    write("votes.csv", "ranking,count\nx > y > z,2\ny > z > x,2\nz > x > y,2\n")
    write("many-votes.csv", "ranking,count\nx > y,10000000\ny > x,1\n")
    write("counts.csv", "a,b,winner,count\nx,y,a,1000000000000\nx,y,b,1\n")
    for size in (21, 10_001):
        write(f"ring-{size}.csv", "a,b,winner\n" + "".join(f"p{i},p{(i + 1) % size},a\n" for i in range(size)))
    for name, start in GIANTS.items():
        os.truncate(write(name, start), 4 * GB)  # sparse, so it takes no disk
    yield lambda line: child.submit(cli_capped, shlex.split(line), tmp_path, memory=3 * GB, seconds=20).result()
    for name in GIANTS:
        Path(name).unlink()


def assert_refused(done, *words):
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert all(word in done.stderr for word in words), done.stderr


def result(done):
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)


def write(name, text):
    Path(name).write_text(text)
    return name


def with_cell(suffix, value):
    """A file of one row that has this value."""
    name, row = f"rows.{suffix}", ROW | {"features": value}
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist([row]), name, compression="zstd")
        return name
    if suffix.startswith("json"):
        return write(name, json.dumps(row) + "\n")
    row["features"] = value if isinstance(value, str) else json.dumps(value)
    separator = "," if suffix == "csv" else "\t"
    return write(name, f"{separator.join(row)}\n{separator.join(map(str, row.values()))}\n")


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def test_the_page_has_each_limit_once():
    tested = [*PAST, TURNS, ENDLESS, REQUEST, JUDGED, PROBED, PAIRS]
    assert sorted(raised_by for _, raised_by in ROWS) == sorted(tested)
    assert {f"`--limit {name}=N`" for name in LIMITS} <= STATED.keys()


@pytest.mark.parametrize("raised_by", PAST)
def test_what_passes_a_limit_is_refused_with_the_number_on_the_page(run, raised_by):
    names = re.findall(r"--limit \w+=N|max[-_]\w+", raised_by)
    assert_refused(run(PAST[raised_by]), f" {STATED[raised_by]}", *names[:1])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("audit openspiel:chess", ["1,000,000 states", "--max-states"]),
        ("exploit 'games.py:Walk(loop=9000)' random", ["can return to an earlier state"]),
        ("play connect-four 'best-of-n(base=random, scorer=exact-q)'", ["1,000,000", "exact-q(max_states=N)"]),
        ("rate counts.csv --method mean", ["--max-matches"]),
        ("rate counts.csv --method 'soft-condorcet(online=true)'", ["--max-matches"]),
        ("credit giant.jsonl --method grpo", ["giant.jsonl, line 2"]),
        ("rate giant.csv", ["giant.csv, line 2", "record_mb"]),
        ("play kuhn table:giant.json", ["giant.json, line 2", "record_mb"]),
        ("--limit nesting=61 list", ["from 1 to 60"]),
        ("--limit votes=many list", ["whole number"]),
        ("--limit vote=5 list", ["Did you mean 'votes'"]),
    ],
)
def test_other_refusals(run, line, words):
    assert_refused(run(line), *words)


@pytest.mark.parametrize(
    ("line", "too_low", "enough"),
    [
        ("exploit kuhn random --max-states {}", 23, 24),  # 6 deals, each with 4 points of decision
        ("audit kuhn --method grpo --batches 20 --max-states {}", 23, 24),
        ("exploit 'games.py:Walk(length=10001)' random --max-states {}", 1_000_000, 1_000_100),
        ("play kuhn 'best-of-n(base=random, scorer=exact-q(max_states={}))' --episodes 1", 23, 24),
        ("play kuhn 'cfr(max_histories={})' --episodes 1", 10, 100),
        ("play 'negotiation(max_deals={})' random --episodes 1", 719, 720),
        ("--limit moves={} play 'gym:games.py:Wide(moves=100001)' random --episodes 1", 100_000, 100_001),
        ("--limit features={} play 'gym:games.py:Wide(numbers=10001)' random --episodes 1", 10_000, 10_001),
        (f"--limit payoffs={{}} {FIT} --force --set game=games.py:Vast", 3, 4),
        ("rate votes.csv --max-agents {}", 2, 3),
        ("rate votes.csv --max-matches {}", 17, 18),
        ("--limit votes={} rate votes.csv", 5, 6),
        ("rate votes.csv --method 'kemeny(max_ordered={})'", 2, 3),
    ],
)
def test_a_limit_holds_to_its_number_and_names_what_raises_it(run, line, too_low, enough):
    assert_refused(run(line.format(too_low)), re.search(r"([\w-]+)[ =]\{\}", line)[1])
    assert result(run(f"{line.format(enough)} --json"))


def test_an_endless_episode_is_truncated(run):
    done = run("play games.py:Walk random --episodes 2 --json")
    assert result(done)["returns"] == {"a": 10_000, "b": -10_000}
    assert done.stderr.count(f"limit of {STATED[TURNS]} turns. Raise it with --max-turns") == 1


def test_so_is_one_that_is_played_as_arrays(run):
    done = run("train cartpole-ppo --out run --set game=games.py:Long --set updates=0 --set evaluate.episodes=1")
    assert f"Long was truncated at the limit of {STATED[TURNS]} turns" in done.stderr


def test_the_limit_on_turns_can_be_raised_or_lowered_without_a_word(run):
    done = run("play 'games.py:Walk(length=10001)' random --episodes 1 --max-turns 10001 --json")
    assert (result(done)["outcomes"], done.stderr) == ({"finished": 1}, "")
    done = run("play games.py:Walk random --episodes 1 --max-turns 5 --json")
    assert (result(done)["outcomes"], done.stderr) == ({"truncated": 1}, "")


def test_the_other_defaults_are_those_on_the_page():
    def default(command, name):
        return f"{inspect.signature(command).parameters[name].default:,}"

    assert {default(x, "max_turns") for x in (sparring.eval, sparring.population, sparring.probe)} == {STATED[TURNS]}
    assert default(sparring.check, "max_turns") == STATED[ENDLESS]
    assert default(sparring.probe, "max_states") == STATED[PROBED]
    assert default(sparring.rate, "max_pairs") == STATED[PAIRS]
    assert f"{EvaluationSettings().max_states:,}" == STATED[JUDGED]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_a_large_record_in_each_format(run, suffix):
    name = with_cell(suffix, "x" * 1_100_000)
    for reader in READERS:
        assert_refused(run(f"--limit record_mb=1 {reader.format(name)}"), name, "--limit record_mb=N")
    assert result(run(f"--limit record_mb=2 {READERS[0].format(name)} --json"))["rows"] == 1


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_it_is_one_record_that_counts_and_not_the_file(run, suffix):
    rows = [{"episode": i, "reward": 1, "response": f'{i} "said"\n' + "x" * 1000} for i in range(2500)]
    sparring.Steps(rows).write(f"small.{suffix}")
    assert result(run(f"--limit record_mb=1 credit small.{suffix} --method grpo --json"))["rows"] == 2500
    rows[2000]["response"] *= 1100  # in CSV it spans lines, and in JSON it has quotes
    sparring.Steps(rows).write(f"large.{suffix}")
    assert_refused(run(f"--limit record_mb=1 credit large.{suffix} --method grpo"), "2001", "record_mb")


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_deep_nesting_in_each_format(run, suffix):
    credit = READERS[0].format(f"rows.{suffix}")
    with_cell(suffix, nested(39))  # within a row
    assert result(run(f"{credit} --json"))["rows"] == 1
    for levels in (40, 59):
        name = with_cell(suffix, nested(levels))
        for reader in READERS[:1] if suffix.endswith("sv") else READERS:  # to the others that cell is only text
            assert_refused(run(reader.format(name)), name, "40 levels", "--limit nesting=N")
    assert result(run(f"--limit nesting=60 {credit} --out out.parquet --json"))["rows"] == 1
    assert result(run("--limit nesting=60 credit out.parquet --method reinforce --out out.jsonl --json"))
    assert json.loads(Path("out.jsonl").read_text())["features"] == nested(59)


def test_nesting_that_no_parser_could_follow(run):
    deep = "[" * 100_000 + "]" * 100_000
    assert_refused(run(f"credit {write('deep.jsonl', deep)} --method grpo"), "--limit nesting=N")
    for line in [
        f"credit {write('deep.csv', f'episode,reward,features{chr(10)}0,1,{deep}')} --method grpo",
        f"play kuhn table:{write('deep.json', deep)}",
        f"play {write('deep.toml', f'kind = {deep}')} random",
        f"play {write('keys.toml', 'a.' * 50 + 'a = 1')} random",
        "train deep.toml --out run",
        f"train kuhn-table --out run --set game={deep}",
    ]:
        assert_refused(run(line), "--limit nesting=N")


def test_text_that_looks_deeply_nested_stays_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "[" * 500 + "]" * 500
    write("said.csv", f"episode,reward,response,note\n0,1,{text},{text}\n")
    assert {key: sparring.Steps.read("said.csv")[key][0] for key in ("response", "note")} == {
        "response": text,
        "note": text,
    }
