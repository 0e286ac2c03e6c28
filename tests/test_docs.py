"""Runs what the README and the manual show, page by page, with training cut short."""

import pkgutil
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

import pytest
from markdown.extensions.toc import slugify
from typer.testing import CliRunner

import sparring
from docs import reference
from sparring.cli.app import app
from tests.helpers import (
    FROM_DATA,
    REAL_MODEL,
    RECIPES,
    ROOT,
    SPARRING,
    STEERED,
    WITH_A_NETWORK,
    finished,
    launch,
    shortened,
)
from tests.releases.surface import recipe_keys

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SHORT = {"updates": 2, "episodes": 16, "evaluate.episodes": 4}


def cut_short(arguments, model):
    settings = {"updates": 3} if "--resume" in arguments else SHORT
    if arguments[1] in WITH_A_NETWORK:
        settings = shortened(arguments[1])
    if arguments[1] in FROM_DATA:
        settings = {"updates": 1, "learner.gradient_steps": 1, "data.episodes": 4, "evaluate.every": 0}
    if arguments[1] == "shop-step-q-lm":
        settings = {"updates": 1, "episodes": 2, "learner.gradient_steps": 1, "evaluate.every": 0}
        settings |= {"policy.base": "random", "policy.scorer.model": f"hf:{model}(layers=1)"}
    elif arguments[1] in STEERED:
        settings = (
            settings | {"episodes": 4} | ({"data.episodes": 20} if "data.policy" in RECIPES[arguments[1]] else {})
        )
    elif "-lm" in arguments[1] or arguments[1] in ("openclaw", "pi-play", "sac-glam"):
        settings = settings | {"policy.model": model, "policy.layers": 2, "policy.max_new_tokens": 8}
    if arguments[1] == "distill-lm":
        settings = settings | {"teacher": f"hf:{model}(temperature=0.5)"}
    return settings


def run_command(line, model):
    program, *arguments = shlex.split(line.replace(REAL_MODEL, model), comments=True)
    if program == "make":  # `make test-all` is what runs this, so only Sparring's own commands are followed
        recipe = subprocess.check_output(["make", "--dry-run", *arguments], cwd=ROOT, text=True)
        for command in re.findall(r"^\.venv/bin/(sparring .*)", recipe, re.MULTILINE):
            run_command(command, model)
    elif program == "sparring":
        if arguments[0] == "train":
            arguments += [f"--set={key}={value}" for key, value in cut_short(arguments, model).items()]
        arguments, file = (arguments[:-2], arguments[-1]) if arguments[-2:-1] == [">"] else (arguments, None)
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        if file:
            Path(file).write_text(result.stdout)
    elif program == "accelerate":
        assert arguments[0] == "launch"
        arguments += [f"--set={k}={x}" for k, x in cut_short(arguments[arguments.index("train") :], model).items()]
        done = finished(launch(*arguments[1:]))
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("Report: ") == 1
    elif program == "python":  # the benchmarks' own tests run these
        assert any(f'"{Path(arguments[0]).name}' in file.read_text() for file in ROOT.glob("tests/test_*benchmark*.py"))
    else:
        assert program in ("source", "pip"), f"nothing tests: {line}"


@contextmanager
def serving(line, model):
    """Runs `sparring serve` on a free port in place of the manual's, and gives its address."""
    _, *arguments = shlex.split(line.replace(REAL_MODEL, model).replace("8000", "0"))
    with subprocess.Popen([*SPARRING, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://(\S+)/v1", process.stdout.readline())[1]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def run_code(code, model, names):
    def with_few_episodes(function):
        def shortened(*arguments, settings=(), **options):
            return function(*arguments, settings={"episodes": SHORT["episodes"], **dict(settings)}, **options)

        return shortened

    with pytest.MonkeyPatch.context() as patch:
        for name in ("train", "compare"):
            patch.setitem(vars(sparring), name, with_few_episodes(getattr(sparring, name)))
        exec(code.replace(REAL_MODEL, model), names)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_code_and_links(page, tiny, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    for example in ("examples/sql", "examples/roles"):
        shutil.copytree(ROOT / example, example)
    recipe = Path("examples/sql/sft.toml")
    recipe.write_text(recipe.read_text().replace(REAL_MODEL, tiny("deep-llama")).replace("layers = 8", "layers = 2"))
    request.addfinalizer((servers := ExitStack()).close)
    address = "127.0.0.1:8000"  # of the manual's server
    text, names = page.read_text("utf-8"), {}  # a block of code may go on from an earlier one
    for saved_as, language, code in re.findall(r"(?:Saved as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", text, re.DOTALL):
        if name := saved_as or "".join(re.findall(r"\A# (\w+\.\w+)\n", code)):
            Path(name).write_text(code)
        elif language == "sh":
            for line in code.splitlines():
                if line.startswith("sparring serve "):
                    address = servers.enter_context(serving(line, tiny("deep-llama")))
                else:
                    run_command(line.replace("127.0.0.1:8000", address), tiny("deep-llama"))
        elif language == "python":
            run_code(code.replace("127.0.0.1:8000", address), tiny("deep-llama"), names)
        else:
            assert language in ("text", "latex")  # the reports' tests run TeX
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [slugify(heading, "-") for heading in headings]


def test_the_reference_is_what_the_code_says():
    stale = [
        name for name, text in reference.pages().items() if (ROOT / "docs/reference" / name).read_text("utf-8") != text
    ]
    assert not stale, "run: python docs/reference.py"


@pytest.mark.slow
def test_the_manual_builds(tmp_path):
    """Strictly: a page outside the menu, or a link that leads nowhere, is an error."""
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path], cwd=ROOT, check=True)
    assert {page.stem for page in PAGES[1:]} <= {page.stem for page in tmp_path.rglob("*.html")}


def test_the_example_estimator_in_the_manual_is_the_one_that_ships():
    assert (ROOT / "examples/turn_centred.py").read_text() in (ROOT / "docs/how-to/own-estimator.md").read_text("utf-8")


def test_every_setting_is_in_the_manual():
    """Each has a row on the page of recipe keys, in its own table's section and with a meaning."""
    _, *parts = re.split(r"^## (.*)$", reference.pages()["recipe-keys.md"], flags=re.MULTILINE)
    rows = {
        title: dict(re.findall(r"^\| `(\w+)` \| .*? \| (.*) \|$", text, re.MULTILINE))
        for title, text in zip(parts[::2], parts[1::2], strict=True)
    }
    [learner, *_], policies = sparring.list("learners")["learners"], sparring.list("policies")["policies"]
    [model] = [policy for policy in policies if policy["name"] == "hf"]
    keys = {"`[learner]`": learner["parameters"], "`[policy]`": model["parameters"]}
    for name, accepted in recipe_keys():
        table = name.removeprefix("recipe.").replace("roles", "roles.NAME")
        keys["Top level" if name == "recipe" else f"`[{table}]`"] = accepted["by_name"]
    assert [(title, key) for title, names in keys.items() for key in names if key not in rows[title]] == []
    assert [(title, key) for title, meanings in rows.items() for key, meaning in meanings.items() if not meaning] == []


def test_every_package_that_exports_names_is_in_the_reference():
    packages = [found.name for found in pkgutil.walk_packages(sparring.__path__, "sparring.") if found.ispkg]
    exporting = {name for name in packages if "__all__" in vars(import_module(name))}
    assert exporting <= {f"sparring.{name}" for name in reference.PACKAGES}
