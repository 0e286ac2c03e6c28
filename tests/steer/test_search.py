from collections import Counter
from dataclasses import dataclass, field
from itertools import product
from math import exp, log, sqrt
from types import SimpleNamespace

import pytest

import sparring
from sparring import Decision, Outcome, Request, SparringError, View
from sparring.core.seeding import pick, uniform
from sparring.games.adapters.openspiel import OpenSpielState
from sparring.games.classic.solo import SoloState
from sparring.play.tree_search import Node
from sparring.policies.loading import describe_policy
from sparring.steer.particles import Particle, weights
from sparring.steer.tree_search import alpha_uct
from tests.helpers import reference_cases

KINDS = ["particles", "tree-search"]


@dataclass
class Word:
    """Spell a word of a's and b's. Each beginning pays what `pay` says."""

    pay: dict
    length: int = 3
    agents = ("player_0",)

    def start(self, seed):
        return SoloState(self, "", seed)

    def view(self, word):
        return View(observation=word, actions=["a", "b"])

    def outcomes(self, word, letter):
        word += letter
        return [(1, word, Outcome(rewards={"player_0": self.pay.get(word, 0)}, terminated=len(word) == self.length))]


@dataclass
class Speller:
    """It remembers its actions, and fails a share of its calls."""

    a: float = 0.5
    failing: float = 0.0
    asked: list = field(default_factory=list)

    def act(self, requests):
        self.asked += requests
        return [*map(self.decide, requests)]

    def decide(self, request):
        assert (request.memory or "") == request.view.observation
        if uniform(request.seed, "outage") < self.failing:
            return Decision(None, error="Down.")
        letter = "ab"[pick([self.a, 1 - self.a], request.seed)]
        return Decision(letter, memory=request.view.observation + letter, columns={"output_tokens": 2})


@dataclass
class Ranking:
    likes: str = "a"

    def scores(self, ballots):
        return [[x.action == self.likes for x in candidates] for _, candidates in ballots]


class Values(Ranking):
    def __init__(self, table):
        self.table, self.calls = table, []

    def values(self, requests):
        self.calls.append([request.view.observation for request in requests])
        return [self.table.get(word, 0) for word in self.calls[-1]]


def steered(kind, game, base="random", **settings):
    return sparring.load_policy({"kind": kind, "base": base, **settings}, game)


def words(game, policy, episodes=1, **settings):
    steps = sparring.play(game, policy, episodes=episodes, **settings).steps
    return ["".join(steps["action"][steps["episode"] == episode]) for episode in range(episodes)]


def weights_at_each_check(potentials, **settings):
    policy = steered("particles", "maze", scorer=Values({}), threshold=0, n=len(potentials[0]), **settings)
    particles = [Particle(None)] * policy.n
    for now in potentials:
        yield weights(particles, now, policy.kl_coef)
        particles = policy.check(particles, now, 0)


def test_the_weights_of_the_authors_code():
    for case in reference_cases("rating/amc-weights"):
        lines = case["input"]["particles"]
        potentials = [
            [
                sum(x["rewards"][:t]) + (0 if x["terminated"] and t >= len(x["rewards"]) else x["values"][t - 1])
                for x in lines
            ]
            for t in range(1, case["input"]["steps"] + 1)
        ]
        settings = {"kl_coef" if key == "beta" else key: value for key, value in case["params"].items()}
        assert [*weights_at_each_check(potentials, **settings)] == [*map(pytest.approx, case["expected"])]


@pytest.mark.parametrize(("accumulate", "second"), [(True, 6 / 7), (False, 3 / 4)])
def test_gains_add_up_until_it_resamples(accumulate, second):
    potentials = [[900, 900 + log(2) / 2], [900, 900 + log(6) / 2]]
    found = weights_at_each_check(potentials, kl_coef=0.5, accumulate=accumulate)
    assert [x[1] for x in found] == pytest.approx([2 / 3, second])


def test_it_resamples_when_few_particles_count_or_at_its_steps():
    particles = [*map(Particle, "wxyz")]
    adaptive, fixed = (steered("particles", "maze", scorer=Values({}), n=4, resample_at=x) for x in (None, [1]))
    assert adaptive.check(particles, [9, 9, 0, 0], 0) == particles  # two of four count, which is not below a half
    assert adaptive.check(particles, [0, 9, 0, 0], 0) == [Particle("x", since=9)] * 4
    assert {*fixed.check(particles, [9, 9, 0, 0], 0)} <= {Particle("w", since=9), Particle("x", since=9)}


@pytest.mark.parametrize("values", [{"a": 0.2, "b": 1.3}, {"a": 1.5}], ids=["good", "bad"])
def test_the_filter_draws_from_the_enumerated_target_whatever_its_values(values):
    game, chances = Word({"b": 0.5, "ab": 0.5, "bb": 2}, length=2), {"a": 0.7, "b": 0.3}
    mass = {
        x + y: chances[x] * chances[y] * exp(game.pay.get(x, 0) + game.pay.get(x + y, 0))
        for x, y in product("ab", "ab")
    }
    policy = steered(
        "particles", game, Speller(0.7), scorer=Values(values), n=25, kl_coef=1, final="weight", resample_at=[1]
    )
    drawn = Counter(words(game, policy, 150))
    assert sum(abs(drawn[word] / 150 - x / sum(mass.values())) for word, x in mass.items()) / 2 < 0.15


def test_without_a_scorer_it_is_the_best_of_n_whole_episodes_and_searches_once():
    game, base = Word({"a": 1, "ba": 1, "bab": 1}), Speller()
    steps = sparring.play(game, steered("particles", game, base, n=4), episodes=200).steps
    assert sum(steps["reward"]) / 200 == pytest.approx(2 - (7 / 8) ** 4 - (1 / 4) ** 4, abs=0.1)
    assert steps["calls"].tolist() == [12, 0, 0] * 200
    assert sum(steps["output_tokens"]) == 2 * len(base.asked)


@pytest.mark.parametrize("settings", [{}, {"resample_at": [1, 2, 3, 4, 5]}], ids=["adaptive", "fixed"])
def test_values_find_what_whole_episodes_miss(settings):
    game, values = Word({"b" * 6: 1}, length=6), Values({"b" * length: 1 for length in range(6)})
    found = words(game, steered("particles", game, Speller(0.7), scorer=values, **settings), 6)
    assert found.count("b" * 6) >= 4  # 15 whole episodes find it one time in 90
    assert len(values.calls) == 5


def test_it_searches_again_when_the_episode_leaves_its_particle():
    steps = sparring.play("tic-tac-toe", "particles(base=random, n=2)", "random", episodes=10).steps
    own = steps["calls"][(steps["agent"] == steps["agent"][0]) & (steps["turn"] > 0)].tolist()
    assert 0 < own.count(0) < len(own) / 2


def test_alpha_uct_by_hand():
    node = Node(None, None, 0, parent=SimpleNamespace(visits=7), visits=2, value=-0.5)
    assert alpha_uct(node, 2) == pytest.approx(-0.5 + 2 * sqrt(log(8) / 3))


def test_the_tree_backs_up_the_maximum_and_judges_different_siblings_together():
    """All words under `a` are fair. Those under `b` are far worse but for one, which is the best."""
    game = Word({"a": -2, "b": -9, "bab": 8})
    values, base = Values({"b": 6.5, "ba": 6.5}), Speller()
    policy = steered("tree-search", game, base, scorer=values, n=12, worlds=1)
    steps = sparring.play(game, policy, episodes=1).steps
    assert steps["action"].tolist() == [*"bab"]
    assert [*map(sorted, values.calls)] == [["a", "b"], ["aa", "ab"], ["ba", "bb"]]
    assert (steps["calls"].tolist(), steps["scorer_calls"].tolist()) == ([len(base.asked), 0, 0], [6, 0, 0])


@pytest.mark.parametrize("likes", "ab")
def test_scores_without_values_decide_only_between_equal_rollouts(likes):
    game = Word({"aa": 1, "ba": 1}, length=2)
    policy = steered("tree-search", game, Speller(), scorer=Ranking(likes), n=12)
    assert words(game, policy, 3) == [likes + "a"] * 3


def test_more_worlds_see_through_chance():
    """Going on from level 2 is worth 1.6 against 0.5, but one world in five says otherwise."""
    requests = [
        Request(view=x.view(""), agent="player_0", seed=seed, branch=lambda s, x=x: x.branch("", s))
        for seed in range(40)
        for x in [SoloState(sparring.load_game("stopping"), 2)]
    ]
    one, many = (steered("tree-search", "stopping", n=12, worlds=worlds).act(requests) for worlds in (1, 6))
    assert [x.action for x in one].count("stop") >= 3
    assert {x.action for x in many} == {"go"}


@pytest.mark.parametrize("peeking", [False, True])
@pytest.mark.parametrize("scorer", [None, "exact-q"])
@pytest.mark.parametrize("kind", KINDS)
def test_in_kuhn_its_choice_does_not_depend_on_the_other_card(kind, scorer, peeking, monkeypatch):
    """With the queen, against a jack and against a king. A branch that copies the deal shows that this can fail."""
    game = sparring.load_game("kuhn")
    if peeking:
        monkeypatch.setattr(
            OpenSpielState, "branch", lambda x, agent, seed: OpenSpielState(game, x.spiel.clone(), seed)
        )
    choices = []
    for card in (0, 2):
        dealt = SimpleNamespace(
            agents=game.agents,
            start=lambda seed, card=card: OpenSpielState(
                game, game.spiel.new_initial_state().child(1).child(card), seed
            ),
        )
        policy = steered(kind, game, scorer=scorer, n=4)
        steps = sparring.play(dealt, policy, "random", episodes=12).steps
        choices.append(steps["action"][steps["turn"] == 0].tolist())
    assert (choices[0] != choices[1]) == peeking


@pytest.mark.parametrize("kind", KINDS)
def test_the_other_agents_are_played_by_others(kind):
    for move in "AC":
        policy = steered(kind, "trap", others=lambda view, move=move: move, n=20)
        assert {*sparring.play("trap", policy, episodes=2).steps["action"]} == {move}


@pytest.mark.parametrize("scorer", [None, Values({})], ids=["rollouts", "values"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_failed_call_costs_its_branch_only_and_is_counted(kind, scorer):
    game, base = Word({"a": 1, "aa": 1}, length=2), Speller(0.8, failing=0.2)
    steps = sparring.play(game, steered(kind, game, base, scorer=scorer, n=12), episodes=5).steps
    assert steps["action"].tolist() == ["a"] * 10
    assert sum(steps["calls"]) == len(base.asked)


@pytest.mark.parametrize("kind", KINDS)
def test_an_outage_is_never_scored(kind):
    """It would look like an end that costs nothing."""

    class DownAfterB(Speller):
        def decide(self, request):
            return Decision(None, error="Down.") if request.view.observation == "b" else super().decide(request)

    game = Word({"aa": -1, "ab": -1}, length=2)
    policy = steered(kind, game, DownAfterB(), scorer=Values({"a": -1, "b": -2}), n=12)
    assert words(game, policy)[0][0] == "a"
    with pytest.raises(SparringError, match=r"Every episode failed.*Down"):
        sparring.play(game, steered(kind, game, Speller(failing=1)), episodes=1)


@pytest.mark.parametrize("kind", KINDS)
def test_batches_do_not_matter_and_its_table_builds_it_again(kind):
    policy = steered(kind, "leduc", others="random", n=2, max_turns=3)
    again = sparring.load_policy(describe_policy(policy, kind), "leduc")
    first, second = (sparring.play("leduc", x, episodes=3, at_once=n).steps for x, n in ((policy, 9), (again, 1)))
    assert first.rows() == second.rows()


@pytest.mark.parametrize(
    ("game", "settings", "message"),
    [
        ("ipd", {}, "ipd cannot redraw what a player does not see"),
        ("gems", {}, "gems cannot redraw"),
        ("mini-hanabi", {}, "mini-hanabi cannot redraw"),
        (None, {}, "needs its game"),
        (SimpleNamespace(agents=["a"], start=None, score_group=list), {}, "in groups"),
        ("maze", {"scorer": "majority"}, "has `values`"),
        ("maze", {"resample_at": [2]}, "has `values`"),
        ("kuhn", {"others": SimpleNamespace(act=None, ended=print)}, "cannot play in a search"),
    ],
)
def test_what_cannot_be_searched_is_refused_at_once(game, settings, message):
    with pytest.raises(SparringError, match=message):
        steered("particles", game, **settings)


def test_values_must_be_numbers():
    with pytest.raises(SparringError, match="finite number"):
        words(Word({}), steered("tree-search", Word({}), scorer=Values({"a": float("nan")}), n=12))


def test_a_branch_of_an_open_array_game_has_its_own_state_and_rng():
    game = type("Lucky", (type(sparring.load_game("two-step")),), {})()
    game.advance = lambda states, actions, seeds: (states + 1, game.uniforms(seeds, 2), states > 0)
    state, moves = game.start(0), dict.fromkeys(game.agents, "A")
    state.step(moves)
    before = state.view("player_0")
    outcomes = [state.branch("player_0", seed).step(moves) for seed in (1, 1, 2)]
    assert outcomes[0] == outcomes[1] != outcomes[2]
    assert outcomes[0].terminated
    assert (state.view("player_0"), state.to_act()) == (before, game.agents)


def test_a_run_trains_the_value_of_its_particles_and_plays_with_them(tmp_path):
    settings = {"policy.kind": "particles", "policy.n": 3, "updates": 1, "data.episodes": 20, "evaluate.every": 0}
    sparring.train("maze-mc-value", out=tmp_path, settings=settings)
    whole, by_scorer = (
        sparring.play("maze", policy, episodes=2).steps
        for policy in (tmp_path, {"kind": "particles", "base": "random", "n": 3, "scorer": str(tmp_path)})
    )
    assert whole["scorer_calls"].tolist() == by_scorer["scorer_calls"].tolist()
    assert whole["scorer_calls"][0] > 0
