"""Cross-play against exact values, and how often its intervals hold them."""

import gc
import json
import random
import weakref
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

import sparring
from sparring import Outage, Outcome, Results, SparringError, View
from sparring.arena.lineup import loaders_of
from sparring.arena.pairings import Pairings
from tests.helpers import ROOT, cli_here

HINT = ROOT / "examples/roles"


class Meet:
    """All name a place at once, and are paid the number of others who named the same."""

    def __init__(self, agents=("a", "b"), **hooks):
        self.agents = agents
        vars(self).update(hooks)

    def start(self, seed):
        return Meeting(self.agents, random.Random(seed).random())


class Meeting:
    def __init__(self, agents, luck):
        self.agents, self.luck = agents, luck

    def to_act(self):
        return self.agents

    def view(self, agent):
        return View(observation=str(self.luck), actions=["inn", "mill"])

    def step(self, actions):
        self.agents, places = (), [*actions.values()]
        return Outcome(rewards={agent: places.count(x) - 1.0 for agent, x in actions.items()}, terminated=True)


def inn(view):
    return "inn"


def mill(view):
    return "mill"


def patchy(view):
    if float(view.observation) < 0.3:
        raise Outage("down")
    return "inn"


def down(view):
    raise Outage("down")


def means(returns):
    return [[cell and cell.mean for cell in row.values()] for row in returns.matrix.values()]


def test_a_general_sum_game_has_a_matrix_for_each_side():
    found = sparring.crossplay("ipd(rounds=3)", "bot:always-cooperate", "bot:always-defect", tasks=2)
    payoffs = np.array([[3, 0], [5, 1]]) * 3
    assert (means(found), means(found.column_returns)) == (payoffs.tolist(), payoffs.T.tolist())
    assert found.gap.mean == (payoffs[0, 0] + payoffs[1, 1] - payoffs[0, 1] - payoffs[1, 0]) / 2
    frame = found.to_pandas()
    assert frame["column_return"].tolist() == payoffs.T.ravel().tolist()
    assert found.plot().axes[0].images[0].get_array().tolist() == payoffs.tolist()


def test_kuhn_against_its_exact_values():
    names = ["random", "cfr", "cfr(iterations=3)"]
    found = sparring.crossplay("kuhn", *names, tasks=1500)
    exact = np.array([[sparring.exploit("kuhn", a, b).values["player_0"] for b in names] for a in names])
    cells = [cell for row in found.matrix.values() for cell in row.values()]
    gap = np.trace(exact) / 3 - (exact.sum() - np.trace(exact)) / 6
    for figure, value in zip([*cells, found.gap], [*exact.ravel(), gap], strict=True):
        assert abs(figure.mean - value) < 1.7 * (figure.high - figure.mean) < 0.15  # 3.3 standard errors
    assert found.column_returns is None
    assert "constant sum" in found.notes[0]


def test_all_pairings_share_their_tasks_and_draws_whoever_else_is_listed():
    twice, among = (sparring.crossplay("kuhn", *x, tasks=30) for x in [("random", "random"), ("cfr", "random")])
    assert [*twice.matrix] == ["random", "random #2"]
    assert {cell for row in twice.matrix.values() for cell in row.values()} == {among.matrix["random"]["random"]}
    assert twice.gap.mean == 0
    assert len(np.unique(twice.results["episode"])) == 4 * 30


def test_the_gaps_interval_is_paired_by_task():
    found = sparring.crossplay("kuhn", "random", "cfr", tasks=40, repeats=2)
    gaps = np.zeros(40)
    for row in found.results.split("agent")["player_0"].rows():
        gaps[row["group"]] += row["return"] / 4 * (1 if row["row"] == row["column"] else -1)
    expected = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert (found.gap.mean, found.gap.low, found.gap.high) == pytest.approx((gaps.mean(), *expected))


def test_who_plays_whom():
    def seats(game, **options):
        found = sparring.crossplay(game, inn, mill, tasks=2, **options)
        return found.agents, found.column_agents, found.matrix["inn"]["mill"].mean

    assert seats(Meet("abc")) == (["a"], ["b", "c"], 0)
    assert seats(Meet("abc"), row=["c", "b"]) == (["b", "c"], ["a"], 1)
    assert seats(Meet("abcd", teams={"x": ["a", "c"], "y": ["b", "d"]})) == (["a", "c"], ["b", "d"], 1)
    assert seats(Meet("abc", cast={"a": inn})) == (["b"], ["c"], 1)


@pytest.mark.parametrize(
    ("game", "policies", "options", "message"),
    [
        ("maze", ["random"] * 2, {}, "has one player"),
        ("kuhn", ["random"], {}, "at least two policies"),
        ("kuhn", ["random", "cfrr"], {}, "Did you mean"),
        ("kuhn", ["random"] * 2, {"row": "player0"}, "Did you mean 'player_0'"),
        ("kuhn", ["random"] * 2, {"row": ["player_0", "player_1"]}, "none for the column"),
        ("kuhn", [down, down], {}, "Every episode failed"),
    ],
)
def test_what_is_refused(game, policies, options, message):
    with pytest.raises(SparringError, match=message):
        sparring.crossplay(game, *policies, **options)


def test_failed_episodes_are_in_no_mean_and_in_every_interval():
    found = sparring.crossplay(Meet(), inn, patchy, tasks=50)
    failed = found.outcomes["failed"] // 3
    assert failed > 5
    cell, worst = found.matrix["inn"]["patchy"], stats.binomtest(50 - failed, 50).proportion_ci(method="wilson").low
    assert (cell.mean, cell.low, cell.high) == pytest.approx((1, worst, 1))
    assert found.gap.mean == 0
    assert found.gap.low < -failed / 50 / 2 < failed / 50 < found.gap.high


def test_the_command_keeps_what_could_be_played(tmp_path):
    names = [f"{__name__}:{name}" for name in ("Meet", "inn", "down", "mill")]
    done = cli_here("crossplay", *names, "--tasks=4", "--json", "-o", "steps.jsonl", cwd=tmp_path)
    saved = json.loads(done.stdout)
    cells = [[cell and cell["mean"] for cell in row.values()] for row in saved["matrix"].values()]
    assert (cells, saved["gap"]) == ([[1, None, 0], [None] * 3, [0, None, 1]], None)
    assert (done.returncode, done.stderr.count("was not scored")) == (1, 5)
    assert len(sparring.Steps.read(tmp_path / "steps.jsonl")) == 4 * 4 * 2
    (tmp_path / "saved.json").write_text(done.stdout)
    assert sparring.report(tmp_path / "saved.json").warnings[0].startswith("Empty cells. 5 pairings")
    del saved["matrix"][names[1]]
    (tmp_path / "damaged.json").write_text(json.dumps(saved))
    with pytest.raises(SparringError, match="damaged crossplay"):
        sparring.report(tmp_path / "damaged.json")


def test_at_most_two_trained_policies_are_in_memory(tmp_path, monkeypatch):
    alive, counts = weakref.WeakSet(), []
    kind = type(sparring.load_policy("trainable-table", "kuhn"))
    act = kind.act

    def counting(self, requests):
        alive.add(self)
        counts.append(len(alive))
        return act(self, requests)

    monkeypatch.setattr(kind, "act", counting)
    sparring.crossplay("kuhn", *["trainable-table"] * 4, tasks=2)
    assert max(counts) == 2


def simulated(chances, tasks, draw):
    """A team's wins with these chances, on tasks whose luck all pairings share."""
    luck, names, results = draw.random(tasks), [*map(str, range(len(chances)))], {}
    for row, column in product(range(len(chances)), repeat=2):
        own = np.where(draw.random(tasks) < 0.5, luck, draw.random(tasks))
        columns = {"episode": np.arange(tasks), "group": np.arange(tasks), "agent": ["a"] * tasks}
        results[names[row], names[column]] = Results(pa.table(columns | {"return": (own < chances[row, column]) * 1.0}))
    return Pairings(results, names, tasks, 1).returns(["a"])


def test_the_intervals_over_tasks_cover():
    draw, chances = np.random.default_rng(0), np.array([[0.9, 0.3], [0.5, 0.7]])
    found = [simulated(chances, 30, draw) for _ in range(300)]
    for figures, truth in [([x.gap for x in found], 0.4), ([x.matrix["0"]["1"] for x in found], 0.3)]:
        assert 0.92 < np.mean([x.low <= truth <= x.high for x in figures]) < 0.995


def test_only_the_interval_over_policies_covers_the_gap_of_their_recipe():
    """Each policy has a convention on a circle, and partners do worse the further apart theirs are."""
    draw, found = np.random.default_rng(0), []
    for _ in range(100):
        angles, skill = draw.uniform(0, 2 * np.pi, 6), draw.uniform(0.5, 1, 6)
        found.append(simulated(np.sqrt(np.outer(skill, skill)) * (1 + np.cos(angles[:, None] - angles)) / 2, 400, draw))
    truth = 0.75 - (4 / 3 * (1 - 0.5**1.5)) ** 2 / 2
    assert np.mean([x.gap.low <= truth <= x.gap.high for x in found]) < 0.6
    assert np.mean([x.gap_over_policies.low <= truth <= x.gap_over_policies.high for x in found]) > 0.88


@pytest.mark.slow
def test_three_seeds_of_the_hint_game_agree_on_different_codes(tmp_path):
    runs = [
        sparring.train(HINT / "hint.toml", out=tmp_path / str(seed), settings={"seed": seed}).path for seed in range(3)
    ]
    found = sparring.crossplay(f"{HINT}/hint.py:Hint", *runs, tasks=500)
    own = [cell for name, row in found.matrix.items() for other, cell in row.items() if name == other]
    mixed = [cell for name, row in found.matrix.items() for other, cell in row.items() if name != other]
    assert min(cell.low for cell in own) > 0.9 > max(cell.high for cell in mixed)
    assert found.gap.low > 0.5  # strangers guess at chance, 1/5, so about 0.8 is expected
    assert (found.column_returns, found.notes) == (None, [])
    greedy = sparring.crossplay(f"{HINT}/hint.py:Hint", *runs, tasks=500, greedy=True)
    assert (greedy.self_play.mean, greedy.notes) == (1, [])
    assert found.self_play.mean < 1
    [note] = sparring.crossplay(f"{HINT}/hint.py:Hint", runs[0], f"{runs[1]}(role=teller)", tasks=2).notes
    assert "single role" in note


def test_runs_with_several_roles_are_loaded_in_turn(tmp_path):
    hint = ROOT / "examples/roles/hint"
    run = sparring.train(f"{hint}.toml", out=tmp_path / "run", settings={"updates": 1}).path
    loaders = loaders_of([str(run)] * 2, sparring.load_game(f"{hint}.py:Hint"))
    loaded = [weakref.ref(load()) for load in loaders.values()]
    gc.collect()
    assert [policy() for policy in loaded] == [None, None]
