"""Each broken game differs from a sound one in one way, and must be reported for that alone."""

import copy
import json
import random
import re
import sys
import threading
from dataclasses import replace
from itertools import count

import gymnasium
import numpy as np
import pytest
from typer.testing import CliRunner

import sparring
from sparring import Outage, Outcome, SparringError, View
from sparring.cli.app import app
from sparring.games import Message
from tests.helpers import ROOT, cli


class Race:
    """Two agents in turn add 1 or 2, and a die, to a sum. Who brings it to 9 wins."""

    def __init__(self, seed):
        self.luck, self.total, self.turn = random.Random(seed), 0, 0

    def die(self):
        return self.luck.randrange(3)

    def to_act(self):
        return [] if self.total >= 9 else ["ab"[self.turn % 2]]

    def view(self, agent):
        return View(observation=f"The sum is {self.total}.", actions=["1", "2"])

    def step(self, actions):
        [(agent, move)] = actions.items()
        self.total, self.turn = self.total + int(move) + self.die(), self.turn + 1
        return self.forfeit([other for other in "ab" if other != agent]) if self.total >= 9 else Outcome()

    def forfeit(self, agents):
        return Outcome(rewards={agent: -1 if agent in agents else 1 for agent in "ab"}, terminated=True)

    def branch(self, agent, seed):
        return copy.deepcopy(self)


class Pennies:
    """Both show a side at once, twice. They are asked in turn, and `pending` holds the first one's move."""

    rules = "Show a side."

    def __init__(self, seed):
        self.pending, self.past = {}, []

    def to_act(self):
        return self.waiting()[:1]

    def waiting(self):
        return [agent for agent in "ab" if agent not in self.pending and len(self.past) < 2]

    def view(self, agent):
        return View(rules=self.rules, observation=f"{self.past}", actions=["heads", "tails"])

    def step(self, actions):
        self.pending |= actions
        if len(self.pending) < 2:
            return Outcome()
        self.past, self.pending = [*self.past, sorted(self.pending.values())], {}
        return Outcome(rewards={"a": len(set(self.past[-1]))}, terminated=len(self.past) == 2)


def game(state=Race, has=(), **methods):
    made = type("State", (state,), methods)
    return type("Game", (), {"agents": ["a", "b"], "start": lambda self, seed: made(seed), **dict(has)})()


def viewing(**changes):
    return game(view=lambda self, agent: replace(Race.view(self, agent), **changes))


def paying(**changes):
    return game(step=lambda self, actions: replace(Race.step(self, actions), **changes))


def checked(game, **settings):
    return sparring.check(game, **{"episodes": 4} | settings)


def leaky(self, agent):
    return replace(Pennies.view(self, agent), observation=f"{self.past} {self.pending}")


def leaky_list(self, agent):
    return replace(
        Pennies.view(self, agent), actions=["heads", "tails"][:: 1 if "heads" in self.pending.values() else -1]
    )


def news_once(self, agent):
    fresh, self.told = getattr(self, "told", None) != (self.turn, agent), (self.turn, agent)
    return View(observation="news" * fresh, actions=["1", "2"])


def first_to_look(self, agent):
    first = vars(self).setdefault("lookers", {}).setdefault(len(self.past), agent)
    return replace(Pennies.view(self, agent), observation=f"{first} looked first")


def seeding_the_global(self, seed):
    Race.__init__(self, seed)
    random.seed(seed)


def restarting(self, seed):
    self.only = getattr(self, "only", None) or Race(seed)
    self.only.__init__(seed)
    return self.only


def counting(self, seed):
    self.played = getattr(self, "played", 0) + 1
    return Race(seed + self.played)


def rare_move(self, agent):
    return View(observation=str(self.total), actions=[*"12", *(["x"] if self.turn == 0 else [])])


def broken(*arguments):
    raise KeyError("gone")


TICKS = count()
BROKEN = {
    "a clock": (game(die=lambda self: next(TICKS) % 7), "seed", "The same seed and actions gave another episode"),
    "a count on the game": (game(has={"start": counting}), "seed", "a saw the observation|b saw the observation"),
    "random": (game(die=lambda self: random.randrange(3)), "global-generator", "global generator"),
    "numpy": (game(die=lambda self: np.random.randint(3)), "global-generator", "global generator"),
    "a seeded global": (game(__init__=seeding_the_global, die=lambda s: random.randrange(3)), "global-generator", ""),
    "one state": (game(has={"start": restarting}), "shared-state", "another ran beside it"),
    "nan": (paying(rewards={"a": float("nan")}), "reward", "paid a nan"),
    "a reward in words": (paying(rewards={"a": "1"}), "reward", "paid a '1'"),
    "a stranger": (paying(rewards={"c": 1}), "reward", "'c', who is not an agent"),
    "a bare reward": (paying(rewards=1.0), "type", "rewards=1.0"),
    "a metric": (paying(metrics={"speed": float("inf")}), "metric", "'speed' as inf"),
    "no end": (game(die=lambda self: -9), "endless", "after 60 decisions"),
    "no flag": (paying(terminated=False), "ending", "did not say that the episode was over"),
    "an early flag": (paying(truncated=True, rewards={"a": -1, "b": -1}), "ending", "still gave"),
    "agents as text": (game(has={"agents": "ab"}), "type", "`agents` is 'ab'"),
    "agents twice": (game(has={"agents": ["a", "a"]}), "type", "`agents` is"),
    "scoring": (game(has={"scoring": "zero-sum"}), "type", "`scoring` is 'zero-sum'"),
    "a cast of strangers": (game(has={"cast": {"user": "random"}}), "type", "`cast` is"),
    "no state": (game(has={"start": lambda self, seed: None}), "type", "has no method `to_act`"),
    "a mover as text": (game(to_act=lambda self: "a"), "type", r"to_act\(\) gave 'a'"),
    "a strange mover": (game(to_act=lambda self: [0]), "type", r"to_act\(\) gave \[0\]"),
    "a view as text": (game(view=lambda self, agent: "hello"), "type", "gave 'hello'"),
    "a number to see": (viewing(observation=3), "type", "observation=3"),
    "dicts as messages": (viewing(messages=[{"role": "user"}]), "type", "the message {'role'"),
    "numbers as moves": (viewing(actions=[1, 2]), "moves", r"actions=\[1, 2\]"),
    "a move twice": (viewing(actions=["1", "1"]), "moves", "actions="),
    "a blank move": (viewing(actions=["1", ""]), "moves", "actions="),
    "no moves": (viewing(actions=[]), "moves", "lists no actions"),
    "a tuple from step": (game(step=lambda self, actions: (0, False)), "type", r"step\(\) gave \(0, False\)"),
    "news once": (game(view=news_once), "view", "asked for twice: . saw the observation 'news', and then ''"),
    "who looks first": (game(Pennies, view=first_to_look, to_act=Pennies.waiting), "view-order", "b looked first"),
    "no last view": (game(view=lambda s, a: Race.view(s, a) if s.to_act() else broken()), "crash", "after the end"),
    "no view out of turn": (
        game(view=lambda s, a: broken() if s.to_act() not in ([], [a]) else Race.view(s, a)),
        "crash",
        "out of turn raised KeyError",
    ),
    "rewritten messages": (
        game(view=lambda s, a: replace(Race.view(s, a), messages=[Message("user", str(s.total))])),
        "messages",
        "no longer start",
    ),
    "a free forfeit": (
        game(forfeit=lambda s, agents: Race.forfeit(s, agents) if s.total >= 9 else Outcome(terminated=True)),
        "forfeit",
        "with 0, and legal play from there left it with -1",
    ),
    "a branch that starts anew": (game(branch=lambda self, agent, seed: Race(seed)), "branch", "what its agent knows"),
    "a shallow branch": (game(branch=lambda self, agent, seed: copy.copy(self)), "branch", "that it came from"),
    "a leak in turn": (game(Pennies, {"simultaneous": True}, view=leaky), "simultaneous", "b saw the observation"),
    "a leak in the moves": (game(Pennies, {"simultaneous": True}, view=leaky_list), "simultaneous", "saw the actions"),
    "a pending leak": (game(Pennies, view=leaky, to_act=Pennies.waiting), "simultaneous", "when a plays"),
    "wind_up": (game(wind_up=broken), "crash", r"wind_up\(\) raised KeyError: 'gone' \(test_check.py, line \d+\)"),
    "close": (game(close=broken), "crash", r"close\(\) raised"),
    "exit": (game(die=lambda self: sys.exit(1)), "crash", "SystemExit"),
    "score_group": (game(has={"score_group": lambda self, states: [Outcome()]}), "type", "1 outcomes for 2 states"),
    "a group's nan": (
        game(has={"score_group": lambda self, states: [Outcome(rewards={"a": np.nan})] * 2}),
        "reward",
        r"score_group\(\) paid a nan",
    ),
    "a constructor": (type("Game", (), {"__init__": lambda self: broken()}), "crash", "Making the game raised"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_contract_is_reported_once(name):
    game, kind, words = BROKEN[name]
    [problem] = checked(game, max_turns=60).problems
    assert problem.kind == kind
    assert re.search(words, problem.message)


def both_bid_then_b_sees(self, actions):
    """Takes a lone move as a whole round, after which b alone moves: nothing is pending."""
    self.past.append(sorted(actions.values()))
    return Outcome(terminated=len(self.past) == 2)


def may_fold(self, actions):
    [(agent, move)] = actions.items()
    if move != "0":
        return Race.step(self, actions)
    self.total = 9
    return Outcome(rewards={agent: -0.5}, terminated=True)


SOUND = {
    "turns": game(),
    "sealed in turn": game(Pennies, {"simultaneous": True}),
    "at once": game(Pennies, to_act=Pennies.waiting),
    "open moves in turn": game(Pennies, view=leaky),
    "phases": game(Pennies, step=both_bid_then_b_sees, to_act=lambda self: [["a", "b"], ["b"], []][len(self.past)]),
    "a global that is used up at the start": game(has={"start": lambda s, n: Race(random.seed(n) or random.random())}),
    "a timing among the metrics": game(step=lambda s, moves: replace(Race.step(s, moves), metrics={"t": next(TICKS)})),
    "a forfeit that is a fold": game(
        view=lambda self, agent: View(observation=str(self.total), actions=[*"01", *"23456"]),
        step=may_fold,
        forfeit=lambda s, agents: Race.forfeit(s, agents) if s.total >= 9 else may_fold(s, {agents[0]: "0"}),
    ),
    "a task that pays for brevity": sparring.Task(
        [{"prompt": "Say little."}], lambda reply: -len(reply), judge="random", rubric="Be kind."
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    assert checked(SOUND[name], episodes=10).problems == []


def test_the_seed_and_the_actions_show_the_problem():
    fragile = game(die=lambda self: Race.die(self) // (self.total != 4))
    [problem] = checked(fragile, episodes=20).problems
    state, (*before, last) = fragile.start(problem.seed), problem.moves
    for moves in before:
        state.step(moves)
    with pytest.raises(ZeroDivisionError):
        state.step(last)


def test_a_listed_action_that_the_policy_never_plays_is_tried():
    [problem] = checked(game(view=rare_move), policy=lambda view: "1").problems
    assert (problem.kind, problem.moves) == ("crash", [{"a": "x"}])


def test_several_faults_are_found_together():
    step = lambda self, actions: replace(Race.step(self, actions), rewards={"a": np.inf}, terminated=False)  # noqa: E731
    found = checked(game(step=step, die=lambda self: random.randrange(3))).problems
    assert {problem.kind for problem in found} == {"reward", "ending", "global-generator"}


def test_a_hang_ends_the_check():
    release = threading.Event()
    [problem] = checked(game(die=lambda self: release.wait()), timeout=0.3).problems
    release.set()
    assert (problem.kind, len(problem.moves)) == ("hang", 1)
    assert "did not answer within 0.3 s" in problem.message
    assert "test_check.py, line" in problem.message


@pytest.mark.parametrize(
    ("step", "fix"),
    [
        (lambda self, action: (0, 1.0, True, False, {}), "Give the game its lowest possible return as the setting"),
        (lambda self, action: (0, 1.0, True, {}), "Mend what gym:"),  # it is our adapter that then raises
        (lambda self, action: 1 / 0, "Mend test_check.py, line"),
    ],
)
def test_a_fix_never_names_a_file_of_ours(step, fix):
    one = gymnasium.spaces.Discrete(1)
    parts = {"action_space": one, "observation_space": one, "reset": lambda self, seed: (0, {}), "step": step}
    [problem] = sparring.check({"kind": "gym", "env": type("Env", (gymnasium.Env,), parts)}, episodes=1).problems
    assert problem.fix.startswith(fix)
    assert set(re.findall(r"\w+\.py", problem.message + problem.fix)) <= {"test_check.py"}


def down(self):
    raise Outage("The dice server is down.")


@pytest.mark.parametrize(
    ("game", "words"),
    [
        (game(Pennies), "no forfeit(agents)"),
        (game(forfeit=lambda self, agents: Outcome(terminated=True)), "the same return (0, 0)"),
        (paying(metrics={"tool_calls": 2, "tool_errors": 2}), "All 16 tool calls gave an error"),
        (game(die=lambda self: down(self) if self.total == 4 else Race.die(self)), "The dice server is down."),
        (game(Pennies, view=leaky, rules="Show a side simultaneously."), "set simultaneous = False"),
    ],
)
def test_a_note_is_no_problem(game, words):
    found = checked(game, episodes=8)
    assert not found.problems
    assert words in " ".join(found.notes)


def test_a_sound_game_gets_no_note_and_the_global_rngs_are_left_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    assert checked(game(), episodes=16).notes == []
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_game_that_is_always_down_does_not_pass():
    with pytest.raises(SparringError, match=r"Nothing could be checked.*dice server"):
        checked(game(die=down))


def test_non_player_agents_are_never_loaded_and_every_state_is_closed_once():
    opened, closed = [], []
    start = lambda self, seed: Race.__init__(self, seed) or opened.append(self)  # noqa: E731
    tracked = game(has={"cast": {"b": "no-such-policy"}}, __init__=start, close=lambda self: closed.append(self))
    assert not checked(tracked).problems
    assert sorted(map(id, closed)) == sorted(map(id, opened))


@pytest.mark.slow
def test_the_command_finds_the_order_of_a_set_in_a_new_process(tmp_path):
    nim = (ROOT / "examples/nim.py").read_text()
    nim = nim.replace("terminated=True", "terminated=True, metrics={'speed': None}")  # must not be told again
    (tmp_path / "nim.py").write_text(
        nim.replace("rules=RULES", "rules=str(set(RULES.split()))").replace("import random", "import random; print(1)")
    )
    done = cli("check", "nim.py:Nim", "--episodes", 2, "--json", cwd=tmp_path)
    assert done.returncode == 1
    assert [problem["kind"] for problem in json.loads(done.stdout)["problems"]] == ["metric", "hash-seed"]


def test_the_command_prints_the_way_to_a_problem(tmp_path):
    (path := tmp_path / "nim.py").write_text((ROOT / "examples/nim.py").read_text().replace("(seed).", "()."))
    done = CliRunner().invoke(app, ["check", f"{path}:Nim"])
    assert done.exit_code == 1
    assert "Seen with seed" in done.stdout
    assert "Fix: Draw only from random.Random(seed)" in done.stdout


@pytest.mark.parametrize("bad", [{"episodes": 0}, {"timeout": -1}, {"max_turns": 0}, {"policy": "randon"}])
def test_bad_input(bad):
    with pytest.raises(SparringError, match="randon" if "policy" in bad else next(iter(bad))):
        sparring.check("kuhn", **bad)


@pytest.mark.parametrize("name", ["nim.py", "nim_players.py"])
def test_the_guide_shows_the_examples_that_ship(name):
    assert (ROOT / "examples" / name).read_text() in (ROOT / "docs/how-to/own-game.md").read_text("utf-8")
