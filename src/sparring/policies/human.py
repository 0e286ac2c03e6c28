"""A person at the terminal."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from typing import NamedTuple

from sparring.core.errors import Quit, printable
from sparring.games import Message, Tool, View, read_move
from sparring.games.messages import write_action
from sparring.policies.base import Decision, Request
from sparring.policies.wrappers import PERSON, require_driver

_STOP_DRAWING: ContextVar[Callable[[], None]] = ContextVar("stop_drawing", default=lambda: None)
_QUIT = "/quit"


class _Shown(NamedTuple):
    rules: str = ""
    tools: Sequence[Tool] = ()
    messages: int = 0


class _Typo(Exception):
    """Its text says what to type instead."""


class Human:
    """You, at the terminal."""

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        require_driver(PERSON)
        return [self._decide(request) for request in requests]

    def ended(self, agent: str, view: View, total: float) -> None:
        _say("", view.observation, f"The episode is over. Return of {agent}: {total:g}")

    def _decide(self, request: Request) -> Decision:
        view, shown = request.view, request.memory or _Shown()
        _say("", f"--- Episode {request.episode + 1}, {request.agent} ---")
        if view.rules and view.rules != shown.rules:
            _say(view.rules, "")
        if view.tools and view.tools != shown.tools:
            _say('Tools, called as in name(argument="text"):', *map(_signature, view.tools), "")
        news = [m for m in view.messages[shown.messages :] if m.role != "assistant" or not request.memory]
        _say(*(map(_transcribe, news) if view.messages else [view.observation]))
        if view.actions:
            numbered = [f"{number}) {action}" for number, action in _numbers(view.actions).items()]
            _say(f"Moves: {'  '.join(numbered) or ', '.join(view.actions)}")
        return Decision(_ask(view), memory=_Shown(view.rules, view.tools, len(view.messages)))


@contextmanager
def sharing_terminal(stop_drawing: Callable[[], None]) -> Iterator[None]:
    """For what draws on the terminal: `stop_drawing` is called before anything is shown to a person."""
    token = _STOP_DRAWING.set(stop_drawing)
    try:
        yield
    finally:
        _STOP_DRAWING.reset(token)


def _ask(view: View) -> str:
    while True:
        try:
            typed = _read_line()
            if typed.casefold() == _QUIT and typed not in (view.actions or ()):
                raise Quit("You quit before the last episode ended.")
            return _free_text(typed, view.tools) if view.actions is None else _listed_action(typed, view.actions)
        except _Typo as typo:
            _say(f"{typo} To stop, type {_QUIT}.")


def _listed_action(typed: str, actions: Sequence[str]) -> str:
    for name in (typed, typed.removeprefix("[").removesuffix("]").strip()):
        alike = [action for action in actions if action.casefold().split() == name.casefold().split()]
        if name in actions or len(alike) == 1:
            return name if name in actions else alike[0]
    numbers = _numbers(actions)
    if typed in numbers:
        return numbers[typed]
    nearest = get_close_matches(typed, actions, n=1)
    raise _Typo(f"{typed!r} is not one of the moves." + (f" Did you mean {nearest[0]!r}?" if nearest else ""))


def _free_text(typed: str, tools: Sequence[Tool]) -> str:
    if not typed:
        raise _Typo("Type your reply.")
    known, calls = {tool.name: tool for tool in tools}, read_move(typed, tools).calls
    unreadable = not calls or isinstance(calls[0].arguments, str)
    called = re.match(r"([\w.-]+)\(", typed)
    if called and unreadable and (nearest := get_close_matches(called[1].lower(), known, n=1, cutoff=0.7)):
        raise _Typo(f"That call cannot be read. Put text in quotes, and follow {_call_form(known[nearest[0]])}.")
    return typed


def _numbers(actions: Sequence[str]) -> dict[str, str]:
    """Empty if an action's own name is a number, which could be mistaken for its place in the list."""
    if any(action.strip(" []+-").isdecimal() for action in actions):
        return {}
    return {str(number): action for number, action in enumerate(actions, 1)}


def _call_form(tool: Tool) -> str:
    return f"{tool.name}({', '.join(f'{name}=...' for name in tool.parameters.get('properties', ()))})"


def _signature(tool: Tool) -> str:
    return f"  {_call_form(tool)}  {tool.description}".rstrip()


def _transcribe(message: Message) -> str:
    return f"{message.role}: {write_action(message.content, message.calls)}"


def _read_line() -> str:
    _say("> ", end="")
    try:
        line = input()
        line.encode()  # bytes that are not UTF-8 may come through as surrogates
    except UnicodeError:
        raise _Typo("That is not UTF-8 text.") from None
    except (EOFError, OSError, RuntimeError):  # the last two where there is no input at all
        _say("")
        raise Quit("The input ended while `human` had to act. Give more actions, or fewer episodes.") from None
    return line.removeprefix("\ufeff").strip()


def _say(*lines: str, end: str = "\n") -> None:
    """On stderr, so that stdout holds only results."""
    _STOP_DRAWING.get()()
    print(printable("\n".join(lines).replace("\r\n", "\n")), end=end, file=sys.stderr, flush=True)
