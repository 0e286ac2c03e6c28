"""A comparison's page, and those of its runs, in a browser."""

import shutil

import pandas as pd
import pytest

import sparring
from tests.report.browsing import IN_A_BROWSER, QUICK, on_both_screens, texts

pytestmark = IN_A_BROWSER


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    vary, out = {"learner.estimator": ["grpo", "mars"]}, tmp_path_factory.mktemp("comparison") / "a b#c"
    return sparring.compare("kuhn-table", vary=vary, seeds=2, settings=QUICK, out=out)


@on_both_screens
def test_a_comparison(show, compared):
    page = show(compared.path / "report.html")
    one, two = compared.variants[1].final.values
    final = f"{(one + two) / 2:.4f} ± {12.706205 * abs(one - two) / 2:.4f}"  # Student, 1 degree of freedom
    assert texts(page, "#results tr:last-child td")[0] == final
    assert [chart.locator(".band").count() for chart in page.locator(".curves").all()] == [2, 2]
    assert page.locator(".band").first.bounding_box()["height"] > 10
    links = page.locator("#runs a").evaluate_all("all => all.map(link => link.href)")
    assert links == [(run / "report.html").as_uri() for variant in compared.variants for run in variant.runs]
    assert page.locator("td, th").filter(visible=False).count() == 0
    assert page.locator("table:not(:has(caption))").count() == 0


@on_both_screens
def test_a_run_names_its_variant_and_leads_back_in_a_moved_folder(browser, compared, tmp_path):
    home = (shutil.copytree(compared.path, tmp_path / "moved #2") / "report.html").as_uri()
    page = browser.new_page()
    page.goto(home)
    page.locator("#runs a").last.click()
    page.wait_for_url("**/seed-1/report.html")
    assert (texts(page, "h1"), page.title()) == (["estimator=mars, seed 1"], "estimator=mars, seed 1 · Sparring")
    page.get_by_role("link", name="The comparison").click()
    page.wait_for_url(lambda url: "seed-1" not in url)
    assert page.url == home


@on_both_screens
def test_strategy_cards_show_their_departures_largest_first(show, compared):
    page = show(compared.variants[0].runs[0] / "report.html")
    shown = [float(text.rstrip("%")) for text in texts(page, ".departure b")]
    assert len(shown) == 12  # the information states of Kuhn poker
    assert shown == sorted(shown, reverse=True)
    assert shown[0] > shown[-1]
    assert page.locator(".situation dd, .departure").filter(visible=False).count() == 0
    page.get_by_text("The same as one table").click()
    with page.expect_download() as saved:
        page.locator("#strategy").get_by_role("button", name="Download as CSV").click()
    assert len(pd.read_csv(saved.value.path())) == 24
