"""Whether a run plays on its game's graph, and if it cannot, why."""

from collections.abc import Iterator

from sparring.core.errors import SparringError, listed
from sparring.exact.enumeration import NO_CHOICE
from sparring.exact.graph import BrokenGame, GameGraph, NotEnumerable
from sparring.games import Game
from sparring.games.base import GameInfo, StateInfo, name_of
from sparring.learn.algorithms.base import Learner
from sparring.learn.config import Config
from sparring.learn.roles import Roles, TrainedRole
from sparring.learn.sources.graph import ExactGradients, GraphRollouts, GraphSource
from sparring.learn.sources.providers import needs_episodes
from sparring.play.executor import say_kept_here
from sparring.policies.base import knows_probabilities

# The keys that wrap the runner's source.
RUNNERS_WRAPPERS = ("pool", "examiner", "hindsight", "horizon", "resample", "replay", "hints")
_RUNNERS_KEYS = (*RUNNERS_WRAPPERS, "rewards", "teacher", "action_curriculum", "max_staleness", "segment", "resets")


def graph_source(config: Config, roles: Roles) -> GraphSource | None:
    """None if the run is not to play on the graph. Raises if a setting needs that, and it cannot be done."""
    try:
        source = _build(config, roles)
    except (NotEnumerable, BrokenGame) as reason:
        if config.needs_graph:
            raise SparringError(f"{config.needs_graph} needs play on the game's graph. {reason}") from reason
        return None
    if not config.needs_graph and source.choices.views > config.episodes:
        return None  # the runner asks only about those that it meets
    say_kept_here("they are played as arrays, which is faster; graph=false sends them to the workers")
    return source


def _build(config: Config, roles: Roles) -> GraphSource:
    game = roles.games[0]
    for obstacle in _obstacles_in_run(config, roles):
        raise NotEnumerable(obstacle)
    graph = GameGraph(game, config.evaluate.max_states, raised_by="evaluate.max_states")
    for obstacle in _obstacles_in_game(game, graph, config.max_turns):
        raise NotEnumerable(f"Only the runner can play {graph.name}, as {obstacle}.")
    kind = ExactGradients if config.exact_gradient else GraphRollouts
    return kind(graph, roles.policies(game), [role.name for role in roles.trained], config)


def _obstacles_in_run(config: Config, roles: Roles) -> Iterator[str]:
    game = roles.games[0]
    if config.graph is False:
        yield "Leave out graph=false."
    if keys := [key for key in _RUNNERS_KEYS if getattr(config, key)]:
        yield f"Only the runner can play with {listed(keys)}."
    if len(roles.games) > 1:
        yield "Only the runner can play several games in a run."
    if GameInfo(game).task_count or GameInfo(game).adapted:
        yield f"Only the runner can play {name_of(game)}, as it has a list of tasks or a curriculum."
    for role in roles.trained:
        yield from _obstacles_in_role(config, role)
    for agent, (_, policy) in roles.policies(game).items():
        if not knows_probabilities(policy):
            yield f"The policy for {agent} does not know its own probabilities."


def _obstacles_in_role(config: Config, role: TrainedRole) -> Iterator[str]:
    from sparring.learn.algorithms.policy_gradient.learner import PolicyGradient  # needs torch

    learner = role.learner
    if not learner.plays or type(learner).exploring is not Learner.exploring:
        yield f"The learner {learner.name} does not learn from its policy's own play."
    if (config.exact_gradient or config.exploration) and not isinstance(learner, PolicyGradient):
        yield f"Only the learner policy-gradient weights its rows, and {learner.name} does not."
    if not role.weights.samples_exactly:
        yield "Only the runner plays through a sampler other than the local one."
    if needs_episodes(role.for_source()):
        yield f"Only the runner gives all the columns that this learner needs: {listed(sorted(learner.needs))}."


def _obstacles_in_game(game: Game, graph: GameGraph, max_turns: int) -> Iterator[str]:
    """What the runner's rows would hold, and the graph does not."""
    state = StateInfo(next(iter(game.starts()))[1])  # type: ignore[attr-defined]
    if graph.has_metrics or graph.truncates:
        yield "its outcomes have metrics or are truncations"
    if GameInfo(game).columns:
        yield "it has `columns` of its own"
    if state.round is not None or state.task is not None or state.task_fields or state.global_features:
        yield "its states have a `round`, a `task` or `global_features`"
    rules = {(agent, view.rules) for agent, view in graph.situations}
    if len(rules) > len(dict(rules)) or any(view.messages for _, view in graph.situations):
        yield "its views have `messages`, or `rules` that change"
    if sum((graph.choice[edges] != NO_CHOICE).sum(1).max() for edges in graph.levels) > max_turns:
        yield "an episode may reach max_turns"
