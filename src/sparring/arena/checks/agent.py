"""`check` for a task with an outside agent, which cannot be replayed: it is run, and what went wrong is told."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sparring.arena.checks.contracts import Problem
from sparring.core.seeding import derive
from sparring.games import Game
from sparring.games.base import npcs_of, players_of
from sparring.play.batch import play_batch
from sparring.play.config import RolloutConfig, episode_specs
from sparring.policies import Policy
from sparring.policies.baselines import Uniform

_FAILS = "Mend the agent. If something that it needs is down, let it raise sparring.Outage."
_BREAKS = (
    "A model may write anything, and such an episode is a forfeit, at the worst return. If that is not what you want, "
    "let the agent and the reward cope with the reply."
)


def check_agent(
    game: Game, player: Policy, count: int, seed: int, config: RolloutConfig, progress: Callable[[int], None]
) -> tuple[list[Problem], list[str]]:
    """The problems and the notes."""
    policies = dict.fromkeys(game.agents, ("checked", player)) | dict.fromkeys(npcs_of(game), ("random", Uniform()))
    specs = episode_specs([(game, policies)], count, 1, derive(seed, "check"))
    episodes = play_batch(config, specs, progress, forkable=False)
    failed = {episode.reason: episode.spec.group_seed for episode in episodes if episode.failed}
    problems = [Problem("crash", f"{str(cause).rstrip('.')}.", _FAILS, seed) for cause, seed in failed.items()]
    notes = list(_notes(game, episodes))
    if forfeits := Counter(episode.reason for episode in episodes if episode.outcome == "forfeit"):
        [(cause, _)] = forfeits.most_common(1)
        said = f"{forfeits.total()} of {count} episodes broke down after a reply: {str(cause).rstrip('.')}."
        if any(episode.outcome == "finished" for episode in episodes):
            notes.append(f"{said} {_BREAKS}")
        else:
            problems.append(Problem("crash", said, f"Check again with a `policy` that writes better. {_BREAKS}"))
    return problems, notes


def _notes(game: Game, episodes: Sequence[Any]) -> Iterator[str]:
    calls, players = [call for episode in episodes for call in episode.calls], players_of(game)
    models = sorted({call.model for call in calls})
    if len(players) == 1 and len(models) > 1:
        yield f"The agent calls the models {', '.join(models)}, and one policy plays all. `roles` tells them apart."
    if len(players) > 1 and (silent := [role for role in players if role not in models]):
        yield f"No call named the role {silent[0]} as its `model`."
    if any(call.options.temperature is not None for call in calls):
        yield "The agent asks for a temperature, but in an episode the policy's own holds. `sparring serve` obeys it."
    returns = [tuple(episode.returns.values()) for episode in episodes if episode.outcome == "finished"]
    if len(returns) > 1 and len(set(returns)) == 1:
        yield (
            f"Every episode gave the same return ({returns[0][0]:g}), so a policy that plays like this has nothing to "
            "learn from. Check with a better `policy` that more can be earned."
        )
