"""These methods are written as an outside user would: from the public names, and from each other."""

import ast
from importlib import import_module

import pytest

from docs import reference
from sparring.core.registry import STRICT
from sparring.games.base import Entities
from tests.helpers import ROOT

SOURCE = ROOT / "src/sparring"
FILES = {
    "games/matrix": "shared_arms",
    "games/wrappers": "in_turn macro subtasks weighted",
    "learn/algorithms/common": "contrastive",
    "learn/algorithms/imitation": "comi_irl maq",
    "learn/algorithms/offline": "idql ofql safe_fql",
    "learn/algorithms/online": "arsq clam e2o hammer ma_usfa mo_mix refil",
    "learn/algorithms/tabular": "base dr_sac lamps model q_learning rf_express rosac sqirl",
    "learn/transforms": "novelty primal_dual",
    "policies": "seqcomm smaa",
    "policies/network": "history messages sets vectors",
}
MODULES = [f"sparring.{folder.replace('/', '.')}.{name}" for folder, names in FILES.items() for name in names.split()]
# The layers keep a game from importing the package `sparring` itself, so a name counts by what it stands for.
PUBLIC = [getattr(package, name) for package in reference.packages() for name in getattr(package, "__all__", ())]
PUBLIC += [STRICT, Entities]  # a pydantic config and an alias of a tuple, which anyone would write for themselves


def private_uses(source):
    nodes = [*ast.walk(ast.parse(source))]
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("sparring."))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sparring") and node.module not in MODULES:
            home = import_module(node.module)
            yield from (x.name for x in node.names if not any(getattr(home, x.name) is known for known in PUBLIC))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {"_make", "_replace"}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    yield from (x.attr for x in attributes if x.attr[0] == "_" and x.attr[:2] != "__" and x.attr not in own)


@pytest.mark.parametrize("module", MODULES)
def test_a_method_needs_no_private_name(module):
    path = SOURCE.parent / f"{module.replace('.', '/')}.py"
    assert [*private_uses(path.read_text("utf-8"))] == []


def test_a_private_name_would_be_seen():
    source = "from sparring.learn.optim import diverged\nfrom sparring.learn import PPO\nPPO()._batch, PPO().learn"
    assert [*private_uses(source)] == ["diverged", "_batch"]
