"""Runs an outside agent for one episode, on a thread of its own: a function, or a program that the thread waits for."""

import json
import os
import re
import signal
import ssl
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from tempfile import TemporaryFile
from typing import Any
from urllib.request import getproxies_environment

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
        overdue: It was broken off.
    """

    def __init__(self, agent: OutsideAgent, state: AgentState, endpoint: Endpoint) -> None:
        self.ended = self.overdue = False
        self.result: Any = None
        self._endpoint = endpoint
        self._program: subprocess.Popen[bytes] | None = None
        _bypass_proxies()
        work = self._function(agent.function, state) if agent.function else self._started(agent, state)

        def keep_result() -> None:
            self.result = work()

        self._call = TimedCall(keep_result, lambda call: None, deadline=0)  # a deadline lets it be broken off
        _RUNNING.add(self)
        self._thread = threading.Thread(target=self._run, name="sparring-agent", daemon=True)
        self._thread.start()

    @property
    def error(self) -> BaseException | None:
        return self._call.error

    @property
    def timed_out(self) -> bool:
        """Whether its error is a timeout. Each client has its own class for that, and a program only its words."""
        names = [str(self.error)] if isinstance(self.error, ProgramFailed) else []
        error = self.error
        while error:
            names.append(type(error).__name__)
            error = error.__context__
        return bool(re.search("timeout|timed out", " ".join(names), re.IGNORECASE))

    def break_off(self) -> None:
        """Its time is up. A function gets a moment to end, so that its error shows where it was."""
        self.overdue = True
        if not self._program:
            self._call.break_off()
            self._thread.join(2 * _GRACE)

    def where_stuck(self, seconds: float) -> str:
        """Raises an Outage if another agent is to blame, by blocking their event loop."""
        if self._program:
            return f"The agent made no call and did not end within {seconds:g} s (the setting `timeout`)."
        if isinstance(self.error, Outage):
            raise self.error
        return give_up(seconds, self._call.stack or [], self.error)

    def stop(self) -> None:
        """End it, and all that a program has started. Its endpoint is to be closed first."""
        _RUNNING.discard(self)
        if self._program:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._program.pid, signal.SIGKILL)
            self._program = None
        elif not self.ended:
            _STRAGGLERS.add(self)
            after(_GRACE, self._end_straggler)
        if not _RUNNING and _STRAGGLERS:  # one may be in an endless query, and all queries are interrupted
            if any(not other.ended and other._call.stack for other in _STRAGGLERS.copy()):
                monitor.interrupt_queries()
            _STRAGGLERS.clear()

    def _run(self) -> None:
        self._call.run()
        self.ended = True
        self._endpoint.agent_ends()

    def _end_straggler(self) -> None:
        if not self.ended:
            self._call.break_off()

    def _function(self, function: RowFunction, state: AgentState) -> Callable[[], Any]:
        endpoint = self._endpoint
        ours = {"base_url": endpoint.base_url, "api_key": API_KEY, "reward_call": endpoint.reward_call}
        if function.asks_for("client"):
            ours["client"] = _client(endpoint.base_url, asynchronous=is_async(function.function))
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
                lines = re.findall(r"^\S*(?:Error|Exception)\b.*", text, re.MULTILINE) or text.splitlines() or [""]
                cause = f"The agent ended with the status {status}. {lines[-1][:300]}".strip()
                raise Outage(cause) if status == os.EX_TEMPFAIL else ProgramFailed(cause)
            return text

        return wait


@contextmanager
def programs_end_with_us() -> Iterator[None]:
    """Each has a session of its own, so a signal that ends this process would leave them running."""

    def end_all(number: int, frame: Any) -> None:
        for agent in _RUNNING.copy():
            agent.stop()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, end_all))
        yield


def after(seconds: float, callback: Callable[[], None]) -> threading.Timer:
    """A timer that does not hold up the exit."""
    timer = threading.Timer(seconds, callback)
    timer.daemon = True
    timer.start()
    return timer


def _environment(base_url: str) -> dict[str, str]:
    """The user's real keys for these APIs are replaced, so that a program which ignores the address spends nothing."""
    return {
        **os.environ,
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url),
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), API_KEY),
    }


def _bypass_proxies() -> None:
    """An agent's own client would send its prompts, and its secret address, to a proxy that the environment names."""
    proxies = getproxies_environment()
    direct = proxies.get("no", "")
    if proxies.keys() & {"http", "all"} and direct != "*" and LOOPBACK not in direct:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},{LOOPBACK}".lstrip(",")


def _client(base_url: str, *, asynchronous: bool) -> Any:
    """A new one, as an agent may close it. It waits as long as a batch takes."""
    with extras_explained():
        import openai

    settings: dict[str, Any] = {"base_url": base_url, "api_key": API_KEY, "timeout": None}
    if asynchronous:
        return openai.AsyncOpenAI(**settings, http_client=openai.DefaultAsyncHttpxClient(verify=_certificates()))
    return openai.OpenAI(**settings, http_client=openai.DefaultHttpxClient(verify=_certificates()))


_certificates = cache(ssl.create_default_context)  # reading them is most of what a client costs
