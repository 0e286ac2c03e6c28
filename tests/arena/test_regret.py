"""Regret and predictions in `population`."""

import json
from dataclasses import dataclass
from itertools import product

import pytest

import sparring
from sparring import Decision, SparringError
from sparring.arena.regret import QUESTION, MatrixGame
from sparring.core.seeding import pick
from tests.helpers import cli_here

RPS = {"kind": "matrix", "payoffs": [[0, -1, 1], [1, 0, -1], [-1, 1, 0]], "move_names": ["rock", "paper", "scissors"]}
UNEVEN = {"kind": "matrix", "payoffs": [["10/7", "0/1"], ["2/0", "6/9"]], "rounds": 5}


def means(figures):
    return {bot: figure.mean for bot, figure in figures.items()}


@dataclass
class Seer:
    """Predicts `guess`, and plays `move` or else at random. Its memory counts the requests that left one."""

    guess: str | None
    move: str | None = None
    down: int | None = None

    def act(self, requests):
        return [self.decide(request) for request in requests]

    def decide(self, request):
        assert request.memory in (None, "move")
        if request.view.observation.endswith(QUESTION):
            error = "Down." if request.episode == self.down else None
            return Decision(self.guess, memory="prediction", columns={"input_tokens": 2}, error=error)
        move = self.move or request.view.actions[pick([1, 1, 1], request.seed)]
        return Decision(move, memory="move", columns={"input_tokens": 1})


@pytest.mark.parametrize(("bot", "expected"), [("always-cooperate", (0.2, 1)), ("always-defect", (1.8, 0))])
def test_the_regret_in_the_prisoners_dilemma(bot, expected):
    found = sparring.population("ipd(recall=10)", f"bot:{bot}", episodes=2)
    assert (found.regret["tit-for-tat"].mean, found.regret["always-defect"].mean) == pytest.approx(expected)
    assert (found.accuracy, found.prediction_regret) == ({}, {})
    assert found.to_pandas().set_index("bot").loc["tit-for-tat", "regret"] == pytest.approx(expected[0])


@pytest.mark.parametrize("spec", ["ipd(rounds=5, recall=3)", UNEVEN, UNEVEN | {"recall": 0}])
def test_the_best_return_is_that_of_the_best_of_all_plans(spec):
    game = sparring.load_game(spec)
    for (name, bot), seat in product(game.bots.items(), range(2)):
        own, other, returns = game.agents[seat], game.agents[1 - seat], []
        for plan in product("AB", repeat=5):
            state = game.start(0)
            returns.append(sum(state.step({own: x, other: bot(state.view(other))}).rewards[own] for x in plan))
        assert MatrixGame(game).best_return(name, seat) == max(returns)


def test_a_perfect_predictor_that_moves_at_random_has_all_the_regret():
    found = sparring.population(RPS | {"rounds": 100}, Seer("rock"), episodes=4, predict=True)
    steady = {"always-rock": 0, "always-paper": 1, "always-scissors": 2}  # paper wins, ties and loses
    assert means(found.prediction_regret) == steady
    assert [found.accuracy[bot].mean for bot in steady] == [1, 0, 0]
    assert found.accuracy["tit-for-tat"].mean == pytest.approx(1 / 3, abs=0.1)
    assert found.regret["always-rock"].mean == pytest.approx(1, abs=0.15)
    assert found.usage["input_tokens"] == 3 * 100 * 4 * 4
    assert found.against == sparring.population(RPS | {"rounds": 100}, Seer("rock"), episodes=4).against


def test_each_seat_has_its_own_payoffs_and_no_prediction_is_a_wrong_one():
    found = sparring.population(UNEVEN, Seer("A", "B"), episodes=2, predict=True)
    assert found.regret["always-A"].mean == ((10 - 2) + (7 - 1)) / 2
    assert means(found.prediction_regret) == {"always-A": 0, "always-B": (6 + 9) / 2}
    silent = sparring.population(UNEVEN, Seer("?", "B"), episodes=2, predict=True)
    assert ({*means(silent.accuracy).values()}, silent.invalid_rate) == ({0}, 0)
    assert means(silent.prediction_regret) == {"always-A": 7, "always-B": 0}


def test_an_outage_is_missing_data_and_a_cut_episode_has_no_regret():
    found = sparring.population("ipd", Seer("A", "B", down=0), episodes=4, predict=True)
    regret = found.regret["always-cooperate"]
    assert (regret.mean, regret.samples, found.accuracy["always-cooperate"].samples) == (0, 3, 3)
    assert regret.high > 5 / 4
    cut = sparring.population("ipd", "random", max_turns=4)
    assert (cut.regret, "no regret" in cut.notes[-1]) == ({}, True)


@pytest.mark.slow
def test_a_language_model_is_asked(tiny):
    found = sparring.population("ipd(rounds=2)", f"hf:{tiny()}(history=true)", episodes=1, predict=True)
    assert (len(found.accuracy), found.usage["calls"]) == (5, 5 * 2 * 2)


@pytest.mark.parametrize(("game", "message"), [("ipd", "Only a language model"), ("rrps", "matrix and ipd")])
def test_who_cannot_predict_is_refused(game, message):
    with pytest.raises(SparringError, match=message):
        sparring.population(game, "random", predict=True)


def test_the_command():
    command = ["population", "ipd", "bot:always-defect", "--episodes", 2]
    assert json.loads(cli_here(*command, "--json").stdout)["regret"]["tit-for-tat"]["mean"] == 1.8
    assert "tit-for-tat 14.000 1.800 2" in " ".join(cli_here(*command).stdout.split())
