"""The pages of a run and of an audit, in a browser."""

import json
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import Error, expect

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
    on_both_screens,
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
    assert facts(page)["Policy audited"] == "random"
    names = texts(page, ".point text")
    assert set(names) == {"oracle", "reinforce", "rloo", "grpo-passk"}
    across, down = centres(page, ".point rect").T
    assert_to_scale(across, np.log([found[name]["noise"] for name in names]))
    assert np.argsort(-down).tolist() == np.argsort([found[name]["bias"] for name in names]).tolist()
    assert texts(page, ".flagged text") == ["grpo-passk"]  # it optimises the best of a group, and not the mean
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


@pytest.fixture(scope="module")
def audited():
    return sparring.audit("kuhn", "rloo", "grpo", "grpo-passk", batches=60)


@on_both_screens
def test_an_audit_sorts_by_any_column_and_the_address_holds_that(show, audited):
    page = show(audited)
    assert texts(page, ".terms dt") == ["oracle", "Alignment", "Bias", "Noise", "Scale"]
    at_first = texts(page, "#methods [scope=row]")

    def by(name):
        return [found.method for found in sorted(audited.methods, key=lambda found: getattr(found, name))]

    for name in ("method", "alignment", "noise", "scale", "bias"):
        page.get_by_role("button", name=name.capitalize(), exact=True).press("Enter")
        assert texts(page, "#methods [scope=row]") == by(name)
        assert texts(page, "[aria-sort=ascending]") == [name.capitalize()]
    page.get_by_role("button", name="Bias", exact=True).click()
    page.reload()
    assert (texts(page, "#methods [scope=row]"), texts(page, "[aria-sort=descending]")) == (by("bias")[::-1], ["Bias"])
    page.go_back()
    expect(page.locator("#methods [scope=row]")).to_have_text(by("bias"))
    for _ in range(2):
        page.get_by_role("button", name="Difference").click()
        assert texts(page, "#methods [scope=row]")[-1] == "reinforce"  # which has none
    page.get_by_role("button", name="Difference").click()
    assert (texts(page, "#methods [scope=row]"), texts(page, "[aria-sort]")) == (at_first, [])


def test_figures_that_look_the_same_sort_by_their_further_digits(show, audited):
    methods = [replace(found, scale=1 - place / 1e6) for place, found in enumerate(audited.methods)]
    page = show(replace(audited, methods=methods))
    page.get_by_role("button", name="Scale").click()
    assert set(texts(page, "#methods td:last-child")) == {"1.00"}
    assert texts(page, "#methods [scope=row]") == [found.method for found in methods[::-1]]


@pytest.mark.parametrize("screen", ["phone"])
def test_a_tap_names_the_nearest_point_of_a_scatter(show, audited):
    page = show(audited)
    page.locator(".scatter").scroll_into_view_if_needed()
    [(x, y)] = centres(page, ".flagged rect")
    page.touchscreen.tap(x - 12, y + 12)
    found = audited["grpo-passk"]
    assert texts(page, ".scatter output") == [f"grpo-passk: bias {found.bias:.2g}, noise {found.noise:.3g}"]


@pytest.mark.parametrize("screen", ["phone"])
def test_a_finger_reads_a_curve_and_still_scrolls_the_page(show, browser):
    page = show([{"episode": n, "update": n, "reward": 10 * n} for n in range(5)])
    chart, touch = page.locator(".curves").first, browser.new_cdp_session(page)
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    dots = centres(chart, "circle")

    def drag(start, end):
        for index, (x, y) in enumerate(np.linspace(start, end, 8)):
            event = {"type": "touchMove" if index else "touchStart", "touchPoints": [{"x": x, "y": y}]}
            touch.send("Input.dispatchTouchEvent", event)
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    page.touchscreen.tap(*dots[1])
    expect(chart.locator(".legend .note, .legend b")).to_have_text(["update 1", "10"])
    drag(dots[2], [dots[3][0], dots[2][1]])
    expect(chart.locator(".legend .note, .legend b")).to_have_text(["update 3", "30"])
    before = page.evaluate("scrollY")
    drag(dots[2], dots[2] + [0, 150])
    page.wait_for_function("before => scrollY < before", arg=before)
