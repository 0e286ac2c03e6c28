"""The pages of a run and of an audit, in a browser."""

import json

import numpy as np
import pytest
from playwright.sync_api import Error

import sparring
from tests.helpers import cli_here
from tests.learn.test_equilibrium_fit import Levers, fit
from tests.report.browsing import (
    BLUE,
    GREY,
    IN_A_BROWSER,
    QUICK,
    assert_to_scale,
    centres,
    colours,
    facts,
    texts,
)

pytestmark = IN_A_BROWSER


def test_a_run(show, tmp_path):
    trained = sparring.train("kuhn-table", out=tmp_path / "run", settings=QUICK)
    page, logged = show(trained.path / "report.html"), [row["exploitability"] for row in trained.history[::2]]
    assert texts(page, "nav a") == ["Curves", "Episodes", "Strategy", "Configuration"]
    assert facts(page)["Exploitability, from 0.458"] == f"{logged[-1]:.3g}"  # uniform play's is 11/24

    chart = page.locator(".curves", has_text="Exploitability")
    assert_to_scale(-centres(chart, "circle")[:, 1], logged)
    chart.locator("circle").first.hover(force=True)
    assert texts(chart, ".legend li") == ["update 0", "exploitability 0.458"]
    chart.locator(".plot").press("ArrowRight")
    assert texts(chart, ".legend li") == ["update 2", f"exploitability {logged[1]:.3g}"]

    calling = page.locator(".situation", has_text="player_1").filter(has_text="opponent bet. Your card: queen")
    assert texts(calling, ".equilibrium") == ["0.67", "0.33"]  # in every equilibrium of Kuhn poker

    page.select_option("[name=agent]", "player_1")
    episode = int(texts(page, "#episode h3")[0].split()[1])
    rows = [
        row for row in sparring.Steps.read(trained.path / "steps/000004.parquet").rows() if row["episode"] == episode
    ]
    rows.sort(key=lambda row: row["turn"])
    assert texts(page, ".turn .action") == [row["action"] for row in rows]
    shown = [float(text.replace("\N{MINUS SIGN}", "-")) for text in texts(page, ".credit b")]
    assert shown == pytest.approx([row["advantage"] for row in rows], abs=0.0051)


def test_a_recovered_reward(show, tmp_path):
    recipe = fit(Levers(), "a" * 20 + "b" * 80, {"rationality": 2})
    page = show(sparring.train(recipe, out=tmp_path / "run").path / "report.html")
    [lever, wage] = [texts(row, "th, td") for row in page.locator("table", has_text="Weights").locator("tr").all()[1:]]
    assert [float(x) for x in lever[2:4]] == pytest.approx([np.log(4) / 20, 1 / 80], rel=0.05)
    assert (wage[0], wage[3]) == ("wage", "not identified")
    assert texts(page, "#situations small") == ["20\N{MULTIPLICATION SIGN}", "80\N{MULTIPLICATION SIGN}"]
    assert colours(page, "#situations td.number") == [GREY, BLUE]


def test_an_audit(show, tmp_path):
    saved = tmp_path / "audit.json"
    saved.write_text(cli_here("audit", "kuhn", "--method=rloo", "--method=grpo-passk", "--batches=60", "--json").stdout)
    page, found = show(saved), {found["method"]: found for found in json.loads(saved.read_text())["methods"]}
    names = texts(page, ".point text")
    assert set(names) == {"oracle", "reinforce", "rloo", "grpo-passk"}
    across, down = centres(page, ".point rect").T
    assert_to_scale(across, np.log([found[name]["noise"] for name in names]))
    assert np.argsort(-down).tolist() == np.argsort([found[name]["bias"] for name in names]).tolist()
    assert texts(page, ".biased text") == ["grpo-passk"]  # it optimises the best of a group, and not the mean
    assert texts(page, "#methods [scope=row]") == sorted(found, key=lambda name: -found[name]["alignment"])


def test_the_page_would_refuse_markup_that_got_in(show, tmp_path):
    path = sparring.report([{"episode": 0, "reward": 1}], out=tmp_path / "page.html").path
    (tmp_path / "own.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="5" height="5"/>')
    path.write_text(path.read_text("utf-8").replace("</h1>", "<script>ran = 1</script><img src=own.svg></h1>"), "utf-8")
    page = show(path)
    assert page.evaluate("[window.ran, document.images[0].naturalWidth]") == [None, 0]
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    assert sum("Content Security Policy" in str(complaint) for complaint in page.complaints) == 2
    page.complaints.clear()
    page.requests[:] = [path.as_uri()]
