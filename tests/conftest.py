import gc
import logging
import os
import signal
import ssl
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock

from tests.tiny_models import save_tiny_model

os.environ["OMP_NUM_THREADS"] = "1"  # the tests themselves run in parallel
STARTUP = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
os.fsync = lambda descriptor: None  # it only guards against a power cut, and would be a large part of a short run
gc.set_threshold(200_000)  # until the test modules are imported


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """In a new environment, imports are mostly compiling. Workers then take turns, so that only the first does it."""
    torch = find_spec("torch")
    if "PYTEST_XDIST_WORKER" not in os.environ or sys.dont_write_bytecode or Path(torch.cached).exists():
        return (yield)
    with FileLock(Path(sys.prefix, "compiling.lock")):
        return (yield)


def pytest_collection_finish():
    """Every full collection would otherwise walk all that the test modules have imported."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
    frozen = gc.get_freeze_count()
    gc.get_freeze_count = lambda: frozen  # each run asks whether there are any, and counting walks them all


@pytest.fixture(scope="session", autouse=True)
def no_test_writes_into_the_checkout(pytestconfig):
    def listed():
        return {path.name for path in pytestconfig.rootpath.iterdir() if not path.name.startswith((".", "__"))}

    before = listed()
    yield
    assert listed() == before


@pytest.fixture(scope="module", autouse=True)
def later_imports_are_frozen_too():
    before = len(sys.modules)
    yield
    if len(sys.modules) > before + 20:
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def every_run_gets_its_report():
    """A run survives a fault in its report with a warning, which would hide that fault from these tests."""

    def fail_on_a_lost_report(record):
        return "but its report is not" not in str(record.msg) or pytest.fail(record.getMessage())

    logging.getLogger("sparring").addFilter(fail_on_a_lost_report)


@pytest.fixture(scope="session", autouse=True)
def certificates_are_read_once():
    """Every API policy makes an HTTP client, which reads all of the system's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ssl, "create_default_context", cache(ssl.create_default_context))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes the folder of a small random model."""
    return cache(lambda name="llama": save_tiny_model(name, tmp_path_factory.mktemp(name)))
