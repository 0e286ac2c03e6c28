"""The episode of an outside agent, in which each call of its endpoint is a decision and a row.

The rules for forfeits hold as in any game, with the agent's code as the game: if it crashes or hangs after a reply,
that is the reply's doing. Before any reply, or by an `Outage`, the episode fails and is missing data.
"""

import json
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from sparring.core.errors import Fatal, Outage, cause_of
from sparring.core.seeding import derive
from sparring.games import Outcome, View
from sparring.games.base import AGENT
from sparring.games.messages import write_action
from sparring.games.tasks.agent import CALLS
from sparring.games.tasks.task import Task
from sparring.play.agent_process import AgentProcess, ProgramFailed, after
from sparring.play.config import EpisodeSpec, RolloutConfig, turn_limit_reached
from sparring.play.episode import Episode
from sparring.policies import Decision, Request
from sparring.policies.api.wire import to_store
from sparring.policies.chat.conversation import Conversation
from sparring.policies.chat.parsers import describe_tools
from sparring.server.calls import Call, Memories, Reply
from sparring.server.episodes import Endpoint, wake

_NEVER_CALLED = "The agent ended without a call of its endpoint. Its client must use this episode's base URL."
_GAVE_UP = "The agent's client gave up waiting for a reply, which takes as long as its batch. Raise its timeout."


class _Answered(NamedTuple):
    call: Call
    reply: Reply


class AgentEpisode(Episode):
    """While the agent runs, its calls are the requests. Once it has ended, a judge may act as in any episode.

    Attributes:
        calls: All that the agent has made.
    """

    def __init__(self, spec: EpisodeSpec, rollout_config: RolloutConfig, *, forkable: bool = False) -> None:
        super().__init__(spec, rollout_config, forkable=forkable)
        self._task = cast(Task, spec.game)
        self.calls: list[Call] = []
        self._agent: AgentProcess | None = None  # while it runs
        self._waiting, self._actions, self._round = {}, {}, None
        self._unanswered: deque[tuple[Call, Request]] = deque()
        self._unpaid: list[_Answered] = []
        self._row_of: dict[Call, int] = {}
        self._memories = Memories(self._task.turn_limit)
        self._watchdog: threading.Timer | None = None

    def requests(self) -> list[Request]:
        return [request for _, request in self._unanswered] if self._agent else super().requests()

    def record(self, request: Request, decision: Decision) -> None:
        if request.agent in self._npcs:
            super().record(request, decision)
            return
        call, _ = self._unanswered.popleft()
        reply = call.answer(decision, request.seed)
        if decision.truncated is not None:  # there is no row, and the agent may shorten its history and go on
            self.unanswered = [] if self.rows else [self._row(request, None, invalid=True)]
        else:
            action = write_action(reply.message.content, reply.message.calls) if reply else None
            decision = replace(decision, columns=_conversation(request.view, decision) | dict(decision.columns))
            self._row_of[call], self.unanswered = len(self.rows), []
            self._add_row(request, decision, action, invalid=bool(reply and not reply.valid))
            self._message_counts.clear()  # nothing is known of what follows a call but the next one
        if reply:
            self._memories.keep(call, reply, decision)
            self._unpaid.append(_Answered(call, reply))
        self._suspects = [request.agent]
        self.text_players.add(request.agent)
        if decision.error is not None or self.failed:
            self.fail(decision.error or self.reason or "An outage.")
        elif not self._unanswered:
            self._wait()

    def close(self) -> None:
        self._stop_agent()
        super().close()

    def abandoned(self, cause: str) -> Episode:
        self._stop_agent()
        return super().abandoned(cause)

    def _start(self) -> None:
        self._open_state()
        self._endpoint = Endpoint(self._task.roles or ())
        try:
            self._agent = AgentProcess(self.game.outside_agent, self.state, self._endpoint)
        except BaseException:
            self._endpoint.close()
            raise
        self._wait()

    def _wait(self) -> None:
        """The agent's time runs only while it has all its replies."""
        agent, self.ready = self._agent, self._endpoint.news
        if agent and self._config.timeout:
            self._watchdog = after(self._config.timeout, partial(_time_up, agent, self.ready))

    def _step_game(self) -> None:
        agent = self._agent
        if agent is None:
            super()._step_game()
            return
        self._stop_waiting()
        calls, rewards, ended = self._endpoint.take()
        self._pay_calls(rewards)
        if agent.overdue:
            self._break_down(agent.where_stuck(self._config.timeout), None)
        elif ended:
            self._conclude(agent)
        else:
            self._ask(calls)

    def _ask(self, calls: list[Call]) -> None:
        """Calls that were made at once arrive in any order, so that is not left to pick their seeds."""
        spec, made = self.spec, len(self.calls) + len(calls)
        if made > self._task.turn_limit:
            self.reason = f"The agent made more than {self._task.turn_limit} calls (the task's setting `turns`)."
            self._forfeit(self._suspects or list(self._task.players))
        elif made > self._config.max_turns:
            self._stop_agent()
            self.reason = turn_limit_reached(self.about["game"], self._config.max_turns)
            if self.state.scores_answers:
                self._truncate(self.reason)
            else:  # only the agent could have said what it has earned, and stalling must escape no loss
                self._forfeit(self._suspects or list(self._task.players))
        else:
            for call in sorted(calls, key=lambda call: repr((call.model, call.view.messages))):
                request = Request(
                    view=call.view,
                    agent=call.model if self._task.roles else AGENT,
                    episode=spec.episode,
                    seed=derive(spec.group_seed, spec.episode, "call", len(self.calls)),
                    memory=self._memories.recall(call),
                    options=replace(call.options, temperature=None),  # the trainer scores at the policy's own
                )
                self.calls.append(call)
                self._unanswered.append((call, request))
            self._step += 1

    def _pay_calls(self, rewards: list[tuple[Call, float]]) -> None:
        unpaid, self._unpaid = self._unpaid, []
        for call, reply in unpaid:
            row = self.rows[self._row_of[call]]
            self._pay_row(row, self.state.replied(row["agent"], call.view, reply.message))
        for call, reward in rewards:
            self._pay_row(self.rows[self._row_of[call]], self.state.pay_call({CALLS: reward}))

    def _pay_row(self, row: dict[str, Any], reward: float) -> None:
        role = row["agent"]
        last, self.latest[role] = self.latest[role], row
        self.pay(Outcome(rewards={role: reward}))
        self.latest[role] = last

    def _conclude(self, agent: AgentProcess) -> None:
        error = agent.error
        self._stop_agent()
        if isinstance(error, Fatal | KeyboardInterrupt):
            raise error
        if isinstance(error, Outage):
            self.fail(cause_of(error))
        elif self._endpoint.hung_up and agent.timed_out:
            self.fail(_GAVE_UP, error)
        elif error:
            cause = str(error) if isinstance(error, ProgramFailed) else f"The agent raised {cause_of(error)}"
            self._break_down(cause, error)
        elif not self.calls:
            self.fail(_NEVER_CALLED)
        else:
            self._apply(self.state.conclude(agent.result))

    def _forfeit(self, offenders: list[str]) -> None:
        self._stop_agent()
        super()._forfeit(offenders)

    def _view_columns(self, agent: str, view: View) -> dict[str, Any]:
        """The column `view` needs a conversation that only grows, so a call has its whole `messages` instead."""
        return super()._view_columns(agent, view) if agent in self._npcs else {}

    def _stop_waiting(self) -> None:
        self.ready = None
        if self._watchdog:
            self._watchdog.cancel()

    def _stop_agent(self) -> None:
        agent, self._agent = self._agent, None
        if agent:
            self._stop_waiting()
            self._endpoint.close()
            agent.stop()


def _time_up(agent: AgentProcess, news: Future[None]) -> None:
    if not news.done():  # or it is only waiting for the rest of its batch
        agent.break_off()
        wake(news)


def _conversation(view: View, decision: Decision) -> dict[str, Any]:
    """What another model needs to make its own prompt for this row, as in SFT or distillation."""
    messages = decision.columns.get("messages") or to_store(Conversation(view.rules, tuple(view.messages)))
    if not view.tools or describe_tools(view.tools) in messages[0]["content"]:
        return {"messages": messages}
    return {"messages": messages, "tools": json.dumps([tool.schema() for tool in view.tools])}
