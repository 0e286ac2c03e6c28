"""Each limit in docs/limits.md is refused when passed, names what raises it, and can be raised."""

import inspect
import json
import os
import re
import shlex
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparring
from sparring import catalogue
from sparring.arena.evaluation import EvaluationSettings
from sparring.exact.graph import GameGraph
from sparring.games.arrays.model import Model
from sparring.learn.config import Config
from sparring.limits import LIMITS
from sparring.play.plans import turn_limit_reached
from sparring.policies.rrps import roshambo
from tests.helpers import ROOT, cli, cli_here

GB = 10**9
GAMES = """
import gymnasium as gym
from sparring import Outcome, View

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
"""
ROW = {"episode": 0, "reward": 1, "a": "x", "b": "y", "winner": "a", "prompt": "Hi"}  # suits every reader
READERS = [
    "credit {} --method reinforce",
    "rate {}",
    "play 'task(data={},reward=builtins:len)' random",
    "play 'negotiation(table={})' random",
]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "games.py").write_text(GAMES)
    for limit in LIMITS.values():
        monkeypatch.setenv(limit.variable, "")  # so that what --limit sets is undone
    turn_limit_reached.cache_clear()


def capped(line):
    """The command line in a process of its own, with 3 GB of memory and 15 s of CPU time."""
    resource = pytest.importorskip("resource")

    def cap():
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_DATA, (3 * GB, 3 * GB))

    return cli(*shlex.split(line), preexec_fn=cap)


def run(line):
    return cli_here(*shlex.split(line))


def assert_refused(done, *words):
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert all(word in done.stderr for word in words), done.stderr


def succeeded(line):
    done = run(f"{line} --json")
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


def test_the_page_has_the_numbers_of_the_code():
    def default(function, name):
        return inspect.signature(function).parameters[name].default

    def setting(kind, name, key):
        return default(catalogue.parse(kind, name)[0], key)

    table = re.findall(r"^\| .+? \| ([\d,]+) \| (.+?) \|", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    players = (sparring.play, sparring.eval, sparring.population, sparring.probe)
    [turns] = {default(command, "max_turns") for command in players} | {Config.model_fields["max_turns"].default}
    [states] = {default(x, "max_states") for x in (sparring.exploit, sparring.audit)} | {
        setting("scorer", "exact-q", "max_states")
    }
    assert {raised_by: int(number.replace(",", "")) for number, raised_by in table} == {
        **{f"`--limit {name}=N`": limit.default for name, limit in LIMITS.items()},
        "`--max-turns`; in a recipe `max_turns`": turns,
        "`check --max-turns`": default(sparring.check, "max_turns"),
        "`--max-states`; `exact-q(max_states=N)`": states,
        "the same, to 100 times the ticks": GameGraph(sparring.load_game("kuhn"))._max_ticks,
        "`cfr(max_histories=N)`": setting("policy", "cfr", "max_histories"),
        "`negotiation(max_deals=N)`": setting("game", "negotiation", "max_deals"),
        "`--max-agents`": default(sparring.rate, "max_agents"),
        "`--max-matches`": default(sparring.rate, "max_matches"),
        "`kemeny(max_ordered=N)`": setting("rating", "kemeny", "max_ordered"),
        "nothing": roshambo._LONGEST,
        "`evaluate.max_states`": EvaluationSettings().max_states,
        "`probe --max-states`": default(sparring.probe, "max_states"),
    }


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("exploit connect-four random", ["1,000,000 states", "--max-states"]),
        ("audit openspiel:chess", ["1,000,000 states", "--max-states"]),
        ("exploit games.py:Walk random", ["10,000 ticks", "--max-states"]),
    ],
)
def test_a_huge_or_endless_game_is_refused_under_the_caps(line, words):
    assert_refused(capped(line), *words)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("exploit openspiel:chess random", ["--max-states"]),
        ("exploit 'games.py:Walk(loop=9000)' random", ["can return to an earlier state"]),
        ("play connect-four 'best-of-n(base=random, scorer=exact-q)'", ["exact-q(max_states=N)"]),
        ("play connect-four cfr", ["50,000", "cfr(max_histories=N)"]),
        ("play 'negotiation(options=[9,9,9,9,9,9,9,9,9,9])' random", ["1,000,000", "max_deals"]),
        ("play 'rrps(rounds=10001)' bot:rockbot", ["10,000 throws"]),
        ("--limit nesting=201 list", ["from 1 to 200"]),
        ("--limit votes=many list", ["whole number"]),
        ("--limit vote=5 list", ["Did you mean 'votes'"]),
    ],
)
def test_other_refusals(line, words):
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
        ("rate votes.csv --max-agents {}", 2, 3),
        ("rate votes.csv --max-matches {}", 17, 18),
        ("--limit votes={} rate votes.csv", 5, 6),
        ("rate votes.csv --method 'kemeny(max_ordered={})'", 2, 3),
    ],
)
def test_a_limit_holds_to_its_number_and_names_what_raises_it(line, too_low, enough):
    write("votes.csv", "ranking,count\nx > y > z,2\ny > z > x,2\nz > x > y,2\n")
    assert_refused(run(line.format(too_low)), re.search(r"([\w-]+)[ =]\{\}", line)[1])
    assert succeeded(line.format(enough))


def test_the_payoffs_of_an_array_game(monkeypatch):
    game = sparring.load_game("mini-gems")
    payoffs = len(game.all_states()) * len(game.moves) ** len(game.agents)
    monkeypatch.setenv("SPARRING_LIMIT_PAYOFFS", str(payoffs - 1))
    with pytest.raises(sparring.SparringError, match="--limit payoffs=N"):
        Model(game)
    monkeypatch.setenv("SPARRING_LIMIT_PAYOFFS", str(payoffs))
    assert Model(game).rewards[0].size == payoffs


def test_an_endless_episode_is_truncated_under_the_caps():
    done = capped("play games.py:Walk random --episodes 2 --json")
    assert json.loads(done.stdout)["returns"] == {"a": 10_000, "b": -10_000}
    assert done.stderr.count("limit of 10,000 turns. Raise it with --max-turns") == 1


@pytest.mark.parametrize(
    "line",
    [
        "eval games.py:Walk random --tasks 1",
        "population games.py:Walk random --episodes 1",
        "play 'mini-gems(ticks=6000)' random --episodes 1",
    ],
)
def test_whatever_plays_names_the_limit_on_turns(line):
    assert "Raise it with --max-turns" in run(line).stderr


def test_the_limit_on_turns_can_be_raised_or_lowered_without_a_word():
    done = run("play 'games.py:Walk(length=10001)' random --episodes 1 --max-turns 10001 --json")
    assert (json.loads(done.stdout)["outcomes"], done.stderr) == ({"finished": 1}, "")
    done = run("play games.py:Walk random --episodes 1 --max-turns 5 --json")
    assert (json.loads(done.stdout)["outcomes"], done.stderr) == ({"truncated": 1}, "")


def test_large_tables_of_results_are_refused_under_the_caps():
    ring = "a,b,winner\n" + "".join(f"p{i},p{(i + 1) % 50_000},a\n" for i in range(50_000))
    assert_refused(capped(f"rate {write('ring.csv', ring)}"), "10,000", "--max-agents")
    short = "a,b,winner\n" + "".join(f"p{i},p{(i + 1) % 40},a\n" for i in range(40))
    assert_refused(capped(f"rate {write('short.csv', short)} --method kemeny"), "20", "max_ordered")


@pytest.mark.parametrize("method", ["elo-online", "mean", "'soft-condorcet(online=true)'"])
def test_a_huge_count_is_not_taken_one_by_one(method):
    write("counts.csv", "a,b,winner,count\nx,y,a,1000000000000\nx,y,b,1\n")
    assert_refused(run(f"rate counts.csv --method {method}"), "30,000,000", "--max-matches")


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [
        ("giant.jsonl", '{"episode": 0}\n{"response": "', "credit giant.jsonl --method grpo"),
        ("giant.csv", "a,b,winner\n", "rate giant.csv"),
        ("giant.json", '{"version": 1,\n"agents": "', "play kuhn table:giant.json"),
    ],
)
def test_a_line_larger_than_the_memory_is_refused_under_the_caps(name, start, line):
    os.truncate(write(name, start), 4 * GB)  # sparse, so it takes no disk
    try:
        assert_refused(capped(line), f"{name}, line 2", "100 MB", "--limit record_mb=N")
    finally:
        os.truncate(name, 0)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_a_large_record_in_each_format(suffix):
    name = with_cell(suffix, "x" * 1_100_000)
    for reader in READERS:
        assert_refused(run(f"--limit record_mb=1 {reader.format(name)}"), name, "--limit record_mb=N")
    assert succeeded(f"--limit record_mb=2 {READERS[0].format(name)}")["rows"] == 1


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_it_is_one_record_that_counts_and_not_the_file(suffix):
    rows = [{"episode": i, "reward": 1, "response": f'{i} "said"\n' + "x" * 1000} for i in range(2500)]
    sparring.Steps(rows).write(f"small.{suffix}")
    assert succeeded(f"--limit record_mb=1 credit small.{suffix} --method grpo")["rows"] == 2500
    rows[2000]["response"] *= 1100  # in CSV it spans lines, and in JSON it has quotes
    sparring.Steps(rows).write(f"large.{suffix}")
    assert_refused(run(f"--limit record_mb=1 credit large.{suffix} --method grpo"), "2001", "record_mb")


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_deep_nesting_in_each_format(suffix):
    credit = READERS[0].format(f"rows.{suffix}")
    with_cell(suffix, nested(39))  # within a row
    assert succeeded(credit)["rows"] == 1
    for levels in (40, 199):
        name = with_cell(suffix, nested(levels))
        for reader in READERS[:1] if suffix.endswith("sv") else READERS:  # to the others that cell is only text
            assert_refused(run(reader.format(name)), name, "40 levels", "--limit nesting=N")
    assert succeeded(f"--limit nesting=200 {credit} --out out.parquet")["rows"] == 1
    assert sparring.Steps.read("out.parquet").rows()[0]["features"] == nested(199)


def test_nesting_that_no_parser_could_follow():
    deep = "[" * 100_000 + "]" * 100_000
    assert_refused(capped(f"credit {write('deep.jsonl', deep)} --method grpo"), "--limit nesting=N")
    for line in [
        f"credit {write('deep.csv', f'episode,reward,features{chr(10)}0,1,{deep}')} --method grpo",
        f"play kuhn table:{write('deep.json', deep)}",
        f"play {write('deep.toml', f'kind = {deep}')} random",
        f"play {write('keys.toml', 'a.' * 50 + 'a = 1')} random",
        "train deep.toml --out run",
        f"train kuhn-table --out run --set game={deep}",
    ]:
        assert_refused(run(line), "--limit nesting=N")


def test_text_that_looks_deeply_nested_stays_text():
    text = "[" * 500 + "]" * 500
    write("said.csv", f"episode,reward,response,note\n0,1,{text},{text}\n")
    assert {key: sparring.Steps.read("said.csv")[key][0] for key in ("response", "note")} == {
        "response": text,
        "note": text,
    }
