"""Every chat template that TRL ships, played in both modes. What is expected is read off the templates."""

import datetime
import shutil
from types import SimpleNamespace

import pytest
import torch

import sparring
from sparring import Request, SparringError, View
from sparring.games import Message
from sparring.policies.chat import template as template_module
from sparring.policies.chat.conversation import Chat
from sparring.policies.chat.renderer import Renderer
from sparring.policies.chat.template import Template
from sparring.policies.lm.acting import Actor
from sparring.policies.lm.engines.base import TokenSampler
from sparring.policies.lm.samplers.local import LocalSampler
from tests.helpers import run_contents
from tests.lm.templates import NAMES, for_family, tokenizer_with
from tests.tiny_models import CHAT_TEMPLATE, train_tokenizer

# What each family's template writes after the last answer, and what it writes before and after a thought.
ENDING = {
    "cohere2": "<|END_RESPONSE|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "gemma4|diffusion": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|>",
    "gptoss": "<|return|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|end_message|><|content_model_end_sampling|>",
    "laguna_v[34]": "</assistant>",
    "laguna": "\n</assistant>",
    "llama": "<|eot_id|>",
    "mistral|llava": "</s>",
    "muse": "<|eot|>",
    "olmo3_think|olmo3_instruct(_v.)?$": "<|endoftext|>",
    "phi3|phi4_mini": "<|end|>",
    "lfm2|nemotron|olmo3|phi4|qwen|smollm": "<|im_end|>",
}
THOUGHT = {
    "gemma4|diffusion": ("<|channel>thought\n", "\n<channel|>"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
    "": ("<think>", "</think>"),
}
HEADER = {"gptoss": "<|channel|>final<|message|>", "inkling": "<|content_text|>", "muse": " to=user<|message|>", "": ""}
LISTED = View(observation="QUESTION", rules="RULES", actions=["1", "10"])
SAID = [Message("user", "QUESTION"), Message("assistant", "ANSWER"), Message("user", "NEXT")]
FREE, LATER = (View(observation="", rules="RULES", messages=SAID[:count]) for count in (1, 3))


class Parrot:
    """An engine whose model always writes this text, and then stray letters."""

    def __init__(self, tokenizer, text):
        self.tokens, self.size = tokenizer.encode(text + "x" * 300, add_special_tokens=False), len(tokenizer)

    def generate(self, samples, sampler):
        for sample in samples:
            while not sample.finish_reason:
                sampler.extend([sample], torch.eye(1, self.size).roll(self.tokens[len(sample.tokens)]).log())


def reply(chat, view, text, *, limit=200, budget=None, memory=None, prefix=()):
    params = TokenSampler(1.0, limit, tuple(chat.renderer.template.ends))
    sampler = LocalSampler(SimpleNamespace(engine=Parrot(chat.renderer.tokenizer, text)))
    request = Request(view=view, agent="a", memory=memory, prefix=prefix)
    return Actor(chat, sampler).generate([request], params, budget)[0]


def is_open(text, name):
    opens, closes = for_family(THOUGHT, name)
    turn = text.rpartition("QUESTION")[2]
    return turn.rfind(opens.strip()) > turn.rfind(closes.strip())


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def template(name):
    return Template(tokenizer_with(name), {"enable_thinking": True} if name.startswith("gemma4") else {})


def test_the_templates_are_found():
    assert {"gptoss", "gemma4", "qwen3_5_think", "glm5_3", "llama3_2", "mistral_large_4"} < set(NAMES)


def test_an_action_is_scored_where_the_answer_begins_and_ends_as_a_turn_does(name, template):
    chat, decode = Chat(Renderer(template), reason=False), template.tokenizer.decode
    prompt = decode(chat.prompt(LISTED).tokens)
    assert (prompt.count("RULES"), prompt.count("QUESTION")) == (1, 1)
    assert not is_open(prompt, name)
    assert prompt.endswith(for_family(HEADER, name))
    moves = chat.renderer.choices(LISTED.actions).sequences
    assert [decode(move) for move in moves] == [move + for_family(ENDING, name) for move in LISTED.actions]


def test_a_generated_reply_ends_with_the_turn_and_keeps_its_reasoning_private(name, template):
    chat, (opens, closes), ending = (
        Chat(Renderer(template), reason=True),
        for_family(THOUGHT, name),
        for_family(ENDING, name),
    )
    decode = template.tokenizer.decode
    thought = ("" if is_open(decode(chat.prompt(FREE).tokens), name) else opens) + "SECRET [1]"
    made = reply(chat, FREE, thought + closes + "ANSWER" + ending)
    assert (made.action, made.columns["reasoning"], made.columns["finish_reason"]) == ("ANSWER", "SECRET [1]", "stop")
    assert decode(made.columns["tokens"]).endswith("ANSWER" + ending)
    assert reply(chat, LISTED, thought + closes + "[10]" + ending).action == "10"
    assert reply(chat, LISTED, thought + ending).action is None
    later = decode(chat.prompt(LATER, made.memory).tokens).rpartition("QUESTION")[2].partition("NEXT")[0]
    assert later.count("ANSWER") == 1
    assert later.count(opens.strip()) <= 1
    assert "SECRET" not in later or opens.strip() in later.partition("SECRET")[0]  # it is dropped, or still a thought


@pytest.mark.parametrize("family", ["gptoss", "gemma4_v5", "mistral_large_4", "muse_glimmer", "inkling", "glm5_3"])
def test_a_thought_in_special_tokens_is_closed_kept_and_learnt_as_the_template_writes_it(family):
    tokenizer, (opens, closes) = tokenizer_with(family), for_family(THOUGHT, family)
    chat = Chat(Renderer(Template(tokenizer, {}, keep_reasoning=True)), reason=True)
    prompt, ending = chat.prompt(FREE), for_family(ENDING, family)
    thought = ("" if is_open(tokenizer.decode(prompt.tokens), family) else opens) + "SECRET"
    start, closing = tokenizer.encode(thought), tokenizer.encode(closes)
    made = reply(chat, FREE, thought + "x" * len(closing) + "ANSWER" + ending, budget=len(start))
    assert made.columns["tokens"] == tokenizer.encode(thought + closes + "ANSWER" + ending)
    assert (made.action, len(made.columns["forced_tokens"])) == ("ANSWER", len(closing))
    so_far = (*prompt.tokens, *tokenizer.encode(thought + closes + "ANSWER"))
    assert chat.prompt(LATER, made.memory).tokens[: len(so_far)] == so_far
    assert (
        *prompt.tokens,
        *chat.renderer.encode_reply(chat.renderer.convert_reply("<thought>SECRET</thought>ANSWER", prompt)),
    ) == so_far


@pytest.mark.parametrize("family", ["gptoss", "qwen3_8", "glm5_3", "nemotron_3_nano", "gemma4_v5", "laguna_v4"])
def test_a_history_is_what_the_template_writes_for_a_thought_and_an_answer(family):
    tokenizer, (opens, closes) = tokenizer_with(family), for_family(THOUGHT, family)
    chat = Chat(Renderer(Template(tokenizer, {})), reason=True)
    thought = ("" if is_open(tokenizer.decode(chat.prompt(FREE).tokens), family) else opens) + "SECRET"
    made = reply(chat, FREE, thought + closes + "ANSWER" + for_family(ENDING, family))
    messages = [{"role": m.role, "content": m.content} for m in [Message("system", "RULES"), *SAID]]
    messages[2] |= {"thinking" if family == "gptoss" else "reasoning_content": "SECRET"}
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(chat.prompt(LATER, made.memory).tokens) == expected


def test_a_budget_also_closes_a_thought_that_begins_after_it():
    chat = Chat(Renderer(Template(tokenizer_with("qwen3"), {})), reason=True)
    assert reply(chat, FREE, "<think>SECRET", budget=0, limit=7).columns["response"].startswith("<think>\n</think>\n\n")


@pytest.mark.parametrize(("family", "tail"), [("qwen3", "<think>\n\n</think>\n\n"), ("glm5_3", "<think></think>")])
def test_only_a_choice_switches_thinking_off(family, tail):
    chat = Chat(Renderer(Template(tokenizer_with(family), {})), reason=False)
    assert [chat.renderer.tokenizer.decode(chat.prompt(view).tokens).endswith(tail) for view in (LISTED, FREE)] == [
        True,
        False,
    ]


def test_a_reply_that_the_token_limit_cuts_is_invalid():
    chat, text = Chat(Renderer(Template(tokenizer_with("smollm2"), {})), reason=True), "I could [10], but"
    assert reply(chat, LISTED, text + "<|im_end|>", limit=len(text) + 1).action == "10"
    for view in (LISTED, FREE):
        cut = reply(chat, view, text + "<|im_end|>", limit=len(text))
        assert (cut.action, cut.columns["response"], cut.columns["finish_reason"]) == (None, text, "length")
        assert len(cut.columns["tokens"]) == len(cut.columns["token_logprobs"]) == len(text)
    forked = reply(chat, LISTED, text + "<|im_end|>", limit=len(text) + 1, prefix=chat.renderer.encode("A"))
    assert (forked.action, forked.columns["finish_reason"]) == (None, "length")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{% for m in messages %}{{ m.role }}{% endfor %}", "leaves out the text"),
        ("{% for m in messages %}<hm>{{ m.reasoning_content }}</hm>{{ m.content }}{% endfor %}", "<hm>REASONED</hm>"),
    ],
)
def test_a_template_that_cannot_be_played_is_refused(text, reason):
    tokenizer = tokenizer_with("smollm2")
    tokenizer.chat_template = text
    with pytest.raises(SparringError, match=reason):
        Template(tokenizer, {})


def test_rules_reach_a_template_that_skips_system_messages():
    tokenizer = tokenizer_with("smollm2")
    tokenizer.chat_template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    assert (
        tokenizer.decode(Chat(Renderer(Template(tokenizer, {})), reason=True).prompt(FREE).tokens)
        == "RULES\n\nQUESTION"
    )


@pytest.mark.parametrize(("family", "day"), [("llama3_2", "04 Mar 2021"), ("gptoss", "2021-03-04")])
def test_a_template_is_told_the_date(family, day):
    chat = Chat(Renderer(Template(tokenizer_with(family), {}, date="2021-03-04")), reason=True)
    assert day in chat.renderer.tokenizer.decode(chat.prompt(FREE).tokens)


def test_a_run_keeps_its_first_day(tiny, tmp_path, monkeypatch):
    def on(day):
        dates = SimpleNamespace(today=lambda: datetime.date(2021, 3, day), fromisoformat=datetime.date.fromisoformat)
        monkeypatch.setattr(template_module, "datetime", SimpleNamespace(date=dates))

    model, tokenizer = shutil.copytree(tiny(), tmp_path / "model"), train_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE
    tokenizer.save_pretrained(model)
    recipe = {"game": "kuhn", "policy": f"hf:{model}", "updates": 2, "episodes": 4, "steps_every": 1}
    recipe["evaluate"] = {"every": 0}
    on(4)
    sparring.train(recipe, out=tmp_path / "whole")
    sparring.train(recipe | {"updates": 1}, out=tmp_path / "broken")
    on(5)
    sparring.train(resume=tmp_path / "broken", settings={"updates": 2})
    steps = run_contents(tmp_path / "broken")["steps"]
    assert steps == run_contents(tmp_path / "whole")["steps"]
    assert {tokenizer.decode(row["prompt_tokens"])[:11] for rows in steps.values() for row in rows} == {"04 Mar 2021"}
    assert sparring.load_policy(f"hf:{model}(date=2021-03-06)").date == "2021-03-06"
