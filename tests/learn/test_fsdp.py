"""A model that is sharded over processes of a real launcher, against one process."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file
from transformers import AutoModelForCausalLM

import sparring
from sparring.runs import Run
from tests.helpers import ROOT, finished, launch, run_contents
from tests.learn import launched, launched_fsdp
from tests.learn.test_data_parallel import (
    DATA,
    KUHN,
    ONE_MOVE,
    TWO,
    WRITING,
    assert_same_training,
    seen,
)
from tests.lm.test_paths_agree import trained_a_little

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fsdp")]
ALL = {"policy.lora_rank": 0}
TEXT = WRITING | {"learner.invalid_penalty": 1, "learner.kl_coef": 0.1}
RESUMED = ALL | TEXT | {"learner.betas": [0.9, 0.99], "learner.max_grad_norm": 0.01, "learner.optimism": 1}
ONCE = {"updates": 1}
COMPARED = {
    "adapter": {"learner.optimizer": "shampoo", "learner.estimator": "aapo", "evaluate.every": 1},
    "adapter-stale": TEXT | {"learner.sync_every": 2, "policy.gradient_checkpointing": True},
    "adapter-idle": ONE_MOVE | ONCE,
    "all": RESUMED,
    "all-idle": ALL | ONE_MOVE | ONCE,
    "tied": ALL | ONCE | {"model": "gpt2", "learner.estimator": "gae"},
    "top": ALL | DATA | {"policy.layers": 1, "learner.kind": "clone", "learner.l2": 0.01, "data.held_out": 0.3},
    "padded": ALL | ONCE | TEXT | {"model": "scaled-logits", "episodes": 4},
    "roles": ALL | ONCE | {"roles": {"player_0": {}, "player_1": {"policy": {"lora_rank": 2}}}},
}
COMPARED["top"] |= {"evaluate.every": 1, "evaluate.episodes": 2}
SHIPPED = {"8b": {}, "8b-all": ALL | {"max_staleness": 0}}
SMALL = {"updates": 2, "episodes": 2, "group_size": 2, "horizon.limits": [1], "policy.max_new_tokens": 4}
SMALL |= {"evaluate.every": 0, "learner.entropy_coef": 1, "learner.skip_constant_groups": False}
SMALL |= {"learner.learning_rate": 0.01}
BROKEN = {"forward": 1, "backward": 1, "gathering": 0}  # and the rank that it happens to


@pytest.fixture(scope="module")
def start(tiny, tmp_path_factory):
    """The arguments of a new run. Its adapter is not 0, so that both of its halves have a gradient."""
    trained_a_little(tiny(), layers=2).save(adapter := tmp_path_factory.mktemp("adapter"))

    def arguments(out, settings):
        settings = KUHN | {"fsdp": True} | settings
        model = tiny(settings.pop("model", "llama")) if "policy.lora_rank" in settings else str(adapter)
        return {"recipe": {"policy": {"kind": "hf", "model": model}}, "out": str(out), "settings": settings}

    return arguments


@pytest.fixture(scope="module")
def two(start, tiny, tmp_path_factory):
    """The folder in which two processes have run a script."""
    wide = ONCE | {"model": "wide-llama"}
    runs = {f"held-{n}": start(f"held-{n}", wide | {"policy.lora_rank": n}) | {"measure": True} for n in (0, 1)}
    runs |= {name: start(name, settings) for name, settings in COMPARED.items()}
    runs |= {name: start(name, ALL) | {"breaks": name} for name in BROKEN}
    runs["half"] = start("half", RESUMED | ONCE)
    runs["halted"] = start("halted", RESUMED | ONCE)
    runs["resumed"] = {"resume": "halted", "settings": {"updates": 2}}
    runs["joined"] = {"resume": "alone", "settings": {"updates": 2, "fsdp": True}}
    runs["mixed"] = start("mixed", COMPARED["all-idle"] | {"policy.dtype": "bfloat16", "learner.learning_rate": 1e-6})
    runs["swapping"] = start("swapping", ALL | {"learner.sync_every": 2})
    runs["direct"] = start("direct", {})
    runs["direct"]["settings"] = {"game": "kuhn", "fsdp": True, "learner": f"{launched_fsdp.__file__}:Direct"}
    with (
        chdir(folder := tmp_path_factory.mktemp("two")),
        pytest.MonkeyPatch.context() as patch,
        sparring.serve(f"hf:{tiny('qwen3')}", port=0, sampler=True) as url,
    ):
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        for name, settings in SHIPPED.items():
            served = {"policy.model": tiny("qwen3"), "policy.sampler": f"vllm:{url}"}
            runs[name] = {"recipe": "tool-8b", "out": name, "settings": SMALL | served | settings}
        runs["death"] = start("death", ALL) | {"breaks": "death"}
        sparring.train(**start("alone", RESUMED | ONCE | {"fsdp": False}))
        Path("runs.json").write_text(json.dumps(runs))
        done = finished(launch(*TWO, launched_fsdp.__file__, "runs.json"))
    assert done.stdout.split() == list(runs), done.stderr
    return folder


@pytest.mark.parametrize("name", COMPARED)
def test_two_shards_give_the_gradient_of_one_process(two, start, tmp_path, name):
    assert_same_training(seen(two, name), launched.observed(**start(tmp_path, COMPARED[name])))


def test_the_updates_ran_on_prefix_trees(two):
    assert [name for name in COMPARED if not seen(two, name, 1)["trees"]] == ["padded"]  # the second rank never plays


def test_the_shares_were_uneven_and_empty(two):
    for name in ("adapter-idle", "all-idle"):
        assert [first for first, _ in seen(two, name)["tokens"]] == [0]
        assert (seen(two, name)["padded"], seen(two, name, 1)["padded"]) == (1, 0)
    assert all(0 < first != second > 0 for first, second in seen(two, "all")["tokens"])
    assert seen(two, "all")["padded"] + seen(two, "all", 1)["padded"] > 0


@pytest.mark.parametrize("rank", [0, 1])
def test_each_rank_holds_half(two, tiny, rank):
    """Of the weights and the gradient before a step, and of the weights and Adam's two moments after it."""
    size = sum(weight.nbytes for weight in load_file(Path(tiny("wide-llama"), "model.safetensors")).values())
    assert [held / size for held in seen(two, "held-0", rank)["held"]] == pytest.approx([1, 1.5], abs=0.01)
    adapter = sum(x.nbytes for x in load_file(two / "held-1/checkpoints/000001/adapter_model.safetensors").values())
    before, after = seen(two, "held-1", rank)["held"]
    assert [(before - 2 * adapter) / size, (after - 3 * adapter) / size] == pytest.approx([0.5, 0.5], abs=0.01)


@pytest.mark.parametrize("name", ["held-0", "held-1"])
def test_the_checkpoint_plays_anywhere_as_the_policy_that_every_rank_gets(two, name):
    [expected] = sparring.load_policy(two / name).probabilities(launched_fsdp.ASK)
    assert [expected] != sparring.load_policy(f"{two / name}@0").probabilities(launched_fsdp.ASK)
    for rank in (0, 1):
        assert seen(two, name, rank)["plays"] == [pytest.approx(expected, abs=1e-6)]


def test_transformers_reads_the_trained_weights_and_their_tie(two):
    model = AutoModelForCausalLM.from_pretrained(Run(two / "tied").checkpoint().path)
    torch.testing.assert_close(dict(model.named_parameters()), seen(two, "tied")["weights"], atol=0, rtol=0)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_an_export_and_a_new_run_leave_the_shards_behind(two, tmp_path):
    sparring.export(two / "all", out=tmp_path / "export")
    sparring.train({"policy": str(two / "all")}, out=tmp_path / "run", settings=KUHN | {"updates": 0})
    assert [*tmp_path.glob("export/model.safetensors")]
    assert [*tmp_path.glob("run/inputs/*/model.safetensors")]
    assert not [*tmp_path.rglob("shard-*")]


def test_each_rank_writes_its_shard_and_nothing_is_pickled(two):
    checkpoint = Run(two / "all").checkpoint().path
    first, second = (load_file(file) for file in sorted((checkpoint / "learner.shards").iterdir()))
    name = "model.embed_tokens.weight"
    for key in (f"optimizer.{name}/exp_avg", f"reference.{name}"):
        assert len(first[key]) == len(second[key]) == len(seen(two, "all")["weights"][name]) / 2
    assert all(key.endswith("/step") for key in load_file(checkpoint / "learner.safetensors"))


def test_a_resume_with_as_many_ranks_is_exact(two):
    resumed, unbroken = run_contents(two / "halted"), run_contents(two / "all")
    # The order within a shard's header varies, so the tensors are compared and not the bytes.
    ours, theirs = ({name: load(x) for name, x in run.pop("weights").items()} for run in (resumed, unbroken))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert resumed == unbroken


def assert_ends_as_the_unbroken_run(run, two):
    """The second step depends on Adam's moments, the step before and the reference."""
    found, expected = (load_file(Run(x).checkpoint().path / "model.safetensors") for x in (run, two / "all"))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)  # a step is 1e-3
    assert Run(run).metrics()[-1] == pytest.approx(Run(two / "all").metrics()[-1], abs=1e-5, rel=1e-4)


def test_a_run_of_two_resumes_on_one_and_the_reverse(two, tmp_path):
    sparring.train(resume=shutil.copytree(two / "half", tmp_path / "run"), settings={"updates": 2})
    assert_ends_as_the_unbroken_run(tmp_path / "run", two)
    assert_ends_as_the_unbroken_run(two / "alone", two)


def test_a_run_of_two_resumes_on_three_under_accelerate_s_own_flag(two, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(two / "half", tmp_path / "run")
    command = ["-m", "sparring", "train", "--resume=run", "--set=updates=2", "--set=fsdp=false"]
    done = finished(launch("--use_fsdp", "--num_processes=3", *command))
    assert done.returncode == 0, done.stderr
    assert len(list((Run(run).checkpoint().path / "learner.shards").iterdir())) == 3
    assert_ends_as_the_unbroken_run(run, two)


def test_bfloat16_computes_on_float32_shards(two, tiny):
    mixed, [exact] = seen(two, "mixed"), seen(two, "all-idle")["gradients"]
    ours, theirs = (torch.cat([x.flatten() for x in each.values()]) for each in (*mixed["gradients"], exact))
    assert 1e-4 < (ours - theirs).norm() / theirs.norm() < 0.1
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (
        load_file(Path(x, "model.safetensors"))[name] for x in (tiny(), Run(two / "mixed").checkpoint().path)
    )
    assert (after - before).abs().median().item() == pytest.approx(1e-6, rel=0.02)  # which bfloat16 would round away


def test_the_shipped_recipe_trains_on_a_server_s_rollouts(two):
    for name in SHIPPED:
        assert seen(two, name).get("error") is None
        assert all(row["grad_norm"] > 0 for row in seen(two, name)["history"][1:])
        assert (seen(two, name)["connected"], seen(two, name, 1)["connected"]) == (1, 0)
    assert all(row["staleness_max"] <= 1 for row in seen(two, "8b")["history"][1:])
    assert all(row["ratio_gap"] < 1e-4 for row in seen(two, "8b-all")["history"][1:])  # so it got the gathered weights


@pytest.mark.parametrize(("name", "rank"), BROKEN.items())
def test_a_failure_between_collectives_reaches_every_rank(two, name, rank):
    assert f"Process {rank} of the launcher failed: None is left." in seen(two, name, 1 - rank)["error"]


def test_a_death_within_a_pass_ends_the_run(two):
    assert seen(two, "death")["error"].startswith("Another process of the launcher has died")
    assert Run(two / "death").checkpoint().update == 0


def test_what_needs_the_whole_model_on_one_rank_is_refused(two):
    assert seen(two, "swapping")["error"].startswith("With fsdp, learner.sync_every above 1 needs an adapter.")
    assert not (two / "swapping").exists()
    assert "only through the trainable model of `build_model`" in seen(two, "direct")["error"]
