"""A comparison's page, in a browser."""

import sparring
from tests.report.browsing import IN_A_BROWSER, QUICK, texts

pytestmark = IN_A_BROWSER


def test_a_comparison(show, tmp_path):
    vary = {"learner.estimator": ["grpo", "mars"]}
    compared = sparring.compare("kuhn-table", vary=vary, seeds=2, settings=QUICK, out=tmp_path / "a b#c")
    page = show(compared.path / "report.html")
    one, two = compared.variants[1].final.values
    final = f"{(one + two) / 2:.4f} ± {12.706205 * abs(one - two) / 2:.4f}"  # Student, 1 degree of freedom
    assert texts(page, "#results tr:last-child td")[0] == final
    assert [chart.locator(".band").count() for chart in page.locator(".curves").all()] == [2, 2]
    assert page.locator(".band").first.bounding_box()["height"] > 10
    links = page.locator("#runs a").evaluate_all("all => all.map(link => link.href)")
    assert links == [(run / "report.html").as_uri() for variant in compared.variants for run in variant.runs]
