import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass

import pytest

import sparring
from docs import reference
from sparring.core import registry
from sparring.core.built_in import CLASSES, PRESETS
from sparring.core.seeding import derive
from sparring.core.specs import parse_assignment, parse_value, written_settings
from sparring.credit import GRPO, MARS
from tests.helpers import cli


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)
    return done.stdout.strip() or done.stderr.strip()


@pytest.mark.parametrize(
    "spec",
    ["mars(gamma=0.5)", "mars:0.5", "sparring.credit:MARS(gamma = 0.5, by_agent=True)", {"kind": "mars", "gamma": 0.5}],
)
def test_ways_to_name_one_thing(spec):
    built = registry.build("estimator", spec)
    assert built == MARS(gamma=0.5)
    assert registry.describe("estimator", built) == {"kind": "mars", "gamma": 0.5, "by_agent": True}


@pytest.mark.parametrize(
    ("text", "value"),
    [("3", 3), ("1e-3", 0.001), ("Org/Model-1.5B", "Org/Model-1.5B"), ("[a, f(x=1, y=2)]", ["a", "f(x=1, y=2)"])],
)
def test_values(text, value):
    assert parse_value(text) == value


def test_every_listed_default_can_be_typed_as_it_is_shown():
    listed = {(kind, x["name"]): x["parameters"] for kind, entries in sparring.list().items() for x in entries}
    for parameters in listed.values():
        given = {key: value for key, value in parameters.items() if value is not None}
        assert dict(map(parse_assignment, written_settings(given))) == given
    shown = ", ".join(x for x in written_settings(listed["learners", "qmix"]) if "=" in x)
    assert 'epsilon={start=1.0, end=0.05, shape="linear", warmup=0}' in shown
    assert registry.build("learner", f"qmix({shown})").epsilon == registry.build("learner", "qmix").epsilon
    assert listed["games", "task"]["scores"] == {"fail": 0, "pass": 1}
    assert ("policies", "roles") not in listed
    assert not {"start", "checksum", "team"} & {key for parameters in listed.values() for key in parameters}


@pytest.mark.parametrize("kind", PRESETS)
def test_every_preset_builds(kind):
    for name in PRESETS[kind]:
        assert registry.describe(kind, registry.build(kind, name))["kind"] in CLASSES[kind]


@pytest.mark.parametrize("kind", [*reference.METHOD_KINDS, "policy"])
def test_every_method_states_its_paper_and_what_it_follows(kind):
    [entries] = sparring.list(kind).values()
    methods = [x for x in entries if kind != "policy" or CLASSES[kind][x["name"]].startswith("sparring.steer")]
    assert methods
    for entry in methods:
        stated = re.search(r"\n\nPaper: (.+)\nFollows: (.+)", reference.entry_text(kind, entry))
        assert stated, entry["name"]
        if re.search(r"arXiv:\d{4}\.\d{5}|\w \d{4}\.$", stated[1]):
            fidelity = r"the authors' code|(\w+'s and )?\w+'s code|(a summary of )?the paper|our own reading"
        else:
            assert re.match(r"none\.|those of ", stated[1]), entry["name"]
            fidelity = "our own design|the textbook method"
        assert re.match(fidelity, stated[2]), entry["name"]


def test_a_class_or_function_in_a_file_and_a_toml_file(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from dataclasses import dataclass\n"
        "import sparring\n"
        "@dataclass\n"
        "class Always:\n"
        "    move: str\n"
        "    def act(self, requests):\n"
        "        return [sparring.Decision(self.move) for _ in requests]\n"
        "def timid(view):\n"
        "    return 'pass'\n"
    )
    (tmp_path / "bold.TOML").write_text(f"kind = '{tmp_path}/mine.py:Always'\nmove = 'bet'")
    assert sparring.play("kuhn", tmp_path / "bold.TOML", f"{tmp_path}/mine.py:timid").returns["player_0"] == 1


def test_a_plain_subclass_of_a_method_has_settings_of_its_own():
    @dataclass(frozen=True, kw_only=True)
    class Shifted(GRPO):
        shift: float = 0.0

    class Further(Shifted):
        pass

    for cls in (Shifted, Further):
        built = registry.build("estimator", {"kind": cls, "shift": 2.0, "scale": "none"})
        assert (built.shift, built.scale) == (2.0, "none")


def test_another_package_adds_a_name(tmp_path):
    info = tmp_path / "extra-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[sparring.games]\ntiny-poker = sparring.games.classic.poker:Kuhn\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert "0.4583" in cli("exploit", "tiny-poker", "random", env=environment).stdout
    games = {entry.pop("name"): entry for entry in json.loads(cli("list", "--json", env=environment).stdout)["games"]}
    assert games["tiny-poker"] == games["kuhn"]


def test_seeds_do_not_depend_on_the_process():
    assert python("from sparring.core.seeding import derive; print(derive(0, 'a'))", PYTHONHASHSEED="7") == str(
        derive(0, "a")
    )
    assert derive(1, 23) != derive(12, 3)


def test_nothing_heavy_is_imported_up_front():
    assert (
        python("import sys, sparring, sparring.cli; print({'torch', 'pyarrow', 'pyspiel'} & {*sys.modules})") == "set()"
    )


def test_the_stored_catalogue_is_what_the_classes_say():
    assert registry.CATALOGUE.read_text("utf-8") == registry.catalogue_text(), "run: python docs/reference.py"


def test_list_imports_no_optional_library_and_so_is_the_same_without_them():
    run = "from sparring.cli.app import app; app(['list'], standalone_mode=False)"
    heavy = "{'torch', 'transformers', 'pyspiel', 'openai', 'gymnasium', 'pettingzoo', 'textarena', 'scipy'}"
    listed = python(f"import sys; {run}; print({heavy} & {{*sys.modules}})", COLUMNS="200")
    assert listed.endswith("set()")
    assert registry.parse("learner", "ppo")[0].__doc__.splitlines()[0] in listed


def test_printing_a_recipe_imports_no_torch():
    run = "from sparring.cli.app import app; app(['recipe', 'kuhn-lm'], standalone_mode=False)"
    assert python(f"import sys; {run}; print('torch' in sys.modules)").endswith("\nFalse")


def test_without_torch_play_works_and_training_says_what_to_install(tmp_path):
    start = "import sys; sys.modules['torch'] = None; import sparring; "
    assert python(start + "print(len(sparring.play('kuhn', 'cfr').results), len(sparring.list()))") == "200 10"
    assert python(start + f"sparring.train('kuhn-table', out='{tmp_path}')").endswith("pip install '.[train]'")


def test_play_is_both_a_function_and_a_package():
    from sparring.play import Played

    assert isinstance(sparring.play("kuhn", "random"), sparring.play.Played)
    assert sparring.play.Played is Played


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("auction.py", "as in auction.py:NAME"),
        ("maze(3)", r"as in maze\(key=3\)"),
        ("sparring.games.classic.maze:Maze(3)", r"Maze\(key=3\)"),
        ("__main__:Auction", "defined in a notebook"),
    ],
)
def test_a_name_that_is_nearly_right_gets_a_hint(spec, message):
    with pytest.raises(sparring.SparringError, match=message):
        sparring.load_game(spec)
