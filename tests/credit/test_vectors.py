"""Expected values from the authors' own code."""

import json
from math import log

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sparring import Steps
from sparring.core import registry
from tests.credit.tables import advantages, columns_of
from tests.helpers import ROOT, make_steps, reference_cases

FILES = """a-grae adora advantage-alignment canon dr-grpo gae gigpo grpo grpo-passk grpo-trl hae hgpo ktae mars
mars-released opo position-baseline reinforce-pp reinforce-pp-baseline remax rloo
role-baseline token-gae turn-gae""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", FILES)
def test_tables(name):
    cases = reference_cases(f"credit/{name}")
    method = json.loads((ROOT / f"tests/reference/credit/{name}.json").read_text())["method"]
    for case in cases:
        settings = dict(case["params"])
        if "bootstrap_truncated" in settings:
            settings["bootstrap"] = "last" if settings.pop("bootstrap_truncated") else "zero"
        got, expected = columns_of({"kind": method, **settings}, case["steps"]), case["expected"]
        if isinstance(expected[0], dict):
            for column in expected[0]:
                assert_allclose(got[column], [row[column] for row in expected], atol=1e-5)
        elif isinstance(expected[0], list):
            assert_allclose(np.concatenate(got["token_advantages"]), np.concatenate(expected), atol=1e-5)
        else:
            assert_allclose(got["advantage"], expected, atol=1e-5)


def test_quantile_baselines():
    for case in reference_cases("credit/qae-baseline"):
        for returns, baseline in zip(case["input"], case["expected"], strict=True):
            got = advantages({"kind": "qae", **case["params"]}, make_steps([[x] for x in returns]))
            spread = np.std(returns, ddof=1) if len(returns) > 1 else 1
            assert_allclose(got, (np.array(returns) - baseline) / (spread + 1e-6), atol=1e-5)


def test_segments():
    for case in reference_cases("credit/spo-chain"):
        given, estimator = case["input"], registry.build("estimator", {"kind": "spo-chain", **case["params"]})
        values = dict(zip(given["cutpoints"], given["cutpoint_values"], strict=True))
        row = {"episode": 0, "reward": given["reward"], "token_logprobs": [log(p) for p in given["token_probs"]]}
        steps = Steps([row | {"branch_values": [values.get(j - 1) for j in range(len(given["token_probs"]))]}])
        assert (np.flatnonzero(estimator.cuts(steps)) - 1).tolist() == given["cutpoints"]
        assert_allclose(columns_of(estimator, steps)["token_advantages"][0], case["expected"], atol=1e-5)
