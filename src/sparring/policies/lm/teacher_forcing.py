"""Another's action, with the prompt and the tokens that it would have had if this model had made it."""

from collections.abc import Mapping
from typing import Any

from sparring.core.errors import SparringError
from sparring.games import View
from sparring.policies.base import Decision, Request
from sparring.policies.chat.conversation import logged_conversation, logged_reply
from sparring.policies.chat.reasoning import delimiters_of
from sparring.policies.chat.renderer import Chat, Prompt
from sparring.policies.distribution import legal_actions, shown_action
from sparring.policies.lm.acting import Chooser, decision
from sparring.policies.lm.engines.base import Sample

Row = Mapping[str, Any]


class TeacherForcer:
    """Its errors read on from "Row 7"."""

    def __init__(self, chat: Chat, chooser: Chooser, max_new_tokens: int) -> None:
        self._chat, self._chooser, self._room = chat, chooser, max_new_tokens

    def in_view(self, request: Request, row: Row, *, writes: bool) -> Decision:
        """The prompt is the one of play. The reply keeps the row's own tokens or reasoning wherever it can."""
        chat, view = self._chat, request.view
        if view.box:
            raise SparringError("has a continuous move, which only a network can learn.")
        room = self._room if writes else max(map(len, self._chooser.choices(legal_actions(view)).sequences))
        if not (prompt := chat.fit(request, room)):
            return chat.full
        action = shown_action(self._with_action(row, view, prompt), view.actions)
        if writes and (written := self._written(row, view, prompt, action)):
            sample, text = written
            action = None if row.get("invalid") else action
        elif action is None:
            tokens = [*(() if writes else chat.encode(legal_actions(view)[0])), *chat.ending]
            columns = {"prompt_tokens": prompt.tokens, "tokens": tokens, "legal": view.actions, "blank": True}
            return Decision(None, columns=columns, memory=request.memory)
        elif writes:
            text = chat.say(action, view, prompt, row.get("reasoning") or "")
            sample = self._encoded(prompt, text)
        else:
            text, sample = action, Sample(prompt.tokens, 0, [*chat.encode(action), *chat.ending], finish_reason="stop")
        forced = {"forced_tokens": list(sample.forced)} if sample.forced else {}
        return self._if_it_fits(decision(chat, request, prompt, sample, action, text, **forced))

    def as_logged(self, row: Row, memory: Any) -> Decision:
        """Without a view: the row's token ids if they are this tokenizer's, or else its messages."""
        if row.get("prompt_tokens") and (row.get("tokens") or row.get("invalid")) and self._are_ours(row):
            return self._if_it_fits(Decision(row.get("action"), columns=self._token_columns(row)))
        if not row.get("messages"):
            raise SparringError(
                "has token ids of another tokenizer, and no 'messages'. Add those, or train the model that wrote it."
                if row.get("prompt_tokens") and row.get("tokens")
                else "does not say what its prompt was. Record the episodes with `sparring play`, or give each row its "
                "'messages' and 'response'. Where a `game` has fixed rules and listed moves, 'observation' and 'legal' "
                "will do."
            )
        conversation, chat = logged_conversation(row), self._chat
        prompt = chat.prompt_for(conversation, getattr(memory, "pieces", ()))
        if not (said := chat.write(logged_reply(row, conversation.tools))) and not row.get("invalid"):
            raise SparringError("has no reply. Fill in its 'response', or name that with --column response=NAME.")
        text = chat.say(said, View(observation=""), prompt, row.get("reasoning") or "")
        text = chat.adopt(said, prompt) if delimiters_of(said) else text
        sample = self._encoded(prompt, text, row.get("finish_reason"))
        columns = {"prompt_tokens": sample.prompt, "tokens": sample.tokens}
        history = chat.after(prompt, text, chat.said(sample.tokens, sample.finish_reason), valid=True)
        return self._if_it_fits(Decision(row.get("action"), columns=columns, memory=history))

    def _with_action(self, row: Row, view: View, prompt: Prompt) -> Row:
        if row.get("action") is not None or row.get("invalid") or (text := row.get("response")) is None:
            return row
        return {**row, "action": self._chat.read(text := str(text), view, prompt)[0] or text}

    def _written(self, row: Row, view: View, prompt: Prompt, action: str | None) -> tuple[Sample, str] | None:
        """The row's own reply, if it says more than the bare move, and would be read as the same."""
        if row.get("tokens") and tuple(row.get("prompt_tokens") or ()) == prompt.tokens and self._are_ours(row):
            forced = {place: row["tokens"][place] for place in row.get("forced_tokens") or ()}
            finish = row.get("finish_reason") or "stop"
            sample = Sample(prompt.tokens, 0, list(row["tokens"]), finish_reason=finish, forced=forced)
            text = self._chat.tokenizer.decode(self._chat.said(sample.tokens, finish))
            return (sample, text) if row.get("invalid") or self._chat.read(text, view, prompt)[0] == action else None
        if not (response := str(row.get("response") or "")):
            return None
        move, reasoning = self._chat.read(text := self._chat.adopt(response, prompt), view, prompt)
        failed = move is None or row.get("finish_reason") == "length"
        same = failed if row.get("invalid") else move == action and reasoning
        return (self._encoded(prompt, text, row.get("finish_reason")), text) if same else None

    def _encoded(self, prompt: Prompt, text: str, finish_reason: str | None = None) -> Sample:
        """A reply that the token limit cut gets no end token."""
        if finish_reason == "length" and text:
            return Sample(prompt.tokens, 0, [*self._chat.encode_reply(text)], finish_reason="length")
        return Sample(prompt.tokens, 0, [*self._chat.encode_reply(text), *self._chat.ending], finish_reason="stop")

    def _are_ours(self, row: Row) -> bool:
        """Ids of another tokenizer show only by being out of range, or by not spelling the response."""
        tokenizer, tokens, text = self._chat.tokenizer, row.get("tokens") or [], row.get("response")
        ids = [*row["prompt_tokens"], *tokens]
        if not all(type(token) is int for token in ids) or not 0 <= min(ids) <= max(ids) < len(tokenizer):
            return False
        return text is None or text in (tokenizer.decode(self._chat.said(tokens, "stop")), tokenizer.decode(tokens))

    def _token_columns(self, row: Row) -> dict[str, Any]:
        legal, tokens = tuple(map(str, row.get("legal") or ())), row.get("tokens")
        menu = self._chooser.choices(legal).sequences if legal else []
        reply = tuple(tokens) if tokens else menu[0] if menu else self._chat.ending
        columns = {name: row.get(name) for name in ("prompt_tokens", "forced_tokens")}
        return columns | {"tokens": reply, "blank": not tokens, "legal": legal if reply in menu else None}

    def _if_it_fits(self, made: Decision) -> Decision:
        fits = len(made.columns["prompt_tokens"]) + len(made.columns["tokens"]) <= self._chat.limit
        return made if fits else self._chat.full
