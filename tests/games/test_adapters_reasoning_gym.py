"""Reasoning Gym's generators against the bare library. Its import alone takes seconds, so all of this is slow."""

import json
import pickle

import pytest

import sparring
from sparring import SparringError, load_game
from sparring.core import registry
from sparring.games.adapters.reasoning_gym import _EVALUATED, _PARSED, load_reasoning_gym
from sparring.games.adapters.rng_isolation import RngIsolation
from sparring.games.base import on_split

SUMS = "reasoning-gym:chain_sum(min_terms=2, max_terms=2, min_digits=1, max_digits=1)"
SOLUTIONS = {  # where an entry has no `answer`
    "graph_color": lambda metadata: json.dumps(metadata["possible_answer"]),
    "propositional_logic": lambda metadata: metadata["example_answer"],
    "rubiks_cube": lambda metadata: metadata["example_correct_answer"],
}
UNSOLVED = {"boxnet", "rush_hour"}  # the library gives no solution
pytestmark = pytest.mark.slow


def question(state):
    return state.view("player_0").observation


def score(state, reply):
    outcome = state.step({"player_0": reply})
    assert outcome.terminated
    return outcome.rewards["player_0"]


def entry_of(name, state):
    """The library's own entry, by the number in the task's name."""
    number = int(state.task.partition("-")[2])
    with RngIsolation(number, quiet=True).entered():
        data = load_reasoning_gym().create_dataset(name, seed=number, size=1)
        return data, data[0]


def test_every_generator_poses_and_scores_as_the_library_does(subtests):
    names = load_reasoning_gym().factory.DATASETS.keys() - {"composite"}
    assert len(names) >= 100
    for name in sorted(names):
        with subtests.test(name):
            game = load_game(f"reasoning-gym:{name}")
            data, entry = entry_of(name, game.start(0))
            assert question(game.start(0)) == entry["question"]
            wrong = "[]" if name == "boxnet" else "7"
            assert score(game.start(0), f"<answer>{wrong}</answer>") == data.score_answer(wrong, entry)
            if name not in UNSOLVED:
                answer = SOLUTIONS[name](entry["metadata"]) if name in SOLUTIONS else entry["answer"]
                assert score(game.start(0), f"Let me see.\n<answer>{answer}</answer>") == 1


def test_an_answer_on_which_the_library_raises_is_a_forfeit():
    played = sparring.play("reasoning-gym:boxnet", lambda view: "7", episodes=2)
    assert (list(played.results["outcome"]), played.returns) == (["forfeit"] * 2, {"player_0": 0})


def test_the_splits_share_no_question_even_where_there_are_few():
    train = load_game(SUMS)
    test = on_split(train)
    seen, held = ({question(game.start(seed)) for seed in range(1000)} for game in (train, test))
    assert not seen & held
    assert 190 <= len(seen | held) <= 200  # 10 digits, 2 signs and 10 digits
    assert 20 < len(held) < 60
    for copy in (load_game(registry.describe("game", test)), pickle.loads(pickle.dumps(test))):
        assert question(copy.start(3)) == question(test.start(3))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("<answer>99</answer> No, <answer> {} </answer>", 1), (" {}\n", 1), ("<answer>x</answer> {}", 0)],
)
def test_the_answer_is_in_the_last_tags_or_else_is_the_whole_reply(reply, expected):
    def adder(view):
        left, sign, right = view.observation.split()[-4:-1]
        return reply.format(int(left) + int(f"{sign}{right}"))

    assert set(sparring.play(SUMS, adder, episodes=10).results["return"]) == {expected}


@pytest.mark.parametrize("name", sorted(_EVALUATED | _PARSED))
def test_an_answer_is_not_run_as_code(name, tmp_path):
    game, mark = load_game(f"reasoning-gym:{name}"), tmp_path / "mark"
    answer = f"open({str(mark)!r}, 'w').close()"
    assert score(game.start(0), answer) == 0
    assert not mark.exists()
    data, entry = entry_of(name, game.start(0))
    data.score_answer(answer, entry)
    assert mark.exists()  # as the library alone would run it


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("chain_sums", "Did you mean 'chain_sum'"),
        ("composite", "only mixes other generators"),
        ("chain_sum(max_term=3)", "Did you mean 'max_terms'"),
        ("chain_sum(min_terms=0)", "min_terms must be positive"),
        ("chain_sum(seed=1)", "takes no seed"),
        ("chain_sum(split=dev)", "split: input should be 'train' or 'test'"),
    ],
)
def test_refusals(spec, words):
    with pytest.raises(SparringError, match=words):
        load_game(f"reasoning-gym:{spec}")


def test_one_question_makes_only_one_split():
    game = load_game("reasoning-gym:count_primes(min_n=1, max_n=1)")
    with pytest.raises(SparringError, match="too few different questions"):
        [on_split(game, split).start(0) for split in game.splits]
