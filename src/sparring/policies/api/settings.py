"""The settings of an API model."""

from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.policies.api.address import KEY_ADVICE, is_openai_host, locate
from sparring.policies.api.wire import Usage
from sparring.policies.base import ReplyOptions

_SAMPLING = ("temperature", "top_p", "max_tokens", "max_completion_tokens", "reasoning_effort")
_RESERVED = {"model", "messages", "tools", "stream", "n"}
_LIMITS = ("max_tokens", "max_completion_tokens")
_NO_OPTIONS = ReplyOptions()


@dataclass(config=registry.STRICT, eq=False)
class Settings:
    """All that a user says about an API model. `ChatAPI` explains each setting."""

    model: str
    _: KW_ONLY
    url: str | None = None
    name: str | None = None
    api_key_env: str | None = None
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    reasoning_effort: str | None = None
    send_seed: bool = False
    extra_body: dict[str, JsonValue] | None = None
    history: bool = False
    overflow: Literal["truncate", "drop-oldest"] = "truncate"
    concurrency: PositiveInt = 32
    requests_per_minute: PositiveFloat | None = None
    max_retries: NonNegativeInt = 4
    timeout: PositiveFloat = 600.0
    deadline: PositiveFloat = 900.0
    input_price: NonNegativeFloat | None = None
    output_price: NonNegativeFloat | None = None
    cached_price: NonNegativeFloat | None = None
    output_allowance: NonNegativeInt = 131_072
    cache: Annotated[bool | str | Path | None, Field(union_mode="left_to_right")] = None  # "False" is no folder

    def __post_init__(self) -> None:
        self.model, self.url = locate(self.model, self.url)
        self.name = self.name or self.model
        self.cache = str(self.cache) if isinstance(self.cache, Path) else self.cache
        if reserved := _RESERVED.intersection(self.extra_body or ()):
            raise SparringError(f"extra_body cannot set {min(reserved)!r}, which Sparring decides. Remove it.")
        if "api_key" in (self.extra_body or ()):
            raise SparringError(f"extra_body is stored with a run, so it cannot hold a key. {KEY_ADVICE}")
        if None in (self.input_price, self.output_price) and self._prices != {None}:
            raise SparringError(f"The API model {self.name} needs both input_price and output_price, or no price.")

    @property
    def free(self) -> bool:
        return self._prices - {None} == {0}

    @property
    def token_limit(self) -> int | None:
        """The limit on a reply's tokens. If two are sent it is the larger, as a server may read either."""
        sent = self.fields(seed=0)
        limits = [sent.get(name) for name in _LIMITS]
        return max((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)

    def cost(self, usage: Usage | None) -> float | None:
        """The cost of one reply, or None where a price or a count is not known."""
        if self.input_price is None or self.output_price is None or usage is None:
            return 0.0 if self.free else None
        cached_price = self.input_price if self.cached_price is None else self.cached_price
        fresh = usage.prompt_tokens - usage.cached_tokens
        return (
            fresh * self.input_price + usage.cached_tokens * cached_price + usage.output_tokens * self.output_price
        ) / 1e6

    def fields(self, seed: int, options: ReplyOptions = _NO_OPTIONS) -> dict[str, Any]:
        """A request's body, but for the conversation."""
        sampling = {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}
        seeding = {"seed": seed % 2**31} if self.send_seed else {}  # some servers take no more than 32 bits
        body = {"model": self.model, **sampling, **seeding, **(self.extra_body or {})}
        asked = {name: value for name, value in vars(options).items() if value not in (None, ())}
        if most := asked.pop("max_tokens", None):
            # OpenAI's reasoning models refuse the older name, which is the only one that some other servers know.
            usual = "max_completion_tokens" if is_openai_host(str(self.url)) else "max_tokens"
            limits = {name: body[name] for name in _LIMITS if isinstance(body.get(name), int)} or {usual: most}
            asked |= {name: min(limit, most) for name, limit in limits.items()}
        return body | asked

    @property
    def _prices(self) -> set[float | None]:
        return {self.input_price, self.output_price, self.cached_price}
