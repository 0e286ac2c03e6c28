import random

import numpy as np
import pytest

import sparring
from sparring import Decision, Outcome, SparringError, View
from sparring.play.config import EpisodeSpec, RolloutConfig
from sparring.play.runner import play_out
from tests.helpers import Script


class Bonus:
    """`b` is paid before it has moved, `a` moves twice in a row, and the game is then cut off."""

    agents = ("a", "b")

    def __init__(self, last=4):
        self.last = last

    def start(self, seed):
        state = Bonus(self.last)
        state.order = ["a", "a", "b"]
        return state

    def to_act(self):
        return self.order[:1]

    def view(self, agent):
        return View(observation="", actions=["go"])

    def step(self, actions):
        self.order.pop(0)
        rewards = {"b": 1} if self.order else {"a": 2, "b": self.last}
        return Outcome(rewards=rewards, truncated=not self.order, metrics={"left": len(self.order)})


def once(game, *moves, **options):
    return sparring.play(game, Script(*moves), episodes=1, **options)


def test_every_seat_gets_its_reward():
    steps = once("tic-tac-toe", *"03142").steps
    assert steps["reward"].tolist() == [0, 0, 0, -1, 1]
    assert steps["terminated"].tolist() == [False, False, False, True, True]
    assert once("kuhn", "pass", "bet", "pass").steps["reward"].tolist() == [0, 1, -1]


def test_an_early_reward_joins_the_first_row():
    played = once(Bonus(), "go", "go", "go")
    assert played.steps["reward"].tolist() == [0, 2, 6]
    assert played.steps["truncated"].tolist() == [False, True, True]
    assert [(r["return"], r["outcome"], r["left"]) for r in played.results.rows()] == [
        (2, "truncated", 0),
        (6, "truncated", 0),
    ]


@pytest.mark.parametrize(("game", "returns"), [("leduc", [-13, 13]), ("tic-tac-toe", [-1, 1])])
def test_a_forfeit_pays_the_worst_and_a_seat_that_never_moved_has_a_result(game, returns):
    played = once(game, "nonsense")
    assert played.results["return"].tolist() == returns
    assert played.results["outcome"].tolist() == ["forfeit"] * 2
    assert played.results["decisions"].tolist() == [1, 0]
    [row] = played.steps.rows()
    assert (row["invalid"], row["action"], row["response"], row["reward"]) == (True, None, "nonsense", returns[0])


def test_a_forfeit_in_a_team_game_takes_back_everybodys_points():
    played = sparring.play("mini-hanabi", lambda view: "play 0", lambda view: None, episodes=10)
    assert set(played.results["return"]) == set(played.steps["reward"]) == {0}


def test_retries_are_bounded_and_counted():
    played = once("kuhn", None, "what", "bet", "no", "no", "no", retries=2)
    assert played.steps["action"].tolist() == [None, None, "bet", None, None, None]
    assert played.returns == {"player_0": 2, "player_1": -2}
    assert [own.invalid_rate() for own in played.results.split("agent").values()] == [2 / 3, 1]


def test_only_the_offender_retries_a_simultaneous_action():
    steps = once("openspiel:matrix_rps", "Lizard", "Rock", "Paper", retries=1).steps
    assert steps["agent"].tolist() == ["player_0", "player_1", "player_0"]
    assert (steps["reward"].tolist(), set(steps["tick"])) == ([0, -1, 1], {0})


def test_a_substitute_is_legal_and_marked():
    steps = sparring.play("kuhn", lambda view: "raise", episodes=20, invalid="random").steps
    assert (set(steps["action"]), set(steps["response"]), set(steps["invalid"])) == ({"pass", "bet"}, {"raise"}, {True})


def test_max_turns_truncates():
    played = sparring.play("connect-four", "random", episodes=1, max_turns=3)
    assert (played.steps["truncated"].tolist(), played.steps["terminated"].any()) == ([False, True, True], False)


def test_each_seat_keeps_its_own_memory_and_words():
    class Talker(Script):
        def act(self, requests):
            return [
                Decision(d.action, columns={"response": "SECRET"}, memory=requests[0].agent)
                for d in super().act(requests)
            ]

    sparring.play("kuhn", talker := Talker("pass", "bet", "bet"), episodes=1)
    assert [request.memory for request in talker.requests] == [None, None, "player_0"]
    assert "SECRET" not in repr([request.view for request in talker.requests])


def test_a_group_shares_its_seed_but_not_its_draws():
    sparring.play("kuhn", script := Script(*["bet"] * 160), episodes=80, group_size=4)
    cards = np.array([request.view.observation for request in script.requests[:80]]).reshape(20, 4)
    assert (cards == cards[:, :1]).all()
    assert len(set(cards[:, 0])) == 3
    assert len({request.seed for request in script.requests}) == 160


def test_episodes_do_not_depend_on_batching_or_global_generators():
    expected = sparring.play("leduc", "random", "mcts:5", episodes=12).steps.rows()
    random.seed(1)
    np.random.seed(1)
    assert sparring.play("leduc", "random", "mcts:5", episodes=12, at_once=5).steps.rows() == expected
    assert sparring.play("leduc", "random", "mcts:5", episodes=12, seed=1).steps.rows() != expected


def test_sampled_returns_agree_with_the_exact_value():
    results = sparring.play("kuhn", "random", episodes=8000).results.split("agent")["player_0"]
    assert results.standard_error() == pytest.approx(1.4524 / 8000**0.5, rel=0.05)  # the variance is 2.125 - 0.125^2
    assert results.mean_return() == pytest.approx(0.125, abs=3 * results.standard_error())


@pytest.mark.parametrize(
    ("game", "policies", "options", "message"),
    [
        (Bonus(float("nan")), ["random"], {}, "gave 'b' the reward nan"),
        (Bonus(), [lambda view: None], {}, "does not say what that costs"),
        ("kuhn", ["random"] * 3, {}, "one for each of 2"),
        ("kuhn", ["random"], {"episodes": 0}, "positive multiple"),
        ("kuhn", ["random"], {"invalid": "skip"}, "'forfeit' or 'random'"),
    ],
)
def test_errors(game, policies, options, message):
    with pytest.raises(SparringError, match=message):
        sparring.play(game, *policies, **options)


def test_a_fork_gives_each_action_back_to_the_agent_that_made_it():
    game, rollout_config = sparring.load_game("openspiel:matrix_rps"), RolloutConfig(retries=1)
    seats = dict.fromkeys(game.agents, ("script", script := Script("?", "Rock", "Paper", "Scissors")))
    [parent] = play_out([EpisodeSpec(game, seats, 0, 0, 0)], rollout_config, forkable=True)
    [branch] = play_out([parent.fork(2, 1, prefix=[7])], rollout_config)
    assert [(row["agent"][-1], row["action"]) for row in branch.rows] == [("0", None), ("1", "Rock"), ("0", "Scissors")]
    assert [request.prefix for request in script.requests] == [(), (), (), [7]]
