"""An evaluation's page, and a run's evaluations, in a browser."""

import sparring
from tests.report.browsing import IN_A_BROWSER, MARKUP, on_both_screens, texts
from tests.report.quiz import cannot_divide, careless, perfect, quiz, solved, train_signs

pytestmark = IN_A_BROWSER


def opened(page):
    """Of the two episodes that stand side by side: each one's outcome, reply and expected answer."""
    page.locator("#episode .head").nth(1).wait_for()
    parts = (
        texts(page, f"#episode .head {part}")
        for part in (".outcome", ".answer > :last-child", ".expected > :last-child")
    )
    return list(zip(*parts, strict=True))


def on_screen(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"]


@on_both_screens
def test_the_failing_category_is_named_first_and_one_click_shows_why(show):
    page = show(sparring.eval(quiz(), cannot_divide))
    assert texts(page, "h1") == ["Weakest: category = division"]
    assert on_screen(page, ".finding .open")
    assert texts(page, ".slices th[scope=row]")[0] == "category = division stands out"
    assert texts(page, "#episodes .outcome") == ["not passed"] * 10 + ["passed"] * 30
    assert not page.locator(".alarm:visible, .estimators").count()
    page.click(".finding .open")
    failure, success = opened(page)
    question = next(text for text in texts(page, "#episode pre") if text.startswith("What is"))
    assert ("/" in question, failure) == (True, ("not passed", "no idea", f"{solved(question)} exactly"))
    assert (success[0], success[2]) == ("passed", f"{success[1]} exactly")
    assert on_screen(page, "#episode .expected")
    assert texts(page, "#episodes .outcome") == ["not passed"] * 10


@on_both_screens
def test_of_several_policies_and_too_many_episodes_the_success_is_on_the_same_task(show):
    page = show(sparring.eval(quiz(400, division=MARKUP), careless, cannot_divide, perfect))
    assert texts(page, "h1") == [f"Weakest: category = {MARKUP}"]
    assert "of 1,200 episodes" in page.text_content("#sampled")
    assert "cannot_divide gets 0.000" in texts(page, ".finding p")[0]
    page.click(".finding .open")
    (_, wrong, expected), (outcome, right, same) = opened(page)
    assert (wrong, outcome, expected, same) == ("no idea", "passed", f"{right} exactly", expected)
    assert {name.rpartition(":")[2] for name in texts(page, "#episodes .returns bdi")} == {
        "careless",
        "cannot_divide",
        "perfect",
    }


@on_both_screens
def test_a_runs_page_sets_two_checkpoints_side_by_side_on_a_task_that_it_fails(show, tmp_path):
    page = show(train_signs(tmp_path / "run").path)
    assert "kind = zero, update 4 gets 0.000" in texts(page, ".finding p")[0]
    assert texts(page, ".scores th[scope=row]") == ["update 0", "update 4"]
    assert texts(page, ".tasks tr:nth-child(2) td")[0] == "sign: zero"
    task = texts(page, ".tasks a")[0]
    page.locator(".tasks a").first.click()
    assert [(outcome, expected) for outcome, _, expected in opened(page)] == [("not passed", "sign: zero")] * 2
    headings = texts(page, "#episode .head h3")
    assert [(f"task {task} " in heading, heading[-8:]) for heading in headings] == [
        (True, "update 4"),
        (True, "update 0"),
    ]
    outcomes = texts(page, "#episodes .outcome")
    assert (outcomes, set(outcomes)) == (sorted(outcomes), {"not passed", "passed"})
    assert "recorded" in texts(page, ".estimators label")
