import os

import pytest

from sparring.policies.api import traffic
from tests.api.faulty import FaultyServer


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """No test sees the user's keys or cache. Returns the folder that is then the default."""
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/sparring/api"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(traffic, "_FIRST_WAIT", 0.01)
    server = FaultyServer()
    yield server
    server.close()
