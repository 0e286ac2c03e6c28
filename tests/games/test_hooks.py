"""Optional hooks: read once from any object, refused if of the wrong type, and named if misspelt."""

import copy
import gc
import pickle
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import sparring
from sparring import Decision, Outcome, SparringError, View, load_game, load_policy
from sparring.games.base import GameInfo, StateInfo
from sparring.policies.base import PolicyInfo


class Flip:
    over = False

    def to_act(self):
        return [] if self.over else ["a"]

    def view(self, agent):
        return View(observation="Call it.", actions=["heads", "tails"])

    def step(self, actions):
        self.over = True
        return Outcome(rewards={"a": float(actions["a"] == "heads")}, terminated=True)


class Coin:
    __slots__ = ()
    agents = ("a",)

    def start(self, seed):
        return Flip()


class Heads:
    def act(self, requests):
        return [Decision("heads") for _ in requests]


@dataclass
class Unhashable(Coin):
    concurrency: int


@dataclass(frozen=True)
class Frozen(Coin):
    concurrency: int


@dataclass(slots=True)
class Slotted(Coin):
    concurrency: int


class Tupled(NamedTuple):
    concurrency: int
    agents = Coin.agents
    start = Coin.start


class Wrapped:
    def __init__(self, concurrency):
        self._inner = Frozen(concurrency)

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "_inner"), name)


def having(base, class_name="Mine", **attributes):
    return type(class_name, (base,), attributes)()


@pytest.mark.parametrize("kind", [Unhashable, Frozen, Slotted, Tupled, Wrapped])
def test_any_object_is_read_and_left_as_it_was(kind):
    game = kind(3)
    before = pickle.dumps(game)
    info = GameInfo(load_game(game))
    assert (info.concurrency, info.splits, info.score_group) == (3, (), None)
    assert pickle.dumps(game) == before
    assert pickle.loads(pickle.dumps(info)).concurrency == 3
    assert [GameInfo(kind(count)).concurrency for count in range(1, 50)] == [*range(1, 50)]  # their ids come again


def test_a_property_waits_until_it_is_used_and_is_then_read_once():
    reads = []
    game = load_game(having(Coin, task_count=property(lambda self: reads.append(1) or 7)))
    assert not reads
    assert [GameInfo(game).task_count for _ in range(3)] == [7, 7, 7]
    assert len(reads) == 1


def test_a_copy_and_a_game_that_is_loaded_again_are_read_afresh():
    game = load_game(Unhashable(2))
    twin = copy.copy(game)
    twin.concurrency = game.concurrency = 5
    assert (GameInfo(game).concurrency, GameInfo(twin).concurrency) == (2, 5)
    assert GameInfo(load_game(game)).concurrency == 5


def test_hooks_that_refer_to_their_game_do_not_keep_it_alive():
    game = having(Coin, score_group=lambda self, states: [])
    game.bots = {"own": game.score_group}
    assert GameInfo(load_game(game)).score_group([]) == []
    assert GameInfo(game).bots
    alive = weakref.ref(game)
    del game
    gc.collect()
    assert alive() is None


def test_a_state_is_read_as_it_changes():
    state = Flip()
    info = StateInfo(state)
    assert info.round is None
    state.round = 2
    assert info.round == 2


@pytest.mark.parametrize(
    ("name", "value", "wanted"),
    [
        ("return_bounds", 5, "two numbers"),
        ("return_bounds", (0, 1, 2), "two numbers"),
        ("worst_return", "-1", "a number"),
        ("scoring", "zero-sum", "one of win-loss, margin, solo, team"),
        ("concurrency", 0, "a whole number above 0"),
        ("cast", ["a"], "a dict"),
        ("score_group", True, "a method"),
    ],
)
def test_a_hook_of_the_wrong_type_is_refused_at_load_and_by_check(name, value, wanted):
    game = having(Coin, **{name: value})
    with pytest.raises(SparringError, match=f"In Mine, `{name}` is .*Make `{name}` {wanted}"):
        load_game(game)
    [problem] = sparring.check(game).problems
    assert problem.kind == "type"
    assert wanted in problem.fix


def test_numpys_numbers_are_numbers():
    game = load_game(having(Coin, return_bounds=np.array([0, 1]), task_count=np.int64(4), side_effects=np.True_))
    info = GameInfo(game)
    assert (info.return_bounds, info.task_count, info.side_effects) == ((0, 1), 4, True)


def test_a_common_word_is_refused_only_where_it_is_used():
    game = having(Coin, bots=3, teams=2, moves=10, name=None, split=lambda self: None, starts=[(0, 0)])
    assert sparring.play(game, having(Heads, forget=0.9, name=4), episodes=1).returns == {"a": 1}
    with pytest.raises(SparringError, match="`bots` is 3"):
        load_policy("bot:one", game)


@pytest.mark.parametrize(
    ("typed", "value", "meant"),
    [
        ("retrun_bounds", (0, 1), "return_bounds"),
        ("returnBounds", (0, 1), "return_bounds"),
        ("side_effect", True, "side_effects"),
        ("concurency", property(lambda self: 1 / 0), "concurrency"),
        ("socring", "solo", "scoring"),
        ("btos", {}, "bots"),
    ],
)
def test_a_misspelt_hook_is_named_once_at_load(typed, value, meant, caplog):
    game = having(Coin, **{typed: value})
    load_game(load_game(game))
    assert caplog.messages == [f"Mine has `{typed}`, which Sparring does not read. Did you mean `{meant}`?"]


def test_ordinary_attributes_are_left_alone(caplog):
    numbers = dict.fromkeys(["round", "n_rounds", "task_counter", "best_return", "decision", "cost", "storing"], 1)
    lists = {name: ["x"] for name in ("movies", "cats", "names", "return_bound")}
    load_game(having(Coin, **numbers, **lists, adapter=print, team={}, _concurency=2))
    load_game(having(Coin, worst_return=0, worst_retrun=0))
    load_policy(having(Heads, probability=print, weight=print, ender=print))
    assert not caplog.messages
    assert not list(StateInfo(having(Flip, closed=print, keys=print, tasks="x", forfeits=print)).misspellings())


def test_check_names_the_misspellings_of_a_game_its_state_and_the_policy(caplog):
    game = having(Coin, "Typed", worst_retrun=0, start=lambda self, seed: having(Flip, windup=lambda self: Outcome()))
    checked = sparring.check(game, episodes=1, policy=having(Heads, probabilites=lambda self, requests: None))
    meant = [note.rpartition(" ")[2] for note in checked.notes if "Did you mean" in note]
    assert (checked.problems, meant) == ([], ["`worst_return`?", "`probabilities`?", "`wind_up`?"])
    assert not caplog.text


def test_check_refuses_a_states_hook_of_the_wrong_type():
    [problem] = sparring.check(having(Coin, start=lambda self, seed: having(Flip, forfeit=-1)), episodes=1).problems
    assert (problem.kind, problem.message) == ("type", "In Mine, `forfeit` is -1.")


@pytest.mark.parametrize(
    ("policy", "needs"),
    [("random", False), (lambda view: "up", False), ("bot:solver", False), (Heads(), True), ("predictor", True)],
)
def test_only_a_policy_that_is_known_to_be_scripted_needs_no_fixed_batches(policy, needs):
    assert PolicyInfo(load_policy(policy, "maze")).needs_fixed_batches is needs
