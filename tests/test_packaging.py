"""The wheel, built from the sdist, and run from its own files."""

import json
import os
import subprocess
import sys
import zipfile
from email import message_from_string

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("wheel")]
OPTIONAL = "torch transformers peft accelerate safetensors openai gymnasium pettingzoo textarena ray trl pandas polars"
WITHOUT_EXTRAS = f"""
import json, sys

class Absent:
    def find_spec(self, name, *rest):
        if name in {OPTIONAL.split()}:
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)

sys.meta_path.insert(0, Absent())
import sparring.cli
print(json.dumps(sparring.__file__))
for line in sys.argv[1:]:
    sys.argv = ["sparring", *line.split(), "--json"]
    try:
        sparring.cli.main()
    except SystemExit as stop:
        assert not stop.code, line
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    [built] = folder.glob("*.whl")
    zipfile.ZipFile(built).extractall(folder / "unpacked")
    return folder / "unpacked"


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_it_holds_every_file_of_the_package_and_no_other(wheel):
    assert files_in(wheel / "sparring") == files_in(ROOT / "src/sparring")
    assert (wheel / "sparring/py.typed").is_file()
    assert sorted(path.name.partition("-")[0] for path in wheel.iterdir()) == ["sparring", "sparring"]


def test_the_base_install_asks_for_no_optional_library(wheel):
    [about] = wheel.glob("*.dist-info/METADATA")
    required = map(Requirement, message_from_string(about.read_text("utf-8")).get_all("Requires-Dist"))
    base = {requirement.name for requirement in required if not requirement.marker}
    assert "numpy" in base
    assert not base & {*OPTIONAL.split()}


def test_the_base_commands_need_no_extra(wheel, tmp_path):
    lines = [
        "play kuhn cfr random --episodes 40 --group-size 4 -o steps.csv",
        "credit steps.csv --method grpo -o credited.parquet",
        "audit kuhn --method grpo --episodes 16 --batches 20",
        "arena tic-tac-toe random mcts:20 --budget 20 --out arena",
        "rate arena",
        "report credited.parquet -o steps.html",
        "report arena -o arena.html",
    ]
    command, environment = [sys.executable, "-c", WITHOUT_EXTRAS, *lines], os.environ | {"PYTHONPATH": str(wheel)}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    home, _, credited, audited, arena, rated, *reports = map(json.loads, printed.splitlines())
    assert home.startswith(str(wheel))
    assert (credited["episodes"], credited["groups"]) == (40, 10)
    assert {found["method"] for found in audited["methods"]} == {"grpo", "reinforce", "oracle"}
    assert [line["name"] for line in arena["ranking"]] == [line["name"] for line in rated["ranking"]]
    assert rated["ranking"][0]["name"] == "mcts:20"
    assert ["<html" in (tmp_path / report["path"]).read_text("utf-8") for report in reports] == [True, True]
