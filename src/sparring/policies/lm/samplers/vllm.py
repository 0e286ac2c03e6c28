"""The sampler `vllm:URL`: rollouts on one or more vLLM servers."""

import asyncio
import gc
import secrets
import shutil
import weakref
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from pydantic import PositiveFloat, SkipValidation, validate_call

from sparring.core.errors import SparringError
from sparring.core.event_loops import result_of
from sparring.policies.api.address import find_key, locate
from sparring.policies.chat.renderer import Tokens
from sparring.policies.lm.samplers.base import Completion, SamplingParams, Weights
from sparring.policies.lm.samplers.external import LOOP
from sparring.policies.lm.samplers.vllm_server import PROBE, Json, Server, Version, asking_for, next_logprobs

_MOST_ASKED = 128  # tokens that vLLM scores in one request
_OVERWRITTEN: weakref.WeakValueDictionary[str, "VLLM"] = weakref.WeakValueDictionary()  # by URL, whose weights it has


class VLLM:
    """Samples on vLLM servers, as in vllm:http://localhost:8000.

    Args:
        url: Of a server, or several: a list, or with commas between them.
        folder: Where weights are written for the servers, which must see it under the same path. By default a
            temporary one, which will do on one machine.
        api_key_env: The environment variable with the servers' key.
        patience: Seconds to wait for a reply, and for a server that is down to come back.
    """

    @validate_call
    def __init__(
        self,
        url: str | list[str],
        trainable: SkipValidation[Any],
        trains_all_weights: bool,
        folder: str | None = None,
        api_key_env: str | None = None,
        patience: PositiveFloat = 600.0,
    ) -> None:
        urls = [_root(each) for each in (url.split(",") if isinstance(url, str) else url or [""])]
        self._table = {"url": urls, "folder": folder, "api_key_env": api_key_env, "patience": patience}
        self._model = model = trainable.model
        keys = [find_key(each, api_key_env) if api_key_env else "" for each in urls]
        self._servers = [Server(each, key, model.base_name, patience) for each, key in zip(urls, keys, strict=True)]
        self._server_of: dict[int, dict[int, Server]] = {}  # by a prompt's length, and then by its hash
        try:
            self._folder = Path(mkdtemp(prefix="sparring-", dir=folder and Path(folder).expanduser())).resolve()
        except OSError as error:
            raise SparringError(f"Cannot write weights to the sampler's folder {folder}: {error.strerror}.") from error
        weakref.finalize(self, _clean_up, self._servers, self._folder)
        if model.has_adapter or trains_all_weights:  # a checkpoint's, which no server was started with
            weights = Weights(tensors=trainable.weights, is_adapter=model.has_adapter, save=model.save)
            self._version = self._saved(weights, 0)
        else:
            self._version = self._scored(0, None, None)
        self._connect()

    def as_table(self) -> dict[str, Any]:
        return {key: value for key, value in self._table.items() if value is not None}

    async def generate(self, prompt: Tokens, params: SamplingParams) -> Completion:
        body = {
            "prompt": prompt,
            "max_tokens": params.max_tokens,
            "temperature": params.temperature,
            "seed": params.seed,
            "stop_token_ids": params.stop_token_ids,
            "logprobs": 0,
        }
        version, [choice] = await self._complete(self._server_for(prompt, remember=params.cache_prompt), [body])
        tokens = choice["token_ids"]
        return Completion(
            tokens=tokens,
            logprobs=choice["logprobs"]["token_logprobs"] if params.temperature else [0.0] * len(tokens),
            finish_reason="stop" if tokens[-1] in params.stop_token_ids else "length",
            version=version,
        )

    async def logprobs(self, prompt: Tokens, continuations: Sequence[Tokens]) -> list[Completion]:
        following: dict[Tokens, set[int]] = defaultdict(set)  # the trie of the continuations
        for tokens in continuations:
            for size, token in enumerate(tokens):
                following[tokens[:size]].add(token)
        parts = [
            (start, sorted(own)[at : at + _MOST_ASKED])
            for start, own in following.items()
            for at in range(0, len(own), _MOST_ASKED)
        ]
        bodies = [asking_for(prompt + start, tokens) for start, tokens in parts]
        version, choices = await self._complete(self._server_for(prompt, remember=False), bodies)
        scores: dict[Tokens, dict[int, float]] = defaultdict(dict)
        for (start, _), choice in zip(parts, choices, strict=True):
            scores[start] |= next_logprobs(choice)
        return [
            Completion(tokens=x, logprobs=[scores[x[:size]][x[size]] for size in range(len(x))], version=version)
            for x in continuations
        ]

    def set_weights(self, weights: Weights, version: int) -> None:
        """It waits for no server, and may be called while requests are in flight. Those keep the weights before."""
        before, self._version = self._version, self._saved(weights, version)
        self._server_of = {}  # nothing that they have cached is of use now
        LOOP.start(_retire(before, self._servers))

    async def _complete(self, server: Server, bodies: Sequence[Json]) -> tuple[int, list[Json]]:
        """The completions, and their version. A repeat takes the newest weights, so no server goes back to others."""

        async def attempt() -> tuple[int, list[Json]]:
            version = self._version
            return version.number, await server.complete(version, bodies)

        return await server.patiently(attempt)

    def _saved(self, weights: Weights, number: int) -> Version:
        for server in () if weights.is_adapter else self._servers:
            if _OVERWRITTEN.get(server.url, self) is not self:
                gc.collect()  # the policy of a run that has ended refers to itself
            if _OVERWRITTEN.setdefault(server.url, self) is not self:
                raise SparringError(f"Two policies cannot both have all their weights on the server {server.url}.")
        name = f"{self._folder.name}-{number}-{secrets.token_hex(4)}"
        weights.save(self._folder / name)
        return self._scored(number, self._folder / name, name if weights.is_adapter else None)

    def _scored(self, number: int, folder: Path | None, adapter: str | None) -> Version:
        network, probe = self._model.network, self._model.tokenizer.encode(PROBE, add_special_tokens=False)
        with torch.no_grad():
            logits = network(input_ids=torch.tensor([probe], device=network.device), use_cache=False).logits[0].float()
        return Version(number, folder, adapter, probe, logits[-1].cpu().numpy())

    def _server_for(self, prompt: Tokens, *, remember: bool) -> Server:
        """The server of an earlier prompt that this one begins with, which has it cached. Or else the idlest."""
        if len(self._servers) == 1:
            return self._servers[0]
        known = self._server_of
        earlier = (known[size].get(hash(prompt[:size])) for size in sorted(known, reverse=True))
        server = next(filter(None, earlier), None) or min(self._servers, key=lambda server: server.busy)
        if remember:
            known.setdefault(len(prompt), {})[hash(prompt)] = server
        return server

    def _connect(self) -> None:
        """A mismatch is refused now, before a run has begun."""
        for server in self._servers:
            result_of(LOOP.start(self._complete(server, [])))


def _root(url: str) -> str:
    try:
        return locate("vllm", url)[1].removesuffix("/v1")
    except SparringError as error:
        raise SparringError(
            "A vLLM server's URL is like http://localhost:8000, and holds no key. Name its variable in api_key_env."
        ) from error


async def _retire(version: Version, servers: Sequence[Server]) -> None:
    """The folder goes last, as vLLM reads an adapter again that it has dropped to make room for others."""
    await version.requests.drained()
    for server in servers:
        await server.unload(version)
    if version.folder:
        await asyncio.to_thread(shutil.rmtree, version.folder, ignore_errors=True)


def _clean_up(servers: Sequence[Server], folder: Path) -> None:
    for server in servers:
        server.clean_up(folder.name)
    shutil.rmtree(folder, ignore_errors=True)
