"""Runs an outside agent for one episode, on a thread of its own: a function, or a program that the thread waits for."""

import json
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from tempfile import TemporaryFile
from typing import Any

from sparring.core.errors import Outage, extras_explained
from sparring.games.tasks.agent import AgentState, OutsideAgent
from sparring.games.tasks.functions import RowFunction, is_async, run_sync
from sparring.play import monitor
from sparring.play.timeout import TimedCall, give_up
from sparring.server.app import LOOPBACK
from sparring.server.episodes import Endpoint

API_KEY = "sparring"  # clients demand one, but the secret is in the address
_GRACE = 1.0  # seconds for a function to end by itself, once its calls are refused
_RUNNING: set["AgentProcess"] = set()  # those that have not been stopped
_STRAGGLERS: set["AgentProcess"] = set()  # those that have been, and have not ended


class ProgramFailed(Exception):
    """An `agent_command` has ended with a status other than 0."""


class AgentProcess:
    """Starts the agent, and tells its endpoint when it ends.

    Attributes:
        ended: Then it has a `result` or an `error`.
    """

    def __init__(self, agent: OutsideAgent, state: AgentState, endpoint: Endpoint) -> None:
        self.ended = False
        self.result: Any = None
        self._endpoint = endpoint
        self._program: subprocess.Popen[bytes] | None = None
        work = self._function(agent.function, state) if agent.function else self._started(agent, state)

        def keep_result() -> None:
            self.result = work()

        self._call = TimedCall(keep_result, lambda call: None, deadline=0)  # a deadline lets it be broken off
        _RUNNING.add(self)
        threading.Thread(target=self._run, name="sparring-agent", daemon=True).start()

    @property
    def error(self) -> BaseException | None:
        return self._call.error

    def hang(self, seconds: float) -> str:
        """Break it off, and say where it was stuck."""
        if self._program:
            return f"The agent made no call and did not end within {seconds:g} s (the setting `timeout`)."
        self._call.break_off()
        return give_up(seconds, self._call.stack or [], None)

    def stop(self) -> None:
        """End it, and all that a program has started. Its endpoint is to be closed first."""
        _RUNNING.discard(self)
        if self._program:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._program.pid, signal.SIGKILL)
            self._program = None
        elif not self.ended:
            _STRAGGLERS.add(self)
            after(_GRACE, self._break_off)
        if not _RUNNING and _STRAGGLERS:  # one may be in an endless query, and all queries are interrupted
            if any(not other.ended and other._call.stack for other in _STRAGGLERS.copy()):
                monitor.interrupt_queries()
            _STRAGGLERS.clear()

    def _run(self) -> None:
        self._call.run()
        self.ended = True
        self._endpoint.agent_ends()

    def _break_off(self) -> None:
        if not self.ended:
            self._call.break_off()

    def _function(self, function: RowFunction, state: AgentState) -> Callable[[], Any]:
        endpoint = self._endpoint
        ours = {"base_url": endpoint.base_url, "api_key": API_KEY, "reward_call": endpoint.reward_call}
        if function.asks_for("client"):
            ours["client"] = _client(is_async(function.function), os.getpid()).copy(base_url=endpoint.base_url)
        arguments = function.arguments(state.row, ours | {"prompt": state.prompt, "row": state.row})
        return partial(run_sync, partial(function, arguments))

    def _started(self, agent: OutsideAgent, state: AgentState) -> Callable[[], str]:
        """Start the program, and return what waits for its output. With pipes that would wait for its children too."""
        with ExitStack() as stack:
            given, output, errors = (stack.enter_context(TemporaryFile()) for _ in range(3))
            given.write((state.prompt if isinstance(state.prompt, str) else json.dumps(state.prompt)).encode())
            given.seek(0)
            self._program = program = subprocess.Popen(
                agent.command_for(state.row),
                stdin=given,
                stdout=output,
                stderr=errors,
                env=_environment(self._endpoint.base_url),
                start_new_session=True,
            )
            files = stack.pop_all()

        def wait() -> str:
            with files:
                status = program.wait()
                said = errors if status else output
                said.seek(0)
                text = said.read().decode(errors="replace").strip()
            if status:
                cause = f"The agent ended with the status {status}. {text.rpartition(chr(10))[2][:300]}".strip()
                raise Outage(cause) if status == os.EX_TEMPFAIL else ProgramFailed(cause)
            return text

        return wait


def after(seconds: float, callback: Callable[[], None]) -> threading.Timer:
    """A timer that does not hold up the exit."""
    timer = threading.Timer(seconds, callback)
    timer.daemon = True
    timer.start()
    return timer


def _environment(base_url: str) -> dict[str, str]:
    """The user's real keys for these APIs are replaced, so that a program which ignores the address spends nothing."""
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK]))
    return {
        **os.environ,
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url),
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), API_KEY),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), direct),
    }


@cache
def _client(asynchronous: bool, process: int) -> Any:
    """Its copies share its connections. It waits as long as a batch takes, and goes through no proxy."""
    with extras_explained():
        import openai

    if asynchronous:
        return openai.AsyncOpenAI(
            api_key=API_KEY, timeout=None, http_client=openai.DefaultAsyncHttpxClient(trust_env=False)
        )
    return openai.OpenAI(api_key=API_KEY, timeout=None, http_client=openai.DefaultHttpxClient(trust_env=False))
