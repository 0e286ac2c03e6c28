"""One vLLM server: its requests, the check that it has our model, and giving it weights, also after a restart."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import numpy as np
from scipy.special import log_softmax
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, stop_after_delay, wait_exponential

from sparring.core.errors import Outage, SparringError
from sparring.tables.table import Floats

T = TypeVar("T")
Json = Mapping[str, Any]
PROBE = "The quick brown fox doesn't jump over 12 lazy dogs.\nQuestion: why not?"
_PROBE_TEMPERATURE = 2.0
_QUICKEST_RESTART = 0.1  # seconds
_TOLERANCE = 0.3  # of a logit. It is to pass bfloat16's rounding, and not another model.
# A server takes its defaults for these from the model's files, and training could not match them.
_PLAIN = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_FLAGS = {
    "/v1/load_lora_adapter": "Start it with --enable-lora, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment.",
    "/collective_rpc": "To train all weights, start it with VLLM_SERVER_DEV_MODE=1 in its environment.",
}


class _Down(Exception):
    """The server does not answer, or has lost our weights. It may be restarting."""


class InFlight:
    """Counts the requests that are inside a `with` block."""

    def __init__(self) -> None:
        self.count, self._none = 0, asyncio.Event()

    def __enter__(self) -> None:
        self.count += 1
        self._none.clear()

    def __exit__(self, *error: object) -> None:
        self.count -= 1
        if not self.count:
            self._none.set()

    async def drained(self) -> None:
        while self.count:
            await self._none.wait()


@dataclass(frozen=True, eq=False)
class Version:
    """Weights that the servers are to have, and what our own model gives with them.

    Attributes:
        folder: None for the base model that a server was started with.
        adapter: Its name, if it is one. It is never used again, as the server's prefix cache goes by it.
        probe: The tokens of `PROBE`.
        next_logits: After them.
        requests: Those that need these weights, on any server.
    """

    number: int
    folder: Path | None
    adapter: str | None
    probe: Sequence[int]
    next_logits: Floats
    requests: InFlight = field(default_factory=InFlight)

    @property
    def overwrites(self) -> bool:
        """Whether they take the place of a server's own weights."""
        return bool(self.folder and not self.adapter)


class Server:
    """A client for one server. It lives on the samplers' event loop.

    Requests are admitted in the order of their coming. Adapters are loaded side by side, but whole weights only once
    the requests under those before have ended. So each reply comes from one version.

    Attributes:
        busy: How many requests it has in hand.
    """

    def __init__(self, url: str, key: str, model: str, patience: float) -> None:
        self.url, self._advice, self._patience = url, f"Start it as `vllm serve {model}`.", patience
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx2.Limits(max_connections=256, keepalive_expiry=2)  # vLLM closes an idle connection after 5 s
        timeout = httpx2.Timeout(patience, connect=10, pool=None)
        self._client = httpx2.AsyncClient(base_url=url, headers=self._headers, limits=limits, timeout=timeout)
        self._syncing, self._watching, self._admitted = asyncio.Lock(), asyncio.Lock(), InFlight()
        self._checked: set[Version] = set()  # which it is known to have
        self._adapters: set[str] = set()  # which it may have
        self._name = self._started = ""
        self._connected = self._waiting = False
        self._scores_prompts: bool | None = None
        self._last_seen = -inf
        self.busy = 0

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat the attempt while a server that has worked before is down, until patience ends."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_Down),
            stop=stop_after_delay(self._patience if self._connected else 0),
            wait=wait_exponential(0.1, max=5),
            before_sleep=self._warn,
            reraise=True,
        )
        self.busy += 1
        try:
            return await retrying(attempt)
        except _Down as down:
            raise (Outage if self._connected else SparringError)(f"The vLLM server {self.url} {down}") from down
        finally:
            self.busy -= 1

    async def complete(self, version: Version, bodies: Sequence[Json]) -> list[Json]:
        """One attempt at these completions, all under the same weights."""
        with version.requests:
            async with self._syncing:
                if version not in self._checked:
                    await self._load(version)
                    await self._check(version)
                    self._checked.add(version)
                    self._connected, self._waiting = True, False
            with self._admitted:
                try:
                    return await self._ask_all(version, bodies)
                except _Down:
                    self._checked.clear()
                    self._scores_prompts = None  # it may come back with other flags
                    raise

    async def scores_prompts(self) -> bool:
        """Whether it is known to survive `prompt_logprobs`.

        Where adapters may reach the output head, vLLM 0.32 gives the head an adapter for each request of the batch,
        also when its rows are one prompt's tokens. On a CPU that ends the server as soon as two requests meet.
        """
        async with self._syncing:
            if self._scores_prompts is None:
                try:
                    info = (await self._request("GET", "/server_info?config_format=json")).json()
                except SparringError:  # it says so only with VLLM_SERVER_DEV_MODE=1
                    self._scores_prompts = False
                else:
                    self._scores_prompts = not _adapts_head(info["vllm_config"]["lora_config"])
                if not self._scores_prompts:
                    logging.getLogger("sparring").warning(
                        "The vLLM server %s takes a request for each token that a teacher scores. To score whole "
                        "replies, start it with VLLM_SERVER_DEV_MODE=1 and a --lora-target-modules without lm_head.",
                        self.url,
                    )
            return self._scores_prompts

    async def unload(self, version: Version) -> None:
        """A server that is down has lost the adapter, or is asked once more by `clean_up`."""
        async with self._syncing:
            self._checked.discard(version)
            if version.adapter in self._adapters:
                with suppress(httpx2.TransportError):
                    await self._client.post("/v1/unload_lora_adapter", json={"lora_name": version.adapter})
                    self._adapters.discard(version.adapter)

    def clean_up(self, prefix: str) -> None:
        """Unload the adapters whose names begin so. It does not need the event loop, which is gone at the exit."""
        with suppress(httpx2.HTTPError):
            for name in self._adapters.copy():
                if name.startswith(prefix):
                    httpx2.post(f"{self.url}/v1/unload_lora_adapter", json={"lora_name": name}, headers=self._headers)

    async def _ask_all(self, version: Version, bodies: Sequence[Json]) -> list[Json]:
        asked = [asyncio.ensure_future(self._ask(version, body)) for body in bodies]
        await asyncio.gather(*asked, return_exceptions=True)  # after an error too, as the others still use the weights
        choices = [each.result() for each in asked]
        # A lost adapter is an error. But a server that has lost whole weights would answer with its base model.
        if version.overwrites:
            await self._check_same_process()
        return choices

    async def _check_same_process(self) -> None:
        answered = time.monotonic()
        async with self._watching:
            if answered - self._last_seen > _QUICKEST_RESTART:
                now = time.monotonic()
                if await self._start_time() != self._started:
                    raise _Down("has restarted.")
                self._last_seen = now

    def _warn(self, state: RetryCallState) -> None:
        if not self._waiting and state.attempt_number > 1:
            self._waiting = True
            logging.getLogger("sparring").warning(
                "The vLLM server %s is down. Waiting up to %g s for it to come back.", self.url, self._patience
            )

    async def _load(self, version: Version) -> None:
        cards = (await self._request("GET", "/v1/models")).json()["data"]
        self._name = next(card["id"] for card in cards if not card.get("parent"))
        text = {"model": self._name, "prompt": PROBE, "add_special_tokens": False}
        if (await self._request("POST", "/tokenize", text)).json()["tokens"] != list(version.probe):
            raise SparringError(f"The vLLM server {self.url} has another tokenizer than the policy. {self._advice}")
        if version.overwrites:
            await self._admitted.drained()
            self._checked.clear()
            self._started = await self._start_time()
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(version.folder)}}
            await self._request("POST", "/collective_rpc", call)
            # Or it keeps its cache while it still works on a request that was cancelled.
            await self._request("POST", "/reset_prefix_cache?reset_running_requests=true")
        elif version.adapter and version.adapter not in {card["id"] for card in cards}:
            self._adapters.add(version.adapter)
            adapter = {"lora_name": version.adapter, "lora_path": str(version.folder)}
            await self._request("POST", "/v1/load_lora_adapter", adapter)

    async def _check(self, version: Version) -> None:
        """Set the server against our own scores, which also shows weights that it took but does not use."""
        logits = version.next_logits
        tokens = np.argsort(-logits)[np.unique(np.geomspace(1, len(logits) / 2, 16, dtype=int)) - 1].tolist()
        choice = await self._ask(version, asking_for(version.probe, tokens, _PROBE_TEMPERATURE))
        theirs = np.array([next_logprobs(choice)[token] for token in tokens])
        # Each as the mean difference of the logits.
        tempered, raw = (t * np.abs(theirs - log_softmax(logits / t)[tokens]).mean() for t in (_PROBE_TEMPERATURE, 1))
        if raw < min(tempered, _TOLERANCE):
            raise SparringError(
                f"The vLLM server {self.url} does not give the log-probabilities that it samples with. Start it with "
                "--logprobs-mode processed_logprobs."
            )
        if not tempered <= _TOLERANCE:
            raise SparringError(
                f"The vLLM server {self.url} has other weights than the policy: with {self._name}, its "
                f"logits are {tempered:.2f} away. {self._advice} A run with lora_rank = 0 leaves its own there."
            )

    async def _ask(self, version: Version, body: Json) -> Json:
        whole = {"model": version.adapter or self._name, "return_token_ids": True, **_PLAIN, **body}
        [choice] = (await self._request("POST", "/v1/completions", whole)).json()["choices"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise _Down(f"has broken a reply off ({choice['finish_reason']}).")
        return choice

    async def _start_time(self) -> str:
        metrics = (await self._request("GET", "/metrics")).text
        if found := re.search(r"^process_start_time_seconds.*", metrics, re.MULTILINE):
            return found[0]
        raise SparringError(
            f"The vLLM server {self.url} does not say when it started, so a restart would lose the weights unseen. "
            "To train all weights, start it with --api-server-count 1."
        )

    async def _request(self, method: str, path: str, body: Any = None) -> httpx2.Response:
        try:
            response = await self._client.request(method, path, json=body)
        except httpx2.TransportError as error:
            raise _Down(f"does not answer: {str(error) or type(error).__name__}.") from None
        if response.is_success:
            return response
        said, status = " ".join(response.text.split())[:300], response.status_code
        lost_adapter = status == 404 and path == "/v1/completions" and self._connected
        if lost_adapter or (status >= 500 and path not in _FLAGS):
            raise _Down(f"answered {status}: {said}")
        advice = _FLAGS.get(path, "") if said == '{"detail":"Not Found"}' else ""
        if path in _FLAGS and not advice:
            advice = "It must see the sampler's `folder` under the same path, and allow the adapter's --max-lora-rank."
        raise SparringError(f"The vLLM server {self.url} answered {status} to {path}: {said} {advice}".strip())


def _adapts_head(lora_config: Json | None) -> bool:
    targets = lora_config["target_modules"] if lora_config else []
    return targets is None or any("lm_head" in name for name in targets)


def asking_for(prompt: Sequence[int], tokens: Sequence[int], temperature: float = 1.0) -> dict[str, Any]:
    """The request for how likely each of these tokens is to come next. It uses the server's prefix cache."""
    scores = {"logprobs": 0, "logprob_token_ids": tokens, "return_tokens_as_token_ids": True}
    return {"prompt": prompt, "max_tokens": 1, "temperature": temperature, **scores}


def next_logprobs(choice: Json) -> dict[int, float]:
    [scores] = choice["logprobs"]["top_logprobs"]
    return {int(name.removeprefix("token_id:")): logprob for name, logprob in scores.items()}
