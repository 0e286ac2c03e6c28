"""From a name, a run folder or a plain function to a policy."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sparring import catalogue
from sparring.errors import SparringError, unknown
from sparring.games import Game, load_game
from sparring.games.interface import cast_of, players_of
from sparring.policies.function import FunctionPolicy, as_policy
from sparring.policies.interface import Policy
from sparring.runs import Checkpoint, find_checkpoint
from sparring.specs import split_call

Seat = tuple[str, Policy]  # with the label that its rows get
MAIN = "learner"  # the role of a run's own `policy`


def load_policy(spec: Any, game: Any = None) -> Policy:
    """The policy that `spec` names: `random`, `mcts:100`, `hf:NAME`, `RUN@best`, a function, and so on.

    `game` is needed by a policy that solves its game, such as `cfr`. A policy is returned as it is.
    """
    spec = expand(spec)
    if isinstance(spec, str | Mapping) and inspect.isfunction(named := catalogue.parse("policy", spec)[0]):
        spec = named
    return as_policy(catalogue.build("policy", spec, **({} if game is None else {"game": load_game(game)})), spec)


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
        if "role" in settings:
            checkpoint = _role(checkpoint, str(settings.pop("role")))
        return checkpoint.policy | settings
    if name.lower().endswith(".json"):
        raise SparringError(f"Write table:{name} to play from that file.")
    if ":" not in name and not name.lower().endswith(".toml") and {"/", "\\", "@"} & set(name):
        raise SparringError(f"There is no run folder {name}. For a language model, write hf:{name}.")
    return str(spec)


def _role(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """Where only one role was trained, the checkpoint is that role's."""
    if checkpoint.policy["kind"] == "roles":
        return checkpoint.role(name)
    roles = checkpoint.manifest.get("config", {}).get("roles", {})
    if name != (trained := next((role for role, table in roles.items() if table["train"]), MAIN)):
        raise unknown(f"trained role in {checkpoint.path},", name, [trained])
    return checkpoint


def label(spec: Any) -> str:
    """What to call a policy in a table."""
    if isinstance(spec, Mapping):
        return label(spec["kind"])
    return str(spec) if isinstance(spec, str | Path) else getattr(spec, "__name__", type(spec).__name__)


def describe_policy(policy: Policy, spec: Any) -> dict[str, Any]:
    """The table that builds the policy again from any folder. Its game is handed to it, and is left out."""
    if isinstance(policy, FunctionPolicy):
        return catalogue.describe("policy", policy.function)
    return {key: x for key, x in catalogue.describe("policy", policy, expand(spec)).items() if key != "game"}


def load_seat(spec: Any, game: Game) -> Seat:
    policy = load_policy(spec, game)
    name = getattr(policy, "name", None)
    return name if name and isinstance(name, str) else label(spec), policy


def load_cast(game: Game, taken: Collection[str] = ()) -> dict[str, Seat]:
    """The seats that the game fills itself. Their labels differ from any player's, so that no baseline pools them."""
    seats = {agent: load_seat(spec, game) for agent, spec in cast_of(game).items() if agent not in taken}
    return {agent: (f"{name} as {agent}", policy) for agent, (name, policy) in seats.items()}


def load_seats(specs: Sequence[Any], game: Game) -> dict[str, Seat]:
    """Each agent's policy, with its label. A single policy fills every free seat, and none is loaded twice."""
    players = players_of(game)
    if len(specs) not in (1, len(players), len(game.agents)):
        raise SparringError(f"Give one policy for all seats, or one for each of {len(players)}; got {len(specs)}.")
    loaded: list[Seat] = []
    for spec in specs:
        first = specs.index(spec)
        if first < len(loaded):
            loaded.append(loaded[first])
        else:
            name, policy = load_seat(spec, game)
            loaded.append((f"{name} #{first + 1}" if name in dict(loaded) else name, policy))
    if len(specs) == len(game.agents):
        return dict(zip(game.agents, loaded, strict=True))
    return {agent: loaded[seat % len(loaded)] for seat, agent in enumerate(players)} | load_cast(game)
