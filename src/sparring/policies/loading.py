"""From a name, a run folder or a plain function to a policy."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparring.core import registry
from sparring.core.errors import SparringError, unknown
from sparring.core.io import read_toml
from sparring.core.specs import anchored
from sparring.games import Game, load_game
from sparring.games.base import npcs_of, players_of
from sparring.policies.base import Policy, PolicyInfo
from sparring.policies.baselines import FunctionPolicy, as_policy
from sparring.runs import Checkpoint, find_checkpoint
from sparring.runs.contents import ADAPTER, is_stored_policy
from sparring.runs.folder import find_average
from sparring.runs.inputs import pinned, pinning, split_run
from sparring.runs.workspace import absolute

NamedPolicy = tuple[str, Policy]  # with the label that its rows get
MAIN = "learner"  # the role of a run's own `policy`
_STORED_IN = {"hf": "model", "table": "path", "roles": "folder"}  # the setting that may name files of weights


def load_policy(spec: Any, game: Any = None) -> Policy:
    """The policy that `spec` names: `random`, `mcts:100`, `hf:NAME`, `RUN@best`, a function, and so on.

    `game` is needed by a policy that solves its game, such as `cfr`, and a table that does not fit it is refused.
    A policy is returned as it is. One of OpenSpiel's needs its `game`, and is wrapped.
    """
    game = None if game is None else load_game(game)
    policy = build_policy(spec, game)
    info = PolicyInfo(policy)
    info.load()
    if game is not None and info.check_game:
        info.check_game(game)
    return policy


def build_policy(spec: Any, game: Game | None) -> Policy:
    """As `load_policy`, for a part of something that checks its game itself, as a scorer does."""
    spec = expand(spec)
    if isinstance(spec, str | Mapping):
        named = registry.parse("policy", spec)[0]
        spec = named if inspect.isfunction(named) or _is_openspiels(named) else spec
    built = registry.build("policy", spec, **({} if game is None else {"game": game}))
    if _is_openspiels(built):
        from sparring.policies.openspiel import FromOpenSpiel  # imports OpenSpiel

        return FromOpenSpiel(built, game)
    return as_policy(built, spec)


def _is_openspiels(policy: Any) -> bool:
    return not (isinstance(policy, type) or hasattr(policy, "act")) and hasattr(policy, "action_probabilities")


def load_own(checkpoint: Checkpoint, game: Game, **settings: Any) -> Policy:
    """The policy of a run's own checkpoint. It is no input, even if one was once found at that path."""
    with pinning({}):
        return load_policy(checkpoint.policy | settings, game)


def expand(spec: Any) -> Any:
    """Replace the name of a run, a checkpoint or a stored model with the table that builds its policy."""
    if isinstance(spec, Mapping) and "kind" in spec:
        inner = expand(spec["kind"])
        inner = inner if isinstance(inner, Mapping) else {"kind": inner}
        return {**inner, **_with_pins({**spec, "kind": inner["kind"]})}
    if not isinstance(spec, str | Path):
        return spec
    name, settings = split_run(str(spec))
    if _is_built_in(spec, name):
        kind, _, argument = name.partition(":")
        stored = _pinned_path(argument) if kind in _STORED_IN and argument else None
        return {"kind": kind, _STORED_IN[kind]: str(stored), **settings} if stored else spec
    if average := _pools_mixture(name) or _average_table(name):
        return average | settings
    if checkpoint := find_checkpoint(name):
        if "role" in settings:
            checkpoint = _role(checkpoint, str(settings.pop("role")))
        return checkpoint.policy | settings
    if name.lower().endswith(".toml") and "kind" in (table := read_toml(path := absolute(name))):
        return expand(anchored(table, path.parent) | settings)
    if name.lower().endswith(".json"):
        raise SparringError(f"Write table:{name} to play from that file.")
    if ":" not in name and not name.lower().endswith(".toml") and {"/", "\\", "@"} & set(name):
        raise SparringError(f"There is no run folder {name}. For a language model, write hf:{name}.")
    return str(spec)


def _average_table(name: str) -> dict[str, Any] | None:
    path = find_average(name)
    return {"kind": "table", "path": str(path)} if path else None


def _pools_mixture(name: str) -> dict[str, Any] | None:
    """What `RUN@average` stands for in a PSRO run whose mixture does not fit into one table."""
    run, _, which = name.rpartition("@")
    checkpoint = None
    # Only its members are inputs. If the run is gone, the name may still stand for a copy of its table.
    with pinning({}), suppress(SparringError):
        checkpoint = find_checkpoint(run) if which == "average" and run else None
    if not checkpoint or checkpoint.average.exists() or not checkpoint.pool.exists():
        return None
    meta_game = checkpoint.read_pool().get("meta_game")
    if not (meta_game and meta_game["members"]):
        return None
    fixed = {f"fixed:{index}": table for index, table in enumerate(checkpoint.config["pool"]["fixed"])}
    members = [fixed.get(member) or f"{checkpoint.path.parents[1]}@{member}" for member in meta_game["members"]]
    used = [index for index, row in enumerate(zip(*meta_game["weights"].values(), strict=True)) if any(row)]
    weights = {agent: [row[index] for index in used] for agent, row in meta_game["weights"].items()}
    return {"kind": "mixture", "policies": [members[index] for index in used], "weights": weights}


def checkpoint_of(spec: Any) -> Checkpoint | None:
    """The checkpoint that a name such as `RUN@best(temperature=0)` stands for. None for any other policy."""
    if not isinstance(spec, str | Path):
        return None
    name, _ = split_run(str(spec))
    return None if _is_built_in(spec, name) else find_checkpoint(name)


def _is_built_in(spec: str | Path, name: str) -> bool:
    return isinstance(spec, str) and name.partition(":")[0] in registry.names("policy")


def in_place_of(old: Any, new: Any) -> Any:
    """The policy `new`. If that names a run of the same kind as `old`, it gets those of its settings that apply."""
    if not (isinstance(old, str | Mapping) and checkpoint_of(new)):
        return new
    _, own = split_run(str(new))
    table = {"kind": old} if isinstance(old, str) else old
    kind, given = split_run(str(table.get("kind")))
    saved = expand(new)
    if kind.partition(":")[0] != saved["kind"]:
        return new
    kept = {key: x for key, x in {**given, **table}.items() if key not in own and _applies(key, saved)}
    return {"kind": new, **kept} if kept else new


def _applies(key: str, saved: Mapping[str, Any]) -> bool:
    """Whether a setting can be laid over saved weights, which say what they are and what shape they have."""
    if "start" in saved:
        return key in ("temperature", "threads")
    has_adapter = Path(str(saved.get("model")), ADAPTER).is_file()
    shapes_adapter = key == "layers" or key.startswith("lora_")
    return key not in ("kind", "model", "revision", "base", "scorer") and not (has_adapter and shapes_adapter)


def _with_pins(table: dict[str, Any]) -> dict[str, Any]:
    """Any policy may go on from a checkpoint, which it has as `start`."""
    keys = [key for key in ("start", _STORED_IN.get(str(table["kind"]))) if key and isinstance(table.get(key), str)]
    return table | {key: str(path) for key in keys if (path := _pinned_path(table[key]))}


def _pinned_path(name: str) -> Path | None:
    return pinned(name, lambda: absolute(name) if is_stored_policy(absolute(name)) else None)


def _role(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """Where only one role was trained, the checkpoint is that role's."""
    if checkpoint.policy["kind"] == "roles":
        return checkpoint.role(name)
    roles = checkpoint.config.get("roles", {})
    trained = next((role for role, table in roles.items() if table["train"]), MAIN)
    if name != trained:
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
        return registry.describe("policy", policy.function)
    if hasattr(policy, "spiel_policy") and isinstance(named := expand(spec), str | Mapping):  # only its name builds it
        return {"kind": named} if isinstance(named, str) else dict(named)
    return {key: x for key, x in registry.describe("policy", policy, expand(spec)).items() if key != "game"}


def load_named_policy(spec: Any, game: Game) -> NamedPolicy:
    policy = load_policy(spec, game)
    return PolicyInfo(policy).name or label(spec), policy


def load_npcs(game: Game, taken: Collection[str] = ()) -> dict[str, NamedPolicy]:
    """The non-player agents' policies. Their labels differ from any player's, so that no baseline pools them."""
    npcs = {agent: load_named_policy(spec, game) for agent, spec in npcs_of(game).items() if agent not in taken}
    return {agent: (f"{name} as {agent}", policy) for agent, (name, policy) in npcs.items()}


def load_policy_mapping(specs: Sequence[Any], game: Game) -> dict[str, NamedPolicy]:
    """Each agent's policy, with its label. A single policy plays for all players, and none is loaded twice."""
    players = players_of(game)
    if len(specs) not in (1, len(players), len(game.agents)):
        raise SparringError(f"Give one policy for all agents, or one for each of {len(players)}; got {len(specs)}.")
    loaded: list[NamedPolicy] = []
    for spec in specs:
        first = specs.index(spec)
        if first < len(loaded):
            loaded.append(loaded[first])
        else:
            name, policy = load_named_policy(spec, game)
            loaded.append((f"{name} #{first + 1}" if name in dict(loaded) else name, policy))
    if len(specs) == len(game.agents):
        return dict(zip(game.agents, loaded, strict=True))
    return {agent: loaded[index % len(loaded)] for index, agent in enumerate(players)} | load_npcs(game)
