"""The sampler `vllm:URL`: rollouts on one or more vLLM servers."""

import gc
from typing import Any
from weakref import WeakSet

from pydantic import PositiveFloat, SkipValidation, validate_call

from sparring.core.errors import SparringError
from sparring.policies.api.address import find_key, locate
from sparring.policies.lm.samplers.vllm_model import ServedModel
from sparring.policies.lm.samplers.vllm_server import Server

_CONNECTED: WeakSet["VLLM"] = WeakSet()


class VLLM(ServedModel):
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
        self._urls, self._overwrites = set(urls), trains_all_weights and not trainable.model.has_adapter
        if self._contested():
            gc.collect()  # the policy of a run that has ended refers to itself
        if contested := self._contested():
            raise SparringError(
                f"Two policies cannot share the server {min(contested)} if one has all its weights there. Give each "
                "its own, or train an adapter."
            )
        keys = [find_key(each, api_key_env) if api_key_env else "" for each in urls]
        servers = [Server(each, key, trainable.model.base_name, patience) for each, key in zip(urls, keys, strict=True)]
        super().__init__(servers, folder, trainable, trains_all_weights)
        self.connect()
        _CONNECTED.add(self)

    def as_table(self) -> dict[str, Any]:
        return {key: value for key, value in self._table.items() if value is not None}

    def _contested(self) -> set[str]:
        rivals = [other for other in _CONNECTED if self._overwrites or other._overwrites]
        return {url for other in rivals for url in self._urls & other._urls}


def _root(url: str) -> str:
    try:
        return locate("vllm", url)[1].removesuffix("/v1")
    except SparringError as error:
        raise SparringError(
            "A vLLM server's URL is like http://localhost:8000, and holds no key. Name its variable in api_key_env."
        ) from error
