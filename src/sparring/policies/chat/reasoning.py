"""The delimiters with which language models set their reasoning apart from their answer."""

from collections.abc import Collection
from typing import NamedTuple


class Delimiters(NamedTuple):
    """One format of reasoning, spelt as its chat templates write it.

    Attributes:
        open: Begins a thought.
        close: Ends it. Where thought and answer are messages of their own, this is the answer's header.
        bridge: What then comes between the thought and that header.
    """

    open: str
    close: str
    bridge: str = ""

    @property
    def closing(self) -> str:
        """Leads from a thought to the answer."""
        return self.bridge + self.close if self.bridge else f"\n{self.close}\n\n"

    def is_open(self, text: str) -> bool:
        return self.open.strip() in text.rpartition(self.close.strip())[2]


DELIMITERS = (
    Delimiters("<think>", "</think>"),  # Qwen, DeepSeek, GLM, Nemotron, OLMo
    Delimiters("<thought>", "</thought>"),  # EXAONE Deep, Gemini
    Delimiters("[THINK]", "[/THINK]"),  # Mistral
    Delimiters("<|channel>thought\n", "<channel|>"),  # Gemma 4
    Delimiters("<seed:think>", "</seed:think>"),  # Seed-OSS
    Delimiters("◁think▷", "◁/think▷"),  # Kimi
    Delimiters("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    *(  # gpt-oss, of whose channels only the final one is for others to read
        Delimiters(f"<|channel|>{channel}", "<|channel|>final<|message|>", "<|end|><|start|>assistant")
        for channel in ("analysis<|message|>", "analysis to=", "commentary")
    ),
    Delimiters(" to=self<|message|>", " to=user<|message|>", "<|eom|><|start|>assistant"),  # Muse
    Delimiters("<|content_thinking|>", "<|content_text|>", "<|end_message|><|message_model|>"),  # Inkling
)


def delimiters_of(text: str, actions: Collection[str] = ()) -> Delimiters | None:
    """The format of the first delimiter in a reply. Any other is mere text, and so is an action such as [THINK]."""
    marked = {f"[{action}]" for action in actions}
    found = [
        (text.index(mark), delimiters)
        for delimiters in DELIMITERS
        for mark in (delimiters.open.strip(), delimiters.close.strip())
        if mark in text and delimiters.open not in marked
    ]
    return min(found, key=lambda pair: pair[0])[1] if found else None


def open_thought(text: str) -> Delimiters | None:
    """The format of the thought that this much of a reply leaves open, if it does."""
    delimiters = delimiters_of(text)
    return delimiters if delimiters and delimiters.is_open(text) else None


def split_reasoning(text: str, actions: Collection[str] = ()) -> tuple[str, str | None]:
    """A reply's reasoning, and its answer, which is None if a thought is never closed.

    A thought needs no opening delimiter, since a chat template may have written that into the prompt.
    """
    if not (delimiters := delimiters_of(text, actions)):
        return "", text
    thought, _, answer = text.rpartition(delimiters.close.strip())
    unclosed = delimiters.is_open(text)
    thought = (text if unclosed else thought).replace(delimiters.open.strip(), "").replace(delimiters.close, "")
    return thought.strip().removesuffix(delimiters.bridge).strip(), None if unclosed else answer
