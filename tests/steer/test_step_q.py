import json
import shutil
from dataclasses import dataclass
from math import log

import numpy as np
import pytest

import sparring
from sparring import Decision, Outage, Outcome, Request, SparringError, Steps, View
from sparring.learn.algorithms.verifiers.step_q import preference_pairs
from sparring.play.config import RolloutConfig, episode_specs
from sparring.play.tree_search import Explorer, Node, keep_mean, search, uct
from sparring.runs import Run
from sparring.steer.scorer import Ballot
from tests.helpers import cli_here, reference_cases
from tests.networks.toys import Arms, assert_resumes_exactly

SHORT = {"updates": 4, "episodes": 6, "learner.iterations": 4, "evaluate.episodes": 2, "steps_every": 1}


@dataclass
class Fork:
    """Left pays 1 and then nothing. Right pays nothing, and then 0 or 4. Its luck may come from outside."""

    drifts: bool = False
    past: str = ""
    agents, starts_so_far = ("a",), []

    def start(self, seed):
        self.starts_so_far.append(seed)
        return Fork(past="?" * len(self.starts_so_far) * self.drifts)

    def to_act(self):
        return self.agents

    def view(self, agent):
        return View(observation=self.past, actions=["l", "r"])

    def step(self, actions):
        self.past += actions["a"]
        return Outcome(rewards={"a": {"l": 1, "rr": 4}.get(self.past, 0)}, terminated=len(self.past.strip("?")) == 2)


def planted(game, policy="random"):
    explorer, seats = Explorer(RolloutConfig()), dict.fromkeys(game.agents, ("base", sparring.load_policy(policy)))
    return explorer, *explorer.plant(episode_specs([(game, seats)], 1, 1, 0), game.agents[:1])


def by_move(node):
    return {child.decision.action: child for child in node.children}


def pairs_of(parent, value, best, unvisited=()):
    nodes = [Node(None, None, i, visits=int(i not in unvisited), value=x) for i, x in enumerate(value)]
    for node, above in zip(nodes[1:], parent[1:], strict=True):
        node.parent = nodes[above]
        node.parent.children.append(node)
    return [[a.turn, b.turn] for a, b in preference_pairs([*nodes[best].path()][:0:-1])]


def test_the_authors_pairs():
    for case in reference_cases("rating/step-preference-pairs"):
        assert pairs_of(**case["input"]) == case["expected"]


def test_pairs_follow_the_best_path_and_leave_out_the_unvisited():
    tree = {"parent": [-1, 0, 0, 0, 2, 2, 1, 1], "value": [0, 0.6, 0.5, 0, 1, 0, 0.7, 0.5], "best": 4}
    assert pairs_of(**tree, unvisited=[3]) == [[1, 2], [4, 5]]


def test_a_node_has_a_child_for_each_action_and_every_call_is_counted():
    explorer, root = planted(Fork())
    explorer.expand([root], 20)
    explorer.expand([by_move(root)["r"]], 20)
    assert {move: (x.earned, x.request.view.observation) for move, x in by_move(root).items()} == {
        "l": (1, "l"),
        "r": (0, "r"),
    }
    assert {move: (x.earned, x.ended) for move, x in by_move(by_move(root)["r"]).items()} == {"l": (0, 1), "r": (4, 1)}
    returns = [line.earned["a"] for line in explorer.roll_out([root] * 400)]
    assert (np.mean(returns), len(root.tree.calls)) == (pytest.approx(1.5, abs=0.2), 40 + 2 * 400)


def test_uct_spends_its_visits_on_the_best_line():
    explorer, root = planted(Fork())

    def appraise(leaves):
        tried = [leaf.children[0] if leaf.children else leaf for leaf in leaves]
        return [(node, line.earned["a"]) for node, line in zip(tried, explorer.roll_out(tried), strict=True)]

    search(explorer, [root], 200, 20, priority=lambda node: uct(node, 4.0), appraise=appraise, back_up=keep_mean)
    left, right = by_move(root)["l"], by_move(root)["r"]
    assert (root.visits, left.visits + right.visits, left.value) == (200, 200, 1)
    assert right.value == pytest.approx(4 * by_move(right)["r"].visits / right.visits, abs=0.03)
    assert by_move(right)["r"].visits > 160
    assert uct(left, 2.0) == pytest.approx(1 + 2 * (log(200) / left.visits) ** 0.5)


def test_a_replay_that_differs_is_found_out():
    explorer, root = planted(Fork(drifts=True))
    assert explorer.expand([root], 1) == [[]]
    assert root.tree.errors == ["A branch did not repeat the episode that it came from."]


def recipe(game, model="trainable-table", base="random", **learner):
    policy = {"kind": "best-of-n", "base": base, "scorer": {"kind": "log-ratio", "model": model, "beta": 0.5}}
    learner = {"kind": "step-q", "iterations": 8, "learning_rate": 0.1, **learner}
    return {"game": game, "policy": policy, "learner": learner, "episodes": 8, "evaluate": {"every": 0}}


@pytest.mark.parametrize("model", ["trainable-table", "network"])
def test_the_loss_starts_at_log_2_and_the_scorer_ranks_the_arms(tmp_path, model):
    learner = {"width": 30, "learning_rate": 0.1 if model == "trainable-table" else 1e-3}
    run = sparring.train(recipe(game := Arms((0, 2, 1)), model, **learner), out=tmp_path, settings={"updates": 5})
    assert run.history[1]["loss"] == pytest.approx(log(2))
    assert {(row["action"], row["rejected"]) for row in Steps.read(Run(tmp_path).step_files()[0]).rows()} == {
        ("b", "a")
    }
    request = Request(view=game.start(0).view("p0"), agent="p0")
    [(worst, best, middle)] = run.policy.scored([Ballot(request, [*map(Decision, "abc")])])
    assert worst < middle < best


def test_a_table_is_bradley_terry_on_the_pairs(tmp_path):
    """In Kuhn luck orders a pair either way, so the gap in Q is the log-odds of the pairs."""
    settings = {"updates": 1, "episodes": 120, "learner.gradient_steps": 60, "learner.learning_rate": 0.06}
    run = sparring.train(recipe("kuhn", iterations=2), out=tmp_path, settings=settings)
    view = next(
        x for seed in range(20) if "queen" in (x := sparring.load_game("kuhn").start(seed).view("player_0")).observation
    )
    pairs = [
        row["action"]
        for row in Steps.read(Run(tmp_path).step_files()[0]).rows()
        if row["observation"] == view.observation
    ]
    [(bet, check)] = run.policy.scored(
        [Ballot(Request(view=view, agent="player_0"), [Decision("bet"), Decision("pass")])]
    )
    assert bet - check == pytest.approx(log(pairs.count("bet") / pairs.count("pass")), abs=0.03)


def flaky(view, calls=iter(range(10**9))):  # noqa: B008
    if (number := next(calls)) % 5 == 0:
        raise Outage("Down.")
    return view.actions[number % 2]


def test_training_goes_on_when_some_calls_fail(tmp_path):
    metrics = sparring.train(recipe(Fork(), base=flaky), out=tmp_path, settings={"updates": 1}).metrics
    assert min(metrics["failed_branches"], metrics["examples"]) > 0


@pytest.mark.parametrize("name", ["tic-tac-toe-step-q", "maze-step-q"])
def test_a_recipe_resumes_exactly(tmp_path, name):
    assert_resumes_exactly(tmp_path, name, SHORT)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A scorer for Kuhn, and beside it a TOML file that names it. Both have been moved."""
    made = tmp_path_factory.mktemp("made")
    sparring.train(recipe("kuhn", pairs="all"), out=made / "q", settings={"updates": 3, "episodes": 60})
    (made / "steered.toml").write_text('kind = "best-of-n"\nbase = "random"\nscorer = "q"\nn = 5')
    return shutil.move(made, tmp_path_factory.mktemp("moved"))


def test_a_steered_policy_is_a_policy(folder, tmp_path):
    steered = f"{folder}/steered.toml"
    facing_a_bet = View(observation="Moves so far: opponent bet. Your card: king", actions=["pass", "bet"])
    assert sparring.load_policy(steered).probabilities([Request(view=facing_a_bet, agent="player_1")]) == [
        [1 / 32, 31 / 32]
    ]
    exact = sparring.exploit("kuhn", steered, "random").values["player_0"]
    played = json.loads(cli_here("play", "kuhn", steered, "random", "--episodes", 1000, "--json").stdout)
    assert played["returns"]["player_0"] == pytest.approx(exact, abs=0.13)
    assert played["usage"]["calls"] >= 5000
    assert len(sparring.arena("kuhn", steered, f"{folder}/q", "random", budget=12, out=tmp_path / "a").ranking) == 3
    against = {"roles.player_1.policy": steered, "updates": 4, "episodes": 8, "evaluate.every": 2}
    assert_resumes_exactly(tmp_path, "kuhn-table", against)


def test_a_scorer_of_another_game_is_used_only_on_request(folder):
    with pytest.raises(SparringError, match=r"trained on kuhn, and this game is leduc.*any_game = true"):
        sparring.play("leduc", f"{folder}/steered.toml")
    assert sparring.play("leduc", f"{folder}/steered.toml(any_game=true)", episodes=2).results.outcomes() == {
        "finished": 2
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": "trainable-table"}, "trains the scorer of a steered policy"),
        ({"policy.scorer": "majority"}, "has nothing to train"),
        ({"learner": "policy-gradient"}, "only the scorer is trained"),
        ({"data": {"policy": "random", "episodes": 1}}, "no use for `data`"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train("tic-tac-toe-step-q", out=tmp_path, settings=SHORT | settings)
