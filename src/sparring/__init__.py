"""Train, steer and rate agents in multi-turn, multi-agent games, and check the result against exact answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparring.arena import arena, check, crossplay, population
    from sparring.arena import evaluate as eval  # noqa: F401
    from sparring.core.errors import Interrupted, Outage, SparringError
    from sparring.core.isolation import isolated
    from sparring.core.registry import entries as list  # noqa: F401
    from sparring.credit import credit
    from sparring.exact import audit, exploit
    from sparring.games import Game, Outcome, State, View, load_game
    from sparring.games.tasks.task import Task
    from sparring.learn import compare, export, probe, train
    from sparring.play import play
    from sparring.policies import Decision, Policy, Request, load_policy
    from sparring.rate import rate
    from sparring.report import report
    from sparring.server.command import serve
    from sparring.tables import Results, Steps

__version__ = "0.2.0"

# `sparring.list` and `sparring.eval` are public too. They are left out so that a star import hides no builtin.
__all__ = [
    "Decision",
    "Game",
    "Interrupted",
    "Outage",
    "Outcome",
    "Policy",
    "Request",
    "Results",
    "SparringError",
    "State",
    "Steps",
    "Task",
    "View",
    "arena",
    "audit",
    "check",
    "compare",
    "credit",
    "crossplay",
    "exploit",
    "export",
    "isolated",
    "load_game",
    "load_policy",
    "play",
    "population",
    "probe",
    "rate",
    "report",
    "serve",
    "train",
]

_ALIASES = {"eval": ("arena", "evaluate"), "list": ("core.registry", "entries")}
_HOMES = {
    "arena": ("arena", "check", "crossplay", "population"),
    "credit": ("credit",),
    "core.errors": ("Interrupted", "Outage", "SparringError"),
    "exact": ("audit", "exploit"),
    "games": ("Game", "Outcome", "State", "View", "load_game"),
    "games.tasks.task": ("Task",),
    "core.isolation": ("isolated",),
    "learn": ("compare", "export", "probe", "train"),
    "play": ("play",),
    "policies": ("Decision", "Policy", "Request", "load_policy"),
    "rate": ("rate",),
    "report": ("report",),
    "server.command": ("serve",),
    "tables": ("Results", "Steps"),
}


def __getattr__(name: str) -> Any:
    """Import on first use, which keeps `import sparring` instant."""
    if name in _ALIASES:
        home, name = _ALIASES[name]
        return getattr(import_module(f"sparring.{home}"), name)
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"sparring.{home}"), name)
    raise AttributeError(f"module 'sparring' has no attribute {name!r}")


def __dir__() -> Any:
    return sorted([*__all__, *_ALIASES])
