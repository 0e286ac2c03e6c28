"""Several adapters on a vLLM server (versions, pool members and teachers), against plain Transformers."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import httpx
import pytest
import torch
from numpy.testing import assert_allclose
from peft import PeftModel
from transformers import AutoModelForCausalLM

import sparring
from sparring import Task
from sparring.policies.lm.policy import LanguageModel
from sparring.policies.lm.samplers.local import LocalSampler
from sparring.policies.lm.teaching import Grader
from sparring.runs import Run
from sparring.server import sampling
from sparring.server.calls import Refusal
from tests.helpers import run_contents
from tests.learn.test_distillation import MOVES, Choice, plain_prompt
from tests.lm.test_vllm import Served, adapters_on, eventually, recipe, server, serving  # noqa: F401


@pytest.fixture
def plain():
    """Scores tokens with a base model and the adapter in a folder, if there is one."""

    @cache
    def network(model, adapter):
        base = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
        return PeftModel.from_pretrained(base, str(adapter)) if adapter else base

    @torch.no_grad()
    def logprobs(model, adapter, prompt, tokens, temperature):
        logits = network(model, adapter)(torch.tensor([[*prompt, *tokens]])).logits[0]
        return (logits[len(prompt) - 1 : -1] / temperature).log_softmax(-1)[range(len(tokens)), tokens]

    yield logprobs
    gc.collect()  # which takes a run's adapters off a server that other tests use


def rows_in(run):
    return [row for _, rows in sorted(run_contents(run)["steps"].items()) for row in rows]


def versions_on(url):
    return sorted(int(name.split("-")[-2]) for name in adapters_on(url))


def league(served, **settings):
    """Each update's checkpoint joins, and can be drawn in the next two."""
    pool = {"mode": "lagged", "every": 1, "active": 3}
    return recipe(served, updates=4, mode="reason", **settings) | {"pool": pool, "episodes": 6, "checkpoint_every": 1}


def test_pool_members_play_as_further_adapters_while_they_can_be_drawn(server, plain, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(LocalSampler, "generate_batch", only_on_a_server(LocalSampler.generate_batch))
    drawn = set()

    def progress(row, updates):
        if update := row["update"]:
            drawn.update(row["policy_version"] for row in rows_in(tmp_path) if "@" in row["policy"])
            eventually(lambda: versions_on(server.url) == sorted(drawn & {update - 2, update - 1}))

    sparring.train(league(server), out=tmp_path, progress=progress)
    assert {0, 1, 2} <= drawn
    for row in rows_in(tmp_path):
        version = int(row["policy"].partition("@")[2] or row["update"] - 1)
        adapter = Run(tmp_path).checkpoint(str(version)).path
        assert row["policy_version"] == version
        expected = plain(server.model, adapter, row["prompt_tokens"], row["tokens"], 0.8)
        assert_allclose(row["token_logprobs"], expected, atol=1e-4)


def test_each_asynchronous_row_is_from_the_version_that_it_names(server, plain, tmp_path):  # noqa: F811
    settings = recipe(server, updates=4, mode="reason") | {"max_staleness": 2, "checkpoint_every": 1}
    sparring.train(settings, out=tmp_path)
    for row in rows_in(tmp_path):
        adapter = Run(tmp_path).checkpoint(str(row["policy_version"])).path
        expected = plain(server.model, adapter, row["prompt_tokens"], row["tokens"], 0.8)
        assert_allclose(row["token_logprobs"], expected, atol=1e-4)
    eventually(lambda: set(versions_on(server.url)) <= {4})


def only_on_a_server(method):
    """`serve --sampler` runs in this process too, on a thread of its own."""

    def checked(*arguments, **keywords):
        assert threading.current_thread().name == "sparring-batcher"
        return method(*arguments, **keywords)

    return checked


def test_members_of_a_policy_with_all_its_weights_on_the_server_play_in_the_trainer(tiny, plain, tmp_path):
    with serving(tiny()) as url:
        sparring.train(league(Served(tiny(), url), lora_rank=0) | {"updates": 2}, out=tmp_path)
    members = [row for row in rows_in(tmp_path) if "@" in row["policy"]]
    assert members
    for row in members:
        model = Run(tmp_path).checkpoint(row["policy"].partition("@")[2]).path
        assert_allclose(row["token_logprobs"], plain(model, None, row["prompt_tokens"], row["tokens"], 0.8), atol=1e-4)


@pytest.mark.slow
def test_a_pool_waits_for_a_server_that_restarts(tiny, tmp_path, caplog):
    """It comes back only once it was missed, so a new member meets a server that is down."""
    with serving(tiny()) as url:
        sparring.train(league(Served(tiny(), url)), out=tmp_path / "whole")
    with ExitStack() as first, ExitStack() as second, ThreadPoolExecutor() as threads:
        url = first.enter_context(serving(tiny()))

        def come_back():
            eventually(lambda: "is down" in caplog.text)
            second.enter_context(serving(tiny(), httpx.URL(url).port))

        def progress(row, updates):
            if row["update"] == 2:
                first.close()
                threads.submit(come_back)

        sparring.train(league(Served(tiny(), url)), out=tmp_path / "broken", progress=progress)
    for expected, row in zip(rows_in(tmp_path / "whole"), rows_in(tmp_path / "broken"), strict=True):
        assert (row["policy"], row["tokens"], row["failed"]) == (expected["policy"], expected["tokens"], False)


@pytest.fixture
def served_teacher(monkeypatch):
    """Fails if a teacher is run in the trainer's process."""
    grade = Grader.__call__

    def without_local_scores(*arguments):
        with monkeypatch.context() as patch:
            patch.delattr(LanguageModel, "score")
            return grade(*arguments)

    monkeypatch.setattr(Grader, "__call__", without_local_scores)


def quiz(name="quiz"):
    data = [{"prompt": "One?", "answer": "king"}, {"prompt": "And then two?", "answer": "queen"}]
    return Task(data=data, reward=lambda reply: 0, name=name)


def distil(served, teacher, out, game=None, settings=None, **policy):
    table = recipe(served, updates=2, **policy) | {"game": game or quiz(), "teacher": teacher} | (settings or {})
    table["learner"]["estimator"] = "distill"
    return sparring.train(table, out=out)


def assert_graded_by(plain, model, adapter, run, temperature, hint=None):
    rows = [row for row in rows_in(run) if row.get("teacher_token_logprobs")]
    assert len({row["update"] for row in rows}) >= 2
    for row in rows:
        prompt = row["prompt_tokens"]
        if hint:
            answer = "king" if row["observation"] == "One?" else "queen"
            told = f"{row['observation']}\n\n{hint.format(answer=answer)}"
            prompt = plain_prompt(model, [{"role": "user", "content": told}])
        expected = plain(model, adapter, prompt, row["tokens"], temperature)
        assert_allclose(row["teacher_token_logprobs"], expected, atol=1e-4)


@pytest.mark.parametrize("temperature", [1, 0.8], ids=["whole replies", "token by token"])
@pytest.mark.usefixtures("served_teacher")
def test_the_self_teacher_is_the_starting_adapter_on_the_same_server(server, plain, tmp_path, temperature):  # noqa: F811
    first, run, told = tmp_path / "first", tmp_path / "run", {"context": "It is {answer}."}
    sparring.train(recipe(server, updates=1, sampler="local"), out=first)
    start = {"policy": {"kind": str(first), "sampler": f"vllm:{server.url}", "temperature": temperature}}
    distil(server, told, run, settings=start | {"checkpoint_every": 1})
    sparring.train(resume=run, settings={"updates": 3})
    assert_graded_by(plain, server.model, Run(first).checkpoint("last").path, run, temperature, told["context"])


@pytest.mark.usefixtures("served_teacher")
def test_after_a_warm_start_the_self_teacher_is_where_that_ended(tiny, plain, tmp_path):
    warm = {"warm_start": {"teacher": f"hf:{tiny('deep-llama')}(max_new_tokens=4)", "updates": 1}, "updates": 3}
    with serving(tiny()) as url:
        distil(Served(tiny(), url), {"context": "Say {answer}."}, tmp_path, settings=warm)
    assert_graded_by(plain, tiny(), Run(tmp_path).checkpoint("1").path, tmp_path, 0.8, "Say {answer}.")


@pytest.mark.parametrize("adapter", [True, False], ids=["an adapter", "the base model"])
@pytest.mark.usefixtures("served_teacher")
def test_a_teacher_on_the_students_base_model_shares_its_server(server, plain, tmp_path, adapter):  # noqa: F811
    teacher, folder = f"hf:{server.model}", None
    if adapter:
        teacher = sparring.train(recipe(server, updates=1, sampler="local"), out=tmp_path / "teacher").path
        folder = Run(teacher).checkpoint("last").path
    trained = distil(server, f"{teacher}(temperature=1)", tmp_path / "run", [quiz(), quiz("other")])
    assert_graded_by(plain, server.model, folder, trained.path, 1)


@pytest.mark.usefixtures("served_teacher")
def test_a_teacher_that_chooses_is_scored_among_the_actions(server, plain, tmp_path):  # noqa: F811
    """The first token settles `stop`, and the second which way to go."""
    distil(server, f"hf:{server.model}(temperature=0.5)", tmp_path, Choice(), {"episodes": 12}, temperature=20)
    rows = rows_in(tmp_path)
    tokens = {row["action"]: row["tokens"] for row in rows}
    assert tokens.keys() == set(MOVES)
    raw = {move: plain(server.model, None, rows[0]["prompt_tokens"], tokens[move], 1) for move in MOVES}
    fork = next(at for at, token in enumerate(tokens["go left"]) if token != tokens["go right"][at])
    go, stop = (torch.stack([raw["go left"][0], raw["stop"][0]]) / 0.5).log_softmax(0).tolist()
    left, right = (torch.stack([raw["go left"][fork], raw["go right"][fork]]) / 0.5).log_softmax(0).tolist()
    expected = {"go left": go + left, "go right": go + right, "stop": stop}
    for row in rows:
        assert row["teacher_logprob"] == pytest.approx(expected[row["action"]], abs=1e-4)


@pytest.mark.parametrize(
    ("lora_config", "at_once"),
    [
        (None, True),
        ({"target_modules": ["qkv_proj", "o_proj"]}, True),
        ({"target_modules": ["qkv_proj", "lm_head"]}, False),
        ({"target_modules": None}, False),
        ("not told", False),
    ],
)
@pytest.mark.usefixtures("served_teacher")
def test_a_teacher_on_its_own_server_scores_whole_replies_only_where_that_is_safe(
    tiny, plain, tmp_path, monkeypatch, caplog, lora_config, at_once
):
    asked, answer = [], sampling._answer

    async def info(service):
        if lora_config == "not told":
            raise Refusal(404, "Not Found")
        return {"vllm_config": {"lora_config": lora_config}}

    monkeypatch.setattr(sampling.SamplingService, "_info", info)
    monkeypatch.setattr(sampling, "_answer", lambda jobs: asked.extend(job.body for job in jobs) or answer(jobs))
    with serving(model := tiny("deep-llama")) as url:
        distil(Served(tiny(), ""), f"hf:{model}(sampler=vllm:{url})", tmp_path, sampler="local")
    assert_graded_by(plain, model, None, tmp_path, 1)
    assert {body.prompt_logprobs for body in asked[1:]} == {0 if at_once else None}  # the first is the probe
    assert caplog.text.count("a request for each token") == (not at_once)


@pytest.mark.usefixtures("served_teacher")
def test_tokens_that_a_thinking_budget_forced_are_not_graded(tiny, tmp_path):
    thinking = {"template_args": {"thinking": True}, "thinking_budget": 1, "max_new_tokens": 16, "temperature": 1}
    with serving(tiny()) as url:
        distil(Served(tiny(), url), {"context": "Say {answer}."}, tmp_path, **thinking)
    assert any(row["forced_tokens"] for row in rows_in(tmp_path))
    for row in rows_in(tmp_path):
        assert [at for at, x in enumerate(row["teacher_token_logprobs"]) if not x] == row["forced_tokens"]


@pytest.mark.parametrize(("model", "rank"), [("deep-llama", 8), ("llama", 0)], ids=["another base", "whole weights"])
def test_a_teacher_that_cannot_share_the_server_runs_in_the_trainer(tiny, plain, tmp_path, model, rank):
    with serving(tiny()) as url:
        distil(Served(tiny(), url), f"hf:{tiny(model)}", tmp_path, lora_rank=rank)
    assert_graded_by(plain, tiny(model), None, tmp_path, 1)
