import re

from sparring import Decision
from sparring.games import ToolCall
from sparring.games.messages import write_action

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
ADD = {"name": "add", "description": "Add two numbers.", "parameters": NUMBERS}
TOOLS = [{"type": "function", "function": ADD}]


def user(text):
    return [{"role": "user", "content": text}]


def say(client, text, model="any", **options):
    return client.chat.completions.create(model=model, messages=user(text), **options).choices[0].message.content


def adder(view):
    """Calls `add` on the question's two numbers, and then gives the result."""
    if len(view.messages) == 1:
        a, b = map(int, re.findall(r"\d+", view.messages[0].content)[-2:])
        return write_action("", [ToolCall("add", {"b": b, "a": a})])
    result = re.findall(r"\d+", view.messages[-1].content)[-1]
    if any(tool.name == "final_answer" for tool in view.tools):
        return write_action("", [ToolCall("final_answer", {"answer": result})])
    return result


class Echo:
    """Says its last message again in capitals, and keeps the batches that it was given."""

    def __init__(self):
        self.batches = []

    def act(self, requests):
        self.batches.append(list(requests))
        return [Decision(request.view.messages[-1].content.upper()) for request in requests]


class Scripted:
    """A sampler that gives these replies in turn, one character to a token, which no tokenizer would do."""

    def __init__(self, tokenizer, *replies):
        self.replies = [[*(t for letter in text for t in tokenizer.encode(letter)), 1] for text in replies]
        self.prompts = []

    async def generate(self, prompt, params):
        from sparring.policies.lm.samplers import Completion

        whole = self.replies[len(self.prompts) % len(self.replies)]
        self.prompts.append(list(prompt))
        tokens = whole[: params.max_tokens]
        reason = "stop" if tokens == whole else "length"
        return Completion(tokens=tokens, logprobs=[-1.0] * len(tokens), finish_reason=reason, version=0)

    async def logprobs(self, prompt, continuations):
        raise NotImplementedError

    def set_weights(self, weights, version):
        raise NotImplementedError


def scripted_model(folder, *replies, **settings):
    """A tiny model that says these replies, and its sampler."""
    import json
    import shutil
    import tempfile
    from pathlib import Path

    from transformers import AutoTokenizer

    import sparring

    sampler = Scripted(AutoTokenizer.from_pretrained(folder), *replies)
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        Path(copy, "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))  # a tiny one has many ends
        return sparring.load_policy({"kind": "hf", "model": copy, "sampler": sampler, **settings}), sampler
