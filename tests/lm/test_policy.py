from collections import Counter

import pytest
import torch
from numpy.testing import assert_allclose

import sparring
from sparring import Request, SparringError, View
from sparring.policies.chat.conversation import Chat, read_reply
from sparring.policies.chat.renderer import Renderer
from sparring.policies.chat.template import Template
from sparring.policies.lm.engines.base import Sample, TokenSampler
from sparring.policies.softmax import log_distribution, logprob_and_entropy

CELLS = [str(cell) for cell in range(9)]


def ask(count=1, actions=("1", "10", "2")):
    return [Request(view=View(observation="pot", actions=actions), agent="a", seed=seed) for seed in range(count)]


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        ("not [0], rather [8]", "8"),
        ("<think>maybe [3]", None),
        ("<think>maybe [3]</think> I pass", None),
        ("<think>maybe [3]</think> [ 4 ].", "4"),
        ("There are 8 free cells", None),
        ("[10]", None),
        ("[3], no, [10]", None),
        ("3]", None),
        ("", None),
    ],
)
def test_the_action_is_the_last_marked_answer(reply, move):
    assert read_reply(reply, CELLS)[0] == move


def test_other_shapes_of_reply():
    assert read_reply("I hold the king. [BET]", ["pass", "bet"]) == ("bet", "I hold the king.")
    assert read_reply("[take [a]]", ["a", "take [a]"])[0] == "take [a]"
    assert read_reply("<think>SECRET</think> hello", None) == ("hello", "SECRET")
    assert read_reply("the template opened it</think>hello", None) == ("hello", "the template opened it")
    assert read_reply("I will. [THINK]", ["THINK", "ACT"]) == ("THINK", "I will.")
    assert read_reply("<think>a</thought> SECRET", None)[0] is None
    assert read_reply("<think>a</think>Write <thought>.", None) == ("Write <thought>.", "a")
    assert read_reply('<|channel|>commentary to=functions.f<|message|>{"a": 1}', None)[0] is None


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("<thought>", "</thought>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "\n<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_is_never_part_of_the_action(before, after):
    assert read_reply(f"{before}SECRET [3]{after}I say [4]", None) == ("I say [4]", "SECRET [3]")
    assert read_reply(f"{before}SECRET [3]{after}I say [4]", CELLS) == ("4", "SECRET [3]")
    assert read_reply(f"{before}SECRET [3]{after}I pass", CELLS)[0] is None
    assert read_reply(f"{before}SECRET [3]", None) == (None, "SECRET [3]")


@pytest.mark.parametrize(
    ("logits", "temperature", "expected"),
    [([2, 1, 0.0], 1, -0.407606), ([2, 1, 0.0], 0.5, -0.142932), ([2, 1, -torch.inf], 1, -0.313262)],
)
def test_temperature_and_mask_shape_the_distribution(logits, temperature, expected):
    logits = torch.tensor([logits], requires_grad=True)
    logprob, entropy = logprob_and_entropy(log_distribution(logits, temperature), torch.tensor([0]))
    assert logprob.item() == pytest.approx(expected, abs=1e-6)
    entropy.backward()
    assert entropy.isfinite().all()
    assert logits.grad.isfinite().all()


def test_the_sampler_draws_from_the_softmax():
    samples = [Sample((), seed) for seed in range(4000)]
    TokenSampler(1.0, 5, (2,)).extend(samples, torch.tensor([0.6, 0, 0.1, 0.3]).log().expand(4000, 4))
    counts = Counter(sample.tokens[0] for sample in samples)
    assert_allclose([counts[token] / 4000 for token in range(4)], [0.6, 0, 0.1, 0.3], atol=0.025)
    assert {(s.tokens[0], s.finish_reason) for s in samples} == {(0, None), (2, "stop"), (3, None)}


def test_choose_draws_what_its_probabilities_say(tiny):
    policy = sparring.load_policy(f"hf:{tiny()}(temperature=2)")
    [chances] = policy.probabilities(ask())
    counts = Counter(decision.action for decision in policy.act(ask(4000)))
    assert min(chances) > 0.05  # `1` is possible although `10` starts with it
    assert_allclose([counts[move] / 4000 for move in ("1", "10", "2")], chances, atol=0.025)


def test_a_reply_keeps_its_end_token_and_a_cut_one_gets_none(tiny):
    policy = sparring.load_policy(f"hf:{tiny()}(mode=reason, max_new_tokens=5)")
    rows = [decision.columns for decision in policy.act(ask(40))]
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}
    for row in rows:
        ends = [token in (1, *range(130, 190)) for token in row["tokens"]]
        assert ends == ([False] * 5 if row["finish_reason"] == "length" else [False] * (len(ends) - 1) + [True])
        assert len(row["token_logprobs"]) == len(ends)


def test_play_follows_the_new_weights_and_a_snapshot_the_old(tiny, tmp_path):
    policy = sparring.load_policy(f"hf:{tiny()}(layers=1)")
    policy.start_training(0)
    before = policy.probabilities(ask())
    policy.save(tmp_path / "old")
    snapshot = sparring.load_policy(f"hf:{tmp_path / 'old'}")
    with torch.no_grad():
        for weight in policy.weights().values():
            weight += 0.1
    policy.save(tmp_path / "new")
    assert policy.probabilities(ask()) == sparring.load_policy(f"hf:{tmp_path / 'new'}").probabilities(ask())
    assert policy.probabilities(ask())[0] != pytest.approx(before[0], abs=1e-3)
    assert snapshot.probabilities(ask()) == before


@pytest.mark.parametrize("mode", ["choose", "reason"])
def test_temperature_0_plays_but_does_not_train(tiny, mode):
    policy = sparring.load_policy(f"hf:{tiny()}(temperature=0, mode={mode}, max_new_tokens=4)")
    assert len({tuple(decision.columns["tokens"]) for decision in policy.act(ask(8))}) == 1
    with pytest.raises(SparringError, match="temperature 0"):
        policy.start_training(0)


def test_a_template_without_a_system_role_still_gets_the_rules(tiny):
    tokenizer = sparring.load_policy(f"hf:{tiny()}")._renderer.tokenizer
    tokenizer.chat_template = (
        "{% if messages|length > 1 %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}"
    )
    prompt = Chat(Renderer(Template(tokenizer, {})), reason=True).prompt(
        View(observation="Your turn", rules="Be kind.")
    )
    assert tokenizer.decode(prompt.tokens) == "Be kind.\n\nYour turn"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("mode=guess", "mode: input should be 'choose' or 'reason'"),
        ("layers=9", "only 3"),
        ("lora_targets=[qproj]", "Did you mean 'q_proj'"),
        ("device=abacus", "Cannot use the device 'abacus'"),
        ("mode=reason, max_new_tokens=9999", "do not fit the 2048 positions"),
    ],
)
def test_bad_settings(tiny, settings, message):
    def use():
        policy = sparring.load_policy(f"hf:{tiny()}({settings})")
        policy.start_training(0)
        policy.act(ask())

    with pytest.raises(SparringError, match=message):
        use()


def test_encoded_actions_score_as_the_probabilities_of_all_legal_actions(tiny):
    policy, [request] = sparring.load_policy(f"hf:{tiny()}"), ask()
    [decision], actions = policy.act([request]), request.view.actions
    rows = [{"episode": i, "reward": 0.0, **decision.columns, "action": action} for i, action in enumerate(actions)]
    steps = policy.encode_actions(sparring.Steps(rows))
    logprobs = torch.zeros(sum(map(len, steps["tokens"])))
    for scores in policy.score(steps):
        logprobs[scores.positions] = scores.logprob
    chances = [part.sum().exp() for part in logprobs.split([len(tokens) for tokens in steps["tokens"]])]
    assert_allclose(chances, policy.probabilities([request])[0], rtol=1e-4)
    assert "token_logprobs" not in steps
