from collections import Counter
from dataclasses import dataclass, field

import pytest

import sparring
from sparring import Outcome, SparringError, View
from sparring.core.seeding import pick, uniform
from sparring.play.replay import TRIES, Replay
from tests.helpers import Script


@dataclass
class Urn:
    """An urn holds 80% or 20% of red balls. After two draws, of which it sees only the last, the agent says which."""

    started: list = field(default_factory=list)
    open: int = 0
    agents = ("a",)

    def start(self, seed):
        self.started.append(seed)
        self.open += 1
        return Drawing(self, seed, (0.8, 0.2)[pick([1, 1], seed)])


@dataclass
class Drawing:
    game: Urn
    seed: int
    red: float
    draws: int = 0

    def to_act(self):
        return ["a"]

    def view(self, agent):
        seen = ("red" if uniform(self.seed, self.draws) < self.red else "blue") if self.draws else "nothing"
        return View(observation=seen, actions=["draw"] if self.draws < 2 else ["0.8", "0.2"])

    def step(self, actions):
        self.draws += 1
        return Outcome(rewards={"a": actions["a"] == str(self.red)}, terminated=self.draws > 2)

    def close(self):
        self.game.open -= 1


class Wheel(Urn):
    """It shows a number that never comes again, from its `first` turn on."""

    first = 0

    def start(self, seed):
        state = super().start(seed)
        state.view = lambda agent: View(observation=str(seed * (state.draws >= self.first)), actions=["draw"])
        return state


def test_hidden_things_are_drawn_from_their_posterior():
    game, script = Urn(), Script("draw", "no move", "draw", "0.8")
    sparring.play(game, script, episodes=1, retries=1)
    [real], last = game.started, script.requests[-1]
    odds = 4.0 ** sum(1 if x.view.observation == "red" else -1 for x in (script.requests[1], last))
    branches = [last.branch(seed) for seed in range(500)]
    assert {x.view("a") for x in branches} == {last.view}
    assert Counter(x.red for x in branches)[0.8] / 500 == pytest.approx(odds / (1 + odds), abs=0.05)
    assert real not in game.started[1:]
    assert game.open == 500


@pytest.mark.parametrize("kind", ["particles", "tree-search"])
def test_a_search_by_replay_does_not_know_the_real_urn_and_closes_what_it_starts(kind):
    class Rigged(Urn):
        """The real episodes show two red balls, whichever urn they have."""

        def start(self, seed):
            state = super().start(seed)
            if len(self.started) <= 10:
                state.seed, state.red = two_reds, self.red
            return state

    two_reds, choices = next(x for x in range(999) if max(uniform(x, 1), uniform(x, 2)) < 0.2), []
    for red in (0.8, 0.2):
        (game := Rigged()).red = red
        policy = sparring.load_policy(f"{kind}(base=random, n=4)", Urn())
        choices.append(sparring.play(game, policy, episodes=10).steps["action"].tolist())
        assert game.open == 0
    assert choices[0] == choices[1]


def test_among_many_tasks_it_tries_only_those_that_look_alike():
    def reward(reply, answer):
        return float(reply == answer)

    game = sparring.Task([{"prompt": f"Question {x // 2}", "answer": str(x)} for x in range(200)], reward)
    view, start, starts = game.start(14).view("player_0"), game.start, []
    game.start = lambda seed: starts.append(seed) or start(seed)
    Replay(game, [], view)(0)
    starts.clear()
    assert {Replay(game, [], view)(seed).task for seed in range(20)} == {start(14).task, start(15).task}
    assert len(starts) == 20


def test_a_game_whose_start_never_repeats_is_refused():
    with pytest.raises(SparringError, match=f"Wheel did not show the same start again in {TRIES} tries"):
        sparring.load_policy("particles(base=random)", game := Wheel())
    assert (len(game.started), game.open) == (1 + TRIES, 0)


def test_once_no_replay_fits_the_base_plays_on_and_says_so(caplog):
    (game := Wheel()).first = 1
    steps = sparring.play(game, "particles(base=random, n=3)", episodes=1).steps
    assert (steps["calls"].tolist(), steps["failed_branches"].tolist()) == ([9, 1, 1], [0, 1, 0])
    assert len(game.started) < TRIES + 20
    assert "No replay looked like the episode" in caplog.text
