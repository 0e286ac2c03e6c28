"""A chat for each agent: its ids, its training sequences, its cache, and what a full context does."""

from itertools import pairwise

import pytest
import torch

import sparring
from sparring import Outcome, SparringError, View
from sparring.games import Message
from sparring.policies.lm.engines.decoder import Decoder
from tests.lm.test_paths_agree import objective, oracle, trained_a_little

THINKER = {"template_args": {"thinking": True}, "thinking_budget": 3, "max_new_tokens": 20}


class Talk:
    """Asks three questions, whatever the answers."""

    agents = ("a",)

    def start(self, seed):
        state = Talk()
        state.messages = [Message("user", f"Question {seed % 3}")]
        return state

    def to_act(self):
        return self.agents if len(self.messages) < 7 else ()

    def view(self, agent):
        return View(observation=self.messages[-1].content, messages=self.messages, rules="Win the pot.")

    def step(self, actions):
        self.messages += [Message("assistant", actions["a"]), Message("user", f"And card {len(self.messages)}?")]
        return Outcome(rewards={"a": len(actions["a"]) % 2})

    def forfeit(self, agents):
        return Outcome(terminated=True)


def terse(model, **settings):
    """Any token ends its reply, so none is cut."""
    policy = trained_a_little(model, max_new_tokens=2, **settings)
    policy._ends = range(len(policy._renderer.tokenizer))
    return policy


def turns(steps):
    """Each pair of consecutive rows of one agent."""
    rows = sorted(steps.rows(), key=lambda row: (row["episode"], row["agent"], row["turn"]))
    return [(a, b) for a, b in pairwise(rows) if (a["episode"], a["agent"]) == (b["episode"], b["agent"])]


def so_far(row):
    return row["prompt_tokens"] + row["tokens"][: -1 if row["finish_reason"] == "stop" else None]


def goes_on(first, second):
    return second["prompt_tokens"][: len(so_far(first))] == so_far(first)


@pytest.fixture
def computed(monkeypatch):
    """How many tokens each pass through the model has had."""
    sizes, run = [], Decoder.run
    monkeypatch.setattr(
        Decoder,
        "run",
        lambda self, tokens, *rest, **more: sizes.append(len(tokens)) or run(self, tokens, *rest, **more),
    )
    return sizes


def test_earlier_replies_keep_the_ids_that_were_sampled(tiny):
    policy = trained_a_little(tiny(), max_new_tokens=100)
    pairs = turns(sparring.play(Talk(), policy, episodes=12).steps)
    assert len(pairs) == 24
    assert all(goes_on(*pair) for pair in pairs)
    tokenizer = policy._renderer.tokenizer
    texts = [tokenizer.apply_chat_template(b["messages"], add_generation_prompt=True, tokenize=False) for _, b in pairs]
    assert [tokenizer.decode(b["prompt_tokens"]) for _, b in pairs] == texts
    assert any(tokenizer.encode(text) != b["prompt_tokens"] for text, (_, b) in zip(texts, pairs, strict=True))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"layers": 1, "token_budget": 30}),
        ("llama", {"kv_budget": 90}),
        ("llama", {"tuned": False}),
        ("llama", {"max_context": 75, "overflow": "drop-oldest"}),
        ("qwen3", {"layers": 2}),
        ("gpt2", {}),
    ],
    ids=str,
)
def test_carried_and_merged_turns_give_what_a_stock_model_gives_row_by_row(tiny, tmp_path, name, settings):
    policy = trained_a_little(tiny(name), mode="reason", **settings)
    with policy.learning():
        steps = sparring.play(Talk(), policy, episodes=6, group_size=2).steps
        logprobs, _, gradients = oracle(policy, tiny(name), steps.with_columns({"legal": [[]] * len(steps)}), tmp_path)
        for scores in policy.score(steps):
            torch.testing.assert_close(scores.logprob.cpu(), logprobs[scores.positions], atol=1e-4, rtol=0)
            objective(*scores).backward()
    sampled = torch.tensor([x for row in steps.rows() for x in row["token_logprobs"]])
    torch.testing.assert_close(sampled, logprobs, atol=1e-4, rtol=0)
    for key, weight in policy.weights().items():
        torch.testing.assert_close(weight.grad.cpu(), gradients[key], atol=1e-4, rtol=0)


def test_no_token_of_a_chat_is_computed_twice_in_play_or_in_training(tiny, computed):
    policy = trained_a_little(tiny(), token_budget=16)
    policy.forget()
    computed.clear()
    steps = sparring.play(Talk(), policy, episodes=1).steps
    last = steps.rows()[-1]
    length = len(last["prompt_tokens"]) + len(last["tokens"]) - 1
    assert sum(computed) == length
    computed.clear()
    list(policy.score(steps))
    assert computed == [length]


def test_the_carried_cache_ends_with_the_weights_that_made_it(tiny):
    policy, fresh = trained_a_little(tiny()), trained_a_little(tiny())
    sparring.play(Talk(), policy, episodes=2)
    with torch.no_grad():
        for weight in [*policy.weights().values(), *fresh.weights().values()]:
            weight += 0.1
    assert (
        sparring.play(Talk(), policy, episodes=2).steps.rows() == sparring.play(Talk(), fresh, episodes=2).steps.rows()
    )


@pytest.mark.parametrize("keep", [False, True])
def test_turns_are_one_sequence_only_where_the_template_keeps_the_thinking(tiny, computed, keep):
    policy = trained_a_little(tiny(), keep_reasoning=keep, **THINKER | {"thinking_budget": 0})
    policy._ends = [1]
    steps = sparring.play(Talk(), policy, episodes=1, retries=2).steps  # a reply that is cut is asked for again
    assert {goes_on(*pair) for pair in turns(steps)} == {keep}
    assert ("</think>" in policy._renderer.tokenizer.decode(steps["prompt_tokens"][-1])) == keep
    computed.clear()
    scored = sorted(pair for s in policy.score(steps) for pair in zip(s.positions, s.logprob.tolist(), strict=True))
    assert [x for _, x in scored] == pytest.approx([x for row in steps["token_logprobs"] for x in row], abs=1e-4)
    assert (sum(computed) == len(so_far(steps.rows()[-1])) - 1) == keep


def test_a_thinking_budget_closes_the_tag_with_tokens_that_get_no_gradient(tiny):
    policy = trained_a_little(tiny(), **THINKER)
    steps = sparring.play(Talk(), policy, episodes=8).steps
    closing = policy._renderer.tokenizer.encode("\n</think>\n\n")
    long = [row for row in steps.rows() if len(row["tokens"]) > 3]
    for row in long:
        assert row["forced_tokens"] == list(range(3, 3 + len(closing)))
        assert row["tokens"][3 : 3 + len(closing)] == closing
        answer = row["response"].rpartition("</think>")[2].strip()
        assert row["action"] == (answer if row["finish_reason"] == "stop" else None)
    assert {row["invalid"] for row in steps.rows() if row not in long} == {True}  # they ended while thinking
    [scores] = policy.score(sparring.Steps(long[:1]))
    scores.logprob[long[0]["forced_tokens"]].sum().backward()
    assert not any(weight.grad.any() for weight in policy.weights().values())
    assert scores.logprob.tolist() == pytest.approx(long[0]["token_logprobs"], abs=1e-4)
    with pytest.raises(SparringError, match="no room for an answer"):
        sparring.load_policy(f"hf:{tiny()}(thinking_budget=250)")


def test_a_full_context_ends_the_episode_with_its_reason(tiny):
    played = sparring.play(Talk(), terse(tiny(), max_context=64), episodes=4)
    assert {(r["outcome"], r["reason"]) for r in played.results.rows()} == {
        ("forfeit", "The context of 64 tokens is full.")
    }
    assert max(map(len, played.steps["prompt_tokens"])) <= 62


def test_dropping_old_turns_keeps_the_rules_and_the_question(tiny):
    policy = terse(tiny(), max_context=75, overflow="drop-oldest")
    played = sparring.play(Talk(), policy, episodes=1)
    assert played.results["outcome"].tolist() == ["finished"]
    said = [m["content"] for m in played.steps.rows()[-1]["messages"] if m["role"] != "assistant"]
    assert said == ["Win the pot.", played.steps["observation"][0], "And card 3?"]


@pytest.mark.parametrize("mode", ["choose", "reason"])
def test_one_model_as_both_agents_keeps_two_histories(tiny, mode):
    policy = trained_a_little(tiny(), history=True, mode=mode, max_new_tokens=4)
    steps = sparring.play("leduc", policy, episodes=3, invalid="random").steps
    assert all(goes_on(*pair) for pair in turns(steps))
    seen = {}
    for row in steps.rows():
        own = seen.setdefault((row["episode"], row["agent"]), [])
        assert [m["content"] for m in row["messages"] if m["role"] == "assistant"] == own
        own.append(row["response"])
    assert max(map(len, seen.values())) > 1
    with pytest.raises(SparringError, match="does not know its own probabilities"):
        sparring.exploit("kuhn", policy)


def test_a_retry_is_told_that_the_reply_was_not_valid(tiny):
    policy = trained_a_little(tiny(), history=True, mode="reason", max_new_tokens=2)
    first, second = sparring.play("kuhn", policy, episodes=1, retries=1).steps.rows()
    assert second["messages"][-1]["content"] == "That reply held no valid move.\n" + first["messages"][-1]["content"]
