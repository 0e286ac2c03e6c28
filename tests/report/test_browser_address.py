"""The viewer's view in the page's address, in a browser."""

import pytest

from tests.report.browsing import IN_A_BROWSER, on_both_screens, texts
from tests.report.sample_logs import QUERIES, calling, query, result

pytestmark = IN_A_BROWSER
BROKEN = query("q-top", "SELECT", "0", "75", "wages")
BROKEN["messages"][2:2] = [calling(b=("sql", {"query": "SELEC"})), result("b", "Error: syntax error")]
VIEW = """() => ({
    controls: [...document.querySelectorAll("#viewer :is(input, select)")]
        .map((one) => (["radio", "checkbox"].includes(one.type) ? one.checked : one.value)),
    list: [...document.querySelectorAll("#episodes > div")].map((one) => [one.textContent, one.ariaSelected]),
    episode: document.querySelector("#episode").textContent,
})"""


def move(page, go):
    """Waits until the page has been told of its new address."""
    page.evaluate("() => { window.moved = new Promise((done) => addEventListener('hashchange', done)) }")
    go()
    page.evaluate("moved.then(() => true)")


def follow(page, view):
    move(page, lambda: page.evaluate("view => { location.hash = view }", view))


def listed(page):
    return texts(page, "#episodes b bdi")


@on_both_screens
def test_back_forward_a_reload_and_a_shared_link_show_the_same(show, browser):
    page = show([*QUERIES, BROKEN])
    steps = [
        lambda: page.get_by_role("checkbox", name="failure").uncheck(),
        lambda: page.select_option("[name=order]", "highest"),
        lambda: page.get_by_role("searchbox").press_sequentially("select"),  # one step back, for all its letters
        lambda: page.select_option("[name=field]", "topic"),
        lambda: page.select_option("[name=value]", "wages"),
        lambda: page.select_option("[name=outcome]", "not passed"),
        lambda: page.locator("#episodes > div").last.click(),
        lambda: page.get_by_role("radio", name="reinforce").check(),
        lambda: page.get_by_label("Beside").select_option("q-age.0"),
    ]
    views = [page.evaluate(VIEW)]
    for step in steps:
        step()
        views.append(page.evaluate(VIEW))
        assert views[-1] != views[-2]
    assert (listed(page), texts(page, "h3 > bdi")) == (["3", "4"], ["4", "0"])
    for go, expected in [(page.go_back, views[-2::-1]), (page.go_forward, views[1:])]:
        for view in expected:
            move(page, go)
            assert page.evaluate(VIEW) == view
    page.reload()
    other = browser.new_page()
    other.goto(page.url)
    assert page.evaluate(VIEW) == other.evaluate(VIEW) == views[-1]


@on_both_screens
def test_a_link_leads_to_its_episode_or_says_that_it_is_absent(show):
    page = show(QUERIES * 5)
    follow(page, "section=episodes&episode=q-top.3&task=q-age")  # even one that the filters leave out
    assert texts(page, ".answers pre") == ["70", "75"]
    assert 0 < page.locator(".answers").bounding_box()["y"] < page.viewport_size["height"]
    for view, left in [("episode=q-top.99", []), ("episode=q-top.3&beside=q-top.99", ["3"])]:
        follow(page, view)
        assert "not on this page: q-top.99." in texts(page, "#episode .alarm")[0]
        assert texts(page, "h3 > bdi") == left


def test_bad_values_do_no_harm(show):
    page = show(QUERIES)
    usual = page.evaluate(VIEW)
    follow(page, "estimator=__proto__&order=constructor&ignore=%FF,,&value=x&nonsense&%")
    assert page.evaluate(VIEW) == usual
    for view in ("task=<b>", "field=toString&value=1", "search=(\\[*%E0", "agent=nobody&outcome=won"):
        follow(page, view)
        assert texts(page, "#episode") == ["No episode fits these filters."]
        page.get_by_role("button", name="Clear filters").click()
        assert page.evaluate(VIEW) == usual


@pytest.mark.parametrize(
    ("view", "found"),
    [("field=tags&value=hard", "0 1"), ("field=tags&value=(none)", "2"), ("field=info.level&value=2", "1")],
)
def test_slices_are_those_of_eval(show, view, found):
    fields = ['{"tags": ["sums", "hard"]}', '{"tags": ["hard"], "info": {"level": 2}}', '{"info": {"level": 1}}']
    page = show([{"episode": place, "reward": 0, "task_fields": own} for place, own in enumerate(fields)])
    follow(page, view)
    assert sorted(listed(page)) == found.split()


def test_an_evaluation_has_its_failures_first_and_no_credit(show):
    page = show([{"task_id": x["task_id"], "traj": x["messages"], "reward": x["reward"]} for x in [*QUERIES, BROKEN]])
    assert texts(page, "#episodes .outcome") == ["not passed"] * 3 + ["passed"] * 2
    assert listed(page)[0] == "4"  # its tool gave an error
    assert page.locator(".estimators, .credit, .strip, #episode table").count() == 0
