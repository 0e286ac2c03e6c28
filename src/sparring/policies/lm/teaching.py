"""One language model grades the replies of another, which it reads as the very token ids that were sampled."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch

from sparring.core.errors import SparringError
from sparring.credit.tokens import Tokens
from sparring.games import Message, Tool
from sparring.policies.chat.conversation import Chat, as_shown, logged_conversation
from sparring.policies.chat.parsers import PLAIN
from sparring.policies.lm.logprobs import Reply
from sparring.policies.lm.policy import LanguageModel
from sparring.policies.lm.samplers.vllm_model import ServedModel, adapter_host
from sparring.tables import Floats, Steps

_PROBE = (Message("user", "?"),)


class Grader:
    """Scores a student's rows under a teacher, which may be the student itself.

    The teacher reads the row's `messages` in its own chat template, with its own default system message and at its own
    temperature. Each row stands alone, so no prompt has to extend another.

    It is scored on the vLLM servers that it names, or on the student's if it can be a further adapter there, or else in
    this process. Servers keep the weights that it had at the first call, so a teacher that `moves` stays here.
    """

    def __init__(self, teacher: LanguageModel, student: LanguageModel, *, moves: bool = False) -> None:
        self._teacher, self._student, self._moves = teacher, student, moves
        self._chat, self._theirs = teacher.chat, student.chat
        self._same_template = _template_of(self._chat) == _template_of(self._theirs)
        if teacher is not student:
            self._check()
            if self._served:
                self._served.connect()

    def __call__(self, steps: Steps, hints: Sequence[str], tools: Sequence[Sequence[Tool]]) -> Floats:
        """[tokens] log-probabilities. A row whose prompt is too long for the teacher keeps its sampled ones."""
        read = [name for name in ("prompt_tokens", "messages", "legal", "tools") if name in steps]
        rows = steps.arrow.select(read).to_pylist()
        prompts = [self._prompt(*each) for each in zip(rows, hints, tools, strict=True)]
        tokens = Tokens(steps, "tokens")
        fits = np.array([len(prompt) for prompt in prompts]) + tokens.counts <= self._chat.limit
        if not fits.all():
            _warn_of_overflow(self._chat.limit)
        logprobs = tokens["token_logprobs"].copy()
        if fits.any():
            logprobs[fits[tokens.row]] = self._score(steps.with_columns({"prompt_tokens": prompts}).take(fits))
        return logprobs

    @cached_property
    def _served(self) -> ServedModel | None:
        if self._teacher is not self._student and isinstance(self._teacher.sampler, ServedModel):
            return self._teacher.sampler
        host = None if self._moves else adapter_host(self._student)
        return host.hosted(self._teacher.trainable) if host else None

    def _prompt(self, row: Mapping[str, Any], hint: str, tools: Sequence[Tool]) -> Sequence[int]:
        if self._same_template and not hint:
            return row["prompt_tokens"]
        system, messages = as_shown(row["messages"])
        tools = logged_conversation(row).tools if row.get("tools") else tools  # a row without a view lists its own
        if tools and self._theirs.renderer.template.tool_parser is PLAIN:
            tools = ()  # they are described in the messages already
        direct = self._student.mode == "choose" and bool(row.get("legal"))
        return self._chat.renderer.render(_with_hint(messages, hint), tools, system=system, direct=direct).tokens

    @torch.no_grad()
    def _score(self, steps: Steps) -> Floats:
        if self._student.mode == "reason":
            steps = steps.without("legal")  # or a teacher in choose mode would score the reply among the actions
        if self._served:
            return np.concatenate(self._served.score(self._replies(steps), self._teacher.temperature))
        logprobs = np.zeros(len(Tokens(steps, "tokens").row))
        for positions, logprob, _ in self._teacher.score(steps, entropy=False):
            logprobs[positions] = logprob.double().cpu().numpy()
        return logprobs

    def _replies(self, steps: Steps) -> list[Reply]:
        read = [name for name in ("prompt_tokens", "tokens", "legal", "forced_tokens") if name in steps]
        return [Reply.of_row(row, self._chat.renderer) for row in steps.arrow.select(read).to_pylist()]

    def _check(self) -> None:
        teacher, own, theirs = self._teacher, self._chat.renderer, self._theirs.renderer
        if not theirs.tokenizer.get_vocab().items() <= own.tokenizer.get_vocab().items():
            raise SparringError(
                f"The teacher {teacher.model} has another tokenizer than {self._student.model}, so it cannot score the "
                "student's tokens. Take a teacher of the same family, or clone its replies with [warm_start]."
            )
        if theirs.ending != own.ending or theirs.render(_PROBE).opening != own.render(_PROBE).opening:
            raise SparringError(
                f"The chat template of the teacher {teacher.model} begins or ends a reply otherwise than the "
                "student's. Where only one of them thinks first, give both the same template_args."
            )
        if teacher.temperature == 0:
            raise SparringError("At temperature 0 a teacher rules out every token but one. Use a small one, as 0.5.")
        if teacher.mode == "reason" and self._student.mode == "choose":
            raise SparringError("The student is in choose mode, so the teacher must be too. Leave out its mode.")


def token_by_token(student: LanguageModel, row: Mapping[str, Any], chances: Floats) -> Floats:
    """From a chance for each legal action, the log-probability of each of the row's tokens given those before it."""
    sequences, tokens = student.chat.renderer.choices(tuple(row["legal"])).sequences, tuple(row["tokens"])
    still_open = np.array([[x[:length] == tokens[:length] for x in sequences] for length in range(len(tokens) + 1)])
    return np.diff(np.log(still_open @ chances))


def _template_of(chat: Chat) -> tuple[Any, ...]:
    template = chat.renderer.template
    return template.tokenizer.chat_template, template.arguments, template.date


def _with_hint(messages: list[Message], hint: str) -> list[Message]:
    """The hint ends the last message of the user. A system message for it would displace a template's default one."""
    if not hint:
        return messages
    last = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    if last is None:
        return [*messages, Message("user", hint)]
    return [*messages[:last], Message("user", f"{messages[last].content}\n\n{hint}"), *messages[last + 1 :]]


@cache
def _warn_of_overflow(limit: float) -> None:
    logging.getLogger("sparring").warning(
        "Some prompts do not fit the teacher's context of %d tokens, so it does not grade their replies.", limit
    )
