"""The state machine of one episode: whose turn it is, and what an invalid action or an outage costs.

What an agent brought about is a forfeit: an invalid action, a full context, or a reply in free text after which the
game crashes or hangs, or a non-player agent cannot go on. Only what no player could have caused fails an episode.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from sparring.core.errors import CRASH, Fatal, Outage, SparringError, cause_of, crashes_ignored
from sparring.core.seeding import derive
from sparring.core.user_code import refuse_if_bound_to_thread
from sparring.games import Game, Outcome, State, View, read_move
from sparring.games.base import Action, GameCrash, GameInfo, StateInfo, any_action, players_of, scoring_of
from sparring.play.config import EpisodeSpec, RolloutConfig, turn_limit_reached
from sparring.play.record import EpisodeRecord
from sparring.play.replay import Replay, sole_culprit
from sparring.play.views import news
from sparring.policies import Decision, Request
from sparring.policies.base import PolicyInfo
from sparring.policies.chat.conversation import has_malformed_call
from sparring.tables.task_fields import fields_text

PAUSED = "paused"  # an outcome that only a search sees
_NPC_TURNS = 10_000  # beyond the limit on the players' turns


class Episode(EpisodeRecord):
    """An episode in progress. Call `advance`, ask the `requests`, `record` each decision, and repeat until `outcome`.

    Only `advance` and `close` call the game, so only they can get stuck.

    Attributes:
        needs_closing: Its state has a `close` that has not been called.
        asked: If it is traced, the request of each row.
        last_views: Of a truncated episode, or one with a policy that is to be told how it ended.
        ready: If it is waiting for an outside agent, this is done once `advance` may be called.
    """

    ready: Future[None] | None = None

    def __init__(self, spec: EpisodeSpec, rollout_config: RolloutConfig, *, forkable: bool = False) -> None:
        super().__init__(spec)
        self._config, self._forkable = rollout_config, forkable
        self.game = GameInfo(spec.game)
        self._npcs = self.game.cast
        self.state: Any = None
        self.memory = dict(spec.memories)
        self.asked: list[Request] = []
        self.last_views: dict[str, View] = {}
        self._step = self._turns = 0
        self._prefixes: dict[str, Sequence[int]] = {}
        self.needs_closing = self._closed = self._truncating = False
        self._global_features: tuple[float, ...] = ()
        self._shown: dict[str, View] = {}
        self._message_counts: dict[str, int] = {}  # how many messages each agent of a conversation had at its last row
        self._suspects: list[str] = []  # the players who last acted in free text

    def requests(self) -> list[Request]:
        return [
            Request(
                view=self._views[agent],
                agent=agent,
                episode=self.spec.episode,
                seed=derive(self.spec.group_seed, self.spec.episode, agent, self._step, tries),
                memory=self.memory.get(agent),
                branch=self._branch(agent),
                prefix=self._prefixes.pop(agent, ()),
            )
            for agent, tries in self._waiting.items()
        ]

    def record(self, request: Request, decision: Decision) -> None:
        agent, action = request.agent, decision.action
        if agent in self._npcs and self._suspects and _was_filtered(decision):  # its prompt holds the player's words
            decision = Decision(None, truncated=decision.error, columns=decision.columns)
        if isinstance(action, str) and not action.isascii():  # no table can hold half a character
            action = action.encode(errors="replace").decode()
        if decision.truncated is not None and agent not in self._npcs:  # there is no reply, so there is no row
            del self._waiting[agent]
            self._actions[agent] = None
            self.reason = self.reason or decision.truncated
            if agent not in self.latest:
                self.unanswered.append(self._row(request, None, invalid=True))
            return
        action = _accepted(request.view, action)
        invalid = decision.error is None and action is None
        if invalid and decision.truncated is None and self._waiting[agent] < self._config.retries:
            self._waiting[agent] += 1
        else:
            del self._waiting[agent]
            if invalid and agent in self._npcs:  # a guess would be a made-up score
                self.reason = decision.truncated or f"The {agent} gave no valid reply."
            elif invalid and self._config.invalid == "random":
                action = any_action(request.view, request.seed, "substitute")
            self._actions[agent] = action
        self._add_row(request, decision, action, invalid=invalid)
        if decision.error is not None or self.failed:
            self.fail(decision.error or self.reason or "An outage.")

    def advance(self) -> None:
        """Start the game, or play the actions once every agent that is to act has one."""
        if not self.outcome:
            self.guarded(self._start if self.state is None else self._step_game)
        if self.outcome and (self.failed or not self.game.score_group):
            self.close()

    def close(self) -> None:
        """Close the state. The score stands whatever goes wrong, or a reply that spoils the cleanup would erase it."""
        if self.needs_closing:
            self.needs_closing, self._closed = False, True
            try:
                self.state.close()
            except Fatal:
                raise
            except CRASH as error:
                _warn_of_closing(cause_of(error))

    def guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except CRASH as error:
            self.crashed(error)

    def crashed(self, error: BaseException) -> None:
        """Handle an exception from the game. It costs this episode only, but a broken contract is raised."""
        if not isinstance(error, Fatal):
            refuse_if_bound_to_thread(error)
        to_blame = self._suspects or self.unpriced
        if isinstance(error, SparringError) and not (isinstance(error, GameCrash) and to_blame):
            raise error
        if self.failed:
            return
        if isinstance(error, Outage):
            self.fail(cause_of(error))
            return
        if self._suspects and len(self.text_players) > 1 and not self.game.side_effects:
            culprit = sole_culprit(self.spec.game, self.spec.group_seed, self.rows, self.text_players)
            self._suspects = [culprit] if culprit else self._suspects
        self._break_down(_cause(error), error)

    def abandoned(self, cause: str) -> "Episode":
        """A copy that whatever is stuck cannot change. If it has not ended, its next `advance` is the forfeit."""
        other = copy.copy(self)
        other.rows, other.columns = [dict(row) for row in self.rows], list(self.columns)
        other.latest = {row["agent"]: row for row in other.rows}
        other.returns, other.earned, other.metrics = dict(self.returns), dict(self.earned), dict(self.metrics)
        if self._closed:
            _warn_of_closing(cause)
        elif self.failed or not (self.unpriced or self._suspects):
            other.fail(self.reason if self.failed and self.reason else cause)
        else:
            other._waiting = {}
            other._blame(cause, None)
            if self.outcome or self.unpriced:  # it was the forfeit or the group's score that got stuck
                other._mark_end("forfeit")
        self.outcome, self.needs_closing = "failed", False  # so that a late answer neither forfeits nor closes again
        return other

    def _branch(self, agent: str) -> Callable[[int], State] | None:
        if branch := self._hooks.branch:
            return partial(branch, agent)
        return Replay(self.spec.game, self.rows, self._views[agent]) if len(self.returns) == 1 else None

    def _row(self, request: Request, action: Action | None, *, invalid: bool) -> dict[str, Any]:
        agent = request.agent
        label, _ = self.spec.policies[agent]
        row = {
            **self.about,
            "agent": agent,
            "turn": len(self.rows),
            "tick": self._step,
            "policy": label,
            "observation": request.view.observation,
            "action": action,
            "reward": 0.0 if agent in self.latest else self.earned[agent],
            "terminated": False,
            "truncated": False,
            "invalid": invalid,
            "failed": False,
        }
        if self._round is not None:
            row["round"] = self._round
        return row

    def _add_row(self, request: Request, decision: Decision, action: Action | None, *, invalid: bool) -> None:
        agent, row = request.agent, self._row(request, action, invalid=invalid)
        self.rows.append(row)
        if request.view.messages:
            self._message_counts[agent] = len(request.view.messages)
        if self.spec.traced:
            self.asked.append(request)
        columns: dict[str, Any] = {}
        if invalid and decision.action is not None:
            columns["response"] = str(decision.action)
        if self.spec.features:
            columns |= self._view_columns(agent, request.view)
            if not invalid:  # a table that is rid of its invalid rows must lose nothing else
                self._shown[agent] = request.view
        self.columns.append(columns | dict(decision.columns) if columns else decision.columns)
        self.latest[agent], self.memory[agent] = row, decision.memory
        if self._forkable:
            self.memories.append(decision.memory)
        if agent not in self._npcs:
            self._turns += 1

    def _view_columns(self, agent: str, view: View) -> dict[str, Any]:
        """What another policy needs to learn from a row."""
        columns = {
            "features": view.features,
            "legal": view.actions,
            "global_features": self._global_features if view.features else None,
            "view": news(view, self._shown.get(agent)),
        }
        return {name: value for name, value in columns.items() if value}

    def _read_global_features(self) -> None:
        if self.spec.features and (read := self._hooks.global_features):
            self._global_features = tuple(map(float, read()))

    def _open_state(self) -> None:
        self.state = self.spec.game.start(self.spec.group_seed)
        self._hooks = StateInfo(self.state)
        self.needs_closing = self._hooks.close is not None
        task, listed = self._hooks.task, self.game.task_count
        if task is None and listed:  # or an interval would take each pass through the list for new tasks
            task = self.spec.group_seed % listed
        if task is not None:
            self.about["task"] = str(task)
            if self.game.split:
                self.about["split"] = self.game.split
        if fields := self._hooks.task_fields:
            self.task_fields = fields_text(fields)

    def _start(self) -> None:
        self._open_state()
        self._begin_step()
        for agent, observation, decision in self.spec.opening:
            asked = [] if self.outcome else [request for request in self.requests() if request.agent == agent]
            if not asked or asked[0].view.observation != observation:
                raise Outage("A branch did not repeat the episode that it came from.")
            self.record(asked[0], decision)
            if self.failed:
                return
            self._step_game()
        if self.spec.prefix:
            agent, tokens = self.spec.prefix
            self._prefixes[agent] = tokens

    def _step_game(self) -> None:
        if self._waiting:
            return
        silent = [agent for agent, action in self._actions.items() if action is None]
        offenders = self.unpriced or [agent for agent in silent if agent not in self._npcs]
        if offenders:
            self._forfeit(offenders)
        elif silent:
            self._break_down(self.reason or "", None)
        else:
            in_text = [agent for agent in self._actions if agent not in self._npcs and _takes_text(self._views[agent])]
            if in_text:
                self._suspects = in_text
                self.text_players.update(in_text)
            self._apply(self.state.step(dict(self._actions)))

    def _apply(self, outcome: Outcome) -> None:
        self.pay(outcome)
        self._step += 1
        if outcome.terminated or outcome.truncated:
            self._finish("finished" if outcome.terminated else "truncated")
        else:
            self._begin_step()

    def _begin_step(self) -> None:
        self._waiting = dict.fromkeys(self.state.to_act(), 0)  # with the tries that each has used
        self._actions: dict[str, Action | None] = {}
        if not self._waiting.keys() <= self.returns.keys():
            raise SparringError(
                f"to_act() of {self.about['game']} gave {self.state.to_act()!r}. "
                f"It must give a list of these agents: {', '.join(self.returns)}."
            )
        max_turns = self._config.max_turns
        out_of_turns = self._truncating or self._turns >= max_turns
        if not self._waiting:
            self._finish("finished")
        elif out_of_turns and any(agent not in self._npcs for agent in self._waiting):
            self._truncate(turn_limit_reached(self.about["game"], max_turns))
        elif len(self.rows) - self._turns > max_turns + _NPC_TURNS:
            raise Outage("The game's non-player agents go on without an end.")
        else:
            self._views = {agent: self.state.view(agent) for agent in self._waiting}
            self._read_global_features()
            self._round = self._hooks.round
            if self.spec.pause:
                agent, least_rows = self.spec.pause
                if agent in self._waiting and len(self.rows) >= least_rows:
                    self.outcome = PAUSED

    def _truncate(self, reason: str) -> None:
        """A state that can `wind_up` first scores the episode as it stands, and its non-player agents may still act."""
        again = self._truncating
        self.reason, self._truncating = reason, True
        if not again and (wind_up := self._hooks.wind_up):
            self._apply(wind_up())
            return
        self._finish("truncated")
        if again:  # the game has scored it as it stood
            return
        if not _without_rivals(self.spec.game):
            self.undecided = not any(self.returns.values())
        # A network's time limit is no stalling: its critic values the state at which it was cut off.
        elif not any(view.features for view in self.last_views.values()):
            self.unpriced = players_of(self.spec.game)

    def _break_down(self, cause: str, crash: BaseException | None) -> None:
        """The game or a non-player agent cannot go on. There is no retry, as the state may be half changed."""
        if self._suspects or self.unpriced:
            self._blame(cause, crash)
            self._forfeit(self.unpriced)
        else:
            self.fail(cause, crash)

    def _blame(self, cause: str, crash: BaseException | None) -> None:
        self.reason, self.fault, self.crash = cause, cause, crash
        self.unpriced = self.unpriced or self._suspects
        for agent in self.latest.keys() & self.unpriced:
            self.latest[agent].update(invalid=True, error=cause)

    def _forfeit(self, offenders: list[str]) -> None:
        """End in a forfeit. The game's own price stands, unless there is cause to compare it with the worst return."""
        self.unpriced, priced = offenders, False
        # A full context would spare it the costs that were to come.
        stops_early = self.reason and _without_rivals(self.spec.game)
        # Where the actions are listed a game is expected to know its worst payoff, and is asked for it.
        must_say = not self.reason and not any(_takes_text(self._views[agent]) for agent in offenders)
        if forfeit := self._hooks.forfeit:
            try:
                self.pay(forfeit(offenders))
                # A game that sets `worst_return` to None, as a task does, asks for the lowest return that is seen.
                priced = not (self.fault or stops_early or hasattr(self.spec.game, "worst_return"))
            except CRASH as error:
                if isinstance(error, SparringError if must_say else Fatal):
                    raise
                refused = isinstance(error, Outage | SparringError) and not isinstance(error, GameCrash)
                if not refused and not self.fault:
                    self._blame(_cause(error), error)
        elif must_say:
            raise SparringError(
                f"{offenders[0]} made an invalid action, and {self.about['game']} does not say what that costs. "
                "Give its state a `forfeit(agents)` method, or set invalid=random."
            )
        self.unpriced = [] if priced else offenders
        self._mark_end("forfeit")
        with crashes_ignored():  # a state that has broken down may have no view to give
            self._keep_final_views()

    def _finish(self, outcome: str) -> None:
        self._mark_end("truncated" if self._truncating else outcome)
        self._keep_final_views()

    def _keep_final_views(self) -> None:
        """Keep what the agents see at the end, which no row holds."""
        truncated = self.outcome == "truncated"
        if truncated:
            self._read_global_features()
        for agent, (_, policy) in self.spec.policies.items():
            if (truncated and agent in self.latest) or PolicyInfo(policy).ended:
                self.last_views[agent] = self.state.view(agent)
        if truncated:  # a critic must be able to value that state
            for agent, row in self.latest.items():
                row["next_observation"] = self.last_views[agent].observation
                if self.spec.features:
                    row |= {f"next_{name}": x for name, x in self._view_columns(agent, self.last_views[agent]).items()}
        for agent, count in self._message_counts.items():
            with crashes_ignored():  # it is no part of the score, so it must not change it
                told = self.state.view(agent).messages[count:]  # after its last reply
                if messages := [{"role": m.role, "content": m.content} for m in told if m.role != "assistant"]:
                    self.latest[agent]["final_messages"] = messages


def _accepted(view: View, reply: Any) -> Action | None:
    action = view.accepted(reply)
    if view.tools and isinstance(action, str) and has_malformed_call(read_move(action, view.tools), view.tools):
        return None
    return action


def _was_filtered(decision: Decision) -> bool:
    return decision.error is not None and decision.columns.get("finish_reason") == "content_filter"


def _without_rivals(game: Game) -> bool:
    return len(players_of(game)) == 1 or scoring_of(game) == "team"


def _takes_text(view: View) -> bool:
    return view.actions is None and not view.box


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, GameCrash) else cause_of(error)


@cache
def _warn_of_closing(cause: str) -> None:
    logging.getLogger("sparring").warning("An episode could not be closed. %s", cause)
