"""Small games for the learners of tables, each written out as a table of its moves."""

import sparring
from sparring.games import Outcome, View
from sparring.games.base import AGENT
from sparring.games.classic.solo import SoloState


class Written:
    """`moves` has, by place and action, a list of (chance, reward, next place). A place without moves ends the game."""

    agents = (AGENT,)

    def start(self, seed):
        return SoloState(self, "start", seed)

    def starts(self):
        yield 1.0, self.start(0)

    def view(self, place):
        return View(observation=place, actions=[*self.moves.get(place, ["none"])])

    def outcomes(self, place, action):
        return [
            (chance, after, Outcome(rewards={AGENT: reward}, terminated=after not in self.moves))
            for chance, reward, after in self.moves[place][action]
        ]


def sure(after, reward=0):
    return [(1.0, reward, after)]


class Doors(Written):
    """With a bonus of 10, the goals a and b are worth 10 and 0 from the left door, and 4 and 4 from the right."""

    def __init__(self):
        self.moves = {
            "start": {"left": sure("left door", -10), "right": sure("right door", -10)},
            "left door": {"a": sure("goal a")},
            "right door": {"a": sure("goal a", -6), "b": sure("goal b", -6)},
        }


DOORS = {
    "kind": "subtasks",
    "base": f"{__name__}:Doors",
    "goals": {"door": "door", "a": "goal a", "b": "goal b"},
    "first": "door",
    "bonus": 10,
}


class Steps3(Written):
    """Only the first of three steps matters. A copy has that one `wrong`, or the two `later` ones."""

    def __init__(self, wrong: str = "none"):
        on, off = ("bad", "good") if wrong == "first" else ("good", "bad")
        last, end = ("other", "extra") if wrong == "later" else ("last", "end")
        self.moves = {
            "start": {"on": sure(on), "off": sure(off)},
            "good": {"on": sure(last, 1)},
            "bad": {"on": sure("last")},
            "last": {"on": sure(end)},
            "other": {"on": sure("end")},
            "extra": {"on": sure("end")},
        }


def goes_on(view):
    return "on"


class Mine(Written):
    """`stopping`, with another chance that a tunnel collapses."""

    name = "stopping"

    def __init__(self, collapse: float):
        self.moves = {f"You are on level {n}.": {"stop": sure("out", gold)} for n, gold in enumerate((0, 1, 0.5, 2))}
        for here, below in zip(self.moves, [*self.moves][1:], strict=False):
            self.moves[here]["go"] = [(1 - collapse, 0, below), (collapse, 0, "out")]

    def start(self, seed):
        return SoloState(self, "You are on level 0.", seed)


def train(out, game, learner, updates, episodes, seed=0, **keys):
    recipe = {"game": game, "policy": "q-table", "learner": learner, "updates": updates, "episodes": episodes}
    quiet = {"steps_every": 0, "checkpoint_every": 1000, "evaluate": {"every": 0}}
    return sparring.train(recipe | quiet | keys, out=out, seed=seed, force=True)


def value(game, policy):
    """The exact return of the first agent, against the worst that any adversary can do."""
    exact = sparring.exploit(game, policy)
    return exact.values[AGENT] - exact.gains.get("adversary", 0)


def lamps_among_two(out, fit, updates=10, seed=0):
    candidates = [f"{__name__}:Steps3(wrong={wrong})" for wrong in ("later", "first")]
    learner = {
        "kind": "lamps",
        "gamma": 1,
        "epsilon": 0,
        "fit": fit,
        "candidates": candidates,
        "candidate_episodes": 30,
    }
    data = {"policy": f"{__name__}:goes_on", "episodes": 2}
    return train(out, f"{__name__}:Steps3", learner, updates, 2, seed, data=data)
