"""The price of a forfeit where the game does not state one: the lowest return that legal play is seen to get."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import inf

from sparring.core.errors import crashes_ignored
from sparring.core.user_code import is_ours
from sparring.games import Game, Outcome, View, read_move
from sparring.games.base import Action, GameInfo, Scoring, any_action, forfeit_at, name_of, npcs_of, players_of
from sparring.games.tasks.task import Task
from sparring.play.config import EpisodeSpec, RolloutConfig
from sparring.play.episode import Episode
from sparring.policies import Decision, Request

_WRONG_REPLIES = ("0", "1", "I don't know.")  # no task has both numbers as its answer
_BORROWED = 2  # replies that the game took elsewhere, in case it takes only some format
_RANDOM_PLAYERS = 16  # where actions are listed, it takes more tries to hit on a bad ending
_MOST_TURNS = 200  # a reply that never changes may never end the game


@dataclass(frozen=True)
class StandIn:
    """A policy that fails honestly: it takes random actions, and in free text always gives the same reply."""

    reply: str
    batch_invariant = True

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return [Decision(self._action(request.view, request.seed)) for request in requests]

    def _action(self, view: View, seed: int) -> Action:
        action = any_action(view, seed)
        if action is not None:
            return action
        return _WRONG_REPLIES[0] if read_move(self.reply, view.tools).calls else self.reply  # a tool may do harm


@dataclass
class _Endings:
    """The returns of one game's episodes that were played out by the rules.

    Attributes:
        lowest, lowest_finished: The players' lowest return in all of them, and in those that were not truncated.
        lowest_earned: For each agent that has `rewards` of its own, the lowest sum of those.
        replies: The last replies of the first few.
    """

    lowest: float = inf
    lowest_finished: float = inf
    lowest_earned: dict[str, float] = field(default_factory=dict)
    zero_sum: bool = True
    replies: list[str] = field(default_factory=list)

    def add(self, episode: Episode) -> None:
        if episode.outcome not in ("finished", "truncated"):
            return
        players = players_of(episode.spec.game)
        returns = [episode.returns[agent] for agent in players]
        self.lowest = min(self.lowest, *returns)
        if episode.outcome == "finished":
            self.lowest_finished = min(self.lowest_finished, *returns)
        for agent in episode.spec.rewards.keys() & episode.earned.keys():
            self.lowest_earned[agent] = min(self.lowest_earned.get(agent, inf), episode.earned[agent])
        self.zero_sum = self.zero_sum and abs(sum(returns)) < 1e-9
        if len(self.replies) < _BORROWED:
            reply = next((row["action"] for row in reversed(episode.rows) if row["agent"] in players), None)
            if isinstance(reply, str) and reply not in (*_WRONG_REPLIES, *self.replies):
                self.replies.append(reply)


class Forfeits:
    """Prices the episodes that have `unpriced` agents, once it has seen all that are played with them.

    A policy that forfeits whenever it would lose never shows what losing costs, so stand-ins play a few episodes too.
    """

    def __init__(
        self, play: Callable[[Sequence[EpisodeSpec], RolloutConfig], Sequence[Episode]], rollout_config: RolloutConfig
    ) -> None:
        self._play, self._rollout_config = play, rollout_config
        self._endings: dict[int, _Endings] = defaultdict(_Endings)  # by the id of the game

    def observe(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self._endings[id(episode.spec.game)].add(episode)

    def settle(self, episodes: Iterable[Episode]) -> None:
        """If a game crashes for the stand-ins as for all others, no reply is to blame, and its episodes fail."""
        by_game: dict[int, list[Episode]] = defaultdict(list)
        for episode in episodes:
            if episode.unpriced:
                by_game[id(episode.spec.game)].append(episode)
        for key, owing in by_game.items():
            endings, faulty = self._endings[key], [episode for episode in owing if episode.fault]
            in_doubt = bool(faulty) and endings.lowest == inf
            stalled = any(episode.outcome == "truncated" for episode in owing)
            game = owing[0].spec.game
            if (in_doubt or stalled or _stated_worst(game) is None) and _is_harmless_to_try(game):
                self._try_out(owing[0].spec, endings.replies, real_npcs=in_doubt)
            if faulty and endings.lowest == inf:
                cause, crash = faulty[0].fault or "", faulty[0].crash
                for episode in owing:
                    episode.fail(episode.fault or cause, episode.crash or crash)
            else:
                for episode in owing:
                    _charge(episode, endings)

    def _try_out(self, spec: EpisodeSpec, borrowed: Sequence[str], *, real_npcs: bool) -> None:
        """Let stand-ins play. Non-player agents may cost money, so they play only to show that they work."""
        if isinstance(spec.game, Task) or not is_ours(spec.game):
            _announce(name_of(spec.game))
        kept = {agent: spec.policies[agent] for agent in npcs_of(spec.game)} if real_npcs else {}

        def stand_in(number: int, reply: str) -> EpisodeSpec:
            policies = dict.fromkeys(spec.game.agents, ("stand-in", StandIn(reply))) | kept
            return EpisodeSpec(spec.game, policies, spec.group, number, spec.group_seed, rewards=spec.rewards)

        brief = self._rollout_config.model_copy(update={"max_turns": min(self._rollout_config.max_turns, _MOST_TURNS)})
        replies, played = [*_WRONG_REPLIES, *borrowed], list[Episode]()
        for number, reply in enumerate(replies):
            with crashes_ignored():  # a reply that no player made must not stop the command
                played += self._play([stand_in(number, reply)], brief)
        self.observe(played)
        if played and not any(episode.text_players or episode.failed for episode in played):
            others = [stand_in(number, "") for number in range(len(replies), _RANDOM_PLAYERS)]
            self.observe(self._play(others, self._rollout_config))


def _is_harmless_to_try(game: Game) -> bool:
    """Stand-ins call no tool, so in a task only its class of tools or its own agent can change the outside world."""
    return not GameInfo(game).side_effects or (
        isinstance(game, Task) and not (game.toolbox.maker or game.outside_agent)
    )


@cache
def _announce(game: str) -> None:
    """A user's reward may cost money, or record what it is asked."""
    logging.getLogger("sparring").warning(
        "To learn what losing costs in %s, a few stand-in episodes run its code, rewards included, wherever a player "
        "has forfeited or stalled. They are in no table. Give it a worst_return to price forfeits without them.",
        game,
    )


def _stated_worst(game: Game) -> float | None:
    """The worst return that the game states, if it does."""
    info = GameInfo(game)
    if info.worst_return is None and info.return_bounds:
        lowest, _ = info.return_bounds
        return lowest
    return info.worst_return


def _charge(episode: Episode, endings: _Endings) -> None:
    game, worst = episode.spec.game, _stated_worst(episode.spec.game)
    if episode.outcome == "truncated":  # stalling can gain only where an ending can cost something
        if endings.lowest_finished < 0:
            owed = {agent: min(0.0, endings.lowest_finished - episode.returns[agent]) for agent in episode.unpriced}
            episode.pay(Outcome(rewards=owed))
        return
    players = players_of(game)
    scoring: Scoring | None = "solo" if len(players) == 1 else GameInfo(game).scoring
    if worst is None:
        worst = 0.0 if endings.lowest == inf else endings.lowest
        if worst >= 0 and scoring not in ("solo", "team"):  # or among rivals it would be a draw
            worst = -1.0
    scoring = scoring or ("margin" if endings.zero_sum else "solo")
    paid = {agent: episode.returns[agent] for agent in players}
    episode.pay(forfeit_at(worst, episode.unpriced, paid, scoring, name_of(game)))
    for agent in endings.lowest_earned.keys() & episode.unpriced:
        episode.credit(agent, min(0.0, endings.lowest_earned[agent] - episode.earned[agent]))
