"""`serve --sampler`: the part of vLLM's API that the sampler `vllm:URL` uses, on Sparring's own engine."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from sparring.core.errors import SparringError
from sparring.policies import Policy, load_policy
from sparring.policies.lm.engines.base import Sample, TokenSampler
from sparring.policies.lm.policy import LanguageModel
from sparring.policies.lm.samplers import Completion
from sparring.server.apis.base import Json
from sparring.server.app import empty_app, read_body, reply_to
from sparring.server.batching import Batcher
from sparring.server.calls import Pending, Refusal

_ENGINE_SETTINGS = ("device", "dtype", "token_budget", "kv_budget", "tuned")


class _Completions(BaseModel):
    model: str
    prompt: Annotated[list[NonNegativeInt], Field(min_length=1)]
    max_tokens: PositiveInt = 16
    temperature: NonNegativeFloat = 1.0
    seed: NonNegativeInt = Field(default_factory=lambda: secrets.randbits(63))
    stop_token_ids: tuple[int, ...] = ()
    logprob_token_ids: list[NonNegativeInt] = []  # they are scored as the first token
    prompt_logprobs: Literal[0] | None = None


class _Text(BaseModel):
    prompt: str
    add_special_tokens: bool = True


class _Adapter(BaseModel):
    lora_name: str
    lora_path: str = ""


class _Reload(BaseModel):
    method: Literal["reload_weights"]
    kwargs: Annotated[dict[Literal["weights_path"], str], Field(min_length=1)]


@dataclass(eq=False)
class _Job(Pending):
    policy: LanguageModel
    body: _Completions


class SamplingService:
    """A base model and the adapters that were loaded on it, by name. All of them share the base's weights.

    A request keeps the model that it found on arriving, whatever is loaded or unloaded while it waits.
    """

    def __init__(self, policy: Policy, name: str, batch_size: int) -> None:
        if not isinstance(policy, LanguageModel):
            raise SparringError(f"A sampler serves a local model, as in hf:NAME, and {name} is none.")
        self._base, self._models, self._started = name, {name: policy}, time.time()
        self._settings = {setting: getattr(policy, setting) for setting in _ENGINE_SETTINGS}
        self._loading = asyncio.Lock()  # so that changes take effect in the order in which they were asked for
        self.batcher: Batcher[_Job] = Batcher(_answer, batch_size)

    def app(self, check_access: Callable[[Request], None]) -> FastAPI:
        app = empty_app(check_access)
        for path, route in {"/v1/models": self._list, "/metrics": self._metrics, "/server_info": self._info}.items():
            app.get(path)(route)
        posts: dict[str, Callable[..., Any]] = {
            "/v1/completions": self._complete,
            "/tokenize": self._tokenize,
            "/v1/load_lora_adapter": self._load_adapter,
            "/v1/unload_lora_adapter": self._unload_adapter,
            "/collective_rpc": self._reload,
            "/reset_prefix_cache": lambda: None,  # new weights have an engine of their own
        }
        for path, route in posts.items():
            app.post(path)(route)
        return app

    async def _list(self) -> Json:
        return {"data": [{"id": name, "parent": None if name == self._base else self._base} for name in self._models]}

    async def _metrics(self) -> Response:
        return Response(f"process_start_time_seconds {self._started}\n", media_type="text/plain")

    async def _info(self) -> Json:
        """As from a vLLM that keeps adapters off its output head, and so can be asked for `prompt_logprobs`."""
        return {"vllm_config": {"lora_config": {"target_modules": []}}}

    async def _complete(self, request: Request) -> Json:
        body: _Completions = await read_body(request, _Completions)
        policy = self._named(body.model)
        if (last := max(body.prompt + body.logprob_token_ids)) >= policy.vocab_size:
            raise Refusal(400, f"The token {last} is not in the model's vocabulary.")
        if len(body.prompt) + body.max_tokens > policy.chat.limit:
            raise Refusal(400, f"The context of {policy.chat.limit} tokens is full.", "context_length_exceeded")
        self.batcher.put(job := _Job(policy, body))
        return {"object": "text_completion", "model": body.model, "choices": [await reply_to(job, request)]}

    async def _tokenize(self, request: Request) -> Json:
        body, tokenizer = await read_body(request, _Text), self._models[self._base].chat.renderer.tokenizer
        return {"tokens": tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)}

    async def _load_adapter(self, request: Request) -> None:
        body = await read_body(request, _Adapter)
        async with self._loading:
            if body.lora_name in self._models:
                raise Refusal(400, f"{body.lora_name!r} is loaded already.")
            self._models[body.lora_name] = await self._loaded(body.lora_path)

    async def _unload_adapter(self, request: Request) -> None:
        name = (await read_body(request, _Adapter)).lora_name
        async with self._loading:
            if name == self._base or not self._models.pop(name, None):
                raise Refusal(404, f"There is no adapter {name!r}.")

    async def _reload(self, request: Request) -> None:
        body = await read_body(request, _Reload)
        async with self._loading:
            self._models[self._base] = await self._loaded(body.kwargs["weights_path"])

    def _named(self, name: str) -> LanguageModel:
        if name not in self._models:
            raise Refusal(404, f"There is no model {name!r}.", "model_not_found")
        return self._models[name]

    async def _loaded(self, folder: str) -> Any:
        if not (folder and Path(folder).is_dir()):  # or it would be taken for a name on the Hub
            raise Refusal(404, f"There is no folder {folder!r} on the server's machine.")
        try:
            return await asyncio.to_thread(load_policy, {"kind": "hf", "model": folder, **self._settings})
        except SparringError as error:
            raise Refusal(400, str(error)) from error


def _answer(jobs: Sequence[_Job]) -> None:
    batches: dict[tuple[LanguageModel, TokenSampler], list[_Job]] = defaultdict(list)
    for job in jobs:
        batches[job.policy, TokenSampler(job.body.temperature, job.body.max_tokens, job.body.stop_token_ids)].append(
            job
        )
    for (policy, sampler), batch in batches.items():
        samples = [Sample(tuple(job.body.prompt), job.body.seed, cache=True) for job in batch]
        replies = policy.local_sampler.generate_batch(samples, sampler)
        asked = [(tuple(job.body.prompt), (token,)) for job in batch for token in job.body.logprob_token_ids]
        scored = iter(policy.local_sampler.score_batch(asked, sampler.temperature or 1.0))
        prompts = [tuple(job.body.prompt) for job in batch if job.body.prompt_logprobs is not None]
        echoed = iter(policy.local_sampler.score_batch([(prompt[:1], prompt[1:]) for prompt in prompts]))
        for job, reply in zip(batch, replies, strict=True):
            wanted = {f"token_id:{token}": next(scored).logprobs[0] for token in job.body.logprob_token_ids}
            job.reply.set_result(
                {
                    "token_ids": reply.tokens,
                    "logprobs": {"token_logprobs": reply.logprobs, "top_logprobs": [wanted]},
                    "prompt_logprobs": None if job.body.prompt_logprobs is None else _by_token(next(echoed)),
                    "finish_reason": reply.finish_reason,
                }
            )


def _by_token(prompt: Completion) -> list[Json | None]:
    """Nothing comes before a prompt's first token, so it has no score."""
    return [None, *({str(token): {"logprob": x}} for token, x in zip(prompt.tokens, prompt.logprobs, strict=True))]
