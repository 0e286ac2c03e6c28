"""One model on vLLM servers, which others may share as further adapters: its versions, samples and scores."""

import asyncio
import secrets
import shutil
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax

from sparring.core.errors import SparringError
from sparring.core.event_loops import result_of
from sparring.policies.chat.renderer import Tokens
from sparring.policies.lm.logprobs import Reply
from sparring.policies.lm.samplers.base import Completion, SamplingParams, Weights
from sparring.policies.lm.samplers.external import LOOP
from sparring.policies.lm.samplers.vllm_server import PROBE, Json, Server, Version, asking_for, next_logprobs
from sparring.policies.lm.trainable import TrainableLM

_MOST_ASKED = 128  # tokens that vLLM scores in one request


class ServedModel:
    """A `Sampler` that starts with the model's present weights. A server gets them with its first request.

    Args:
        folder: In which it makes one of its own for weights.
        version: Of the present weights.
    """

    def __init__(
        self,
        servers: Sequence[Server],
        folder: str | None,
        trainable: TrainableLM,
        trains_all_weights: bool = False,
        version: int = 0,
    ) -> None:
        self._servers, self._model = servers, trainable.model
        self._server_of: dict[int, dict[int, Server]] = {}  # by a prompt's length, and then by its hash
        try:
            self._folder = Path(mkdtemp(prefix="sparring-", dir=folder and Path(folder).expanduser())).resolve()
        except OSError as error:
            raise SparringError(f"Cannot write weights to the sampler's folder {folder}: {error.strerror}.") from error
        weakref.finalize(self, _clean_up, servers, self._folder)
        if self._model.has_adapter or trains_all_weights:  # a checkpoint's, which no server was started with
            self._version = self._saved(version, self._model.save, is_adapter=self._model.has_adapter)
        else:
            self._version = self._scored(version, None, None)

    @property
    def has_adapter(self) -> bool:
        return self._model.has_adapter

    def further_adapter(self, version: int) -> dict[str, Any]:
        """The `sampler` of another policy on the same base model, which shares these servers."""
        return {"kind": ServedModel, "servers": self._servers, "folder": str(self._folder.parent), "version": version}

    def hosted(self, trainable: TrainableLM) -> "ServedModel | None":
        """That model as it is now, on these servers. None unless it is this base model, or an adapter on it."""
        own, other = (model.network.get_input_embeddings().weight for model in (self._model, trainable.model))
        return ServedModel(self._servers, str(self._folder.parent), trainable) if own is other else None

    def connect(self) -> None:
        """Load and check the weights now, so that a mismatch is refused before a run has begun."""
        for server in self._servers:
            result_of(LOOP.start(self._complete(server, [])))

    def unload(self) -> None:
        """Take the adapter off the servers once its requests have ended. A later one would load it again."""
        LOOP.start(_unload(self._version, self._servers))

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
        before, self._version = self._version, self._saved(version, weights.save, is_adapter=weights.is_adapter)
        self._server_of = {}  # nothing that they have cached is of use now
        LOOP.start(_retire(before, self._servers))

    def score(self, replies: Sequence[Reply], temperature: float) -> list[list[float]]:
        """The log-probability of each reply's tokens, under weights that no longer change."""
        with LOOP.tasks() as start:
            scores = {reply: start(self._score(reply, temperature)) for reply in dict.fromkeys(replies)}
            return [result_of(scores[reply]) for reply in replies]

    async def _score(self, reply: Reply, temperature: float) -> list[float]:
        prompt, tokens, positions = reply.prompt, reply.tokens, reply.open_positions()
        server = self._server_for(prompt, remember=False)
        plain = temperature == 1 and not reply.choices  # all that `prompt_logprobs` can give
        if plain and (whole := await server.patiently(partial(self._score_at_once, server, prompt, tokens))):
            scores = {at: whole[at] for at in positions}
        else:  # in turn, so that the server has cached what comes before
            scores = {at: await self._score_token(server, reply, at, temperature) for at in positions}
        return [scores.get(at, 0.0) for at in range(len(tokens))]

    async def _score_token(self, server: Server, reply: Reply, at: int, temperature: float) -> float:
        before, token = reply.prompt + reply.tokens[:at], reply.tokens[at]
        if reply.choices:
            options = reply.choices.forks[reply.tokens[:at]]
            raw = [each.logprobs[0] for each in await self.logprobs(before, [(option,) for option in options])]
            return float(log_softmax(np.divide(raw, temperature))[options.index(token)])
        _, [choice] = await self._complete(server, [asking_for(before, [token], temperature)])
        return next_logprobs(choice)[token]

    async def _score_at_once(self, server: Server, prompt: Tokens, tokens: Tokens) -> list[float] | None:
        """The last token is not part of the prompt, so that a reply may fill the server's context."""
        if not await server.scores_prompts():
            return None
        body = asking_for(prompt + tokens[:-1], tokens[-1:]) | {"prompt_logprobs": 0}
        [choice] = await server.complete(self._version, [body])
        earlier = zip(choice["prompt_logprobs"][len(prompt) :], tokens[:-1], strict=True)
        return [*(entry[str(token)]["logprob"] for entry, token in earlier), next_logprobs(choice)[tokens[-1]]]

    async def _complete(self, server: Server, bodies: Sequence[Json]) -> tuple[int, list[Json]]:
        """The completions, and their version. A repeat takes the newest weights, so no server goes back to others."""

        async def attempt() -> tuple[int, list[Json]]:
            version = self._version
            return version.number, await server.complete(version, bodies)

        return await server.patiently(attempt)

    def _saved(self, number: int, save: Callable[[Path], None], *, is_adapter: bool) -> Version:
        name = f"{self._folder.name}-{number}-{secrets.token_hex(4)}"
        save(self._folder / name)
        return self._scored(number, self._folder / name, name if is_adapter else None)

    def _scored(self, number: int, folder: Path | None, adapter: str | None) -> Version:
        network, probe = self._model.network, self._model.tokenizer.encode(PROBE, add_special_tokens=False)
        with torch.no_grad():
            logits = network(input_ids=torch.tensor([probe], device=network.device), use_cache=False).logits[0].float()
        return Version(number, folder, adapter, probe, logits[-1].cpu().numpy())

    def _server_for(self, prompt: Tokens, *, remember: bool) -> Server:
        """The server of an earlier prompt that this one begins with, which has it cached. Or else the idlest."""
        if len(self._servers) == 1:
            return self._servers[0]
        known = self._server_of  # which the training thread may replace
        earlier = (known[size].get(hash(prompt[:size])) for size in sorted(known, reverse=True))
        server = next(filter(None, earlier), None) or min(self._servers, key=lambda server: server.busy)
        if remember:
            known.setdefault(len(prompt), {})[hash(prompt)] = server
        return server


def adapter_host(policy: Any) -> ServedModel | None:
    """The policy's sampler, if the policy is an adapter on vLLM servers, which then have room for others."""
    sampler = getattr(policy, "sampler", None)
    return sampler if isinstance(sampler, ServedModel) and sampler.has_adapter else None


async def _unload(version: Version, servers: Sequence[Server]) -> None:
    await version.requests.drained()
    for server in servers:
        await server.unload(version)


async def _retire(version: Version, servers: Sequence[Server]) -> None:
    """The folder goes last, as vLLM reads an adapter again that it has dropped to make room for others."""
    await _unload(version, servers)
    if version.folder:
        await asyncio.to_thread(shutil.rmtree, version.folder, ignore_errors=True)


def _clean_up(servers: Sequence[Server], folder: Path) -> None:
    for server in servers:
        server.clean_up(folder.name)
    shutil.rmtree(folder, ignore_errors=True)
