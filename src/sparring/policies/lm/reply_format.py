"""How a chat template frames a reply, found by having it write some."""

import re
from collections.abc import Callable
from typing import NamedTuple

from sparring.errors import SparringError
from sparring.policies.reasoning import Delimiters, delimiters_of, open_thought, split_reasoning

NO_THINKING = {"enable_thinking": False}
_ASKED, _ASKED_AGAIN = {"role": "user", "content": "ASKED"}, {"role": "user", "content": "AGAIN"}
_ANSWERED = {"role": "assistant", "content": "ANSWERED"}


class ReplyFormat(NamedTuple):
    """What a template writes around an answer. A part that it does not have is empty.

    Attributes:
        header: Between the prompt and an answer that has no thought before it.
        delimiters: Of a thought, if the template takes one apart from the answer.
        closing: Between such a thought and the answer.
        endings: After the answer, up to the token that ends the turn. First in the last turn, then in an earlier one.
    """

    header: str = ""
    delimiters: Delimiters | None = None
    closing: str = ""
    endings: tuple[str, ...] = ()


def find_reply_format(write: Callable[..., str], markers: re.Pattern[str]) -> ReplyFormat:
    """`write(messages, **arguments)` runs the template, and gives "" if it fails. `markers` finds added tokens."""
    last, earlier = write([_ASKED, _ANSWERED], add_generation_prompt=False), write([_ASKED, _ANSWERED, _ASKED_AGAIN])
    delimiters, closing = _reasoning(write)
    endings = []
    for text in (last, earlier):
        after = text.partition("ANSWERED")[2].partition("AGAIN")[0]
        # A token that also follows a thought ends a message, but not the turn.
        if end := next((marker for marker in markers.finditer(after) if marker[0] not in closing), None):
            endings.append(after[: end.end()])
    return ReplyFormat(_header(write), delimiters, closing, tuple(endings))


def _header(write: Callable[..., str]) -> str:
    prompt = write([_ASKED], defaults=NO_THINKING)
    whole = write([_ASKED, _ANSWERED], defaults=NO_THINKING, add_generation_prompt=False)
    before, answered, _ = whole.partition("ANSWERED")
    header = before.removeprefix(prompt) if answered and before.startswith(prompt) else ""
    # An empty thought is no header: some templates write one for models that never think. A space joins the answer.
    delimiters = delimiters_of(header)
    return "" if delimiters and not delimiters.bridge else header.rstrip(" ")


def _reasoning(write: Callable[..., str]) -> tuple[Delimiters | None, str]:
    reply = _ANSWERED | {"reasoning_content": "REASONED"}  # Transformers also gives it under the field's other names
    turn = write([_ASKED, reply], add_generation_prompt=False).partition("ASKED")[2]
    before, answered, _ = turn.partition("ANSWERED")
    start, reasoned, closing = before.partition("REASONED")
    if not (reasoned and answered):
        return None, ""
    if not (delimiters := open_thought(start)) or split_reasoning(before)[1] is None:
        raise SparringError(
            f"The model's chat template writes reasoning as {before.strip()!r}. Sparring does not know these "
            "delimiters, so it could not keep the model's reasoning out of its moves."
        )
    return delimiters, closing
