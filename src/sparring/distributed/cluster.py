"""Starting Ray on this machine or joining a cluster, and sharing out its CPUs and GPUs.

This is the only module that uses Ray's private names, and the reason for the cap on Ray's version: no public setting
keeps a local Ray from contacting other hosts, or from printing into a command's output.
"""

import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from math import ceil
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.utils import get_num_cpus, read_ray_address

from sparring.core.errors import SparringError

_CONNECT_SECONDS = 10
_GIVE_IT = "Give the HOST:PORT that `ray start --head` printed."
_ON_A_NODE = "The command has to run on one of the cluster's nodes."
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def on_loopback() -> Iterator[None]:
    """A node that is started in here listens on the loopback address only, and calls no other host.

    Ray would find its own address by way of a public DNS server. And its API server asks the clouds' metadata addresses
    where it runs, even with the dashboard and the usage statistics off. No option leaves that server out.
    """
    switches = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with ExitStack() as stack:
        stack.enter_context(_environment(switches))
        stack.enter_context(_not_looking_for_its_address())
        for idle in ("start_api_server", "start_monitor", "start_log_monitor"):
            stack.enter_context(patch.object(Node, idle))
        yield


@contextmanager
def started(workers: int) -> Iterator[None]:
    """Start a local Ray, which leaves nothing behind."""
    threads = max(get_num_cpus() // workers, 1)
    # A socket's path has at most 103 letters, which macOS's own folder for temporary files would use up.
    short = "/tmp" if os.name == "posix" and len(tempfile.gettempdir()) > 20 else None
    with tempfile.TemporaryDirectory(prefix="ray", dir=short, ignore_cleanup_errors=True) as folder, on_loopback():
        no_tpus = {"TPU": 0}  # it would ask a metadata address about them
        defaults = {"OMP_NUM_THREADS": str(threads), "RAY_worker_niceness": "0"}
        with _environment({name: os.environ.get(name, value) for name, value in defaults.items()}):
            _init("local", num_cpus=threads * workers, resources=no_tpus, include_dashboard=False, _temp_dir=folder)
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def joined(address: str | None) -> Iterator[None]:
    """Connect to a cluster. A connection that the caller has made is used, and left open."""
    if ray.is_initialized():
        yield
        return
    assert address
    if address == "auto":
        address = _recorded_address()
    _check_answers(address)
    with _not_looking_for_its_address():  # it takes that of the cluster's node on this machine
        _init(address)
    try:
        yield
    finally:
        ray.shutdown()


def live_nodes() -> list[Mapping[str, float]]:
    """The resources of each node that is alive."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def default_count(nodes: Sequence[Mapping[str, float]]) -> int:
    """One worker for each GPU, or else for each CPU."""
    gpus, cpus = (int(sum(node.get(kind, 0) for node in nodes)) for kind in ("GPU", "CPU"))
    return gpus or cpus or 1


def resources_per_worker(nodes: Sequence[Mapping[str, float]], workers: int) -> dict[str, float]:
    """The most that each worker can have of these nodes' resources, if all are to fit. Nodes with GPUs go first."""
    nodes = [node for node in nodes if node.get("GPU") and node.get("CPU")] or nodes
    gpus = sum(node.get("GPU", 0) for node in nodes)
    per_gpu = ceil(workers / gpus) if gpus else 0

    def room(cpus: int) -> float:
        return sum(min(x.get("CPU", 0) // cpus, x["GPU"] * per_gpu if gpus else workers) for x in nodes)

    largest = int(max(node.get("CPU", 0) for node in nodes))
    cpus = next((cpus for cpus in range(largest, 1, -1) if room(cpus) >= workers), 1)
    return {"num_cpus": cpus, "num_gpus": 10_000 // per_gpu / 10_000 if gpus else 0}  # Ray counts to four places


def _init(address: str, **options: Any) -> None:
    """Ray would take over SIGTERM, on which a run is to be saved, and would print into the output of --json."""
    usual = signal.getsignal(signal.SIGTERM)
    try:
        with patch("ray._private.worker.listen_error_messages"):
            ray.init(address, **_QUIET, **options)
    except Exception as error:
        ray.shutdown()
        cause = " ".join(str(error).split()).rstrip(".")
        if address == "local":
            raise SparringError(f"Cannot start Ray: {cause}.") from error
        raise SparringError(f"Cannot join the Ray cluster at {address}: {cause}. {_ON_A_NODE}") from error
    finally:
        if usual is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, usual)


def _recorded_address() -> str:
    """Ray's own `auto` takes any Ray that it finds among the processes, such as that of another of our commands."""
    address = os.environ.get("RAY_ADDRESS") or read_ray_address()
    if not address:
        raise SparringError(f"`ray start` has not been run on this machine, and RAY_ADDRESS is not set. {_GIVE_IT}")
    return address


def _check_answers(address: str) -> None:
    """Ray itself would try for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise SparringError(f"{address!r} is not a cluster's address. {_GIVE_IT} {_ON_A_NODE}") from None
    except OSError as error:
        raise SparringError(f"No Ray cluster answers at {address}: {error.strerror or error}. {_GIVE_IT}") from error


def _not_looking_for_its_address() -> AbstractContextManager[Any]:
    """Ray read the switch for this from the environment when it was imported."""
    return patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Unlike `patch.dict`, it undoes no change that others make meanwhile."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
