"""Where the demonstration behind a hint comes from: a policy that plays the task, or a field of the task's row."""

from collections.abc import Mapping, Sequence
from typing import Any

from sparring.core.errors import SparringError, unknown
from sparring.games import Game
from sparring.games.base import GameInfo, StateInfo, close_state, name_of
from sparring.games.logged import as_messages
from sparring.games.messages import write_action
from sparring.games.tasks.rows import spelling
from sparring.learn.hint_settings import HintSettings
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.hinted_play import students_in
from sparring.play.config import EpisodeSpec, RolloutConfig
from sparring.play.episode import Episode
from sparring.play.runner import play_out
from sparring.policies import load_policy
from sparring.policies.base import HasStates, forget
from sparring.policies.hinted import Move
from sparring.policies.loading import describe_policy

Demonstration = Mapping[str, Sequence[Move]]  # by trained agent; empty where a task has none
_LABEL = "hints:demonstrator"  # no role can have this name
_ROWS_SEARCHED = 100  # for the field, which some rows may lack


class PolicyDemonstrator:
    """A policy plays the trained agents, on the group's own seed.

    Attributes:
        resolved: The policy, written out.
    """

    def __init__(self, settings: HintSettings, games: Sequence[Game], trained: Sequence[TrainedPolicy]) -> None:
        first = load_policy(settings.demonstrator, games[0])
        spec = first if isinstance(first, HasStates) else settings.demonstrator  # one language model does for all games
        self._policies = {name_of(games[0]): first} | {name_of(game): load_policy(spec, game) for game in games[1:]}
        self._trained, self._hard_below = trained, settings.hard_below
        self.resolved = describe_policy(first, settings.demonstrator)

    def __call__(self, specs: Sequence[EpisodeSpec], rules: RolloutConfig) -> tuple[list[Demonstration], list[Episode]]:
        """A demonstration for each spec, and the episodes that were played for them."""
        for policy in self._policies.values():
            forget(policy)
        episodes = play_out([*map(self._taken_over, specs)], rules)
        return [*map(self._moves, episodes)], episodes

    def _taken_over(self, spec: EpisodeSpec) -> EpisodeSpec:
        named = _LABEL, self._policies[name_of(spec.game)]
        return spec._replace(policies={**spec.policies, **dict.fromkeys(students_in(spec, self._trained), named)})

    def _moves(self, episode: Episode) -> Demonstration:
        moves: dict[str, list[Move]] = {}
        for row in episode.rows:
            if row["policy"] == _LABEL and row["action"] is not None:
                moves.setdefault(row["agent"], []).append(Move(row["action"], row["observation"]))
        earned = sum(episode.earned[agent] for agent in moves)
        return moves if not episode.failed and earned > self._hard_below * len(moves) else {}


class FieldDemonstrator:
    """A field of the task's row is taken on trust, and nothing is played. Where it is empty there is no hint."""

    def __init__(self, settings: HintSettings, games: Sequence[Game], trained: Sequence[TrainedPolicy]) -> None:
        self._field, self._trained, self.resolved = str(settings.field), trained, settings.demonstrator
        for game in games:
            self._check(game)

    def __call__(self, specs: Sequence[EpisodeSpec], rules: RolloutConfig) -> tuple[list[Demonstration], list[Episode]]:
        found = [(spec, self._moves(_row_of(spec.game, spec.group_seed))) for spec in specs]
        return [dict.fromkeys(students_in(spec, self._trained), moves) if moves else {} for spec, moves in found], []

    def _check(self, game: Game) -> None:
        known: set[str] = set()
        for seed in range(min(GameInfo(game).task_count or _ROWS_SEARCHED, _ROWS_SEARCHED)):
            if self._moves(row := _row_of(game, seed)):
                return
            known.update(map(str, row))
        if not known:
            raise SparringError(f"hints.demonstrator names a field of the task's row, and {name_of(game)} has no rows.")
        if spelling(dict.fromkeys(known), self._field):
            raise SparringError(f"hints.demonstrator: the field {self._field!r} is empty in the first {seed + 1} rows.")
        raise unknown("field in hints.demonstrator:", self._field, known)

    def _moves(self, row: Mapping[str, Any]) -> list[Move]:
        value = row.get(spelling(row, self._field) or self._field)
        entries = [x for x in (value if isinstance(value, list | tuple) else [value]) if x not in (None, "")]
        if not any(isinstance(entry, Mapping) for entry in entries):
            return [Move(str(entry)) for entry in entries]
        try:
            chat = as_messages(entries)
        except SparringError as error:
            raise SparringError(f"hints.demonstrator: the field {self._field!r} {error}") from error
        return [Move(write_action(said.content, said.calls)) for said in chat if said.role == "assistant"]


def _row_of(game: Game, seed: int) -> Mapping[str, Any]:
    state = game.start(seed)
    try:
        return StateInfo(state).task_fields
    finally:
        close_state(state)
