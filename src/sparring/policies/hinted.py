"""Policies that play for a student with a hint: a prefix that is forced on it, or text that it is shown.

An agent's hint is the memory that it starts with. So one wrapper serves every episode, and the student is still asked
in whole batches.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sparring.games import View
from sparring.games.base import Action
from sparring.policies.base import Decision, HasPrompts, Request, forget
from sparring.policies.distribution import legal_actions, menu_of

PLAN = "{plan}"
HEEDED = 0.9  # of a hint, by a student that cannot read
_ROUNDING = 1e-9  # 0.7 * 10 is 7 moves, however it was computed


class Move(NamedTuple):
    """One move of a demonstration, with the observation at which it was made if that is known."""

    action: Action
    observation: str | None = None


@dataclass(frozen=True, kw_only=True)
class Hint:
    """Help for one agent in one episode.

    Attributes:
        moves: Of a demonstration. One counts only where the episode is as it was there.
        forced: So many of them are made for the student. A fraction forces that share of a reply in free text.
        text: Or this is added to its prompt, with the moves that are still to come in place of `{plan}`.
        hidden: The rows hold the prompt without the text, so that the student learns to do without it.
    """

    moves: Sequence[Move] = ()
    forced: float = 0.0
    text: str = ""
    hidden: bool = False


class Progress(NamedTuple):
    """The memory of a hinted agent: how many moves it has made, and the student's memories with and without a text."""

    hint: Hint
    made: int = 0
    memory: Any = None
    plain: Any = None

    def next_move(self, view: View) -> Action | None:
        """The demonstration's move here. None once that has run out, or the episode has gone another way."""
        if self.made >= len(self.hint.moves):
            return None
        action, observation = self.hint.moves[self.made]
        return view.accepted(action) if observation in (None, view.observation) else None


@dataclass(frozen=True, eq=False)
class Hinted(ABC):
    """Marks each row as `hinted`, and keeps the agent's `Progress`."""

    student: Any

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        own = [replace(request, memory=request.memory.memory) for request in requests]
        progress = [request.memory for request in requests]
        return [self._recorded(*each) for each in zip(own, progress, self._decide(own, progress), strict=True)]

    def forget(self) -> None:
        forget(self.student)

    @abstractmethod
    def _decide(self, requests: Sequence[Request], progress: Sequence[Progress]) -> Sequence[Decision]:
        """The requests, and the decisions, hold the student's own memory."""

    def _recorded(self, request: Request, progress: Progress, decision: Decision) -> Decision:
        made = progress.made + (decision.action is not None)
        after = progress._replace(made=made, memory=decision.memory)
        return replace(decision, columns={**decision.columns, "hinted": True}, memory=after)


class Prefixed(Hinted):
    """Makes the first moves for the student, and records them as its own. Their log-probabilities are left to fill."""

    def _decide(self, requests: Sequence[Request], progress: Sequence[Progress]) -> list[Decision]:
        begun = [*map(self._begun, requests, progress)]
        open_ = [request for request in begun if isinstance(request, Request)]
        answers = iter(self.student.act(open_) if open_ else ())
        return [_with_prefix(next(answers), x.prefix) if isinstance(x, Request) else x for x in begun]

    def _begun(self, request: Request, progress: Progress) -> Request | Decision:
        """The forced decision, or else the request with as much of its reply as is forced."""
        share, move = progress.hint.forced - progress.made + _ROUNDING, progress.next_move(request.view)
        writes = request.view.actions is None and not request.view.box
        if move is None or share < 0 or (share < 1 and not writes):
            return request
        whole = self.student.follow(request, move)
        tokens = whole.columns.get("tokens", ())
        if share < 1:
            return replace(request, prefix=tuple(tokens[: int(share * len(tokens))]))
        return replace(whole, columns={**whole.columns, "forced": len(tokens) or 1})


class Prompted(Hinted):
    """Adds the text to a language model's prompt. The log-probabilities are those under that prompt."""

    def _decide(self, requests: Sequence[Request], progress: Sequence[Progress]) -> Sequence[Decision]:
        return self.student.act([replace(r, view=_told(r.view, x)) for r, x in zip(requests, progress, strict=True)])

    def _recorded(self, request: Request, progress: Progress, decision: Decision) -> Decision:
        if not progress.hint.hidden or "tokens" not in decision.columns:
            return super()._recorded(request, progress, decision)
        chat, columns, plain = self.student.chat, decision.columns, None
        prompt = chat.fit(replace(request, memory=progress.plain), len(columns["tokens"]))
        if not prompt:
            return super()._recorded(request, progress, chat.full)
        if chat.remembers(request.view):
            content = chat.renderer.without_ending(columns["tokens"], columns["finish_reason"])
            plain = chat.after(prompt, columns["response"], content, valid=decision.action is not None)
        hidden = replace(decision, columns={**columns, "prompt_tokens": prompt.tokens, "messages": prompt.messages})
        return super()._recorded(request, progress._replace(plain=plain), hidden)


class Nudged(Hinted):
    """A table or a network cannot read, so it plays a mixture of its own policy and the hinted move."""

    def _decide(self, requests: Sequence[Request], progress: Sequence[Progress]) -> list[Decision]:
        decisions = []
        for request, own, chances in zip(requests, progress, self.student.probabilities(requests), strict=True):
            move, legal = own.next_move(request.view), legal_actions(request.view)
            heeded = 0.0 if move is None else HEEDED
            mixed = [(1 - heeded) * p + heeded * (action == move) for action, p in zip(legal, chances, strict=True)]
            decisions.append(menu_of(mixed, request.view).draw(request.seed))
        return decisions


def wrapper_for(student: Any, hint: Hint) -> type[Hinted]:
    if hint.forced:
        return Prefixed
    return Prompted if isinstance(student, HasPrompts) else Nudged


def _with_prefix(decision: Decision, prefix: Sequence[int]) -> Decision:
    """A sampler counts a prefix to the prompt. Here it is part of the reply, so that it is learnt."""
    columns, size = dict(decision.columns), len(prefix)
    if not size or "tokens" not in columns:
        return decision
    columns |= {"prompt_tokens": columns["prompt_tokens"][:-size], "tokens": [*prefix, *columns["tokens"]]}
    if "forced_tokens" in columns:
        columns["forced_tokens"] = [size + position for position in columns["forced_tokens"]]
    del columns["token_texts"]  # they begin after the prefix
    return replace(decision, columns=columns | {"forced": size})


def _told(view: View, progress: Progress) -> View:
    """The view with the hint. A conversation is told once, as the model keeps what it has read."""
    hint = progress.hint
    if view.messages:
        if progress.memory is not None:
            return view
    elif hint.moves and progress.next_move(view) is None:
        return view
    plan = "\n".join(str(move.action) for move in hint.moves[progress.made :])
    text = hint.text.replace(PLAN, plan) if hint.moves else hint.text
    if not view.messages:
        return replace(view, observation=f"{view.observation}\n\n{text}")
    *earlier, last = view.messages
    return replace(view, messages=(*earlier, replace(last, content=f"{last.content}\n\n{text}")))
