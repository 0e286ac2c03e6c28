"""The episode viewer, in a browser."""

import numpy as np
import pyarrow as pa

import sparring
from tests.report.browsing import BLUE, GREY, IN_A_BROWSER, MARKUP, ORANGE, QUICK, colours, facts, texts
from tests.report.sample_logs import played

pytestmark = IN_A_BROWSER


def test_another_estimator_moves_the_credit(show):
    early = played("early", 0, ("ann", "dig", 3), ("bob", "wait", 0), ("ann", "rest", 0))
    page = show(early + played("late", 0, ("ann", "rest", 0), ("bob", "wait", 2), ("ann", "dig", 1)))
    page.get_by_role("listbox").get_by_role("option", name="Episode early").click()
    assert texts(page, ".turn .who") == ["ann", "bob", "ann"]
    for estimator, advantages, painted in [  # ann's returns are 3 and 1, and bob's 0 and 2
        ("grpo", "+0.71 -0.71 +0.71", [BLUE, ORANGE, BLUE]),
        ("rloo", "+2.00 -2.00 +2.00", [BLUE, ORANGE, BLUE]),
        ("mars", "+1.75 -1.00 -1.25", [BLUE, ORANGE, ORANGE]),  # her rewards to go are 3, 0, 1 and 1
        ("reinforce", "+3.00 0 0", [BLUE, GREY, GREY]),
    ]:
        page.get_by_role("radio", name=estimator, exact=True).check()
        assert texts(page, ".credit b") == advantages.replace("-", "\N{MINUS SIGN}").split()
        assert colours(page, ".credit") == colours(page, "[aria-selected=true] .shade") == painted


def test_triage_order_filters_and_keys(show):
    page = show(
        [
            *played("plain", 0, ("ann", "dig", 5)),
            *played("looping", 0, *[("ann", "search gold", 1)] * 3),
            *played("broken", 1, ("bob", "dig", 0, {"failed": True})),
            *played("illegal", 1, ("bob", "fly", -1, {"invalid": True}), ("bob", "dig", 0)),
        ]
    )

    def listed():
        return [text.split()[1] for text in texts(page, "#episodes b")]

    assert listed() == ["illegal", "looping", "broken", "plain"]  # they lose 8, 5, 3 and 0 points
    assert texts(page, ".turn .tag") == ["invalid action"]
    page.get_by_role("listbox").press("ArrowDown")
    page.get_by_role("listbox").press("ArrowDown")
    assert texts(page, "#episode .alarm") == ["This episode failed. It is missing data, so it gets no credit."]
    page.get_by_role("checkbox", name="loop").uncheck()
    assert listed()[:2] == ["illegal", "broken"]
    page.select_option("[name=order]", "highest")
    assert listed() == ["plain", "looping", "illegal", "broken"]
    for name, value, left in [("signal", "retry", ["looping"]), ("agent", "bob", ["illegal", "broken"])]:
        page.select_option(f"[name={name}]", value)
        assert listed() == left
        page.select_option(f"[name={name}]", "")
    page.get_by_role("searchbox").fill("GOLD")
    page.get_by_role("searchbox").press("Enter")
    assert (listed(), texts(page, "#count")) == (["looping"], ["1 of 4"])
    page.select_option("[name=group]", "1")
    assert texts(page, "#episode") == ["No episode fits these filters."]


def test_the_list_names_every_return(show):
    page = show(played(0, 0, *((name, "dig", pay) for pay, name in enumerate("abcdef"))))
    assert texts(page, "#episodes .returns > span") == ["a: 0", "b: 1", "c: 2", "d: 3", "e: 4", "f: 5"]


def test_markup_is_shown_as_text(show, tmp_path, monkeypatch):
    def assert_shown(page, *selectors):
        assert page.locator("img").count() == 0
        assert [selector for selector in selectors if MARKUP not in " ".join(texts(page, selector))] == []

    said = dict.fromkeys(("observation", "reasoning", "policy"), MARKUP) | {"response": f"So: {MARKUP}"}
    rows = played(MARKUP, MARKUP, (MARKUP, MARKUP, 1, said | {"invalid": True}), ("bob", "dig", 0, said))
    assert_shown(show(rows), ".who", ".action", ".observation", ".reply", "h3", "option", "#returns", ".alarm")
    matches = [{"a": MARKUP, "b": '"><b>', "winner": winner} for winner in (MARKUP, MARKUP, '"><b>')]
    page = show(matches)
    assert_shown(page, "#ranking")
    assert page.locator(".map [scope=col]").evaluate_all("all => all.map(one => one.title)") == [MARKUP, '"><b>']
    monkeypatch.setattr("sparring.games.classic.poker._kuhn_words", lambda state, seat: f"{MARKUP}{state}")
    trained = sparring.train("kuhn-table", out=tmp_path / "<img>", settings=QUICK | {"updates": 1})
    assert_shown(page := show(trained.path / "report.html"), "#strategy", ".observation")
    assert texts(page, "h1") == ["<img>"]


def test_a_million_rows(show, tmp_path):
    row, random = np.arange(1_000_000), np.random.default_rng(0)
    columns = {"episode": row // 10, "group": row // 80, "agent": pa.array(["ann", "bob"]).take(row % 2)}
    replies = pa.array([f"{'<' * 20} {random.bytes(20).hex()}." for _ in range(1000)]).take(row % 1000)
    log = pa.table(columns | {"response": replies, "reward": random.normal(size=len(row)), "invalid": row == 777_777})
    written = sparring.report(log, out=tmp_path / "page.html")
    assert written.path.stat().st_size < 10_000_000
    page = show(written.path)
    assert texts(page, "#sampled")[0].startswith("A sample of 300 of 100,000 episodes (1,000,000 rows)")
    assert facts(page)["Turns"] == "1,000,000"
    assert texts(page, "#episodes b")[0] == "Episode 77777"  # the one invalid action is found
