"""Repeated rock-paper-scissors, and the policies that play only that."""

import csv
import ctypes
import subprocess
import sys
from random import Random

import pyspiel
import pytest

import sparring
from sparring import Decision, Request, SparringError, load_game, load_policy
from sparring.arena.rrps import can_duel, duel
from sparring.games.matrix.rrps import ACTIONS
from sparring.play.config import EpisodeSpec, RolloutConfig, episode_specs
from sparring.play.runner import play_out, run
from sparring.policies.loading import load_policy_mapping
from tests.helpers import reference_file

BOTS = list(load_game("rrps").bots)
each_player = pytest.mark.parametrize("player", ["bot:greenberg", "predictor", "q-learner"])


def throw(state, first, second):
    return state.step({"player_0": first, "player_1": second})


def moves(episode, agent):
    return [row["action"] for row in episode.rows if row["agent"] == agent and not row["invalid"]]


def plans_for(game, *policies, episodes=1):
    game = load_game(game)
    return episode_specs([(game, load_policy_mapping(policies, game))], episodes, 1, 0)


def replies(player, opponent, throws):
    """The player's actions and points against a function of the throws so far, each as (its own, the other's)."""
    policy, state, memory = load_policy(player), load_game(f"rrps(rounds={throws})").start(0), None
    history, points = [], []
    for seed in range(throws):
        [decision] = policy.act([Request(view=state.view("player_0"), agent="player_0", seed=seed, memory=memory)])
        other, memory = opponent(history) % 3, decision.memory
        points.append(throw(state, decision.action, ACTIONS[other]).rewards["player_0"])
        history.append((other, ACTIONS.index(decision.action)))
    return [move for _, move in history], points


def test_the_payoffs_are_those_of_openspiel():
    for first in range(3):
        for second in range(3):
            (theirs := pyspiel.load_game("matrix_rps").new_initial_state()).apply_actions([first, second])
            ours = throw(load_game("rrps(rounds=1)").start(0), ACTIONS[first], ACTIONS[second])
            assert (list(ours.rewards.values()), ours.terminated) == (theirs.returns(), True)


def test_a_view_shows_the_last_throws_from_its_own_side():
    state = load_game("rrps(rounds=7, recall=2)").start(0)
    assert "7 throws" in state.view("player_0").rules
    for pair in ("rock", "rock"), ("rock", "paper"), ("scissors", "paper"):
        throw(state, *pair)
    assert state.view("player_0").observation == "You played rock against paper, then scissors against paper."
    assert state.view("player_1").observation == "You played paper against rock, then paper against scissors."
    with pytest.raises(SparringError, match="player_1 cannot play 'well'"):
        throw(state, "rock", "well")
    assert state.forfeit(["player_1"]).rewards == {"player_0": 4, "player_1": -4}
    with pytest.raises(SparringError, match="is over"):
        throw(state, "rock", "rock")


def test_the_splits_divide_the_bots():
    splits = load_game("rrps").bot_splits
    assert (len(splits["train"]), len(splits["test"])) == (33, 10)
    assert sorted(splits["train"] + splits["test"]) == BOTS


def test_a_bot_in_the_second_seat_plays_as_in_openspiel_itself():
    class Noting:
        def act(self, requests):
            seeds.extend(request.seed for request in requests)
            return bot.act(requests)

    seeds, bot = [], load_policy("bot:iocainebot", "rrps")
    [episode] = play_out(plans_for("rrps(rounds=60, recall=3)", "random", Noting()), RolloutConfig())
    state = pyspiel.load_game("repeated_game(stage_game=matrix_rps(),num_repetitions=60)").new_initial_state()
    theirs = pyspiel.make_roshambo_bot(1, "iocainebot")
    for seed, first in zip(seeds, moves(episode, "player_0"), strict=True):
        ctypes.CDLL(None).srandom(seed % 2**31)
        state.apply_actions([ACTIONS.index(first), theirs.step(state)])
    assert [ACTIONS[move] for move in state.history()[1::2]] == moves(episode, "player_1")


def test_greenberg_earns_what_the_paper_says():
    path = reference_file("rating/data/rrps-crosstable.csv")
    published = next(row for row in csv.DictReader(path.read_text().splitlines()) if row["agent"] == "greenberg")
    found = sparring.population("rrps", "bot:greenberg", episodes=1, split="test")
    gaps = [abs(figure.mean - float(published[bot])) for bot, figure in found.against.items()]
    assert sum(gaps) / len(gaps) < 45  # an episode's spread is about 30, and the returns range from 0 to 900


def test_no_order_or_batch_changes_an_episode_and_the_fast_path_agrees():
    game = load_game("rrps(rounds=40, recall=2)")
    names = [*(f"bot:{bot}" for bot in BOTS), *["predictor", "q-learner"] * 3]
    seats = {name: (name, load_policy(name, game)) for name in names}
    pairs = zip(names, [*names[2:], *names[:2]], strict=True)
    specs = [EpisodeSpec(game, {"player_0": seats[a], "player_1": seats[b]}, i, i, 7) for i, (a, b) in enumerate(pairs)]
    plain = run(specs, RolloutConfig()).results.rows()
    assert all(can_duel(planned, RolloutConfig()) for planned in specs)
    assert duel(specs, RolloutConfig()).rows() == plain
    Random(0).shuffle(specs)
    assert sorted(duel(specs, RolloutConfig(at_once=3)).rows(), key=lambda row: row["episode"]) == plain


def test_the_fast_path_leaves_to_the_runner_what_needs_its_rules():
    class Cheat(type(load_policy("q-learner"))):
        def act(self, requests):
            return [Decision("well")] * len(requests)

    assert not can_duel(*plans_for("rrps", "predictor"), RolloutConfig(max_turns=1999))
    assert not can_duel(*plans_for("rrps", "predictor", "random"), RolloutConfig())
    assert not can_duel(*plans_for("rrps", "predictor", Cheat()), RolloutConfig())


@each_player
def test_a_branch_goes_on_from_the_mind_as_it_was(player):
    [_, episode] = play_out(
        plans_for("rrps(rounds=40)", player, "bot:switchbot", episodes=2), RolloutConfig(), forkable=True
    )
    forks = [episode.fork(turn, number) for turn, number in [(41, 1), (40, 2), (40, 1)]]
    same, other, again = play_out(forks, RolloutConfig())
    assert same.rows == again.rows == episode.rows  # under its old number it has its old seeds
    assert moves(other, "player_1")[:20] == moves(episode, "player_1")[:20]
    assert moves(other, "player_1") != moves(episode, "player_1")


@each_player
def test_the_other_agents_retries_and_outages_change_no_action(player):
    class Clumsy:
        def act(self, requests):
            return list(map(self.decide, requests))

        def decide(self, request):
            if request.episode == 0 and request.memory == 20:
                return Decision(None, error="Down.")
            done = request.memory or 0
            slip = (request.episode, done) in slips and not slips.remove((request.episode, done))
            return Decision("well" if slip else ACTIONS[done % 3], memory=done + (not slip))

    played = []
    for slips in [], [(1, 5), (2, 5), (2, 12)]:
        episodes = play_out(plans_for("rrps(rounds=30)", player, Clumsy(), episodes=4), RolloutConfig(retries=1))
        played.append([moves(episode, "player_0") for episode in episodes[1:]])
        assert (slips, [episode.outcome for episode in episodes]) == ([], ["failed", *["finished"] * 3])
    assert played[0] == played[1]


def test_short_and_long_games_do_not_crash_the_process():
    code = """if True:
        import sparring
        for throws in (1, 20, 100, 500, 1500):
            sparring.play(f"rrps(rounds={throws})", "bot:greenberg", "bot:pibot", episodes=1)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_what_cannot_work_is_refused():
    with pytest.raises(SparringError, match="at most 10,000 throws"):
        load_policy("bot:greenberg", "rrps(rounds=10001)")
    with pytest.raises(SparringError, match="loaded for a shorter game"):
        sparring.play("rrps(rounds=1001)", load_policy("bot:rockbot", "rrps"), episodes=1)
    with pytest.raises(SparringError, match="plays only rrps"):
        sparring.play("kuhn", "predictor")
    throw(state := load_game("rrps").start(0), "rock", "rock")
    with pytest.raises(SparringError, match="must see every throw"):
        load_policy("predictor").act([Request(view=state.view("player_0"), agent="player_0")])


def test_a_table_learns_to_beat_a_bot(tmp_path):
    settings = {"game": "rrps(rounds=4)", "updates": 12, "episodes": 16, "evaluate.every": 0}
    settings["roles"] = {"rock": {"agents": ["player_1"], "policy": "bot:rockbot", "train": False}}
    trained = sparring.train("kuhn-table", out=tmp_path / "run", settings=settings)
    assert sparring.play("rrps(rounds=4)", trained.path, "bot:rockbot", episodes=50).returns["player_0"] > 2


def test_the_q_learner_reaches_the_values_of_the_bellman_equation():
    """Against rock the best is 1 for ever, worth 1 / (1 - 0.5) = 2. So the actions are worth 0, 1 and -1, plus 1."""
    player = load_policy("q-learner(recall=0, learning_rate=0.5, gamma=0.5, epsilon=1)")
    mind, last = player.mind(1), None
    for seed in range(300):
        last = (*mind([(last, seed)]), 0)
    assert mind.learners[0].learnt == {(): pytest.approx((1, 2, 0), abs=1e-4)}


def test_the_q_learner_needs_its_recall():
    def cycle(history):
        return [0, 0, 1, 1][len(history) % 4]  # the last throw does not tell the next, and the last two do

    late = [sum(replies(f"q-learner(recall={k}, epsilon=0, gamma=0)", cycle, 400)[1][-100:]) for k in (0, 2)]
    assert late[0] <= 50 < 95 <= late[1]


def test_the_q_learner_trains_on_the_train_split_and_then_keeps_its_table(monkeypatch):
    monkeypatch.setattr(type(load_game("rrps")), "bot_splits", {"train": ["rockbot"], "test": ["copybot"]})
    player = load_policy("q-learner(recall=0, training=1, epsilon=0, learning_rate=0.5)")
    assert replies(player, lambda history: 2, 30)[0][::29] == [1, 0]  # paper, until scissors teach it rock
    assert {sparring.play("rrps(rounds=1)", player, episodes=20).steps["action"][row] for row in range(40)} == {"paper"}


@pytest.mark.parametrize(
    "opponent",
    [
        lambda history: [0, 0, 1, 2, 1, 1, 0, 2, 2, 2, 1][len(history) % 11],
        lambda history: history[-2][1] + 1 if len(history) > 1 else 0,
        lambda history: history[-1][0] + history[-1][1] if history else 0,
        lambda history: max(range(3), key=[theirs for _, theirs in history].count) + 1,
    ],
    ids=["a long cycle", "beats the move before last", "adds both moves", "beats the commonest move"],
)
def test_the_predictor_learns_a_rule(opponent):
    assert sum(replies("predictor", opponent, 200)[1][-100:]) >= 90


def test_the_predictor_follows_a_change_of_rule():
    assert sum(replies("predictor", lambda history: len(history) // 100, 200)[1]) >= 170


def test_the_predictor_plays_on_past_the_throws_that_it_remembers():
    points = replies("predictor", lambda history: history[-1][1] if history else 0, 1100)[1]
    assert sum(points[-150:]) >= 145
