"""What is logged of each batch of episodes."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from sparring.games import Game
from sparring.games.base import name_of, players_of
from sparring.learn.roles import Roles
from sparring.play.tabulation import Played, rows_of
from sparring.tables import Steps
from sparring.tables.table import Floats


def batch_metrics(played: Played, games: Sequence[Game], roles: Roles, *, warm: bool) -> dict[str, float]:
    """In a warm start the returns are the teacher's, and are named so."""
    results, names = played.results, [role.name for role in roles.trained]
    own = results.take(np.isin(results["policy"], names)).sound()
    metrics = {"decisions": len(played.steps), "invalid_rate": own.invalid_rate()}
    metrics |= {f"{key}_episodes": n for key, n in results.outcomes().items() if key != "finished"}
    metrics |= {"cost": cost} if (cost := results.usage().get("cost")) else {}
    metrics |= results.reply_counts()
    for name in () if warm else names:
        prefix = f"{name}/" if len(names) > 1 else ""
        metrics |= {prefix + key: x for key, x in _sampling_metrics(rows_of(played.steps, name)[0]).items()}
    for game in games:
        prefix = _prefix(game, games) + ("teacher_" if warm else "")
        sound = results.take(results["game"] == name_of(game)).sound()
        metrics |= {f"{prefix}game/{key}": value for key, value in sound.metrics().items()}
        for agent, seat in sound.split("agent").items():
            name = roles.seats(game)[agent][0]
            if len(seat := seat.take(seat["policy"] == name)) and (name in names or agent in players_of(game)):
                metrics[f"{prefix}return/{agent}"] = seat.mean_return()
                metrics[f"{prefix}invalid_rate/{agent}"] = seat.invalid_rate()
    return metrics


def stretch_metrics(steps: Steps, ended: Sequence[tuple[Game, Floats]], games: Sequence[Game]) -> dict[str, float]:
    """Of play in lanes. `ended` has each game's [episodes, agents] returns."""
    metrics = {"decisions": len(steps), "ended_episodes": sum(len(returns) for _, returns in ended)}
    logged: dict[str, float] = {**metrics, "entropy": float(steps["entropy"].mean())}
    for game, returns in ended:
        if len(returns):
            means = zip(game.agents, returns.mean(0).tolist(), strict=True)
            logged |= {f"{_prefix(game, games)}return/{agent}": mean for agent, mean in means}
    return logged


def game_metrics(logged: Mapping[str, float], game: Game, games: Sequence[Game]) -> dict[str, float]:
    """A game's own metrics out of those of a batch, under the names that it gave them."""
    prefix = f"{_prefix(game, games)}game/"
    return {key.removeprefix(prefix): value for key, value in logged.items() if key.startswith(prefix)}


def _prefix(game: Game, games: Sequence[Game]) -> str:
    return f"{name_of(game)}/" if len(games) > 1 else ""


def _sampling_metrics(steps: Steps) -> dict[str, float]:
    if len(steps) and "token_entropies" in steps:
        entropies = pc.list_flatten(steps.arrow["token_entropies"]).to_numpy()
        return {"entropy": float(entropies.sum()) / len(steps), "output_tokens": len(entropies) / len(steps)}
    return {"entropy": -float(steps["logprob"].mean())} if len(steps) and "logprob" in steps else {}
