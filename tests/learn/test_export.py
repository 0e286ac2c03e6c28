"""Exports are loaded by Transformers and PEFT alone, with the code that their own cards show."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import sparring
from sparring import Request, SparringError, Steps, View
from sparring.runs import Run
from tests.helpers import REAL_MODEL, cli_here

pytestmark = pytest.mark.xdist_group("export")
KUHN = {"game": "kuhn", "updates": 3, "episodes": 16, "learner": {"learning_rate": 0.01}, "evaluate": {"every": 2}}
WITHOUT_SPARRING = """
import json, os, re, sys
sys.modules["sparring"] = None
found = []
for folder in sys.argv[1:]:
    os.chdir(folder)
    exec(re.search(r"```python\\n(.*)```", open("README.md").read(), re.DOTALL)[1], names := {})
    found.append(names["probabilities"])
print(json.dumps(found))
"""
export_quoting = partial(sparring.export, quote_prompt=True)


def run_card(folder):
    with chdir(folder):
        exec(re.search(r"```python\n(.*)```", Path("README.md").read_text(), re.DOTALL)[1], names := {})
    return names


def as_sparring_plays(policy, run, role="learner"):
    """In the first view of that role in the run's last steps."""
    row = next(row for row in Steps.read(Run(run).step_files()[-1]).rows() if row["policy"] == role)
    view = View(rules=sparring.load_game("kuhn").rules, observation=row["observation"], actions=row["legal"])
    [chances] = sparring.load_policy(policy).probabilities([Request(view=view, agent=row["agent"])])
    return pytest.approx(dict(zip(row["legal"], chances, strict=True)), abs=1e-5)


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    recipe = KUHN | {"policy": f"hf:{tiny()}(layers=2, temperature=0.7)", "checkpoint_every": 1}
    return sparring.train(recipe, out=tmp_path_factory.mktemp("export") / "run", settings={"learner.estimator": "gae"})


@pytest.mark.slow
def test_plain_transformers_gives_the_same_probabilities(run, tmp_path):
    before = as_sparring_plays(run.policy, run.path)
    folders = [export_quoting(run.path, out=tmp_path / str(merge), merge=merge).path for merge in (False, True)]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_SPARRING, *folders], text=True)
    adapter, merged = json.loads(printed.splitlines()[-1])
    assert adapter == before
    assert merged == before
    assert abs(merged["bet"] - as_sparring_plays(f"{run.path}@0", run.path).expected["bet"]) > 0.01
    assert merged == as_sparring_plays(str(run.path), run.path)  # merging has not touched the base that is in memory
    assert merged == as_sparring_plays(f"hf:{folders[1]}(temperature=0.7)", run.path)
    common = {"README.md", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    files = [{path.name for path in folder.iterdir()} - common - {"sparring.json"} for folder in folders]
    assert files == [
        {"adapter_config.json", "adapter_model.safetensors", "inputs"},
        {"config.json", "model.safetensors"},
    ]


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(("name", "settings"), [("gpt2", ""), ("qwen3", "lora_rank=0")], ids=["tied", "whole"])
def test_other_models(tiny, tmp_path, name, settings, merge):
    trained = sparring.train(KUHN | {"policy": f"hf:{tiny(name)}({settings})", "updates": 1}, out=tmp_path / "run")
    exported = export_quoting(trained.path, out=tmp_path / "model", merge=merge)
    assert (exported.adapter, exported.base_model) == (not merge and not settings, tiny(name))
    assert run_card(exported.path)["probabilities"] == as_sparring_plays(trained.policy, trained.path)


@pytest.mark.filterwarnings("ignore:.*(tie|embedding|fan_in_fan_out)")
def test_an_adapter_on_a_tied_head_leaves_the_embeddings_alone(tiny, tmp_path):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(tiny("gpt2"))
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["lm_head"], init_lora_weights=False)
    get_peft_model(base, config).save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    trained = sparring.train(KUHN | {"policy": f"hf:{tmp_path / 'theirs'}", "updates": 1}, out=tmp_path / "run")
    names = run_card(export_quoting(trained.path, out=tmp_path / "model", merge=True).path)
    assert names["probabilities"] == as_sparring_plays(trained.policy, trained.path)
    assert torch.equal(names["model"].get_input_embeddings().weight, base.get_input_embeddings().weight)


def test_one_of_several_roles(tiny, tmp_path):
    roles = {"player_0": {}, "player_1": {"learner": {"estimator": "grpo"}}}
    recipe = KUHN | {"policy": f"hf:{tiny()}", "roles": roles, "updates": 1, "group_size": 4}
    path = sparring.train(recipe, out=tmp_path / "run").path
    with pytest.raises(SparringError, match=r"roles player_0, player_1\. Name one: '.*run\(role=player_0\)'"):
        sparring.export(path, out=tmp_path / "model")
    with pytest.raises(SparringError, match=r"Write RUN\(role=player_1\)"):
        sparring.export(path / "checkpoints/000001/roles/player_1", out=tmp_path / "model")
    folder = export_quoting(one := f"{path}@1(role=player_1)", out=tmp_path / "model").path
    assert run_card(folder)["probabilities"] == as_sparring_plays(one, path, "player_1")
    assert re.search(r"to play `player_1`.*`estimator=grpo`", (folder / "README.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("merge", [False, True])
def test_a_model_that_generates_is_sampled_as_in_training(tiny, tmp_path, merge):
    policy = f"hf:{tiny()}(mode=reason, max_new_tokens=6, temperature=0.5, template_args={{thinking=true}})"
    trained = sparring.train(KUHN | {"policy": policy, "updates": 1, "evaluate": {"every": 0}}, out=tmp_path / "run")
    names = run_card(export_quoting(trained.path, out=tmp_path / "model", merge=merge).path)
    assert names["prompt"] == Steps.read(Run(trained.path).step_files()[-1]).rows()[0]["prompt_tokens"]
    model, prompt = names["model"], torch.tensor([names["prompt"]])
    drawn = model.generate(
        prompt, generation_config=names["settings"], output_scores=True, return_dict_in_generate=True
    )
    torch.testing.assert_close(drawn.scores[0], model(prompt).logits[:, -1] / 0.5)  # the base asks for top-k


def test_the_card_has_the_figures_of_its_own_checkpoint(run, tmp_path):
    done = cli_here("export", f"{run.path}@2", "-o", tmp_path / "two", "--json")
    assert json.loads(done.stdout).items() >= {"path": str(tmp_path / "two"), "update": 2, "adapter": True}.items()
    before, after = (sparring.exploit("kuhn", f"{run.path}@{update}").exploitability for update in (0, 2))
    card = (tmp_path / "two/README.md").read_text()
    assert f"| `exploitability` | {before:.4g} | {after:.4g} |" in card
    assert "| game | `kuhn` |" in card
    assert "add --merge" in cli_here("export", f"{run.path}@1", "-o", tmp_path / "one").stdout
    assert "no evaluation of this checkpoint" in (tmp_path / "one/README.md").read_text()
    best = max((row for row in run.history if "score" in row), key=lambda row: row["score"])
    assert sparring.export(f"{run.path}@best", out=tmp_path / "best").update == best["update"]


@pytest.mark.slow
def test_the_card_names_a_model_on_the_hub_with_its_commit(tmp_path):
    recipe = {"game": "kuhn", "policy": f"hf:{REAL_MODEL}(layers=1)", "updates": 0, "evaluate": {"every": 0}}
    exported = sparring.export(sparring.train(recipe, out=tmp_path / "run").path, out=tmp_path / "model")
    card = ModelCard.load(exported.path / "README.md")
    assert (card.data.base_model, card.data.library_name) == (REAL_MODEL, "peft")
    assert re.fullmatch(r"[0-9a-f]{40}", exported.revision)
    assert f"from_pretrained({REAL_MODEL!r}, revision={exported.revision!r}" in card.text
    assert "OBSERVATION" in card.text  # as the run has no steps


def test_a_card_quotes_no_prompt_unless_asked(run, tmp_path):
    rules = sparring.load_game("kuhn").rules[:30]
    for flags in ([], ["--quote-prompt"]):
        cli_here("export", run.path, "-o", folder := tmp_path / str(len(flags)), *flags)
        assert (rules in (folder / "README.md").read_text()) == bool(flags)
        assert sum(run_card(folder)["probabilities"].values()) == pytest.approx(1)


def test_a_cloned_chat_model_is_said_to_generate_freely_and_is_served_its_tools(tiny, tmp_path):
    messages = [{"role": "user", "content": "PRIVATE"}, {"role": "assistant", "content": "Hello."}]
    (data := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    recipe = {"data": {"path": str(data)}, "policy": f"hf:{tiny()}(max_new_tokens=4)", "learner": "clone", "updates": 1}
    folder = sparring.export(sparring.train(recipe, out=tmp_path / "run").path, out=tmp_path / "model").path
    card = (folder / "README.md").read_text()
    assert ("generates freely" in card, "legal action" in card, "PRIVATE" in card) == (True, False, False)
    tools = [{"type": "function", "function": {"name": "find", "description": "Looks it up."}}]
    prompt = run_card(folder)["tokenizer"].apply_chat_template(messages[:1], tools, tokenize=False)
    assert prompt.startswith("<|start|>system\nTools:\nfind() Looks it up.\nTo use a tool, reply with nothing but")


def test_no_path_is_published_and_text_stays_text(run, tiny, tmp_path):
    (game := tmp_path / "my games" / "guess.py").parent.mkdir()
    game.write_text(
        "from sparring import Outcome, View\n"
        "class Guess:\n"
        "    agents, done = ['a|b'], False\n"
        "    def __init__(self, notes='', size=3, password='open'):\n"
        "        vars(self).update(notes=notes, size=size, password=password)\n"
        "    def start(self, seed): return Guess()\n"
        "    def to_act(self): return [] if self.done else self.agents\n"
        "    def view(self, agent): return View(observation='\\n```\\n<b>\"', actions=['pass', 'bet'])\n"
        "    def step(self, actions):\n"
        "        self.done = True\n"
        "        return Outcome(rewards={'a|b': 1}, terminated=True)\n"
    )
    recipe = KUHN | {"game": {"kind": f"{game}:Guess", "notes": str(tmp_path)}, "policy": f"hf:{tiny()}", "updates": 1}
    recipe["evaluate"] = {"opponents": [f"{run.path}@best"], "episodes": 2}
    folder = export_quoting(sparring.train(recipe, out=tmp_path / "run").path, out=tmp_path / "out", merge=True).path
    assert [file.name for file in folder.iterdir() if str(tmp_path.parent).encode() in file.read_bytes()] == []
    card = (folder / "README.md").read_text()
    assert "| game | `guess.py:Guess` | `size=3` |" in card
    assert "| `vs_run@best/return/a b` | 1 | 1 |" in card
    assert len(re.findall(r"^ *```", card, re.MULTILINE)) == 2
    assert run_card(folder)["messages"][-1]["content"].endswith('\n```\n<b>"')


def test_only_an_export_is_replaced_and_only_by_a_whole_one(run, tmp_path):
    out = sparring.export(f"{run.path}@0", out=tmp_path / "model").path
    with pytest.raises(SparringError, match="pass --force"):
        sparring.export(run.path, out=out)
    with pytest.raises(SparringError, match="holds no export"):
        sparring.export(run.path, out=run.path, force=True)
    with pytest.raises(SparringError, match="is a file"):
        sparring.export(run.path, out=out / "README.md", force=True)
    damaged = shutil.copytree(run.path, tmp_path / "damaged")
    (damaged / "checkpoints/000003/adapter_model.safetensors").write_bytes(b"cut off")
    with pytest.raises(SparringError, match=r"adapter_model\.safetensors"):
        sparring.export(f"{damaged}@3", out=out, force=True)
    assert not any(x.any() for name, x in load_file(out / "adapter_model.safetensors").items() if "lora_B" in name)
    sparring.export(run.path, out=out, merge=True, force=True)
    assert not (out / "adapter_config.json").exists()
    further = sparring.train(KUHN | {"policy": f"hf:{out}", "updates": 0}, out=tmp_path / "further").path
    before = sparring.exploit("kuhn", further).exploitability
    sparring.export(further, out=out, force=True)  # the run has its own copy of what it started from
    assert sparring.exploit("kuhn", further).exploitability == before
    assert {path.name for path in tmp_path.iterdir()} == {"model", "damaged", "further"}


@pytest.mark.parametrize(
    ("recipe", "name", "message"),
    [
        ("kuhn-table", "run", "trained a trainable-table, and only a language model"),
        ("maze-step-q", "run", "trained a scorer"),
        ("kuhn-table", "run@7", "no checkpoint '7'"),
        ("kuhn-table", "run(temperature=0)", "no setting but `role`"),
        ("kuhn-table", "absent@best", "no run folder absent@best"),
    ],
)
def test_refusals(tmp_path, recipe, name, message):
    sparring.train(recipe, out=tmp_path / "run", settings={"updates": 0, "evaluate.every": 0})
    done = cli_here("export", name, "-o", "model", cwd=tmp_path)
    assert (done.returncode, done.stdout, (tmp_path / "model").exists()) == (2, "", False)
    assert message in done.stderr
