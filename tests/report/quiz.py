"""A quiz of sums, and models that fail one of its categories by design."""

import re

import sparring
from sparring.games import Outcome, View

SIGNS = {"addition": "+", "subtraction": "-", "multiplication": "*", "division": "/"}


def solved(question):
    first, sign, second = re.search(r"(\d+) (.) (\d+)", question).groups()
    a, b = int(first), int(second)
    return {"+": a + b, "-": a - b, "*": a * b, "/": a // b}[sign]


def quiz(tasks=40, division="division"):
    rows = []
    for number in range(tasks):
        category = list(SIGNS)[number % 4]
        prompt = f"What is {(number + 2) * 3} {SIGNS[category]} 3?"
        row = {"id": f"q{number}", "prompt": prompt, "answer": f"{solved(prompt)} exactly", "sheet": number // 4 % 3}
        rows.append(row | {"category": division if category == "division" else category})
    return sparring.Task(rows, lambda reply, answer: {"correct": reply == answer.split()[0]}, name="quiz")


def cannot_divide(view):
    return "no idea" if "/" in view.observation else str(solved(view.observation))


def perfect(view):
    return str(solved(view.observation))


def careless(view):
    """It is wrong on every fifth task, which falls evenly on the categories."""
    return str(solved(view.observation) + (int(re.search(r"\d+", view.observation)[0]) % 5 == 0))


class Signs:
    """Name the sign of a number. A table can learn all of it but the zeros, for which no action is right."""

    agents = ("player_0",)

    def start(self, seed):
        return SignsState(seed % 30)


class SignsState:
    def __init__(self, number):
        self.task, self._sign = f"n{number}", ["plus", "minus", "zero"][number % 3]
        self.task_fields = {"kind": self._sign, "answer": f"sign: {self._sign}"}

    def to_act(self):
        return ["player_0"]

    def view(self, agent):
        return View(observation=self._sign, actions=["minus", "plus"])

    def step(self, actions):
        return Outcome(rewards={"player_0": float(actions["player_0"] == self._sign)}, terminated=True)


def train_signs(out, progress=lambda row, updates: None, **settings):
    recipe = {"game": "tests.report.quiz:Signs", "policy": "trainable-table", "updates": 4, "episodes": 32}
    recipe["evaluate"] = {"every": 2, "episodes": 120, "greedy": True}
    return sparring.train(recipe, out=out, settings=settings, progress=progress)
