"""Whole games against `transformers serve` with a real model."""

import re
import subprocess
import sys
import time

import psutil
import pytest

import sparring
from sparring import SparringError, View
from sparring.steer.best_of_n import BestOfN
from tests.api.faulty import ask
from tests.helpers import REAL_MODEL
from tests.steer.words import Word

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real model")]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    log = tmp_path_factory.mktemp("serve") / "log"
    options = ["--host=127.0.0.1", "--port=0", "--device=cpu", "--dtype=float32", "--max-model-len=512"]
    with log.open("w") as output:
        command = [sys.executable, "-m", "transformers.cli.transformers", "serve", REAL_MODEL, *options]
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 600  # it may have to download the model
        while not (ready := re.search(r"running on (http://127\.0\.0\.1:\d+) ", log.read_text())):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield f"{ready[1]}/v1"
    finally:
        for member in [*process.children(recursive=True), process] if process.poll() is None else []:
            member.kill()
        process.wait()


def test_whole_games_and_a_rerun_from_the_cache(url):
    from tokenizers import Tokenizer

    spec = f"api:{REAL_MODEL}@{url}(max_tokens=8, temperature=0, history=true, input_price=1, output_price=3"
    spec += ", cache=true)"
    played, again = (sparring.play("kuhn", spec, episodes=2, invalid="random", max_cost=limit) for limit in (1, 0))
    assert played.results.outcomes() == {"finished": 2}
    assert played.returns["player_0"] == -played.returns["player_1"]
    tokenizer = Tokenizer.from_pretrained(REAL_MODEL)
    for row in played.steps.rows():
        chat = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in row["messages"])
        prompt = tokenizer.encode(f"{chat}<|im_start|>assistant\n").ids
        assert row["input_tokens"] == len(prompt)
        assert row["response"]
        assert row["invalid"] if row["finish_reason"] == "length" else row["output_tokens"] <= 8
        assert row["cost"] == pytest.approx((len(prompt) + 3 * row["output_tokens"]) / 1e6)
    assert again.steps["response"].tolist() == played.steps["response"].tolist()


def test_a_free_text_answer_a_full_context_and_a_wrong_name(url):
    policy = sparring.load_policy(f"api:{REAL_MODEL}@{url}(max_tokens=16, temperature=0)")
    assert "Paris" in ask(policy, View(observation="What is the capital of France?")).action
    assert "at most 512" in ask(policy, View(observation="word " * 600)).truncated
    with pytest.raises(SparringError, match=f"pinned to '{REAL_MODEL}'"):
        sparring.play("kuhn", f"api:other@{url}", episodes=2)


def test_a_steered_episode_needs_no_log_probabilities(url):
    class Last:
        def scores(self, ballots):
            [(_, self.tries)] = ballots
            return [range(len(self.tries))]

    end_at_once = {"2": 100.0}
    two_tokens = {"generation_config": '{"do_sample": true, "min_new_tokens": 2}', "logit_bias": end_at_once}
    base = {"kind": "api", "model": REAL_MODEL, "url": url, "temperature": 2, "send_seed": True}
    steered = BestOfN(base=base | {"max_tokens": 8, "extra_body": two_tokens}, scorer=(scorer := Last()), n=3)
    [row] = sparring.play(Word(listed=False), steered, episodes=1).steps.rows()
    assert row["action"] == scorer.tries[2].action != scorer.tries[0].action
    assert not any("logprob" in x.columns for x in scorer.tries)
    assert (row["calls"], row["input_tokens"]) == (3, 3 * scorer.tries[0].columns["input_tokens"])
