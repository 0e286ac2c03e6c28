"""Each kind of report, opened from its file in headless Chromium. Any error or request fails the test."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from playwright.sync_api import Error, sync_playwright

import sparring
from tests.helpers import cli_here
from tests.learn.test_equilibrium_fit import Levers, fit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
]
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
MARKUP = "</script><img src=x.png onerror=alert(1)><!--"
QUICK = {"updates": 4, "episodes": 16, "group_size": 4, "evaluate.every": 2}
BLUE, ORANGE, GREY = "blue", "orange", "grey"


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running, which other tests must not find."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        yield browser.new_context(offline=True, reduced_motion="reduce")


@pytest.fixture
def show(browser, tmp_path):
    page, opened = browser.new_page(), set()
    page.set_default_timeout(120_000)
    page.complaints, page.requests = [], []
    page.on("console", lambda message: page.complaints.append(message.text))
    page.on("pageerror", lambda error: page.complaints.append(error))
    page.on("dialog", lambda dialog: (page.complaints.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: page.requests.append(request.url))

    def show(source):
        written = getattr(source, "suffix", "") == ".html"
        path = source if written else sparring.report(source, out=tmp_path / f"{len(opened)}.html").path
        opened.add(path.as_uri())
        page.set_viewport_size({"width": 1280, "height": 800})
        page.goto(path.as_uri())
        return page

    yield show
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360, "a phone would have to scroll sideways"
    page.close()
    assert (page.complaints, set(page.requests)) == ([], opened)


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def facts(page):
    return dict(zip(texts(page, ".facts dt"), texts(page, ".facts dd"), strict=True))


def centres(page, selector):
    """On the screen, where y runs downwards."""
    script = "all => all.map(one => one.getBoundingClientRect()).map(b => [b.x + b.width / 2, b.y + b.height / 2])"
    return np.array(page.locator(selector).evaluate_all(script))


def colours(page, selector):
    """As painted, by which of red and blue is the stronger."""
    script = """all => all.map(one => {
        const pixel = new OffscreenCanvas(1, 1).getContext("2d");
        pixel.fillStyle = getComputedStyle(one).backgroundColor;
        pixel.fillRect(0, 0, 1, 1);
        const [red, , blue] = pixel.getImageData(0, 0, 1, 1).data;
        return blue - red;
    })"""
    return [BLUE if x > 12 else ORANGE if x < -12 else GREY for x in page.locator(selector).evaluate_all(script)]


def assert_to_scale(places, values):
    """Larger values lie further on, in proportion."""
    slope, offset = np.polyfit(values, places, 1)
    assert slope > 0
    assert places == pytest.approx(slope * np.array(values) + offset, abs=1)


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


def test_a_rating(show):
    wins = {("ann", "bob"): 30, ("bob", "ann"): 10, ("bob", "cy"): 18, ("cy", "bob"): 2}
    rated = sparring.rate([{"a": a, "b": b, "winner": a} for (a, b), count in wins.items() for _ in range(count)])
    page = show(rated)
    assert texts(page, "#ranking [scope=row]") == ["ann", "bob", "cy"]
    ends = "all => all.map(one => [one.x1.baseVal.value, one.x2.baseVal.value])"
    bars = page.locator("#ranking .interval").evaluate_all(ends)
    assert_to_scale(np.ravel(bars), [end for line in rated.ranking for end in (line.low, line.high)])
    cells = ".map tr:not(:first-child) td"
    assert texts(page, cells) == ["", "75%40 games", "", "25%40 games", "", "90%20 games", "", "10%20 games", ""]
    assert colours(page, f"{cells}[title]") == [BLUE, ORANGE, BLUE, ORANGE]


def test_an_arena(show, tmp_path):
    sparring.arena("tic-tac-toe", "random", "mcts:5", "mcts:50", budget=24, out=tmp_path / "arena")
    page = show(tmp_path / "arena")
    assert texts(page, "nav a") == ["Ranking", "Head to head", "Episodes"]
    assert texts(page, "#ranking [scope=row]") == [line.name for line in sparring.rate(tmp_path / "arena").ranking]
    page.select_option("[name=policy]", "mcts:50")
    assert texts(page, "#count") == ["16 of 24"]  # it is in two of the three pairs


def played(name, group, *turns):
    """A turn is an agent, its action, its reward, and perhaps other columns."""
    blank = {"episode": name, "group": group, "observation": "go on", "invalid": False, "failed": False}
    return [blank | {"agent": agent, "action": move, "reward": pay} | dict(*more) for agent, move, pay, *more in turns]


def test_another_estimator_moves_the_credit(show):
    early = played("early", 0, ("ann", "dig", 3), ("bob", "wait", 0), ("ann", "rest", 0))
    page = show(early + played("late", 0, ("ann", "rest", 0), ("bob", "wait", 2), ("ann", "dig", 1)))
    page.get_by_role("option", name="Episode early").click()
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


def test_after_back_and_forward_the_controls_agree_with_the_numbers(show, tmp_path):
    def assert_agree():
        estimator = page.locator("[name=estimator]:checked").input_value()
        assert texts(page, "#episode .map .chosen th") == [estimator]
        assert texts(page, "#count") == ["1 of 2" if page.get_by_role("searchbox").input_value() else "2 of 2"]

    page = show(played("rich", 0, ("ann", "dig", 3)) + played("poor", 0, ("ann", "rest", 1)))
    page.get_by_role("link", name="Returns").click()
    page.get_by_role("radio", name="reinforce").check()
    page.get_by_role("searchbox").fill("dig")
    for move in (page.go_back, page.go_forward, page.reload):
        move()
        assert_agree()
    page.get_by_role("radio", name="rloo").check()
    page.get_by_role("searchbox").fill("dig")
    show(played("other", 0, ("bob", "dig", 0))).go_back()
    assert_agree()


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
    assert page.locator(".map td[title]").first.get_attribute("title") == f'{MARKUP} against "><b>, 3 games'
    monkeypatch.setattr("sparring.games.classic.poker._kuhn_words", lambda state, seat: f"{MARKUP}{state}")
    trained = sparring.train("kuhn-table", out=tmp_path / "<img>", settings=QUICK | {"updates": 1})
    assert_shown(page := show(trained.path / "report.html"), "#strategy", ".observation")
    assert texts(page, "h1") == ["<img>"]


def test_the_page_would_refuse_markup_that_got_in(show, tmp_path):
    path = sparring.report(played(0, 0, ("ann", "dig", 1)), out=tmp_path / "page.html").path
    (tmp_path / "own.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="5" height="5"/>')
    path.write_text(path.read_text("utf-8").replace("</h1>", "<script>ran = 1</script><img src=own.svg></h1>"), "utf-8")
    page = show(path)
    assert page.evaluate("[window.ran, document.images[0].naturalWidth]") == [None, 0]
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    assert sum("Content Security Policy" in str(complaint) for complaint in page.complaints) == 2
    page.complaints.clear()
    page.requests[:] = [path.as_uri()]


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
