"""Who plays what: separate and frozen roles, their rewards, a warm start and the turn limit."""

import re
from types import MappingProxyType

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import sparring
from sparring import Decision, Interrupted, Outcome, Request, SparringError, Steps, View
from sparring.cli.display import print_training
from sparring.runs import Run
from tests.helpers import ROOT, WITH_A_CHAT, run_contents
from tests.learn.test_resume import signal_at

TABLE = {"game": "kuhn", "policy": "trainable-table", "updates": 4, "episodes": 32, "learner": {"learning_rate": 0.3}}
ASK = [Request(view=View(observation="pot", actions=("pass", "bet")), agent="player_1")]


def steps_of(run, index=-1):
    return Steps.read(Run(run.path).step_files()[index])


def always_bet(view):
    return "bet"


def test_two_adapters_train_on_one_base_and_resume_exactly(tiny, tmp_path):
    roles = {"first": {"agents": ["player_0"]}, "player_1": {"policy": {"lora_rank": 2}, "learner": {"kl_coef": 0.1}}}
    recipe = TABLE | {"policy": f"hf:{tiny()}(layers=2)", "roles": roles, "learner": {"learning_rate": 0.01}}
    whole = sparring.train(recipe, out=tmp_path / "whole")
    assert min(whole.metrics["first/grad_norm"], whole.metrics["player_1/grad_norm"], whole.metrics["player_1/kl"]) > 0
    assert (whole.history[1]["player_1/kl"], "first/kl" in whole.metrics) == (0, False)
    assert {(row["agent"], row["policy"]) for row in steps_of(whole).rows()} == {
        ("player_0", "first"),
        ("player_1",) * 2,
    }

    one, other = (policy._model.network for policy in whole.policy.policies.values())
    frozen = [{w.data_ptr() for w in network.parameters() if not w.requires_grad} for network in (one, other)]
    assert frozen[0] == frozen[1]
    folders = [Run(whole.path).checkpoint().role(name).path for name in roles]
    ups = [[x for k, x in load_file(f / "adapter_model.safetensors").items() if "lora_B" in k] for f in folders]
    assert [({x.shape[1] for x in up}, all(x.any() for x in up)) for up in ups] == [({8}, True), ({2}, True)]

    apart = [f"{whole.path}(role={name})" for name in roles]
    for policies in ([whole.path], apart, [whole.policy]):
        assert sparring.exploit("kuhn", *policies).exploitability == pytest.approx(whole.metrics["exploitability"])
    assert set(sparring.play("kuhn", whole.path, episodes=4).steps["agent"]) == {"player_0", "player_1"}
    with pytest.raises(Interrupted):
        sparring.train(recipe, out=tmp_path / "stopped", progress=signal_at(1))
    assert run_contents(sparring.train(resume=tmp_path / "stopped").path) == run_contents(whole.path)


@pytest.mark.parametrize("rank", [8, 0])
def test_a_frozen_opponents_probabilities_never_move(tiny, tmp_path, rank):
    """It shares its base with the learner, which at rank 0 trains the very weights."""
    opponent = sparring.load_policy(f"hf:{tiny()}")
    before = opponent.probabilities(ASK)
    recipe = TABLE | {"policy": f"hf:{tiny()}(lora_rank={rank})", "roles": {"player_1": {"policy": opponent}}}
    trained = sparring.train(recipe | {"learner": {"learning_rate": 0.01}}, out=tmp_path)
    opponent.forget()
    assert opponent.probabilities(ASK) == before == sparring.load_policy(f"hf:{tiny()}").probabilities(ASK)
    assert trained.policy.probabilities(ASK)[0] != pytest.approx(before[0], abs=1e-3)
    seen = {}
    for row in (row for index in range(4) for row in steps_of(trained, index).rows()):
        assert row["trained"] == (row["agent"] == "player_0")
        if not row["trained"]:
            assert seen.setdefault((row["observation"], row["action"]), row["logprob"]) == pytest.approx(
                row["logprob"], abs=1e-5
            )


def test_against_a_frozen_player_the_score_is_the_return_and_nears_the_best_response(tmp_path):
    roles = {"player_1": {"policy": "tests.learn.test_roles:always_bet"}}
    trained = sparring.train(
        TABLE | {"roles": roles, "updates": 40, "episodes": 128, "evaluate": {"episodes": 3000, "every": 40}},
        out=tmp_path,
    )
    # With a king it wins 2, with a queen it breaks even, and with a jack it folds for 1.
    assert trained.metrics["score"] == trained.metrics["vs_self/return/player_0"] == pytest.approx(1 / 3, abs=0.08)
    assert sparring.train(resume=tmp_path, settings={"updates": 41}).metrics["update"] == 41


def test_the_report_tells_the_trained_seat_from_the_frozen_one(tmp_path, capsys):
    roles = {"house": {"agents": ["player_1"], "policy": "random"}}
    trained = sparring.train(TABLE | {"roles": roles, "updates": 1}, out=tmp_path)
    score = trained.metrics["value/player_0"]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert f"<dt>Score, from 0.125</dt><dd>{score:.3g}</dd>" in page
    assert re.findall(r"<figcaption>(Return.*?)<", page) == ["Return (exact)", "Return in training"]
    assert set(re.findall(r"<b>(player_.)</b>", page)) == {"player_0"}  # the strategy's cards
    assert set(re.findall(r'"agent":"player_1","policy":"(.*?)"', page)) == {"house"}
    print_training(trained.history)
    assert capsys.readouterr().out.splitlines()[1].split() == ["score", "0.1250", f"{score:.4f}"]


@pytest.mark.parametrize(("roles", "name"), [({}, "learner"), ({"opener": {"agents": ["player_0"]}}, "opener")])
def test_the_only_trained_role_goes_by_its_name(tmp_path, roles, name):
    recipe = TABLE | {"roles": roles | {"player_1": {"policy": "random"}}, "updates": 1}
    trained = sparring.train(recipe, out=tmp_path)
    assert sparring.exploit("kuhn", f"{tmp_path}(role={name})", "random").values["player_0"] == trained.metrics["score"]
    with pytest.raises(SparringError, match=f"Unknown trained role .* 'player_1'. Known: {name}"):
        sparring.load_policy(f"{tmp_path}(role=player_1)")


class Heckled:
    """The speaker gets 1, whatever is said."""

    agents, cast = ("speaker", "heckler"), MappingProxyType({"heckler": "random"})

    def start(self, seed):
        return Heckled()

    def to_act(self):
        return self.agents

    def view(self, agent):
        return View(observation="", actions=("boo", "clap"))

    def step(self, actions):
        return Outcome(rewards={"speaker": 1}, terminated=True)


def test_a_trained_seat_of_the_cast_does_not_dilute_the_score(tmp_path):
    recipe = TABLE | {"game": Heckled, "roles": {"heckler": {}}, "rewards": {"heckler": {"speaker": -1}}, "updates": 1}
    assert sparring.train(recipe, out=tmp_path).metrics["score"] == 1


def test_a_teachers_cost_is_logged(tmp_path):
    class Paid:
        def act(self, requests):
            return [Decision("bet", columns={"cost": 0.25, "response": "[bet]"}) for _ in requests]

    recipe = TABLE | {"warm_start": {"teacher": Paid(), "updates": 1}, "updates": 1}
    assert sparring.train(recipe, out=tmp_path).metrics["cost"] == 32 * 2 * 0.25


def test_a_role_is_trained_on_its_own_reward_and_judged_by_the_games(tmp_path):
    rewards = {"player_1": {"player_0": 1.0, "player_1": -0.5}}  # it wants to lose
    trained = sparring.train(TABLE | {"rewards": rewards, "updates": 30, "episodes": 128}, out=tmp_path)
    steps = steps_of(trained, 0)
    first, second = (
        np.bincount(steps["episode"], steps["reward"] * (steps["agent"] == a)) for a in ("player_0", "player_1")
    )
    assert second.tolist() == (1.5 * first).tolist()
    assert trained.history[1]["return/player_1"] == pytest.approx(-first.mean())
    assert trained.metrics["value/player_1"] < -0.8


def test_a_reward_can_weigh_a_metric(tmp_path):
    from tests.play.test_runner import Bonus

    recipe = TABLE | {"game": Bonus(), "rewards": {"a": {"a": 1, "left": 10}}, "updates": 1, "episodes": 1}
    assert steps_of(sparring.train(recipe, out=tmp_path))["reward"].tolist() == [20, -18, 6]


def test_the_turn_limit_follows_its_schedule_and_evaluation_does_not(tmp_path):
    horizon = {"limits": [2, 3, 5], "every": 2}
    recipe = TABLE | {
        "game": "connect-four",
        "horizon": horizon,
        "updates": 7,
        "episodes": 2,
        "evaluate": {"episodes": 9},
    }
    trained = sparring.train(recipe, out=tmp_path)
    assert [len(steps_of(trained, index)) // 2 for index in range(7)] == [2, 2, 3, 3, 5, 5, 5]
    assert trained.metrics["vs_random/stderr"] > 0


def test_a_warm_start_copies_the_teacher_and_is_then_the_reference(tmp_path):
    recipe = TABLE | {"warm_start": {"teacher": always_bet, "updates": 20}, "updates": 22}
    recipe["learner"] = {"learning_rate": 0.3, "kl_coef": 0.1}
    whole = sparring.train(recipe, out=tmp_path / "whole")
    assert whole.history[1]["loss"] == pytest.approx(np.log(2))
    assert whole.history[20]["exploitability"] == pytest.approx(
        sparring.exploit("kuhn", "random").exploitability, abs=0.2
    )
    assert set(sparring.play("kuhn", f"{whole.path}@20", episodes=5).steps["action"]) == {"bet"}
    assert whole.history[21]["kl"] == 0
    with pytest.raises(Interrupted):
        sparring.train(recipe, out=tmp_path / "stopped", progress=signal_at(9))
    assert run_contents(sparring.train(resume=tmp_path / "stopped").path) == run_contents(whole.path)


def test_a_warm_start_gives_a_model_the_loss_of_plain_fine_tuning(tiny, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    settings = {"policy.model": tiny(), "policy.layers": 1, "updates": 1, "episodes": 8, "evaluate.every": 0}
    trained = sparring.train("phantom-lm", out=tmp_path, settings=settings | {"policy.max_new_tokens": 30})
    model, tokenizer, losses = AutoModelForCausalLM.from_pretrained(tiny()), AutoTokenizer.from_pretrained(tiny()), []
    for row in steps_of(trained).rows():
        assert tokenizer.decode(row["tokens"]) == row["action"] + "<|end|>"
        logits = model(torch.tensor([row["prompt_tokens"] + row["tokens"]])).logits[
            0, len(row["prompt_tokens"]) - 1 : -1
        ]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(row["tokens"]), reduction="none").tolist()
    assert trained.metrics["loss"] == pytest.approx(np.mean(losses), abs=1e-4)
    assert trained.metrics["teacher_return/player_0"] == 1


def test_the_reference_of_a_run_that_starts_from_an_adapter_is_that_adapter(tiny, tmp_path):
    recipe = TABLE | {"policy": f"hf:{tiny()}", "updates": 1, "learner": {"learning_rate": 0.005, "kl_coef": 0.1}}
    start = sparring.train(recipe, out=tmp_path / "start")
    again = sparring.train(recipe | {"policy": str(start.path)}, out=tmp_path / "again")
    assert again.metrics["kl"] == pytest.approx(0, abs=1e-6)
    assert sparring.train(resume=again.path, settings={"updates": 2}).metrics["kl"] > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("recipe", WITH_A_CHAT)
def test_each_recipe_with_a_chat_runs_on_a_tiny_model(tiny, tmp_path, recipe):
    settings = {"policy.model": tiny("qwen3"), "policy.layers": 2, "policy.max_new_tokens": 16, "updates": 2}
    settings |= {
        "episodes": 8,
        "evaluate.episodes": 1,
        "learner.entropy_coef": 0.1,
        "learner.skip_constant_groups": False,
    }
    if recipe == "mars-generalist":
        settings |= {"episodes": 3, "policy.thinking_budget": 2, "invalid": "random", "max_turns": 4}
    if recipe == "tool-8b":  # stale rows would have a gap. test_fsdp.py runs it as it is
        settings |= {"max_staleness": 0}
    if recipe == "phantom-lm":
        settings |= {"warm_start.updates": 1}
    metrics = sparring.train(recipe, out=tmp_path, settings=settings).metrics
    assert metrics["grad_norm"] > 0
    assert metrics["ratio_gap"] < 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"roles": {"player_2": {}}}, "roles.player_2.agents: Unknown agent 'player_2'"),
        ({"roles": {"player_0": {}, "x": {"agents": ["player_0"]}}}, "Two roles play player_0"),
        ({"roles": {"player_0": {"trian": False}}}, "Did you mean 'roles.player_0.train'"),
        ({"roles": {"player_0": {"policy": "random", "train": True}}}, "random cannot be trained"),
        ({"roles": {"x": {"agents": ["player_0", "player_1"], "policy": "random"}}}, "nothing to train"),
        ({"roles": {"../x": {"agents": ["player_0"]}}}, "should match pattern"),
        ({"policy": None}, "needs a `policy`"),
        ({"rewards": {"player": {}}}, "Unknown agent in rewards: 'player'"),
        ({"rewards": {"player_0": {"chips": 1}}}, "Unknown agent or metric in rewards.player_0: 'chips'"),
        ({"horizon": {"limits": [], "every": 1}}, "horizon.limits"),
        ({"warm_start": {"teacher": "bot:solver", "updates": 1}}, "Unknown bot for kuhn"),
    ],
)
def test_bad_settings(tmp_path, changes, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(TABLE | changes, out=tmp_path)


def test_the_guides_two_roles_agree_on_a_code(tmp_path):
    guides = (ROOT / "docs/how-to/roles.md").read_text("utf-8") + (ROOT / "docs/how-to/pools.md").read_text("utf-8")
    for file in (ROOT / "examples/roles").glob("*.*"):
        assert file.read_text() in guides
    assert sparring.train(ROOT / "examples/roles/hint.toml", out=tmp_path).metrics["score"] > 0.9  # chance is 1/5
