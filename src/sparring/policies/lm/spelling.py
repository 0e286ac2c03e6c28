"""The text of each sampled token, which lets a report colour tokens without the model's tokenizer."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

_CACHED = 262_144
_CHARACTER_BYTES = 4  # at most, in UTF-8


class Speller:
    """Decodes each distinct token once, so that sampling pays a look-up for the others."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Tokens are decoded after a word, as some tokenizers drop the space that a text begins with.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._start = len(tokenizer.decode(self._anchor))
        self._text = lru_cache(_CACHED)(self._decode)

    def texts(self, tokens: Sequence[int]) -> list[str]:
        """One for each token. A character that takes several goes to the last, and the others get no text."""
        texts: list[str] = []
        pending: tuple[int, ...] = ()
        shown = 0  # of the pending tokens' characters
        for place, token in enumerate(tokens, 1):
            pending += (token,)
            text = self._text(pending)
            whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
            if whole == text or len(text) - len(whole) >= _CHARACTER_BYTES or place == len(tokens):
                texts.append(text[shown:])
                pending, shown = (), 0
            else:
                texts.append(whole[shown:])
                shown = max(shown, len(whole))
        return texts

    def _decode(self, tokens: tuple[int, ...]) -> str:
        return str(self._tokenizer.decode([*self._anchor, *tokens]))[self._start :]
