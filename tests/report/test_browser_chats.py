"""How the viewer shows chats, tasks and tokens, in a browser."""

import json
import re

import pytest

import sparring
from tests.helpers import reference_file
from tests.report.browsing import BLUE, GREY, IN_A_BROWSER, MARKUP, ORANGE, centres, colours, on_both_screens, texts
from tests.report.sample_logs import IMPORTABLE, QUERIES, calling, query, result, said

pytestmark = IN_A_BROWSER
LONG = "\n".join(f"line {number}" for number in range(80))
EACH_EPISODE = """() => [...document.querySelectorAll("#episodes > div")].map((option) => {
    option.click();
    return [...document.querySelectorAll("#episode pre")].map((pre) => pre.textContent).join(" ");
})"""
SCROLL_BOXES = """() => {
    const scrolls = (one) => /auto|scroll/.test(getComputedStyle(one).overflow);
    const boxes = [...document.querySelectorAll("#viewer *")].filter(scrolls);
    return {
        nested: boxes.filter((inner) => boxes.some((outer) => outer !== inner && outer.contains(inner))).length,
        upright: boxes.filter((box) => box.scrollHeight > box.clientHeight).map((box) => box.id),
    };
}"""
CLIPPED = """() => [...document.querySelectorAll("#viewer form, #episode, #episode pre")]
    .filter((one) => !one.checkVisibility() || one.scrollHeight > one.clientHeight + 1).length"""


def bare(text):
    """The page lays JSON out anew."""
    return "".join(text.split())


def texts_in(message):
    """Of a raw message of OpenAI's form: its content, and its calls' arguments that are text."""
    given = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    return [text for text in (message["content"], *(x for own in given for x in own.values())) if isinstance(text, str)]


@on_both_screens
def test_every_message_of_every_format_reaches_its_page(show, tmp_path):
    lost = {}
    for name, records in IMPORTABLE.items():
        raw = "".join(json.dumps(record) + "\n" for record in records)
        (log := tmp_path / f"{name}.jsonl").write_text(raw)
        wanted = {f"«{words}»" for words in re.findall(r"u00ab(.*?)\\+u00bb", raw)}
        shown = " ".join(show(log).evaluate(EACH_EPISODE))
        assert len(wanted) >= 2
        lost[name] = [text for text in wanted if text not in shown]
    assert lost == {name: [] for name in IMPORTABLE}


@on_both_screens
@pytest.mark.parametrize(
    ("name", "messages_of"),
    [
        ("tau-bench-airline.json", lambda record: record["traj"]),
        ("verifiers-wordle.jsonl", lambda record: record["prompt"] + record["completion"]),
        ("verl-rollouts.jsonl", lambda record: [{"content": record[key]} for key in ("input", "output")]),
    ],
)
def test_every_message_of_a_real_log_reaches_its_page(show, name, messages_of):
    log = reference_file(f"logs/{name}")
    records = json.loads(log.read_text()) if log.suffix == ".json" else [*map(json.loads, log.read_text().splitlines())]
    page = show(log)
    episodes = [*map(bare, page.evaluate(EACH_EPISODE))]
    assert len(episodes) == len(records)
    for record in records:
        wanted = [bare(text) for message in messages_of(record) for text in texts_in(message)]
        assert any(all(text in episode for text in wanted) for episode in episodes)


@on_both_screens
def test_a_chat_reads_as_a_chat(show):
    calls = calling("Looking.", a=("sql", {"query": "SELECT id\nFROM staff"}), b=("read", {"file": "notes"}))
    rows = '{"rows":[{"id":12345678901234567890,"name":"Zo\\u00eb","city":"Llanfairpwllgwyngyll"}],"1":1.50}'
    messages = [said("system", LONG), said("user", "Who?"), calls, result("b", LONG), result("a", rows)]
    page = show([{"messages": [*messages, said("assistant", "Zoë.")], "reward": place} for place in range(30)])
    assert texts(page, ".message > .role") == ["user", "assistant", "assistant"]
    assert texts(page, ".fold:not([open]) > summary") == ["System prompt"]
    sql, read = (call.locator("pre").all_text_contents() for call in page.locator(".call").all())
    assert read == ["notes", LONG]
    assert sql == [
        "SELECT id\nFROM staff",
        '{\n  "rows": [\n    {\n      "id": 12345678901234567890,\n      "name": "Zoë",\n'
        '      "city": "Llanfairpwllgwyngyll"\n    }\n  ],\n  "1": 1.50\n}',
    ]
    assert page.evaluate(CLIPPED) == 2  # the system prompt, and the long result
    assert page.evaluate(SCROLL_BOXES) == {"nested": 0, "upright": ["episodes"]}
    page.get_by_text("All 80 lines").click()
    page.get_by_text("System prompt").click()
    assert page.evaluate(CLIPPED) == 0
    page.locator("#compare").click()
    assert page.evaluate(SCROLL_BOXES) == {"nested": 0, "upright": ["episodes"]}


def test_open_episodes_print_whole(show):
    messages = [said("system", LONG), said("user", LONG), said("assistant", LONG, reasoning_content=LONG)]
    page = show([{"messages": messages, "reward": reward} for reward in (0, 1)])
    page.locator("#compare").click()
    assert page.evaluate(CLIPPED) == 8
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    assert (page.evaluate(CLIPPED), page.locator("#episodes").is_visible()) == (0, False)
    page.emulate_media(media="screen")
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.evaluate(CLIPPED) == 8


@on_both_screens
def test_two_tries_stand_side_by_side_with_the_expected_answer(show, screen):
    page = show(QUERIES)
    page.select_option("[name=outcome]", "not passed")
    page.select_option("[name=task]", "q-age")
    assert texts(page, ".answers pre") == ["23", "61"]
    assert (texts(page, ".fields .pairs > *"), texts(page, ".metrics p")) == (["topic", "ages"], ["tidy 0.25"])
    page.get_by_role("button", name="Compare with another try").click()
    assert texts(page, ".heads .outcome") == ["not passed", "passed"]
    assert texts(page, ".parting dd") == ["SELECT min(age) FROM staff", "SELECT max(age) FROM staff"]
    assert texts(page, ".first-difference") == ["First difference: the reply"]
    (left, top), (right, bottom) = centres(page, ".parting .turn")
    assert (right > left and top == bottom) if screen == "wide" else (right == left and top < bottom)
    page.get_by_label("Beside").select_option(label="Episode 2: passed, task q-pay")
    assert texts(page, ".first-difference") == ["First difference: what the agent was told"]
    page.get_by_role("button", name="Show one").click()
    assert texts(page, ".answers pre") == ["23", "61"]


def test_the_first_difference_may_come_late_or_never(show):
    right = query("q", "SELECT 1", "1", "1", "sums")
    wrong = right | {"messages": [*right["messages"][:-1], said("assistant", "2")], "reward": 0.0}
    page = show([right, wrong, right])
    for key, verdict, marked in [("q.1", "They first differ in turn 2", ["1", "2"]), ("q.2", "No turn differs.", [])]:
        page.evaluate("key => address.set({ episode: 'q.0', beside: key })", key)
        assert (texts(page, "#verdict"), texts(page, ".parting .action")) == ([verdict], marked)


def test_a_model_and_a_script_that_see_one_hand_differ_only_in_their_moves(show):
    hand = {"observation": "king", "legal": ["bet", "pass"], "reward": 0}
    model = {"episode": 0, "action": "bet", "messages": [said("user", "Bet or pass? king")]}
    page = show([hand | model, hand | {"episode": 1, "action": "pass", "view": '{"rules": "Poker."}'}])
    page.locator("#compare").click()
    assert texts(page, ".first-difference") == ["First difference: the reply"]


@on_both_screens
def test_tokens_are_coloured_where_the_estimator_is_token_level(show):
    words = {"response": "I bet", "tokens": [5, 6, 7], "token_texts": ["I", " bet", "<|end|>"]}
    first = {"episode": 0, "reward": 1, "advantage": 0.0, "token_advantages": [1.0, 0.0, -1.0], **words}
    rows = [first, first | {"episode": 1, "reward": 0, "tokens": [5, 8, 7], "token_texts": ["I", " fold", "<|end|>"]}]
    page = show(rows)
    assert page.locator(".token:visible").all_text_contents() == words["token_texts"]
    assert colours(page, ".token") == [BLUE, GREY, ORANGE]
    page.get_by_role("radio", name="ktae").check()  # " bet" is the one token that only the success has
    first, bet, end = (float(token.get_attribute("title")) for token in page.locator(".token").all())
    assert bet > first == end == 0.71
    page.get_by_role("searchbox").fill("i B")
    assert page.locator("mark:visible").all_text_contents() == ["I", " b"]
    page.get_by_role("radio", name="grpo").check()
    assert (texts(page, ".token:visible"), texts(page, ".action:visible")) == ([], ["I bet"])
    page = show([{name: cell for name, cell in row.items() if name != "token_texts"} for row in rows])
    assert (colours(page, ".token:visible"), texts(page, ".action:visible")) == ([BLUE, GREY, ORANGE], ["I bet"])


def test_a_models_own_tokens_are_coloured(show, tiny):
    played = sparring.play("kuhn", f"hf:{tiny()}", "random", episodes=8, group_size=8)
    page = show(played.steps)
    page.get_by_role("radio", name="ktae").check()
    replies = page.locator(".turn:has(.player-0)")
    assert replies.count() > 0
    for turn in replies.all():
        assert turn.locator(".tokens:visible").text_content().startswith(turn.locator(".action").text_content())


@on_both_screens
def test_search_finds_ids_and_fields_and_opens_what_hides_a_hit(show):
    hidden = [said("system", "The password is Swordfish (really)."), said("user", "and so on\n" * 40 + "swordfish (r")]
    records = [*QUERIES, {"messages": [*hidden, said("assistant", "No.")], "reward": 0, "task_id": "q-odd"}]
    names = [{"agent": "clerk", "policy": "base"}] * 4 + [{"agent": "guard", "policy": "tuned"}]
    page = show([record | own for record, own in zip(records, names, strict=True)])
    for wanted, found in [("q-a", 2), ("wages", 2), ("75", 1), ("guard", 1), ("tuned", 1), ("SWORDFISH (R", 1)]:
        page.get_by_role("searchbox").fill(wanted)
        assert texts(page, "#count") == [f"{found} of 5"]
        assert {text.lower() for text in texts(page, "#episode mark:visible")} == {wanted.lower()}
    assert (page.locator("#episode mark:visible").count(), page.evaluate(CLIPPED)) == (2, 0)
    page.get_by_role("searchbox").fill("system")  # a role's name is ours, and no text of the log
    assert texts(page, "#count") == ["0 of 5"]


def test_markup_in_a_chat_or_a_task_stays_text(show):
    record = query(MARKUP, MARKUP, MARKUP, MARKUP, MARKUP) | {MARKUP: 0.5}
    page = show([record, record])
    page.get_by_role("searchbox").fill("<img")
    page.locator("#compare").click()
    places = (".call dd", ".result", ".answer", ".expected", ".fields", ".metrics", "h3", ".about")
    assert [place for place in places if MARKUP not in " ".join(texts(page, place))] == []
    assert page.locator("img").count() == 0
