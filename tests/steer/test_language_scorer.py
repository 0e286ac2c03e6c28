"""`step-q` and `log-ratio` with a tiny language model as the scorer."""

from math import log

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import sparring
from sparring import Decision, Request, Steps
from sparring.learn.optim import Optimizer
from sparring.runs import Run
from sparring.steer.scorer import Ballot
from tests.networks.toys import assert_resumes_exactly
from tests.steer.words import WORDS, Word


class Speaker:
    def act(self, requests):
        return [Decision(WORDS[request.seed % 3]) for request in requests]


def scores(policy, game):
    ballot = Ballot(Request(view=game.start(0).view("a"), agent="a"), [*map(Decision, WORDS)])
    return policy.scored([ballot])[0]


def plain_logprob(network, columns, rivals):
    """Token by token. A listed action is renormalised over the tokens that lead to one of its `rivals`."""
    prompt, tokens, total = [*columns["prompt_tokens"]], [*columns["tokens"]], 0
    logits = network(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :]
    for place, token in enumerate(tokens):
        allowed = sorted({x[place] for x in rivals if [*x[:place]] == tokens[:place]}) if rivals else slice(None)
        total += logits[place, token] - logits[place, allowed].logsumexp(0)
    return total


@pytest.mark.parametrize("listed", [True, False], ids=["listed moves", "free text"])
def test_it_starts_at_ln_2_follows_the_plain_gradient_and_learns(tiny, tmp_path, monkeypatch, listed):
    game, gradients, step = Word(listed), {}, Optimizer.step
    model = f"hf:{tiny()}(layers=1, token_budget=8)"  # so small that the actions of a pair are in two passes
    recipe = {
        "game": game,
        "policy": {
            "kind": "best-of-n",
            "base": Speaker(),
            "scorer": {"kind": "log-ratio", "model": model, "beta": 0.5},
        },
        "learner": {"kind": "step-q", "iterations": 3, "learning_rate": 0.01},
        "evaluate": {"every": 0},
    }

    def watched(self, *arguments):
        gradients.update({name: weight.grad.clone() for name, weight in self._weights().items()})
        return step(self, *arguments)

    monkeypatch.setattr(Optimizer, "step", watched)
    settings = {"updates": 2, "episodes": 6, "checkpoint_every": 1}
    run = sparring.train(recipe, out=tmp_path, settings=settings)
    assert run.history[1]["loss"] == pytest.approx(log(2), abs=1e-5)

    learnt = AutoPeftModelForCausalLM.from_pretrained(Run(tmp_path).checkpoint("1").path / "scorer", is_trainable=True)
    frozen, reader = AutoModelForCausalLM.from_pretrained(tiny()), sparring.load_policy(model)
    said = {word: reader.follow(Request(view=game.view("a"), agent="a"), word).columns for word in WORDS}
    rivals = [x["tokens"] for x in said.values()] if listed else None
    q = {x: 0.5 * (plain_logprob(learnt, said[x], rivals) - plain_logprob(frozen, said[x], rivals)) for x in WORDS}
    pairs = Steps.read(Run(tmp_path).step_files()[-1]).rows()
    loss = -sum(torch.sigmoid(q[pair["action"]] - q[pair["rejected"]]).log() for pair in pairs) / len(pairs)
    loss.backward()
    assert run.metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert len(gradients) == 14  # A and B of the top layer's seven
    for name, gradient in gradients.items():
        assert gradient.any()
        torch.testing.assert_close(gradient, learnt.base_model.model.get_parameter(name).grad, atol=1e-5, rtol=1e-3)

    jack, queen, king = scores(run.policy, game)
    assert king > max(jack, queen)


def test_the_recipe_resumes_exactly_and_an_actiond_run_scores_the_same(tiny, tmp_path):
    model = f"hf:{tiny()}(layers=1)"
    settings = {"policy.base": "random", "policy.scorer.model": model, "updates": 3, "episodes": 3, "steps_every": 1}
    settings |= {"learner.iterations": 8, "learner.gradient_steps": 2, "learner.batch_size": 2, "evaluate.every": 0}
    whole = assert_resumes_exactly(tmp_path, "shop-step-q-lm", settings)
    view = sparring.load_game("shop(split=test)").start(0).view("player_0")
    ballots = [Ballot(Request(view=view, agent="player_0"), [*map(Decision, view.actions)])]
    [expected] = whole.policy.scored(ballots)
    (tmp_path / "moved").rename(tmp_path / "again")
    assert len(set(expected)) == 4
    assert sparring.load_policy(tmp_path / "again", "shop").scored(ballots) == [pytest.approx(expected, abs=1e-4)]
