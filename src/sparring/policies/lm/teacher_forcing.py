"""Teacher forcing: a given action, with the prompt and the tokens that it would have had from this model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sparring.core.errors import SparringError
from sparring.games import View
from sparring.policies.base import Decision, Request
from sparring.policies.chat.conversation import Chat, History, logged_conversation, logged_reply
from sparring.policies.chat.parsers import delimiters_of
from sparring.policies.chat.renderer import Prompt
from sparring.policies.distribution import legal_actions, shown_action
from sparring.policies.lm.acting import make_decision
from sparring.policies.lm.samplers.base import Completion, FinishReason

Row = Mapping[str, Any]


class _GivenReply(NamedTuple):
    text: str
    tokens: Sequence[int]
    finish_reason: FinishReason = "stop"
    forced: Sequence[int] = ()


class TeacherForcer:
    """Turns rows of data into decisions that the model can score. Its errors read on from "Row 7"."""

    def __init__(self, chat: Chat, max_new_tokens: int) -> None:
        self._chat, self._renderer, self._max_new_tokens = chat, chat.renderer, max_new_tokens

    def in_view(self, request: Request, row: Row) -> Decision:
        """With the prompt that the request has in play. The reply keeps the row's own tokens or reasoning if it can."""
        chat, renderer, view = self._chat, self._renderer, request.view
        if view.box:
            raise SparringError("has a continuous action, which only a network can learn.")
        chooses = chat.chooses(view)
        prompt = chat.fit(request, renderer.choices(legal_actions(view)).longest if chooses else self._max_new_tokens)
        if not prompt:
            return chat.full
        action = shown_action(self._with_action(row, view, prompt), view.actions)
        reply = None if chooses else self._own_reply(row, view, prompt, action)
        if reply:
            action = None if row.get("invalid") else action
        elif action is None:
            stand_in = renderer.encode(legal_actions(view)[0]) if chooses else ()
            tokens = [*stand_in, *renderer.ending]
            columns = {"prompt_tokens": prompt.tokens, "tokens": tokens, "legal": view.actions, "blank": True}
            return Decision(None, columns=columns, memory=request.memory)
        elif chooses:
            reply = _GivenReply(action, [*renderer.encode(action), *renderer.ending])
        else:
            reply = self._encoded(chat.reply_for(action, view, prompt, row.get("reasoning") or ""))
        unscored = Completion(
            tokens=reply.tokens, logprobs=[], entropies=[], finish_reason=reply.finish_reason, version=0
        )
        forced: dict[str, Any] = {"forced_tokens": list(reply.forced)} if reply.forced else {}
        return self._if_it_fits(make_decision(chat, request, prompt, unscored, action, reply.text, **forced))

    def as_logged(self, row: Row, history: History | None) -> Decision:
        """Without a view: the row's token ids if they are this tokenizer's, or else its messages."""
        if row.get("prompt_tokens") and (row.get("tokens") or row.get("invalid")) and self._has_our_ids(row):
            return self._if_it_fits(Decision(row.get("action"), columns=self._token_columns(row)))
        if not row.get("messages"):
            raise SparringError(
                "has token ids of another tokenizer, and no 'messages'. Add those, or train the model that wrote it."
                if row.get("prompt_tokens") and row.get("tokens")
                else "does not say what its prompt was. Record the episodes with `sparring play`, or give each row its "
                "'messages' and 'response'. Where a `game` has fixed rules and listed actions, 'observation' and "
                "'legal' will do."
            )
        chat, renderer, conversation = self._chat, self._renderer, logged_conversation(row)
        prompt = chat.render(conversation, history.spans if history else ())
        text = renderer.template.format_message(logged_reply(row, conversation.tools))
        if not text and not row.get("invalid"):
            raise SparringError("has no reply. Fill in its 'response', or name that with --column response=NAME.")
        if delimiters_of(text):
            text = renderer.convert_reply(text, prompt)
        else:
            text = renderer.format_reply(text, prompt, row.get("reasoning") or "")
        reply = self._encoded(text, row.get("finish_reason"))
        history = chat.after(prompt, text, renderer.without_ending(reply.tokens, reply.finish_reason), valid=True)
        columns = {"prompt_tokens": prompt.tokens, "tokens": reply.tokens}
        return self._if_it_fits(Decision(row.get("action"), columns=columns, memory=history))

    def _with_action(self, row: Row, view: View, prompt: Prompt) -> Row:
        if row.get("action") is not None or row.get("invalid") or row.get("response") is None:
            return row
        text = str(row["response"])
        return {**row, "action": self._chat.read(text, view, prompt).action or text}

    def _own_reply(self, row: Row, view: View, prompt: Prompt, action: str | None) -> _GivenReply | None:
        """The row's own reply, if it says more than the bare action, and would be read as the same."""
        if row.get("tokens") and tuple(row.get("prompt_tokens") or ()) == prompt.tokens and self._has_our_ids(row):
            finish_reason: FinishReason = row.get("finish_reason") or "stop"
            text = self._renderer.tokenizer.decode(self._renderer.without_ending(row["tokens"], finish_reason))
            reply = _GivenReply(text, row["tokens"], finish_reason, row.get("forced_tokens") or ())
            return reply if row.get("invalid") or self._chat.read(text, view, prompt).action == action else None
        if not row.get("response"):
            return None
        text = self._renderer.convert_reply(str(row["response"]), prompt)
        answer = self._chat.read(text, view, prompt)
        if row.get("invalid"):
            same = answer.action is None or row.get("finish_reason") == "length"
        else:
            same = answer.action == action and bool(answer.reasoning)
        return self._encoded(text, row.get("finish_reason")) if same else None

    def _encoded(self, text: str, finish_reason: str | None = None) -> _GivenReply:
        """A reply that the token limit cut gets no end token."""
        tokens = self._renderer.encode_reply(text)
        if finish_reason == "length" and text:
            return _GivenReply(text, [*tokens], "length")
        return _GivenReply(text, [*tokens, *self._renderer.ending])

    def _has_our_ids(self, row: Row) -> bool:
        """Ids of another tokenizer show only by being out of range, or by not spelling the response."""
        tokenizer, tokens, text = self._renderer.tokenizer, row.get("tokens") or [], row.get("response")
        ids = [*row["prompt_tokens"], *tokens]
        if not all(type(token) is int for token in ids) or not 0 <= min(ids) <= max(ids) < len(tokenizer):
            return False
        content = self._renderer.without_ending(tokens, "stop")
        return text is None or text in (tokenizer.decode(content), tokenizer.decode(tokens))

    def _token_columns(self, row: Row) -> dict[str, Any]:
        legal, tokens = tuple(map(str, row.get("legal") or ())), row.get("tokens")
        choices = self._renderer.choices(legal).sequences if legal else []
        stand_in = choices[0] if choices else self._renderer.ending
        reply = tuple(tokens or stand_in)
        columns = {name: row.get(name) for name in ("prompt_tokens", "forced_tokens")}
        return columns | {"tokens": reply, "blank": not tokens, "legal": legal if reply in choices else None}

    def _if_it_fits(self, decision: Decision) -> Decision:
        fits = len(decision.columns["prompt_tokens"]) + len(decision.columns["tokens"]) <= self._chat.limit
        return decision if fits else self._chat.full
