"""What holds for every chart and table of every kind of page: downloads, phones and printing."""

import csv
import io
import re
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import sparring
from sparring.report.charts import curves
from sparring.stats import Figure
from tests.learn.test_equilibrium_fit import Levers, fit
from tests.report.browsing import IN_A_BROWSER, MARKUP, QUICK, assert_to_scale, on_both_screens
from tests.report.conftest import SCREENS
from tests.report.quiz import cannot_divide, careless, quiz

pytestmark = IN_A_BROWSER
KINDS = [
    "run",
    "reward",
    "comparison",
    "audit",
    "staleness",
    "rating",
    "crowd",
    "arena",
    "log",
    "evaluation",
    "crossplay",
]
FIGURES = "figure, table:not(#viewer *)"
SHUT = "details:not([open], #viewer *)"
SVG = "{http://www.w3.org/2000/svg}"
NAMES = ['=HYPERLINK("x"), ok', r"[a]_b^c & 5% #1 $x$ {\end} ~|<>--", "é λ 中文 🙂 ð\x01\x1b", MARKUP]


def ladder(names):
    """Each agent beats the next 3 to 1."""
    return sparring.rate([{"a": a, "b": b, "winner": one} for a, b in pairwise(names) for one in (a, a, a, b)])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    top, vary = tmp_path_factory.mktemp("work"), {"learner.estimator": ["grpo", "mars"]}
    compared = sparring.compare("kuhn-table", vary=vary, seeds=2, settings=QUICK, out=top / "comparison")
    rows = [{"episode": n, "update": n // 8, "agent": NAMES[n % 4], "reward": n % 3} for n in range(32)]
    return {
        "run": compared.variants[0].runs[0],
        "reward": sparring.train(fit(Levers(), "a" * 20 + "b" * 80, {"rationality": 2}), out=top / "reward").path,
        "comparison": compared,
        "audit": sparring.audit("kuhn", "rloo", "grpo", "grpo-passk", batches=60),
        "staleness": sparring.audit("kuhn", staleness=2),
        "rating": ladder(NAMES),
        "crowd": ladder([f"agent-{n}" for n in range(45)]),
        "arena": sparring.arena("tic-tac-toe", "random", "mcts:5", budget=8, out=top / "arena").path,
        "log": rows,
        "crossplay": sparring.crossplay("kuhn", "random", "cfr", tasks=8),
        "evaluation": sparring.eval(quiz(), careless, cannot_divide, repeats=2),
    }


def unfolded(page):
    page.locator(SHUT).evaluate_all("all => all.forEach(fold => fold.open = true)")
    return page


def button_of(figure, form):
    return figure.locator("xpath=(./*|following-sibling::*[1])[@class='downloads']").get_by_role("button", name=form)


def download(figure, form):
    """The file that a button offers. It is not saved, as Chromium drops downloads beyond ten in a second."""
    script = """(button) => {
        const link = HTMLAnchorElement.prototype, own = URL.createObjectURL;
        let file;
        [link.click, URL.createObjectURL] = [() => {}, (blob) => own(file = blob)];
        button.click();
        delete link.click;
        URL.createObjectURL = own;
        return file.text();
    }"""
    return button_of(figure, form).evaluate(script)


def saved(figure, form):
    button = button_of(figure, form)
    with figure.page.expect_download() as started:
        button.tap() if figure.page.viewport_size["width"] < 400 else button.press("Enter")
    assert started.value.suggested_filename.endswith({"SVG": ".svg", "CSV": ".csv", "LaTeX": ".tex"}[form])
    return Path(started.value.path()).read_bytes().decode()


def rows_of(figure):
    return list(csv.DictReader(io.StringIO(download(figure, "CSV"), newline=""), strict=True))


def words_in(svg):
    return [text.text for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def check_latex(files, folder):
    """Each is set with only the packages that it names. That takes pdflatex; without it, its structure is checked."""
    by_needs = {}
    for text in files:
        body = re.sub(r"(?<!\\)%.*", "", text)
        bare = re.sub(r"\\[\\{}$&]", "", body)
        assert (bare.count("{"), bare.count("$") % 2) == (bare.count("}"), 0)
        assert sorted(re.findall(r"\\begin\{(\w+)", body)) == sorted(re.findall(r"\\end\{(\w+)", body))
        assert r"\caption{" in body
        assert r"\toprule" in body or r"\addlegendentry" in body
        by_needs.setdefault(re.search("^% Needs: (.+)", text, re.M)[1], []).append(text)
    for index, (needs, own) in enumerate(by_needs.items() if shutil.which("pdflatex") else ()):
        parts = [r"\documentclass{article}", needs, r"\begin{document}", r"\clearpage".join(own), r"\end{document}"]
        (folder / f"paper{index}.tex").write_text("\n".join(parts), "utf-8")
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", f"paper{index}.tex"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stdout[-2000:]


@on_both_screens
@pytest.mark.parametrize("kind", KINDS)
def test_every_chart_and_table_downloads_as_valid_files(show, sources, kind, screen, tmp_path):
    page, latex = unfolded(show(sources[kind])), []
    assert page.locator(FIGURES).count() == page.locator(".downloads").count() > 0
    loads = """async (svg) => {
        const image = Object.assign(new Image(), {src: `data:image/svg+xml,${encodeURIComponent(svg)}`});
        await image.decode();
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        canvas.drawImage(image, -1, -1);
        return [...canvas.getImageData(0, 0, 1, 1).data];
    }"""
    page.emulate_media(color_scheme="dark")
    for index, figure in enumerate(page.locator(FIGURES).all()):
        svg, rows = download(figure, "SVG"), rows_of(figure)
        (tmp_path / f"{index}.svg").write_text(svg, "utf-8")
        assert page.evaluate(loads, svg) == [255] * 4
        assert not re.search(r"var\(|class=|style|NaN|undefined", svg)
        assert words_in(svg)[0].split()[0] == ElementTree.fromstring(svg).findtext(f"{SVG}title").split()[0]
        assert rows
        assert all(None not in row and None not in row.values() for row in rows)
        assert any(re.fullmatch(r"-?[\d.]+(e-\d+)?", value) for row in rows for value in row.values())
        latex.append(download(figure, "LaTeX"))
    for form in ("SVG", "CSV", "LaTeX"):
        assert saved(figure, form) == download(figure, form)
    page.requests[:] = [url for url in page.requests if not url.startswith("data:")]
    if screen == "wide":  # the next test shows that a phone's are the same
        check_latex(latex, tmp_path)


@pytest.mark.parametrize("kind", ["audit", "comparison", "rating"])
def test_a_phone_gets_the_same_files(show, chromium, sources, kind):
    def files(page):
        return [download(one, form) for one in page.locator(FIGURES).all() for form in ("SVG", "CSV", "LaTeX")]

    wide = show(sources[kind])
    with chromium.new_context(offline=True, color_scheme="dark", **SCREENS["phone"]) as context:
        phone = context.new_page()
        phone.goto(wide.url)
        assert files(phone) == files(wide)


def test_an_audits_files_have_every_digit(show, sources):
    audited, page = sources["audit"], show(sources["audit"])
    for figure, name, columns in [
        (page.locator("#methods"), "Method", {"alignment": "Alignment ", "bias": "Bias ", "scale": "Scale "}),
        (page.locator(".scatter"), "name", {"bias": "bias_", "noise": "noise_"}),
    ]:
        rows = {row[name]: row for row in rows_of(figure)}
        assert rows.keys() == {found.method for found in audited.methods}
        for found in audited.methods:
            for field, column in columns.items():
                written = [float(rows[found.method][key]) for key in (column[:-1], f"{column}low", f"{column}high")]
                assert written == [getattr(found, field), *found.intervals[field]]
    words = words_in(download(page.locator(".scatter"), "SVG"))
    assert {"Bias against noise", "Bias", "Noise", "Clearly biased", *rows} <= {*words}


def test_a_curves_files_have_its_points_and_say_if_it_was_thinned(show, sources, monkeypatch):
    short = {n: Figure(n * n / 3, n * n / 3 - 1, n * n / 3 + 2) for n in range(4)}
    chart = curves("Return (exact)", {"short": short, "two\nlines": {n: Figure(n) for n in range(400)}})
    monkeypatch.setattr("sparring.report.run.metric_charts", lambda rows: [chart])
    figure = show(sources["run"]).locator(".curves")
    header, *rows = csv.reader(io.StringIO(download(figure, "CSV"), newline=""))
    assert header == ["series", "update", "value", "low", "high", "points_averaged"]
    assert [[float(x) for x in row[1:]] for row in rows[:4]] == [
        [n, y.mean, y.low, y.high, 1] for n, y in short.items()
    ]
    assert rows[4:] == [["two\nlines", str(n), str(n - 0.5), "", "", "2"] for n in range(1, 400, 2)]

    svg, latex = download(figure, "SVG"), download(figure, "LaTeX")
    assert {"Return (exact)", "Return", "update", "short", "two lines"} <= {*words_in(svg)}
    assert "A point is the mean of up to 2." in " ".join(words_in(svg))
    dots = [[float(dot.get(axis)) for axis in ("cx", "cy")] for dot in ElementTree.fromstring(svg).iter(f"{SVG}circle")]
    assert_to_scale(-np.array(dots)[:, 1], [y.mean for y in short.values()])
    assert "coordinates {(0,0) (1,0.3333333) (2,1.333333) (3,3)};" in latex
    assert "A point is the mean of up to 2." in latex


def test_a_strategy_is_saved_with_its_situations(show, sources):
    rows = rows_of(unfolded(show(sources["run"])).locator("#strategy table"))
    calling = [row for row in rows if row["Agent"] == "player_1" and "bet. Your card: queen" in row["Situation"]]
    chances = sorted(float(row["Equilibrium"]) for row in calling)
    assert chances == pytest.approx([1 / 3, 2 / 3], abs=0.01)  # in every equilibrium of Kuhn poker


def test_users_text_stays_text_in_the_files(show, sources):
    page = show(sources["rating"])
    ranking, heat = page.locator("#ranking"), page.locator(".map")
    assert [row["Agent"] for row in rows_of(ranking)] == [f"'{NAMES[0]}", *NAMES[1:]]
    assert [float(row["value"]) for row in rows_of(heat)] == [0.75, 0.25] * 3
    svg = download(ranking, "SVG")
    assert {NAMES[0], NAMES[1], "é λ 中文 🙂 ð\ufffd\ufffd"} <= {*words_in(svg)}
    assert not {element.tag for element in ElementTree.fromstring(svg).iter()} & {f"{SVG}img", f"{SVG}script"}
    escaped = (
        r"{[}a{]}\_b\textasciicircum{}c \& 5\% \#1 \$x\$ \{\textbackslash{}end\} \textasciitilde{}$|$$<$$>$-{}- & "
    )
    assert escaped in download(ranking, "LaTeX")


# For each piece of text and each mark: whether it is drawn, and can be brought into view by scrolling its own card.
REACHABLE = """(selector) => [...document.querySelectorAll(`.facts, ${selector}`)].flatMap((figure) => {
    const card = figure.closest(".scroll, .card") ?? document.body, frame = card.getBoundingClientRect();
    const room = getComputedStyle(card).overflowX === "auto" ? card.scrollWidth : frame.width;
    const parts = [...figure.querySelectorAll(":not(script, .downloads *, .point text)")];
    const holdsText = (part) => [...part.childNodes].some((node) => node instanceof Text && node.data.trim());
    return parts.filter((part) => holdsText(part) || part.matches("circle, rect")).map((part) => {
        const box = part.getBoundingClientRect(), left = box.left + card.scrollLeft - frame.left;
        const inside = left >= -1 && left + box.width <= room + 1 && frame.right <= innerWidth + 1;
        return [part.outerHTML.slice(0, 80), part.checkVisibility({visibilityProperty: true}) && inside];
    });
})"""


@pytest.mark.parametrize("kind", KINDS)
def test_a_phone_hides_no_figure(show, sources, kind):
    page = unfolded(show(sources[kind]))
    wide = page.evaluate(REACHABLE, FIGURES)
    page.set_viewport_size(SCREENS["phone"]["viewport"])
    narrow = page.evaluate(REACHABLE, FIGURES)
    assert sum(seen for _, seen in wide) > 10
    assert [part for (part, seen), (_, still) in zip(wide, narrow, strict=True) if seen and not still] == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("kind", KINDS)
def test_a_page_prints_whole(show, sources, kind, tmp_path):
    page = show(sources[kind])
    page.emulate_media(color_scheme="dark")
    closed = page.locator(SHUT).count()
    page.evaluate("shut => addEventListener('beforeprint', () => window.shut = document.querySelector(shut))", SHUT)
    page.pdf(path=tmp_path / "page.pdf", format="A4")
    assert page.evaluate("shut") is None
    assert page.locator(SHUT).count() == closed

    page.set_viewport_size({"width": 703, "height": 1000})  # A4, less its margins
    unfolded(page).emulate_media(media="print")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    assert page.locator("nav:visible, .downloads:visible").count() == 0
    beyond = """all => all.map(one => [one, one.closest(".card")].map(box => box.getBoundingClientRect().right))
        .map(([own, card]) => own - card)"""
    assert max(page.locator(FIGURES).evaluate_all(beyond)) <= 0
    assert page.evaluate("document.documentElement.scrollWidth") == 703
    page.emulate_media(media="screen")
