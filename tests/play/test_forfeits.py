"""What a player brought about counts against it, whatever the game says or fails to say of that."""

import json
import threading
from dataclasses import dataclass

import pytest

import sparring
from sparring import Decision, Outage, Outcome, SparringError, Steps, Task, View
from tests.helpers import Script

FULL = Decision(None, truncated="The context is full.")


@dataclass
class Deciding:
    """Like a plain function of the observation, but it may give a whole decision."""

    function: object

    def act(self, requests):
        moves = [self.function(request.view.observation) for request in requests]
        return [move if isinstance(move, Decision) else Decision(move) for move in moves]


class Echo:
    """Say the number. What `read` cannot read makes the game crash."""

    agents, task_count = ("a",), 40

    def __init__(self, wrong=0, read=int, forfeit=None):
        self.wrong, self.read, self.priced = wrong, read, forfeit

    def start(self, seed):
        state = Echoing(self, seed % 40)
        if self.priced:
            state.forfeit = self.priced
        return state


@dataclass
class Echoing:
    game: Echo
    number: int

    def to_act(self):
        return ["a"]

    def view(self, agent):
        return View(observation=str(self.number))

    def step(self, actions):
        right = self.game.read(actions["a"]) == self.number
        return Outcome(rewards={"a": 1 if right else self.game.wrong}, terminated=True)


def knows_21(otherwise, write=str):
    return Deciding(lambda number: write(int(number)) if int(number) < 21 else otherwise)


def broken(agents):
    raise RuntimeError


def test_a_policy_that_solves_21_of_40_tasks_scores_21_of_40(caplog):
    [score] = sparring.eval(Echo(), knows_21("no idea")).policies
    assert str(score.mean_return) == "0.525 [0.375, 0.671]"  # Wilson's, for 21 of 40
    assert score.invalid_rate == 19 / 40
    assert list(score.forfeits.values()) == [19]
    assert "In 19 of 40 episodes" in caplog.text
    assert "(test_forfeits.py, line" in caplog.text


@pytest.mark.parametrize("move", ["no idea", FULL, None], ids=["crash", "overflow", "invalid"])
@pytest.mark.parametrize("forfeit", [None, broken])
@pytest.mark.parametrize("at_once", [1, 4096])
def test_a_forfeit_that_the_game_cannot_price_costs_what_a_wrong_answer_does(move, forfeit, at_once):
    played = sparring.play(Echo(-3, forfeit=forfeit), knows_21(move), episodes=40, at_once=at_once)
    assert played.returns == {"a": pytest.approx((21 - 3 * 19) / 40)}
    assert sorted(played.steps["reward"]) == [-3] * 19 + [1] * 21
    assert played.steps["terminated"].all()


def test_that_cost_is_found_in_a_game_that_takes_only_its_own_format():
    game = Echo(-3, lambda reply: json.loads(reply)["number"])
    played = sparring.play(game, knows_21("no idea", lambda n: json.dumps({"number": n})), episodes=40, at_once=1)
    assert played.returns == {"a": pytest.approx((21 - 3 * 19) / 40)}


@pytest.mark.parametrize(("price", "paid"), [(-5, -5), (0, -3)])
@pytest.mark.parametrize("move", ["no idea", FULL], ids=["crash", "overflow"])
def test_it_costs_the_games_forfeit_or_a_wrong_answer_whichever_is_worse(move, price, paid):
    game = Echo(-3, forfeit=lambda agents: Outcome(rewards={"a": price}, terminated=True))
    assert sparring.play(game, Deciding(lambda seen: move), episodes=3).returns == {"a": paid}


def test_a_stated_worst_return_is_the_price():
    task = Task(["Hello"], lambda reply: -len(reply), worst_return=-50)
    assert sparring.play(task, Script(None, "abc"), episodes=2).results["return"].tolist() == [-50, -3]


def test_a_game_that_crashes_whatever_is_played_is_an_error():
    with pytest.raises(SparringError, match=r"Every episode failed.*ZeroDivisionError.*test_forfeits.py, line \d+"):
        sparring.eval(Echo(read=lambda reply: 1 / 0), knows_21(None))
    with pytest.raises(SparringError, match=r"Every episode failed.*ZeroDivisionError.*test_forfeits.py, line \d+"):
        sparring.eval(Task(["Hello"], lambda reply: 1 / 0), lambda view: "Hi")


def test_an_outage_stays_missing_data():
    def read(reply):
        if reply == "down":
            raise Outage
        return int(reply)

    assert sparring.play(Echo(read=read), knows_21("down"), episodes=40).results.outcomes()["failed"] == 19


@pytest.mark.parametrize("given", [float("nan"), None])
def test_a_reward_that_is_no_number_for_some_replies(given):
    task = Task(["Hello"], lambda reply: {"right": 1, "odd": given}.get(reply, -1))
    assert sparring.play(task, Script("right", "odd"), episodes=2).results["return"].tolist() == [1, -1]
    assert sparring.play(Echo(given), knows_21("99"), episodes=40).returns == {"a": 21 / 40}


def test_a_reply_that_hangs_the_game():
    woken = threading.Event()
    game = Echo(-3, lambda reply: woken.wait() if reply == "hang" else int(reply))
    played = sparring.play(game, Script("hang", "99"), episodes=2, timeout=0.3)
    woken.set()
    assert [(row["outcome"], row["return"]) for row in played.results.rows()] == [("forfeit", -3), ("finished", -3)]


@pytest.mark.parametrize("reply", [FULL, None])
@pytest.mark.parametrize("seat", ["judge", "user"])
def test_an_agent_that_overflows_or_derails_the_cast(seat, reply):
    cast = Deciding(lambda seen: reply if "derail" in seen else "pass" if seat == "judge" else "[END]")
    settings = {"judge": cast, "rubric": "Be fair."} if seat == "judge" else {"user": cast}
    task = Task(["Hello"], lambda reply: reply == "Hi", **settings)
    results = sparring.play(task, Script("derail", "Hi"), episodes=2).results.split("agent")["player_0"]
    assert results["outcome"].tolist() == ["forfeit", "finished"]
    assert results["return"].tolist() == [0, 2 if seat == "judge" else 1]


def test_only_the_reply_that_crashes_a_group_reward_bears_it():
    task = Task(["Hello"], group_reward=lambda reply: [int(x) - 5 for x in reply])
    played = sparring.play(task, Script("9", "many", "7"), episodes=3, group_size=3)
    assert played.results["return"].tolist() == [4, -5, 2]  # a reply of 0 gets -5


class Sealed:
    """Two bids, which are read only once both are made. The higher wins."""

    agents = ("a", "b")

    def __init__(self, at_once):
        self.at_once, self.bids = at_once, {}

    def start(self, seed):
        return Sealed(self.at_once)

    def to_act(self):
        return [agent for agent in self.agents if agent not in self.bids][: 2 if self.at_once else 1]

    def view(self, agent):
        return View(observation=agent)

    def step(self, actions):
        self.bids |= actions
        if len(self.bids) < 2:
            return Outcome()
        lead = max(-1, min(1, int(self.bids["a"]) - int(self.bids["b"])))
        return Outcome(rewards={"a": lead, "b": -lead}, terminated=True)


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize("move", ["a lot", FULL])
@pytest.mark.parametrize(("offender", "other"), ["ab", "ba"])
def test_among_rivals_the_offender_loses_and_not_the_last_to_move(at_once, move, offender, other):
    policy = Deciding(lambda agent: move if agent == offender else "3")
    assert sparring.play(Sealed(at_once), policy, episodes=2).returns == {offender: -1, other: 1}


def test_a_full_context_is_a_built_in_games_forfeit():
    played = sparring.play("tic-tac-toe", Deciding(lambda seen: FULL), "random", episodes=2, invalid="random")
    assert list(played.returns.values()) == [-1, 1]
    assert played.results.reasons("forfeit") == {"The context is full.": 2}


class Doors:
    """Each action costs `toll`, and one door costs 5 more."""

    agents = ("a",)

    def __init__(self, toll=0):
        self.toll = toll

    def start(self, seed):
        return self

    def to_act(self):
        return self.agents

    def view(self, agent):
        return View(observation="", actions=["wait", "good", "bad"])

    def step(self, actions):
        paid = {"wait": 0, "good": 1, "bad": -5}[actions["a"]] - self.toll
        return Outcome(rewards={"a": paid}, terminated=actions["a"] != "wait")


def test_stalling_or_stopping_early_does_not_escape_a_loss():
    stalled = sparring.play(Doors(), Script("wait", "bad", "wait", "wait"), episodes=2, max_turns=3).results
    assert [(row["outcome"], row["return"]) for row in stalled.rows()] == [("truncated", -5), ("finished", -5)]
    assert sparring.play(Doors(), lambda view: "wait", episodes=1, max_turns=3).returns == {"a": -5}
    assert sparring.play(Doors(1), Deciding(lambda seen: FULL), episodes=2).returns["a"] <= -6


def test_a_reply_that_spoils_the_closing_keeps_its_score(caplog, monkeypatch):
    monkeypatch.setattr(Echoing, "close", lambda self: {}["gone"], raising=False)
    assert sparring.play(Echo(-3), lambda view: "99", episodes=2).returns == {"a": -3}
    assert "KeyError: 'gone'" in caplog.text


def test_steps_hold_the_episodes_that_ended_before_any_decision(tmp_path):
    class Patchy(Echo):
        def start(self, seed):
            if seed % 40 == 0:
                raise Outage("No sandbox.")
            return super().start(seed)

    sparring.play(Patchy(-3), knows_21(FULL), episodes=40, out=tmp_path / "steps.jsonl")
    steps = Steps.read(tmp_path / "steps.jsonl")
    assert sorted(steps["episode"]) == [*range(40)]
    assert steps["error"][steps["failed"]].tolist() == ["No sandbox."]
    assert sorted(steps["reward"][~steps["failed"]]) == [-3] * 19 + [1] * 20


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize("turns", [1, 2], ids=["last turn", "overflow"])
def test_the_last_tool_result_is_stored(tmp_path, suffix, turns):
    def look():
        return "Oslo"

    policy = Deciding(lambda seen: FULL if seen == "Oslo" else "look()")
    sparring.play(Task(["Where?"], lambda: 0, [look], turns=turns), policy, episodes=1, out=tmp_path / f"x.{suffix}")
    [row] = Steps.read(tmp_path / f"x.{suffix}").rows()
    assert row["final_messages"] == [{"role": "tool", "content": "Oslo"}]


def test_a_malformed_call_is_an_invalid_action_for_any_policy():
    def look():
        return "Oslo"

    played = sparring.play(Task(["Where?"], lambda: 0, [look]), Script("<tool_call>{oops"), episodes=1)
    assert (played.results.outcomes(), played.results.invalid_rate()) == ({"forfeit": 1}, 1)
