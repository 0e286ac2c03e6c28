"""A small enumerable game, and the slips that its author could make."""

import copy
import random

from sparring import Outcome, View


class Hand:
    """`a` gets a coin and may bet. One time in four the coin is then shown. `b` calls or folds. Heads wins."""

    SHOWN = 0.25

    def __init__(self, coin, luck=None):
        self.coin, self.luck, self.moves, self.shown = coin, luck, (), None

    def to_act(self):
        return {(): ["a"], ("bet",): ["b"]}.get(self.moves, [])

    def view(self, agent):
        if agent == "a":
            return View(observation=f"You hold {self.coin}", actions=["check", "bet"])
        return View(observation=f"Shown: {self.shown}", actions=["fold", "call"])

    def step(self, actions):
        return self.move(actions, reveal=self.moves == () and self.luck < Hand.SHOWN)

    def move(self, actions, reveal):
        self.moves += tuple(actions.values())
        self.shown = self.coin if reveal and self.to_act() else self.shown
        if self.to_act():
            return Outcome()
        won = {"check": 1, "call": 2}.get(self.moves[-1], 0) * (1 if self.coin == "heads" else -1) or 1
        return Outcome(rewards={"a": won, "b": -won}, terminated=True)

    def successors(self, actions):
        ways = [(self.SHOWN, True), (1 - self.SHOWN, False)] if actions == {"a": "bet"} else [(1, False)]
        return [(chance, after := self.copy(), after.move(actions, reveal)) for chance, reveal in ways]

    def copy(self):
        return copy.copy(self)

    def key(self):
        return self.coin, self.moves, self.shown

    def information_key(self, agent):
        return self.coin if agent == "a" else self.shown


class Bluff:
    agents, scoring = ("a", "b"), "margin"

    def __init__(self, hand=Hand):
        self.hand = hand

    def start(self, seed):
        draw = random.Random(seed)
        return self.hand(draw.choice(["heads", "tails"]), draw.random())

    def starts(self):
        return [(0.5, self.hand(coin)) for coin in ("heads", "tails")]


class KeyForgetsAView(Hand):
    def key(self):
        return self.coin, self.moves


class KeyForgetsTheFuture(Hand):
    def key(self):
        return self.moves or self.coin, self.shown


class KeyIsNoValue(Hand):
    def key(self):
        return self


class InformationLeaks(Hand):
    def information_key(self, agent):
        return self.key()


class InformationLacksAView(Hand):
    def information_key(self, agent):
        return self.coin if agent == "a" else None


class NotNormalised(Hand):
    def successors(self, actions):
        return [(1, after, outcome) for _, after, outcome in super().successors(actions)]


class OtherOrder(Hand):
    def successors(self, actions):
        return [(after, outcome, chance) for chance, after, outcome in super().successors(actions)]


class NearlyTheLuck(Hand):
    SHOWN = 1 / 3


class ListsAMoveTwice(Hand):
    def view(self, agent):
        view = super().view(agent)
        return View(observation=view.observation, actions=[*view.actions, view.actions[0]])


class OtherLuck(Hand):
    SHOWN = 0.5


class LacksAnOutcome(Hand):
    SHOWN = 0


class PaysOtherwise(Hand):
    def step(self, actions):
        outcome = super().step(actions)
        return Outcome(rewards={"a": 3, "b": -3}, terminated=True) if actions == {"b": "call"} else outcome


class PaysAStranger(Hand):
    def successors(self, actions):
        ways = super().successors(actions)
        return [(chance, after, Outcome(rewards={"c": 1}, terminated=x.terminated)) for chance, after, x in ways]


class MovesItself(Hand):
    def copy(self):
        return self


class Crashes(Hand):
    def copy(self):
        raise KeyError("coin")


class StartsNotNormalised(Bluff):
    def starts(self):
        return [(1, hand) for _, hand in super().starts()]


class StartsOtherLuck(Bluff):
    def starts(self):
        return [(0.7, Hand("heads")), (0.3, Hand("tails"))]


class StartsLackOne(Bluff):
    def starts(self):
        return [(1, Hand("heads"))]


class Memory:
    """A coin is shown, and after `waits` turns it has to be named. `forgets` says which key leaves it out."""

    agents = ("a",)

    def __init__(self, forgets=None, waits=1, coin=None, turn=0):
        self.forgets, self.waits, self.coin, self.turn = forgets, waits, coin, turn

    def start(self, seed):
        return self.starts()[seed % 2][1]

    def starts(self):
        return [(0.5, Memory(self.forgets, self.waits, coin)) for coin in ("heads", "tails")]

    def to_act(self):
        return self.agents if self.turn <= self.waits else ()

    def view(self, agent):
        return View(observation=self.coin if self.turn == 0 else "?", actions=["heads", "tails"])

    def step(self, actions):
        self.turn += 1
        over = not self.to_act()
        return Outcome(rewards={"a": over and actions["a"] == self.coin}, terminated=over)

    def successors(self, actions):
        return [(1, after := copy.copy(self), after.step(actions))]

    def key(self):
        return self.turn if self.turn and self.forgets == "key" else (self.turn, self.coin)

    def information_key(self, agent):
        return self.turn if self.turn and self.forgets else (self.turn, self.coin)
