"""The cost of a pass, and the frontier of cost against score."""

import json
import re
from dataclasses import dataclass, field

import numpy as np
import pytest

import sparring
from sparring import Decision, Outcome, Results, View
from sparring.arena.costs import costs_of
from sparring.arena.scoreboard import Scoreboard
from tests.helpers import cli_here


class Ladder:
    """Four tasks of one step."""

    agents, task_count = ("solver",), 4

    def start(self, seed):
        return Rung(seed % 4)


@dataclass
class Rung:
    level: int
    over: bool = False

    def to_act(self):
        return [] if self.over else ["solver"]

    def view(self, agent):
        return View(observation=str(self.level), actions=["right", "wrong"])

    def step(self, actions):
        self.over = True
        return Outcome(rewards={"solver": float(actions["solver"] == "right")}, terminated=True)


@dataclass
class Model:
    """Passes the tasks below its `skill`."""

    name: str
    skill: int
    price: float | None
    more: dict = field(default_factory=dict)
    down: str = ""

    def act(self, requests):
        columns = {"input_tokens": 90, "output_tokens": 10 * self.skill, "cost": self.price, **self.more}
        return [
            Decision(
                "right" if int(level) < self.skill else "wrong",
                columns=columns,
                error="Down." if level == self.down else None,
            )
            for level in (request.view.observation for request in requests)
        ]


MODELS = [Model("large", 3, 0.009), Model("wasteful", 2, 0.01), Model("small", 1, 0.001), Model("lost", 0, 0.002)]


def test_the_figures_follow_their_definitions():
    found = sparring.eval(Ladder(), *MODELS)
    small, lost, large, wasteful = found.costs.policies
    assert [own.policy for own in found.costs.policies if own.on_frontier] == ["small", "large"]
    assert (found.costs.unit, lost.policy, lost.cost_of_pass) == ("money", "lost", None)
    assert [own.cost_of_pass.mean for own in (small, large, wasteful)] == pytest.approx([0.004, 0.012, 0.02])
    wilson = np.array([0.84996, 0.15004])  # 2 of 4
    assert (wasteful.cost_of_pass.low, wasteful.cost_of_pass.high) == pytest.approx(0.01 / wilson, rel=1e-3)
    cheapest = found.costs.cheapest_pass
    assert (cheapest.mean, cheapest.samples) == (pytest.approx((0.001 + 2 * 0.009) / 3), 3)
    assert found.to_pandas().set_index("policy").loc["large", "cost_of_pass"] == pytest.approx(0.012)
    assert found.plot("cost").axes[0].lines[0].get_xydata() == pytest.approx(np.array([[0.001, 0.25], [0.009, 0.75]]))


@pytest.mark.parametrize("other", [Model("local", 1, None), Model("cached", 1, 0.0, {"cached": True})])
def test_what_has_no_price_does_not_pass_for_free(other):
    costs = sparring.eval(Ladder(), MODELS[0], other, "random").costs
    assert (costs.unit, [own.cost.mean for own in costs.policies]) == ("tokens", [0, 100, 120])


def test_a_failed_episode_is_in_no_mean_and_scripts_have_no_costs():
    [own] = sparring.eval(Ladder(), Model("flaky", 2, 0.01, down="3")).costs.policies
    assert (own.cost.samples, own.cost_of_pass.mean) == (3, pytest.approx(0.015))
    assert sparring.eval(Ladder(), "random").costs is None


def test_a_team_pays_for_all_its_agents_and_nobody_for_an_opponent():
    steered = "best-of-n(base=random, scorer=majority, n=3)"
    assert sparring.eval("two-step", steered, tasks=2).costs.policies[0].cost.mean == 2 * 2 * 3
    assert sparring.eval("ipd(rounds=4)", steered, opponent=steered, tasks=2).costs.policies[0].cost.mean == 4 * 3


def test_the_interval_covers_where_failures_cost_more():
    rng, covered = np.random.default_rng(0), []
    for _ in range(60):
        passed = rng.random(40) < 0.3
        spent = rng.exponential(np.where(passed, 1, 5))
        rows = {"agent": "a", "policy": "p", "outcome": "finished"}
        results = Results(
            [rows | {"episode": i, "group": i, "return": 1.0 * passed[i], "cost": spent[i]} for i in range(40)]
        )
        figure = costs_of(Scoreboard({"p": results}, 1, 1), 1).policies[0].cost_of_pass
        covered.append(figure.low < (0.3 + 0.7 * 5) / 0.3 < figure.high)
    assert np.mean(covered) >= 0.95


def test_the_page_of_the_stored_steps_has_the_same_figures(tmp_path):
    sparring.eval(Ladder(), *MODELS, out=tmp_path / "steps.parquet")
    page = sparring.report(tmp_path / "steps.parquet").path.read_text()
    table = re.search(r'<table class="costs.*?</table>', page, re.DOTALL)[0]
    values = [float(x) for x in re.findall(r'data-value="(.*?)"', table)]
    assert values == pytest.approx([0.25, 0.001, 0.004, 0, 0.002, 0.75, 0.009, 0.012, 0.5, 0.01, 0.02])
    assert (table.count(">frontier<"), page.count('class="joining"'), page.count('"point flagged"')) == (2, 1, 2)


def test_the_command():
    command = ["eval", "ipd(rounds=2)", "bot:always-defect", "best-of-n(base=bot:always-defect, scorer=majority)"]
    command += ["--opponent", "bot:always-defect", "--tasks", 1]
    shown = cli_here(*command).stdout.partition("Cost in calls")[2]
    assert re.search(r"bot:always-defect +2.000 +2.00 +2.00 +frontier *\n.*\) +2.000 +10.00 +10.00 *\n", shown)
    assert json.loads(cli_here(*command, "--json").stdout)["costs"]["cheapest_pass"]["mean"] == 2
