import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.helpers import ROOT

FOLDER = Path(sys.prefix, "verl")  # where `make test-all` puts verl


@pytest.mark.slow
@pytest.mark.skipif(not ((FOLDER / "verl").is_dir() or find_spec("verl")), reason="verl is not installed")
def test_inside_verl():
    """In a process of its own, so that verl's packages reach no other test."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("inside_verl.py")]
    path = os.pathsep.join([str(FOLDER), os.environ["PYTHONPATH"]])
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=300)


def test_a_failure_to_register_is_shown():
    """verl swallows what a plug-in raises."""
    load = "import sys; sys.modules['verl'] = None\ntry: import sparring.bridges.verl_plugin\nexcept ImportError: pass"
    stderr = subprocess.run([sys.executable, "-c", load], capture_output=True, text=True, check=True).stderr
    assert "could not be registered with verl" in stderr
    assert "ModuleNotFoundError" in stderr
