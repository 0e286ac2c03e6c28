import json
import shutil
from collections import Counter
from dataclasses import dataclass
from itertools import combinations
from threading import Lock
from types import ModuleType

import pytest
from typer.testing import CliRunner

import sparring
from sparring import Decision, Interrupted, Outage, Outcome, SparringError, View
from sparring.arena.tournament import fingerprints
from sparring.cli.app import app
from sparring.runs.arena import ArenaFolder

PLAYERS = "def bold(view):\n    return move()\n\n\ndef move():\n    return 'bet'\n"
CFR = "cfr(iterations=100)"


@dataclass
class Bids:
    """All seats name a number at once. `scoring` also decides what that pays."""

    seats: int = 2
    scoring: str = "win-loss"

    def __post_init__(self):
        self.agents, self.name = [f"seat{x}" for x in range(self.seats)], f"bids-{self.seats}-{self.scoring}"

    def start(self, seed):
        return Bidding(self)


@dataclass
class Bidding:
    game: Bids

    def to_act(self):
        return self.game.agents

    def view(self, agent):
        return View(observation="Bid.", actions=list("0123456789"))

    def step(self, actions):
        bids = {agent: int(bid) for agent, bid in actions.items()}
        total = sum(bids.values())
        # In `solo` a bid costs 1 and gives each seat 2, so the lowest bidder always has the most at its own table.
        pay = {"win-loss": lambda x: x - total / len(bids), "team": lambda x: total, "solo": lambda x: 2 * total - x}
        return Outcome(rewards={agent: pay[self.game.scoring](bid) for agent, bid in bids.items()}, terminated=True)


@dataclass
class Bidder:
    bid: int

    @property
    def name(self):
        return f"bids {self.bid}"

    def act(self, requests):
        return [Decision(str(self.bid)) for _ in requests]


def names(found):
    return [line.name for line in found.ranking]


def seatings(found):
    """For each match, the policies of each of its episodes."""
    tables = {}
    for row in found.results.rows():
        tables.setdefault(row["match"], {}).setdefault(row["episode"], []).append(row["policy"])
    return [[*episodes.values()] for episodes in tables.values()]


def meetings(found):
    return Counter(frozenset(match[0]) for match in seatings(found))


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "players.py").write_text(PLAYERS)
    return tmp_path


def test_cfr_outranks_always_bet_which_wins_more_hands(here):
    found = sparring.arena("kuhn", "players.py:bold", CFR, budget=2000)
    bold = found.results.split("policy")["players.py:bold"]["return"]
    assert (bold > 0).mean() > 0.55
    assert names(found) == [CFR, "players.py:bold"]
    assert found.ranking[0].above_next
    assert bold.mean() == pytest.approx(-1 / 9, abs=0.05)


def test_a_round_robin_swaps_seats_on_one_seed_and_takes_games_in_turn():
    found = sparring.arena("kuhn, openspiel:kuhn_poker(players=2)", "random", CFR, "random", budget=49)
    assert (found.games, set(names(found))) == (48, {"random", "random #2", CFR})
    assert set(meetings(found).values()) == {8}
    assert all(first == second[::-1] for first, second in seatings(found))
    assert len({(row["match"], row["seed"]) for row in found.results.rows()}) == len(set(found.results["seed"])) == 24
    assert {len(part) for part in found.results.split("game").values()} == {48}


@pytest.mark.parametrize("entrants", [2, 3, 5])
def test_three_seats(entrants):
    found = sparring.arena(Bids(3), *map(Bidder, range(entrants)), budget=60)
    assert names(found) == [f"bids {x}" for x in range(entrants)][::-1]
    for match in seatings(found):
        assert len(set(match[0])) == min(entrants, 3)
        assert all(sorted(seat) == sorted(match[0]) for seat in zip(*match, strict=True))


@pytest.mark.parametrize(
    ("seats", "scoring", "per_bid", "partners"), [(1, "solo", 1, 0), (2, "solo", 1, 8), (3, "team", 1, 8)]
)
def test_an_own_or_a_teams_return_counts_with_the_same_partners(seats, scoring, per_bid, partners):
    found = sparring.arena(Bids(seats, scoring), *map(Bidder, (1, 4, 7)), budget=18 * seats)
    assert [(line.name, line.games) for line in found.ranking] == [(f"bids {x}", 6 * seats) for x in (7, 4, 1)]
    assert [line.mean_return for line in found.ranking] == pytest.approx([x * per_bid + partners for x in (7, 4, 1)])
    assert found.first_seat is None


def test_games_of_different_kinds_in_one_arena():
    found = sparring.arena([Bids(1, "solo"), Bids(2), Bids(2, "team")], *map(Bidder, (2, 0, 1)), budget=90)
    assert (names(found), len(found.results.split("game"))) == (["bids 2", "bids 1", "bids 0"], 3)


def test_non_player_agents_are_not_rated_and_tasks_are_held_out():
    found = sparring.arena("support-desk", "random", "bot:solver", budget=8)
    assert [(line.name, line.mean_return) for line in found.ranking] == [("bot:solver", 1), ("random", 0)]
    assert not set(found.results["task"]) & set(
        sparring.arena("support-desk", "random", "random", budget=8, split="train").results["task"]
    )


def test_the_active_schedule_spends_on_the_top_and_stops():
    found = sparring.arena(Bids(), *map(Bidder, range(6)), budget=4000, schedule="active(top=1, stop=0.95)")
    assert (found.settled, names(found)[0]) == (True, "bids 5")
    assert found.games < 1000
    assert found.ranking[0].games > 2 * found.ranking[-1].games
    assert not sparring.arena("kuhn", "random", "random", budget=600, schedule="active(top=1, stop=0.95)").settled


@pytest.mark.parametrize(
    ("game", "schedule"), [("kuhn", "round-robin"), ("kuhn", "active"), ("kuhn", "uniform"), ("stopping", "ucb")]
)
def test_a_stopped_arena_resumes_exactly_from_anywhere(here, monkeypatch, game, schedule):
    (here / "even.json").write_text('{"version": 1, "missing": "uniform", "agents": {}}')
    start = (game, "random", "table:even.json", "trainable-table")
    unbroken, done = sparring.arena(*start, budget=120, schedule=schedule), []

    def stop_midway(count, total):
        done.append(count)
        if sum(done) > 90:
            raise KeyboardInterrupt

    with pytest.raises(Interrupted, match=r"sparring arena --resume \S*out"):
        sparring.arena(*start, budget=120, schedule=schedule, out="out", progress=stop_midway)
    assert 0 < len(ArenaFolder("out").results()) < len(unbroken.results)
    monkeypatch.chdir(here.parent)
    resumed = sparring.arena(resume=here / "out")
    assert resumed.results.rows() == unbroken.results.rows()
    assert resumed.ranking == unbroken.ranking == sparring.rate(here / "out").ranking


@pytest.mark.parametrize(("game", "games"), [("kuhn", 120), ("stopping", 80)])
def test_a_newcomer_catches_up_and_no_old_game_is_played_again(here, game, games):
    old = sparring.arena(game, "random", "random", "random", budget=60, out="out")
    files = {path: path.read_bytes() for path in here.glob("out/*/*")}
    new = sparring.arena(resume="out", add=["trainable-table"])
    assert (new.games, {line.games for line in new.ranking}) == (games, {60 if game == "kuhn" else 20})
    assert all(any("trainable-table" in table for table in match) for match in seatings(new)[len(seatings(old)) :])
    assert files == {path: path.read_bytes() for path in files}
    again = sparring.arena(resume="out", add=["trainable-table"])
    assert (again.ranking, again.notes[0]) == (new.ranking, "trainable-table was already in this arena.")


def test_changed_code_is_another_agent_and_other_edits_are_not(here):
    sparring.arena("kuhn", "random", "random", "players.py:bold", budget=12, out="out")
    (here / "players.py").write_text(f"# Two now.\n{PLAYERS}\ndef timid(view):\n    return 'pass'\n")
    found = sparring.arena(resume="out", add=["players.py:timid"], budget=48)
    assert meetings(found) == {frozenset(pair): 4 for pair in combinations(names(found), 2)}
    (here / "players.py").write_text((here / "players.py").read_text().replace("'bet'", "'pass'"))
    later = sparring.arena(resume="out", add=["players.py:bold"], budget=100)
    games = {line.name: line.games for line in later.ranking}
    assert (games["players.py:bold"], games["players.py:bold #2"] > 0) == (24, True)
    assert "entered as players.py:bold #2" in later.notes[0]
    assert "players.py:bold has changed" in later.notes[1]


def test_changed_weights_and_settings_are_another_agent(here):
    def train(seed):
        sparring.train(
            "kuhn-table", out="run", seed=seed, force=True, settings={"updates": 1, "episodes": 16, "evaluate.every": 0}
        )

    train(0)
    (here / "search.toml").write_text('kind = "mcts"\niterations = 2')
    sparring.arena("kuhn", "run", "search.toml", "random", budget=6, out="out")
    shutil.move("run", "moved")
    assert "moved was already in this arena, as run." in sparring.arena(resume="out", add=["moved"]).notes
    train(1)
    (here / "search.toml").write_text('kind = "mcts"\niterations = 3')
    found = sparring.arena(resume="out", add=["run", "search.toml"])
    assert set(names(found)) == {"run", "run #2", "search.toml", "search.toml #2", "random"}
    assert [x["table"].get("iterations") for x in json.loads((here / "out/arena.json").read_text())["entrants"]] == [
        None,
        2,
        None,
        None,
        3,
    ]


def test_a_model_is_known_by_its_weights(here, tiny):
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(tiny(), "model")
    model = sparring.load_policy("hf:model")
    model.start_training(0)
    assert sparring.arena("kuhn", "hf:model", model, "random", budget=6, out="out").ranking[0].games == 4
    assert len(sparring.arena(resume="out", add=["hf:model", model]).ranking) == 3
    save_file(
        {key: x + 0.01 for key, x in load_file("model/model.safetensors").items()},
        "model/model.safetensors",
        {"format": "pt"},
    )
    with torch.no_grad():
        next(iter(model.weights().values())).add_(1)
    assert len(sparring.arena(resume="out", add=["hf:model", model], budget=20).ranking) == 5


def test_python_objects_are_known_by_their_code_and_state(here):
    def bidder(bid):
        return lambda view: str(bid)

    sparring.arena(Bids(), bidder(1), Bidder(2), budget=4, out="out")
    with pytest.raises(SparringError, match=r"Fewer than two entrants.*was a Python object"):
        sparring.arena(resume="out", budget=8)
    found = sparring.arena(resume="out", add=[bidder(1), Bidder(2), bidder(3)])
    assert (names(found), found.games) == (["<lambda> #2", "bids 2", "<lambda>"], 12)


def test_an_outage_is_no_loss_and_a_dead_policy_sits_out():
    def dead(view):
        raise Outage("No answer.")

    class Flaky(Bidder):
        def act(self, requests):
            return [Decision("9", error="Timed out." if r.episode % 8 == 0 else None) for r in requests]

    found = sparring.arena(Bids(), Flaky(9), Bidder(1), Bidder(2), dead, budget=400, schedule="active")
    assert (names(found), found.unbeaten) == (["bids 9", "bids 2", "bids 1"], ["bids 9"])
    assert (found.results["policy"] == "dead").sum() < 40
    assert found.left_out["failed episodes"] == found.results.outcomes()["failed"]
    assert found.notes[0].startswith("dead sat out")
    with pytest.raises(SparringError, match=r"Every episode failed.*No answer"):
        sparring.arena(Bids(), dead, Bidder(1), budget=10)


@pytest.mark.parametrize(
    ("policies", "options", "message"),
    [
        (["random"], {}, "two policies or more"),
        (["random", "randm"], {}, "Did you mean 'random'"),
        (["random"] * 2, {"budget": None}, "--budget"),
        (["random"] * 2, {"budget": 1}, "takes 2 games"),
        (["random"] * 2, {"method": "elo"}, "Unknown rating"),
        (["random"] * 2, {"schedule": "active(top=0)"}, "top"),
        (["random"] * 2, {"anchor": "cfr"}, "Unknown anchor"),
        (["random"] * 2, {"invalid": "ignore"}, "invalid"),
    ],
)
def test_bad_input_costs_nothing(tmp_path, policies, options, message):
    with pytest.raises(SparringError, match=message):
        sparring.arena("kuhn", *policies, out=tmp_path / "out", **{"budget": 4} | options)
    assert not list(tmp_path.iterdir())


def test_the_folder_is_guarded(here):
    (here / "game.py").write_text(
        "from sparring.games.classic.poker import Kuhn\n\n\nclass Mine(Kuhn):\n    rules = 'Bet.'\n"
    )
    sparring.arena("game.py:Mine", "random", "random", budget=80, out="out")

    def refused(message, *arguments, **options):
        with pytest.raises(SparringError, match=message):
            sparring.arena(*arguments, **options)

    refused("already holds a tournament", "kuhn", "random", "random", budget=2, out="out")
    refused("There is no tournament", resume="nowhere")
    refused("use --add", "kuhn", resume="out")
    refused("seed is 0", resume="out", seed=1)
    refused("80 have been played", resume="out", add=[CFR], budget=80)
    with ArenaFolder("out").locked():
        refused("Another process is playing", resume="out")
    for file, old, new, message in [
        ("game.py", "Bet", "Fold", "have changed"),
        ("out/arena.json", '"version": 1', '"version": 2', "format version 2"),
    ]:
        (here / file).write_text((text := (here / file).read_text()).replace(old, new))
        refused(message, resume="out")
        (here / file).write_text(text)
    (here / "out/results/000000.parquet").unlink()
    refused("has lost a file", resume="out")
    assert sparring.arena("kuhn", "random", "random", budget=2, out="out", force=True).games == 2
    assert not (here / "nowhere").exists()


def test_the_command(here):
    def run(line):
        return json.loads(CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False).stdout)

    run("arena kuhn random players.py:bold --budget 20 --out out")
    found = run("arena --resume out --add mcts:2 --anchor random=0")
    assert (found["games"], found["path"]) == (60, str(here / "out"))
    assert found["ranking"] == run("rate out --anchor random=0")["ranking"]
    assert {"name", "rating", "low", "high", "component"} <= found["ranking"][0].keys()


def test_a_game_that_does_not_say_how_it_is_scored():
    class Silent:
        agents = Bids().agents
        start = staticmethod(Bids().start)

    found = sparring.arena(Silent(), Bidder(1), Bidder(2), budget=8)
    assert (names(found), "does not say how it is scored" in found.notes[0]) == (["bids 2", "bids 1"], True)
    assert [*sparring.rate(sparring.play(Silent(), Bidder(1), Bidder(2), episodes=2)).ratings] == ["bids 2", "bids 1"]


def test_a_dead_entrant_blocks_no_resume(tmp_path):
    def dead(view):
        raise Outage("No answer.")

    found = sparring.arena("kuhn", "random", "random", budget=200, out=(out := tmp_path / "out"))
    later = sparring.arena(resume=out, add=[dead], budget=400)
    assert (later.games, later.results.outcomes(), names(later).count("dead")) == (400, {"finished": 400}, 0)
    assert later.results.rows()[:400] == found.results.rows()
    assert "No answer" in later.notes[0]


def test_a_newcomer_is_compared_only_on_seeds_with_the_same_partners(tmp_path):
    class Twin(Bidder):
        name = "twin"

    sparring.arena(Bids(2, "team"), *map(Bidder, (5, 6, 0)), budget=36, out=tmp_path)
    found = sparring.arena(resume=tmp_path, add=[Bidder(5), Bidder(6), Twin(5)], budget=48)
    assert found.ratings["twin"] == pytest.approx(found.ratings["bids 5"], abs=2)


def test_one_seed_is_one_task():
    assert len(sparring.arena("maze", "random", "random", budget=2).ranking) == 2
    assert sparring.arena("kuhn", "random", "random", budget=2).split_half is None


@pytest.mark.parametrize(
    ("player", "file"),
    [
        ("from lib import moves\ndef play(view):\n    return moves.MOVE", "lib/moves.py"),
        ("import lib\ndef play(view):\n    return lib.MOVE", "lib/__init__.py"),
        ("ALL = []\n@ALL.append\ndef rule():\n    return 'bet'\ndef play(view):\n    return ALL[0]()", "player.py"),
    ],
)
def test_a_fingerprint_follows_the_code(here, player, file):
    (here / "lib").mkdir()
    for name, text in {"player.py": player, "lib/__init__.py": "MOVE = 'bet'", "lib/moves.py": "MOVE = 'bet'"}.items():
        (here / name).write_text(text)
    before = fingerprints.of_table(table := {"kind": f"{here}/player.py:play"})
    (here / "player.py").write_text(
        f"import random\n{player}\ndef other(view):\n    return random.choice(view.actions)"
    )
    assert fingerprints.of_table(table) == before
    (here / file).write_text((here / file).read_text().replace("bet", "pass"))
    assert fingerprints.of_table(table) != before


def defined(path, code, **names):
    """The `policy` that this script defines."""
    path.write_text(code)
    exec(compile(code, path, "exec"), names := names | {"__name__": "__main__"})
    return names["policy"]


def fingerprint(policy):
    return fingerprints.of_object(policy)[0]


@pytest.mark.parametrize("value", ["MOVE", "settings.MOVE", "settings.inner.MOVE"])
def test_a_fingerprint_follows_what_a_function_refers_to(here, value):
    def made_with(move):
        settings = ModuleType("settings")
        settings.MOVE, settings.inner = move, ModuleType("settings.inner")
        settings.inner.MOVE = move
        code = f"policy = lambda view: max(view.actions, key=lambda x: x == {value})"
        return fingerprint(defined(here / "script.py", code, MOVE=move, settings=settings))

    assert made_with("bet") == made_with("bet") != made_with("pass")


OBJECTS = [
    "policy = [lambda view: 'bet', lambda view: 'pass'][0]",
    "make = lambda bold: (lambda view: 'bet') if bold else (lambda view: 'pass')\npolicy = make([1, 0][0])",
    "import functools\n@functools.cache\ndef move():\n    return 'ab'[0]\npolicy = lambda view: move()",
    "import functools\npolicy = functools.partial(lambda view, n: n, n={'a', 'b', 'cd'[0]})",
    "class A:\n    @property\n    def move(self):\n        return 'ab'[0]\npolicy = A()",
    "class A:\n    @staticmethod\n    def move():\n        return 'ab'[0]\nclass B(A): ...\npolicy = B()",
    "class A:\n    __slots__ = ['n']\n    def play(self, view): ...\na = A()\na.n = 'ab'[0]\npolicy = a.play",
    "from dataclasses import *\n@dataclass\nclass A:\n    n: str = field(default_factory=lambda: 'ab'[0])\n"
    "policy = lambda view: A().n",
]


@pytest.mark.parametrize("code", OBJECTS)
def test_an_object_counts_by_its_source_and_not_by_its_place(here, code):
    first = fingerprint(defined(here / "first.py", code))
    assert first == fingerprint(defined(here / "second.py", f"# Lower down.\nunused = 1\n{code}"))
    changed = fingerprint(defined(here / "third.py", code.replace("[0]", "[1]")))
    assert first != changed != fingerprints.UNKNOWN != first


def test_an_object_that_cannot_be_checked_is_never_taken_for_the_old_one(here):
    stale = defined(here / "stale.py", "policy = lambda view: 'bet' if 1 < len(view.actions) else 'pass'")
    (here / "stale.py").write_text("policy = lambda view: 'bet' if 1 > len(view.actions) else 'pass'")
    lock = Lock()
    for number, policy in enumerate([stale, eval("lambda view: 'bet'"), lambda view: lock and "bet"]):
        sparring.arena("kuhn", "random", "random", policy, budget=6, out=(out := f"out{number}"))
        found = sparring.arena(resume=out, add=[policy])
        assert "entered as <lambda> #2. It cannot be compared" in found.notes[0]


def test_a_user_may_vouch_for_an_object(here):
    sparring.arena(Bids(), Bidder(1), Bidder(2), budget=4, out="out")
    manifest = json.loads((here / "out/arena.json").read_text())
    stored, manifest["entrants"][0]["fingerprint"] = manifest["entrants"][0]["fingerprint"], "unchanged"
    (here / "out/arena.json").write_text(json.dumps(manifest))
    assert names(sparring.arena(resume="out", add=[Bidder(2), Bidder(1)], budget=8)) == ["bids 2", "bids 1"]
    assert json.loads((here / "out/arena.json").read_text())["entrants"][0]["fingerprint"] == stored
