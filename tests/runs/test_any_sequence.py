"""Whatever is done to runs that depend on each other, the others play as before, and a user's files stay."""

import os
import random
import shutil
from itertools import count
from pathlib import Path

import pytest

import sparring
from sparring import Request, SparringError
from sparring.runs import Run

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, int(os.environ.get("SEQUENCES", 5))))]
KUHN = sparring.load_game("kuhn")
OPENINGS = [Request(view=view, agent="player_0") for view in {KUHN.start(n).view("player_0"): 0 for n in range(20)}]
BRIEF = {"game": "kuhn", "updates": 2, "episodes": 8, "keep_checkpoints": 1, "evaluate": {"every": 0, "episodes": 2}}
TABLE = BRIEF | {"policy": "trainable-table", "learner": {"learning_rate": 0.3}}
FOREIGN = ["notes.txt", "data.parquet", "checkpoints/mine.pt", "checkpoints/000002.bak/logits.json", "steps/000001.csv"]
FOREIGN += ["checkpoints/000003/notes.txt", "wandb/other", "tensorboard/events.out.tfevents.1", "runs/notes.txt"]
FOREIGN += ["inputs/mine/config.json", "api-usage/invoice.json", ".git/HEAD"]
OPPONENT = "def play(view):\n    return view.actions[0]\n"


class Failed(Exception):
    pass


def fail_in_the_first_update(row, updates):
    if row["update"] == 1:
        raise Failed


def probabilities(folder, kind):
    policy = sparring.load_policy(f"hf:{folder}" if kind == "export" else folder, KUHN)
    return [list(row) for row in policy.probabilities(OPENINGS)]


class Project:
    """The working directory, and what we expect to find in it.

    Attributes:
        kinds: Of each folder at the top: table, steered, model, export or comparison.
        expected: For each policy's folder, its kind and its probabilities.
        foreign: The user's own files. Each holds its first path.
    """

    def __init__(self, seed, model):
        self.random, self.model, self.numbers = random.Random(seed), model, count()
        self.kinds, self.expected, self.foreign, self.vacated, self.seeds = {}, {}, {}, [], {}
        Path("mine.py").write_text(OPPONENT)

    def some(self, *kinds):
        names = [name for name, kind in self.kinds.items() if kind in kinds]
        return self.random.choice(names) if names else None

    def new_name(self):
        """Often one that another folder had, which those that stood on it still know it by."""
        if self.vacated and self.random.random() < 0.7:
            return self.vacated.pop()
        return self.random.choice(["f{}", "f{}(lr=0.1)", "f {}"]).format(next(self.numbers))

    def out(self, *kinds):
        return (len(self.kinds) > 1 and self.random.random() < 0.45 and self.some(*kinds)) or self.new_name()

    def write(self, out, kind, command, refusal=None):
        """Only a command that would replace its own input or a user's file is refused, and then nothing changes."""
        if refusal:
            with pytest.raises(SparringError, match=refusal):
                command()
            return
        command()
        self.kinds[out] = kind
        self.expected = {path: x for path, x in self.expected.items() if path.parts[0] != out}
        self.remember(out)

    def remember(self, name):
        kind = self.kinds[name]
        runs = [path.parent for path in Path(name).glob("runs/*/seed-*/config.toml")]
        for folder in runs if kind == "comparison" else [Path(name)]:
            self.expected.setdefault(folder, (kind, probabilities(folder, kind)))

    def table_recipe(self):
        other = self.some("table", "steered", "model")
        uses = [{"evaluate": {"every": 2, "episodes": 2, "opponents": ["mine.py:play"]}}]
        if other:
            uses = [
                *uses,
                {"roles": {"player_1": {"policy": other}}},
                {"pool": {"every": 1, "fixed": [other]}},
                {"warm_start": {"teacher": other, "updates": 1}},
                {"evaluate": {"every": 1, "episodes": 2, "opponents": [other]}},
                *([{"policy": other}] if self.kinds[other] == "table" else []),
            ]
        use = self.random.choice(uses)
        return TABLE | use, [] if use is uses[0] else [other]

    def train(self, recipe, kind, needs):
        out, seed = self.out("table", "steered", "model"), next(self.numbers)
        in_the_way = "data" in recipe and Path(out, "data.parquet") in self.foreign
        refusal = "--force would delete" if out in needs else "is in the way" if in_the_way else None
        self.write(out, kind, lambda: sparring.train(recipe, out=out, seed=seed, force=True), refusal)

    def train_table(self):
        recipe, needs = self.table_recipe()
        self.train(recipe, "table", needs)

    def train_scorer(self):
        if base := self.some("table", "steered", "model"):
            policy = {"kind": "best-of-n", "n": 2, "base": base, "scorer": "value-model"}
            data = {"policy": "random", "episodes": 8}
            self.train(BRIEF | {"policy": policy, "learner": "mc-value", "data": data}, "steered", [base])

    def train_model(self, ranks=(0, 2)):
        base = self.some("model", "export")
        start = f"hf:{self.model}" if not base else f"hf:{base}" if self.kinds[base] == "export" else base
        policy = {"kind": start, "layers": 1, "lora_rank": self.random.choice(ranks)}
        self.train(BRIEF | {"policy": policy, "learner": {"learning_rate": 0.01}}, "model", [base])

    def fail_to_replace(self):
        if out := self.some("table", "steered", "model"):
            with pytest.raises(Failed):
                sparring.train(TABLE, out=out, force=True, progress=fail_in_the_first_update)

    def resume(self):
        if name := self.some("table", "steered", "model"):
            first, done = probabilities(f"{name}@0", "run"), Run(name).checkpoint().update
            sparring.train(resume=name, settings={"updates": done + 1})
            assert probabilities(f"{name}@0", "run") == first
            del self.expected[Path(name)]
            self.remember(name)

    def export(self):
        if run := self.some("model"):
            out, merge = self.out("export"), self.random.random() < 0.3
            self.write(out, "export", lambda: sparring.export(run, out=out, merge=merge, force=True))
            for ours, theirs in zip(self.expected[Path(out)][1], self.expected[Path(run)][1], strict=True):
                assert ours == pytest.approx(theirs, abs=1e-4)

    def compare(self):
        (recipe, _), out = self.table_recipe(), self.out("comparison")
        grid = {"vary": {"episodes": [4, 6]}, "seeds": 1}
        self.write(out, "comparison", lambda: sparring.compare(recipe, out=out, metric="update", force=True, **grid))
        self.seeds[out] = 1

    def add_a_seed(self):
        if name := self.some("comparison"):
            self.seeds[name] += 1
            sparring.compare(resume=name, seeds=self.seeds[name])
            self.remember(name)

    def move(self):
        if old := self.some(*self.kinds.values()):
            Path(old).rename(new := self.new_name())
            self.kinds[new], self.seeds[new] = self.kinds[old], self.seeds.get(old)
            for table in (self.expected, self.foreign):
                table |= {Path(new, *path.parts[1:]): x for path, x in table.items() if path.parts[0] == old}
            self.forget(old)

    def delete(self):
        if name := self.some(*self.kinds.values()):
            shutil.rmtree(name)
            self.forget(name)

    def forget(self, name):
        del self.kinds[name]
        self.vacated.append(name)
        self.expected = {path: x for path, x in self.expected.items() if path.parts[0] != name}
        self.foreign = {path: x for path, x in self.foreign.items() if path.parts[0] != name}

    def move_the_project(self):
        os.chdir(Path.cwd().rename(Path.cwd().with_name(f"project-{next(self.numbers)}")))

    def drop_files(self):
        if name := self.some(*self.kinds.values()):
            folders = [Path(name), *sorted(path for path in Path(name).rglob("*") if path.is_dir())]
            paths = [Path(name, file) for file in self.random.sample(FOREIGN, 3)]
            for path in [*paths, *(folder / "mine.json" for folder in self.random.choices(folders, k=3))]:
                if not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(self.foreign.setdefault(path, str(path)))

    def check(self):
        assert {path: path.read_text() for path in self.foreign} == self.foreign
        assert {path: (kind, probabilities(path, kind)) for path, (kind, _) in self.expected.items()} == self.expected


ANYWHERE = {"resume": 4, "move": 3, "delete": 1, "move_the_project": 1, "drop_files": 4, "fail_to_replace": 1}
WEIGHTS = {
    "tables": ANYWHERE | {"train_table": 6, "train_scorer": 2, "compare": 2, "add_a_seed": 2},
    "models": ANYWHERE | {"train_model": 7, "export": 5, "train_table": 1, "train_scorer": 1},
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("mix", "length"), [("tables", 20), ("models", 12)])
def test_nothing_is_lost(tiny, tmp_path, monkeypatch, mix, length, seed):
    for module, name in [("api", "write_report"), ("sweep", "write_comparison")]:  # most of a short run's time
        monkeypatch.setattr(f"sparring.learn.{module}.{name}", lambda *_: None)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    project = Project(f"{mix} {seed}", tiny() if mix == "models" else None)
    if mix == "models":  # so that one run stands on another from the start
        project.train_model(ranks=[0])
        project.train_model(ranks=[2])
    else:
        project.train_table()
        project.train_scorer()
    for step in project.random.choices([*WEIGHTS[mix]], [*WEIGHTS[mix].values()], k=length):
        print(step, project.kinds)
        getattr(project, step)()
        project.check()
