"""The catalogue's groups, and the listing and the pages that follow them."""

import re

import pytest

import sparring
from docs import reference
from sparring.core import registry
from sparring.core.built_in import CLASSES, PRESETS
from sparring.core.problems import OTHER, PROBLEMS, START, problems_of
from tests.helpers import RECIPES, ROOT, cli_here

OURS = {(kind, name) for table in (CLASSES, PRESETS, {"recipe": RECIPES}) for kind in table for name in table[kind]}
WHICH_METHOD = (ROOT / "docs/how-to/which-method.md").read_text("utf-8")
GROUPS = {key: problem for key, problem in PROBLEMS.items() if key != OTHER}


def test_every_method_and_recipe_is_in_a_group():
    ungrouped = [f"{kind} {name}" for kind, name in OURS if kind != "sampler" and OTHER in problems_of(kind, name)]
    assert not sorted(ungrouped), "give each a line in src/sparring/core/problems.py"


@pytest.mark.parametrize("key", GROUPS)
def test_a_group_has_real_names_and_a_few_to_try_first(key):
    members = [*GROUPS[key].first, *GROUPS[key].more]
    assert {tuple(member.split()) for member in members} <= OURS
    assert len(set(members)) == len(members)
    assert 2 <= len(GROUPS[key].first) <= 3


def test_which_method_has_each_groups_first_names_with_a_command():
    opening, *parts = re.split(r"^## (.*)$", WHICH_METHOD, flags=re.M)
    assert parts[::2] == [problem.title for problem in GROUPS.values()]
    for problem, text in zip(GROUPS.values(), parts[1::2], strict=True):
        assert f"({reference.anchor(problem.title)})" in opening
        members = [member.split() for member in problem.first]
        assert re.findall(r"^\| `(\S+)` \|", text, re.M) == [name for _, name in members]
        commands = re.findall(r"^sparring .*?(?= --out|$)", text, re.M)
        words = {word for command in commands for word in re.findall(r"[\w-]+", command)}
        settings = " ".join(str(value) for recipe in words & RECIPES.keys() for value in RECIPES[recipe].values())
        for kind, name in members:
            assert name in (words if kind == "recipe" else {*words, *re.findall(r"[\w-]+", settings)})


def test_which_method_names_only_recipes_that_train_their_method():
    rows = re.findall(r"^\| \[`([\w-]+)`\]\(.* \| `([\w-]+)(.*)` \|$", WHICH_METHOD, re.M)
    assert len(rows) > 20
    for name, recipe, changes in rows:
        assert name in {recipe, *re.findall(r"[\w-]+", f"{[*RECIPES[recipe].values()]} {changes}")}


def test_the_listing_starts_with_a_few_names_and_has_them_all():
    listed = cli_here("list").stdout
    assert re.findall(r"^([\w-]+): ", listed, re.M) == [*GROUPS]
    assert listed.startswith(START)
    names = {entry["name"] for entries in sparring.list().values() for entry in entries}
    assert names <= {*re.findall(r"[\w-]+", listed)}


def test_a_problem_lists_its_own_members_with_their_settings():
    listed = sparring.list("cooperation")
    assert [entry["name"] for entry in listed["estimators"]] == ["advantage-alignment", "loqa"]
    assert "ipd-table" in [entry["name"] for entry in listed["recipes"]]
    assert "games" not in listed
    shown = cli_here("list", "teacher").stdout
    assert re.findall(r"^([\w-]+): ", shown, re.M) == ["teacher"]
    assert "weight=1.0" in shown
    assert "Did you mean" in cli_here("list", "self-pay").stderr


def test_another_packages_method_closes_the_listing(monkeypatch):
    assert cli_here("list", OTHER).stdout.strip() == "Nothing is in this group."
    monkeypatch.setitem(registry.names("estimator"), "theirs", "sparring.credit:MARS")
    *_, (key, [entry]) = registry.by_problem(sparring.list()).items()
    assert (key, entry["name"]) == (OTHER, "theirs")
