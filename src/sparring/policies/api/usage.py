"""The tokens that a server says it bills."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

_Count = Annotated[int, Field(ge=0, lt=2**31)] | None  # a larger figure is a counter that has wrapped around


class _Details(BaseModel):
    cached_tokens: _Count = None
    reasoning_tokens: _Count = None


class Usage(BaseModel):
    """Cached tokens are part of the input, and reasoning tokens part of the output."""

    prompt_tokens: Annotated[int, Field(gt=0, lt=2**31)]  # a server that does not count may say 0
    completion_tokens: _Count = None
    total_tokens: _Count = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None

    @classmethod
    def read(cls, reported: Any) -> "Usage | None":
        """None where the figures are missing, or cannot be true."""
        try:
            usage = cls.model_validate(reported)
        except ValidationError:
            return None
        return None if usage.completion_tokens is None and usage.total_tokens is None else usage

    @property
    def output_tokens(self) -> int:
        """xAI and Gemini leave reasoning out of `completion_tokens`."""
        visible, reasoning = self.completion_tokens or 0, self._reported_reasoning
        return max(
            visible + reasoning if reasoning > visible else visible, (self.total_tokens or 0) - self.prompt_tokens
        )

    @property
    def hidden_tokens(self) -> int:
        """The output that is billed outside `completion_tokens`."""
        return self.output_tokens - (self.completion_tokens or 0)

    @property
    def reasoning_tokens(self) -> int:
        return max(self._reported_reasoning, self.hidden_tokens)

    @property
    def cached_tokens(self) -> int:
        return min((self.prompt_tokens_details or _Details()).cached_tokens or 0, self.prompt_tokens)

    @property
    def _reported_reasoning(self) -> int:
        return (self.completion_tokens_details or _Details()).reasoning_tokens or 0


def token_columns(usage: Usage | None) -> dict[str, int | None]:
    return {
        "input_tokens": usage.prompt_tokens if usage else None,
        "output_tokens": usage.output_tokens if usage else None,
        "cached_tokens": usage.cached_tokens if usage else 0,
        "reasoning_tokens": usage.reasoning_tokens if usage else 0,
    }
