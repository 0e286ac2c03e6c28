"""Simple policies: uniform random play, a plain function, and a game's own bots."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from statistics import NormalDist
from typing import Any

from sparring.core import registry
from sparring.core.errors import Outage, SparringError, cause_of, unknown
from sparring.core.seeding import uniform
from sparring.core.user_code import is_ours
from sparring.games import ToolCall, View
from sparring.games.base import Action, GameInfo, any_action, name_of
from sparring.games.matrix.diagnostic import GAP
from sparring.games.messages import write_action
from sparring.policies.base import Decision, Policy, Request
from sparring.policies.distribution import Distribution, legal_actions

_CALLING = 0.7  # the rest are plain replies, which is how a conversation with tools ends
_AIM = NormalDist(GAP, 0.05)
_DEEPEST = 4  # a schema may refer to itself
_EXAMPLE = re.compile(r"\[[^][\n]{1,60}\]|###\w+###")
_SPEAKER = re.compile(r"^\[[^][\n]+\] (?=[\w\[])|^\[GAME\]", re.MULTILINE)
_WORD = re.compile(r"\w+(?:[-.@']\w+)*")


class Uniform(Distribution):
    """Every legal action is equally likely. Where none are listed, it calls a tool or writes a few words."""

    def distribution(self, agent: str, view: View) -> list[float]:
        count = len(legal_actions(view))
        return [1 / count] * count

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        listed = iter(super().act([request for request in requests if request.view.actions is not None]))
        return [Decision(_unlisted(r.view, r.seed)) if r.view.actions is None else next(listed) for r in requests]


def _unlisted(view: View, seed: int) -> Action:
    return any_action(view, seed) if view.box else _RandomWriter(view, seed).write()


class _RandomWriter:
    """Writes a random action in free text, out of what a view says."""

    def __init__(self, view: View, seed: int) -> None:
        self._tools, self._rng = view.tools, Random(seed)
        heard = [message.content for message in view.messages if message.role != "assistant"]
        self._text = _SPEAKER.sub("", "\n".join([view.rules, *(heard or [view.observation])]))
        self._words = _WORD.findall(self._text) or ["pass"]

    def write(self) -> str:
        rng = self._rng
        if self._tools and rng.random() < _CALLING:
            tool = rng.choice(self._tools)
            return write_action("", [ToolCall(tool.name, self._object(tool.parameters, tool.parameters, 0))])
        lines = list(filter(None, map(_EXAMPLE.findall, self._text.splitlines())))
        # Brackets in a tool's result are rarely actions, and a lone example may be the word that ends a conversation.
        doubtful = self._tools or len({example for line in lines for example in line}) == 1
        if not lines or (doubtful and rng.random() < 0.5):
            return self._phrase()
        return rng.choice(lines[-1] if rng.random() < 0.8 else rng.choice(lines))  # the last is likeliest to hold

    def _phrase(self) -> str:
        start = self._rng.randrange(len(self._words))
        return " ".join(self._words[start : start + self._rng.choice((1, 1, 2, 3))])

    def _object(self, schema: Mapping[str, Any], root: Mapping[str, Any], depth: int) -> dict[str, Any]:
        return {
            name: self._value(part, root, depth + 1)
            for name, part in schema.get("properties", {}).items()
            if name in schema.get("required", ()) or self._rng.random() < 0.5
        }

    def _value(self, schema: Any, root: Mapping[str, Any], depth: int) -> Any:
        rng, schema = self._rng, schema if isinstance(schema, Mapping) else {}
        if depth > 2 * _DEEPEST:
            return None
        if "$ref" in schema:
            return self._value(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), root, depth + 1)
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if choices:
            return rng.choice(choices)
        if forms := schema.get("anyOf") or schema.get("oneOf"):
            return self._value(rng.choice(forms), root, depth + 1)
        kind = rng.choice(schema["type"]) if isinstance(schema.get("type"), list) else schema.get("type")
        if kind == "object":
            return self._object(schema, root, depth)
        if kind == "array":
            size = rng.randrange(3)
            size = min(max(size if depth < _DEEPEST else 0, schema.get("minItems", 0)), schema.get("maxItems", 9))
            parts = schema.get("prefixItems") or [schema.get("items")] * size
            return [self._value(part, root, depth + 1) for part in parts]
        if kind in ("integer", "number"):
            return self._number(schema)
        if kind == "boolean":
            return rng.random() < 0.5
        return None if kind == "null" else self._phrase()

    def _number(self, schema: Mapping[str, Any]) -> float:
        low, high = schema.get("minimum", -1e18), schema.get("maximum", 1e18)
        above, below = schema.get("exclusiveMinimum", -1e18), schema.get("exclusiveMaximum", 1e18)
        seen = [int(digits) for digits in re.findall(r"\d{1,15}", self._text)]
        for numbers in (seen, range(10), [low, high, above + 1, below - 1]):
            if fitting := [x for x in numbers if low <= x <= high and above < x < below and abs(x) < 1e17]:
                return self._rng.choice(fitting)
        return (max(low, above) + min(high, below)) / 2


@dataclass(frozen=True)
class FunctionPolicy:
    """A plain function from one view to an action."""

    function: Callable[[View], Any]
    batch_invariant = True

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return [self._decide(request.view) for request in requests]

    def probabilities(self, requests: Sequence[Request]) -> list[list[float]] | None:
        """Known only if the function says that it is `pure`: the same view always gets the same action."""
        if not getattr(self.function, "pure", False):
            return None
        actions = [self.function(request.view) for request in requests]
        return [[float(x == action) for x in r.view.actions or ()] for r, action in zip(requests, actions, strict=True)]

    def _decide(self, view: View) -> Decision:
        try:
            return Decision(self.function(view))
        except Outage as outage:
            return Decision(None, error=cause_of(outage))


def is_users(policy: Policy) -> bool:
    return not is_ours(policy.function if isinstance(policy, FunctionPolicy) else policy)


def as_policy(player: Any, spec: Any) -> Policy:
    if hasattr(player, "act"):
        return player
    if callable(player):
        return FunctionPolicy(player)
    raise SparringError(f"{spec!s:.80} is not a policy: a policy has `act(requests)`, or is a function of a view.")


class Bot:
    """One of a game's own scripted players, as in bot:solver."""

    def __init__(self, bot: str, *, game: Any) -> None:
        bots = GameInfo(game).bots
        if bot not in bots:
            raise unknown(f"bot for {name_of(game)},", bot, bots)
        self.bot, self._policy = bot, as_policy(registry.build("policy", bots[bot], game=game), f"bot:{bot}")

    def __getattr__(self, name: str) -> Any:
        """It offers whatever the player does: `act`, and perhaps `probabilities`."""
        return getattr(object.__getattribute__(self, "_policy"), name)


class TwoModesExpert:
    """The bot of `two-modes`: it tosses a coin for a gap, and aims with a little noise."""

    batch_invariant = True

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        sides = [1 if uniform(request.seed, "side") < 0.5 else -1 for request in requests]
        return [Decision((x * _AIM.inv_cdf(uniform(r.seed, "aim")),)) for r, x in zip(requests, sides, strict=True)]
