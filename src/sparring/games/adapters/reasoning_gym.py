"""Reasoning Gym's generators, each as a game of one question and one reply."""

import ast
import copy
import dataclasses
import json
import re
import warnings
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, Literal, Self

from pydantic import validate_call

from sparring.core.errors import SparringError, unknown
from sparring.core.seeding import derive, uniform
from sparring.games.adapters.base import Adapter, AdapterState, library_seed
from sparring.games.adapters.rng_isolation import RngIsolation
from sparring.games.base import AGENT, Outcome, View
from sparring.games.holdout import task_key
from sparring.games.messages import Message
from sparring.games.tasks.views import chat_view

_TEST_SHARE = 0.2
_DRAWS = 200  # after which a split is taken to be empty

# The library hands an answer to these generators to `eval`, or to SymPy's `parse_expr`, which calls it.
_EVALUATED = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
_PARSED = {"countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"}
_MATHS = re.compile(r"[A-Za-z]\d*|(a|arc)?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|[Aa]bs|pi|Integral")


class ReasoningGymState(AdapterState):
    """One episode. Its environment is the generator, which only scores."""

    game: "ReasoningGym"

    def reset(self, seed: int) -> None:
        number, self._entry = self.game.pose(seed)
        self.task = f"{self.game.split}-{number}"
        asked = {"question": self._entry["question"], "answer": self._entry.get("answer")}
        self.task_fields = asked | (self._entry.get("metadata") or {}) | asked
        self._messages = [Message("user", self._entry["question"])]
        self.acting = (AGENT,)

    def view(self, agent: str) -> View:
        return chat_view(self.game.rules, self._messages)

    def advance(self, actions: Mapping[str, str]) -> Outcome:
        reply = actions[AGENT]
        self._messages.append(Message("assistant", reply))
        tagged = load_reasoning_gym().utils.extract_answer(reply)
        answer = reply.strip() if tagged is None else tagged
        score = 0.0 if _is_code(answer, self.game.source) else float(self.env.score_answer(answer, self._entry))
        return Outcome(rewards={AGENT: score}, terminated=True, metrics={"solved": float(score == 1)})

    def close(self) -> None:
        """All episodes share the generator."""


def _is_code(answer: str, generator: str) -> bool:
    """Whether scoring it could run more than arithmetic, with the user's rights."""
    if generator in _PARSED:  # SymPy evaluates text in quotes too
        words = re.findall(r"[^\W\d]\w*", answer)
        return not (answer.isascii() and all(map(_MATHS.fullmatch, words))) or bool(re.search("['\"]", answer))
    if generator in _EVALUATED:
        try:
            with warnings.catch_warnings(action="ignore"):
                return any(isinstance(node, ast.Call | ast.Attribute) for node in ast.walk(ast.parse(answer)))
        except (SyntaxError, ValueError):  # nor can `eval` read it
            return False
    return False


class ReasoningGym(Adapter):
    """A generator of Reasoning Gym, as in reasoning-gym:chain_sum(max_terms=3). The reward is the library's score.

    Settings that are not listed go to the generator.

    Args:
        env: The generator's name.
        split: A fifth of all questions are in `test`, by a hash of their text.
        rules: The system prompt. By default the library's, which asks for <answer> tags.
    """

    prefix = "reasoning-gym"
    quiet = True
    agents = (AGENT,)
    scoring = "solo"
    splits = ("train", "test")
    ticks = None
    worst_return = 0.0
    return_bounds = (0.0, 1.0)

    @validate_call
    def __init__(
        self, env: str, split: Literal["train", "test"] = "train", rules: str | None = None, **settings: Any
    ) -> None:
        super().__init__(env, settings, rules=rules)
        self.split: str = split
        library = load_reasoning_gym()
        self.rules = library.utils.SYSTEM_PROMPTS["default"].strip() if rules is None else rules
        self._check(library.factory.DATASETS)
        with self.trial():
            self.make()

    def names_function(self, env: str) -> bool:
        return False

    def start(self, seed: int) -> ReasoningGymState:
        return ReasoningGymState(self, seed)

    def for_split(self, name: str) -> Self:
        other = copy.copy(self)
        other.split = name
        return other

    def as_table(self) -> dict[str, Any]:
        return super().as_table() | {"split": self.split}

    def make(self) -> Any:
        return _generator(self.source, json.dumps(self.settings))

    def pose(self, seed: int) -> tuple[int, dict[str, Any]]:
        """An entry of this split, and the seed whose data set starts with it."""
        found = _drawn(self.source, json.dumps(self.settings), self.split, seed)
        if not found:
            raise SparringError(f"{self.name} makes too few different questions to have a {self.split} split.")
        return copy.deepcopy(found)  # a scorer may change it

    def _check(self, generators: Mapping[str, tuple[type, Any]]) -> None:
        if self.source not in generators:
            raise unknown("reasoning-gym generator", self.source, generators)
        if self.source == "composite":
            raise SparringError(f"{self.name} only mixes other generators. Name one of those.")
        if ours := self.settings.keys() & {"seed", "size"}:
            raise SparringError(f"{self.name} takes no {min(ours)}: each episode's seed draws a new question.")
        fields = {field.name for field in dataclasses.fields(generators[self.source][1])} - {"seed", "size"}
        if stray := self.settings.keys() - fields:
            raise unknown(f"{self.prefix}:{self.source} setting", min(stray), fields)


@lru_cache(16)
def _generator(name: str, settings: str) -> Any:
    """It is kept, as some read large files."""
    return load_reasoning_gym().create_dataset(name, seed=0, size=1, **json.loads(settings))


@lru_cache(1024)
def _drawn(name: str, settings: str, split: str, seed: int) -> tuple[int, dict[str, Any]] | None:
    """Other seeds alone would make no test split, as many generators repeat their questions. A group draws once."""
    for draw in range(_DRAWS):
        number = library_seed(derive("reasoning-gym", split, seed, draw))
        with RngIsolation(number, quiet=True).entered():
            entry = _entry(name, settings, number)
        if (uniform("reasoning-gym", task_key(entry["question"])) < _TEST_SHARE) == (split == "test"):
            return number, entry
    return None


def _entry(name: str, settings: str, number: int) -> dict[str, Any]:
    try:
        return _generator(name, settings)[number]
    except IndexError:  # a few know only as many entries as their size
        return load_reasoning_gym().create_dataset(name, seed=number, size=1, **json.loads(settings))[0]


@cache
def load_reasoning_gym() -> Any:
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # of a library that it imports
        return import_module("reasoning_gym")
