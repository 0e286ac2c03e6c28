import random

from sparring import Outcome, View

RULES = "The teller sees a colour and says a word. The guesser hears only the word. Both win if the guess is right."
COLOURS = ["red", "green", "blue", "black", "white"]
WORDS = ["sun", "sea", "sky", "ash", "oak", "ice", "fog", "elm", "dew", "owl"]


class Hint:
    agents = ("teller", "guesser")
    scoring = "team"

    def start(self, seed):
        return Round(random.Random(seed).choice(COLOURS))


class Round:
    def __init__(self, colour):
        self.colour, self.moves = colour, []

    def to_act(self):
        return Hint.agents[len(self.moves) :][:1]

    def view(self, agent):
        if agent == "teller":
            return View(rules=RULES, observation=f"You see {self.colour}.", actions=WORDS)
        return View(rules=RULES, observation=f"You hear {''.join(self.moves[:1])}.", actions=COLOURS)

    def step(self, actions):
        self.moves += actions.values()
        if self.to_act():
            return Outcome(metrics={"said_sky": self.moves == ["sky"]})
        return Outcome(rewards=dict.fromkeys(Hint.agents, float(self.moves[1] == self.colour)), terminated=True)
