import json
import re
import shlex
import traceback
from pathlib import Path

import pytest
import tomli_w
from typer.testing import CliRunner

import sparring
from sparring import SparringError
from sparring.cli.app import app
from sparring.core import registry
from sparring.policies.api.address import find_key
from sparring.policies.api.policy import ChatAPI
from tests.api.faulty import Answer, ask, fails, first_move, says
from tests.helpers import ROOT

KEY = "tk/3f9a+77c1e0b2"
PAGE = "".join((ROOT / f"docs/how-to/{name}.md").read_text("utf-8") for name in ("human", "api-cost", "api-models"))


@pytest.mark.parametrize("model", ["qwen3:8b", "org/model@main", "@cf/org/model:free", "a.toml"])
def test_a_model_name_is_sent_as_it_is(server, model):
    policy = sparring.load_policy(f"api:{model}@{server.url}(max_tokens=5)")
    ask(policy)
    assert (server.bodies[0]["model"], policy.name, server.bodies[0]["max_tokens"]) == (model, model, 5)


@pytest.mark.parametrize(
    ("end", "query"), [("/", ""), ("/chat/completions", ""), ("/?api-version=1", "?api-version=1")]
)
def test_a_url_as_people_copy_it(server, end, query):
    ask(sparring.load_policy(f"api:small@{server.url}{end}"))
    assert server.paths == [f"/v1/chat/completions{query}"]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("api:small", "needs a name and an http"),
        ("api:@URL", "needs a name and an http"),
        ("api:small@HOST/v1", "needs a name and an http"),
        ("api:small@http://HOSTx/v1", "needs a name and an http"),
        ("api:small@URL(url=URL)", "URL twice"),
        ("api:small@URL(temprature=1)", "Did you mean 'temperature'"),
        ("api:small@URL(api_key='77c1e0b2'", "bracket"),
        ("api:small@URL(77c1e0b2)", "bracket"),
        ("api:small@URL,api_key=77c1e0b2)", "bracket"),
        ("api:small@URL(concurrency=0)", "concurrency: input should be greater than 0"),
        ("api:small@URL(input_price=1)", "both input_price and output_price"),
        ("api:small@URL(extra_body={stream=true})", "cannot set 'stream'"),
        ("api:small@URL(api_key_env=NO_SUCH_KEY)", "NO_SUCH_KEY is not set"),
        ("api:small@URL(api_key_env=BROKEN_KEY)", "character that cannot be sent"),
        ("api:small@URL(api_key_env=gsk_77c1e0b2)", "not the name of an environment variable"),
        ("api:small@URL(api_key=77c1e0b2)", "Did you mean 'api_key_env'"),
        ("api:small@http://me:77c1e0b2@HOST/v1", "cannot hold a key"),
        ("api:small@http://me:a/77c1e0b2@HOST/v1", "needs a name and an http"),
        ("api:small@URL?key=77c1e0b2", "cannot hold a key"),
        ("api:small@URL/sk-77c1e0b2", "cannot hold a key"),
        (f"api:small@URL/{KEY}(api_key_env=MY_KEY)", "hold the key itself"),
        (f'api:small@URL(api_key_env=MY_KEY, extra_body={{auth=["{KEY}"]}})', "hold the key itself"),
        ('api:small@URL(extra_body={api_key="77c1e0b2"})', "cannot hold a key"),
    ],
)
def test_a_bad_setting_is_named_and_no_key_is_repeated(server, monkeypatch, spec, expected):
    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setenv("BROKEN_KEY", f"{KEY}\n{KEY}")
    with pytest.raises(SparringError, match=expected) as raised:
        sparring.load_policy(spec.replace("URL", server.url).replace("HOST", f"127.0.0.1:{server.server_port}"))
    assert "77c1e0b2" not in str(raised.value)


KEYED = "api:small@http://127.0.0.1:9/v1?key=77c1e0b2"
TEACHER = {"warm_start": {"teacher": "api:small", "updates": 1}}
TASK = {"kind": "task", "data": ["Hello."], "judge": "random", "rubric": "Is it kind?"}


@pytest.mark.parametrize(
    ("recipe", "vary"),
    [
        ({}, {"roles.player_1.policy": ["random", KEYED]}),
        ({}, {"roles.player_1.policy": [KEYED, KEYED]}),
        ({}, {"roles.player_1.policy": ["api:small@http://127.0.0.1:9(api_key=77c1e0b2)"]}),
        ({}, {"evaluate.opponents": [["random"], [KEYED]]}),
        ({}, {"evaluate.opponents": [["api:small@http://127.0.0.1:9(api_key_env=gsk_77c1e0b2)"]]}),
        ({}, {"evaluate.opponents": [[f"api:small@http://127.0.0.1:9/{KEY}(api_key_env=MY_KEY)"]]}),
        ({}, {"pool.fixed": [KEYED]}),
        ({}, {"game": ["kuhn", f"support-desk(user={KEYED})"]}),
        (TEACHER, {"warm_start.teacher.url": ["http://127.0.0.1:9", "http://me:77c1e0b2@127.0.0.1:9"]}),
        ({"pool": {"fixed": [KEYED]}}, {"pool.fixed": [["random"]]}),
    ],
)
def test_a_comparison_neither_stores_nor_repeats_a_key(tmp_path, monkeypatch, recipe, vary):
    monkeypatch.setenv("MY_KEY", KEY)
    with pytest.raises(SparringError, match="Put the key in an environment variable") as raised:
        sparring.compare({"game": "kuhn", "policy": "trainable-table", **recipe}, vary=vary, out=tmp_path / "out")
    assert "77c1e0b2" not in str(raised.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "spec",
    [
        "api:small@http://127.0.0.1:9/v1(api_key='77c1e0b2'",
        "api:small@http://127.0.0.1:9/v1(timeout=1, 77c1e0b2)",
        "api(model=small, url='http://127.0.0.1:9/v1', api_key='77c1e0b2'",
        "api:small@http://127.0.0.1:9/v1(extra_body={api_key='77c1e0b2')",
        "best-of-n(base=api:small@http://127.0.0.1:9/v1(api_key='77c1e0b2')",
    ],
)
@pytest.mark.parametrize("setting", ["roles.player_1.policy", "pool.fixed"])
def test_a_key_in_a_mistyped_name_is_neither_stored_nor_repeated(tmp_path, spec, setting):
    settings = {setting: [spec] if setting == "pool.fixed" else spec, "updates": 1}
    with pytest.raises(SparringError) as raised:
        sparring.train("kuhn-table", out=tmp_path / "out", settings=settings)
    assert "77c1e0b2" not in str(raised.value)
    assert not (tmp_path / "out").exists()


def test_a_comparison_checks_the_cast_before_it_writes(tmp_path):
    recipe = {"game": TASK, "policy": "trainable-table"}
    with pytest.raises(SparringError, match="Unknown policy 'randon'"):
        sparring.compare(recipe, vary={"game.judge": ["random", "randon"]}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_run_does_not_store_the_key_of_a_judge_that_a_role_replaces(tmp_path):
    (tmp_path / "task.toml").write_text(tomli_w.dumps(TASK | {"judge": KEYED}))
    recipe = {"game": tmp_path / "task.toml", "policy": "trainable-table", "roles": {"judge": {"policy": "random"}}}
    with pytest.raises(SparringError, match="cannot hold a key"):
        sparring.train(recipe, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_openai_variables_go_only_where_they_are_meant(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, f"{KEY}\n" if name == "OPENAI_API_KEY" else KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nauthorization: {KEY}")
    ask(server.policy())
    ask(server.policy(api_key_env="OPENAI_API_KEY"))
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    ask(server.policy())
    unasked, named, meant = server.headers
    assert KEY not in str(unasked)
    assert (unasked["Authorization"], unasked["Content-Type"]) == (None, "application/json")
    assert named["Authorization"] == meant["Authorization"] == f"Bearer {KEY}"
    assert (named["X-Gateway"], meant["X-Gateway"]) == (None, KEY)


def test_the_usual_key_is_for_one_origin(monkeypatch):
    """Only text is compared here. No client is made."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert find_key("https://api.openai.com/v1", None) == KEY
    for other in ("http://api.openai.com/v1", "https://api.openai.com.invalid/v1", "https://x.invalid/api.openai.com"):
        assert find_key(other, None) == ""


@pytest.mark.parametrize(
    "echo",
    [
        fails(401, f"Wrong key {KEY}"),
        fails(400, f"{'x' * 390}{KEY}"),
        Answer(f"<p>Bearer {KEY}</p>", 502),
        Answer(json.dumps({"seen": KEY}).replace("/", "\\/")),
        Answer("Bad header tk%2F3f9a%2B77c1e0b2", 403),
    ],
    ids=["json", "at the cut", "html", "escaped", "quoted"],
)
def test_an_echoed_key_reaches_no_message_or_traceback(server, monkeypatch, echo):
    monkeypatch.setenv("MY_KEY", KEY)
    server.otherwise = echo
    policy = server.policy(api_key_env="MY_KEY", max_retries=0)
    with pytest.raises(SparringError, match=r"\[key\]") as raised:
        sparring.play("kuhn", policy, episodes=1)
    assert "3f9a" not in "".join(traceback.format_exception(raised.value)) + repr(policy)


def test_an_echoed_key_reaches_no_file(server, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("MY_KEY", KEY)
    server.script = [fails(500, KEY), says(KEY, reasoning=KEY, **{KEY: KEY}), fails(400, f"context length {KEY}")]
    policy = server.policy(api_key_env="MY_KEY", max_retries=0, cache=True)
    played = sparring.play("kuhn", policy, episodes=4, out=tmp_path / "steps.jsonl")
    written = "".join(path.read_text() for path in tmp_path.rglob("*.json*"))
    assert "[key]" in written
    assert "3f9a" not in f"{written}{caplog.text}{played.results.rows()}{registry.describe('policy', policy)}"


def test_a_stand_in_key_does_not_change_a_reply(server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "anything")
    server.script = [says("I beat anything. [bet]")]
    assert ask(server.policy(api_key_env="MY_KEY")).columns["response"] == "I beat anything. [bet]"


def test_its_description_builds_the_same_policy(server, tmp_path):
    spec = f"api:org/small@main@{server.url}(extra_body={{top_k=5}}, temperature=0, name=Tiny, cache='{tmp_path}')"
    first = sparring.load_policy(spec)
    again = sparring.load_policy(registry.describe("policy", first, spec))
    assert again is not first
    assert repr(again) == repr(first)


def test_the_manual_has_every_setting_and_its_commands_run(server, tmp_path, monkeypatch):
    [api] = [policy for policy in sparring.list("policies")["policies"] if policy["name"] == "api"]
    explained = re.findall(r"(\w+)[,:] ", ChatAPI.__doc__.partition("Attributes:")[2])  # which the reference shows
    assert [name for name in api["parameters"] if name not in explained] == []
    example = (ROOT / "examples/api_model.toml").read_text()
    assert example in PAGE
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_API_KEY", KEY)
    server.otherwise, shown_url = first_move, "http://localhost:8000/v1"
    Path("api_model.toml").write_text(example.replace(shown_url, server.url))
    commands = re.findall(r"^sparring (.*)", PAGE.replace(shown_url, server.url), re.MULTILINE)
    assert len(commands) >= 4
    for command in commands:
        result = CliRunner().invoke(app, shlex.split(command), input="1\n" * 20, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert server.headers[-1]["Authorization"] == f"Bearer {KEY}"
