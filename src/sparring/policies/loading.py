"""From a name, a run folder or a plain function to a policy."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparring import catalogue
from sparring.errors import SparringError
from sparring.games import View, load_game
from sparring.policies.interface import Decision, Policy, Request
from sparring.runs import find_checkpoint
from sparring.specs import split_call


@dataclass(frozen=True)
class FunctionPolicy:
    """A plain function from one view to a move."""

    function: Callable[[View], str | None]

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return [Decision(self.function(request.view)) for request in requests]


def load_policy(spec: Any, game: Any = None) -> Policy:
    """The policy that `spec` names: `random`, `mcts:100`, `hf:NAME`, `RUN@best`, a function, and so on.

    `game` is needed by a policy that solves its game, such as `cfr`. A policy is returned as it is.
    """
    spec = expand(spec)
    if isinstance(spec, str | Mapping) and inspect.isfunction(named := catalogue.parse("policy", spec)[0]):
        spec = named
    policy = catalogue.build("policy", spec, **({} if game is None else {"game": load_game(game)}))
    if hasattr(policy, "act"):
        return policy
    if callable(policy):
        return FunctionPolicy(policy)
    raise SparringError(f"{spec} is not a policy: a policy has `act(requests)`, or is a function of a view.")


def expand(spec: Any) -> Any:
    """Replace the name of a run or checkpoint with the table that builds its policy."""
    if isinstance(spec, Mapping) and "kind" in spec:
        inner = expand(spec["kind"])
        return {**inner, **spec, "kind": inner["kind"]} if isinstance(inner, Mapping) else spec
    if not isinstance(spec, str | Path):
        return spec
    name, settings = split_call(str(spec))
    if isinstance(spec, str) and name.partition(":")[0] in catalogue.names("policy"):
        return spec
    if checkpoint := find_checkpoint(name):
        return checkpoint.policy | settings
    if name.lower().endswith(".json"):
        raise SparringError(f"Write table:{name} to play from that file.")
    if ":" not in name and not name.lower().endswith(".toml") and {"/", "\\", "@"} & set(name):
        raise SparringError(f"There is no run folder {name}. For a language model, write hf:{name}.")
    return str(spec)


def label(spec: Any) -> str:
    """What to call a policy in a table."""
    if isinstance(spec, Mapping):
        return label(spec["kind"])
    return str(spec) if isinstance(spec, str | Path) else getattr(spec, "__name__", type(spec).__name__)


def load_seats(specs: Sequence[Any], game: Any) -> dict[str, tuple[str, Policy]]:
    """Each agent's policy, with its label. A single policy fills every seat, and none is loaded twice."""
    if len(specs) not in (1, len(game.agents)):
        raise SparringError(f"Give one policy for all seats, or one for each of {len(game.agents)}; got {len(specs)}.")
    loaded: list[tuple[str, Policy]] = []
    for spec in specs:
        first = specs.index(spec)
        if first < len(loaded):
            loaded.append(loaded[first])
        else:
            taken = any(name == label(spec) for name, _ in loaded)
            loaded.append((label(spec) + (f" #{first + 1}" if taken else ""), load_policy(spec, game)))
    return {agent: loaded[seat % len(loaded)] for seat, agent in enumerate(game.agents)}
