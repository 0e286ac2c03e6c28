"""A game of one action, for language models."""

from dataclasses import dataclass

from sparring import Outcome, View

WORDS = ["the jack", "a queen", "the king of cards"]


@dataclass
class Word:
    """One move, which pays if it names the king. Without `listed` it is free text."""

    listed: bool
    over: bool = False
    agents = ("a",)

    def start(self, seed):
        return Word(self.listed)

    def to_act(self):
        return () if self.over else ("a",)

    def view(self, agent):
        return View(observation="Name a card.", actions=WORDS if self.listed else None, rules="The king wins.")

    def step(self, actions):
        self.over = True
        return Outcome(rewards={"a": float("king" in actions["a"])}, terminated=True)
