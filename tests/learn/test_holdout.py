"""What is trained on, what picks the best checkpoint and what `eval` reports are three sets of tasks."""

import json

import pytest

import sparring
from sparring import Outcome, SparringError, Steps, Task, View
from sparring.arena.matches import EvaluationSettings, Evaluator
from sparring.games.holdout import hold_out
from sparring.learn.sources.dataset import without_held_out
from sparring.play.config import RolloutConfig, episode_specs
from sparring.runs import Run

PROMPTS = [f"Question {number}" for number in range(40)]


class Listed:
    """A list of tasks without splits, which notes each that it poses."""

    agents, task_count, posed = ("a",), 40, []

    def start(self, seed):
        self.posed.append(seed % 40)
        return Pick(seed % 40)


class Pick:
    def __init__(self, task):
        self.task = task

    def to_act(self):
        return ["a"]

    def view(self, agent):
        return View(observation=f"Question {self.task}", actions=["yes", "no"])

    def step(self, actions):
        return Outcome(rewards={"a": float(actions["a"] == "yes")}, terminated=True)


class Listener:
    def __init__(self):
        self.heard = set()

    def act(self, requests):
        self.heard |= {r.view.observation for r in requests}
        return sparring.load_policy("random").act(requests)


def sets_of(game):
    """What training poses first, what its evaluation shows, and what `eval` shows."""
    settings, validation, test = EvaluationSettings(episodes=60), Listener(), Listener()
    specs = episode_specs([(game, {})], 200, 1, 0, tasks=settings.training_tasks)
    train = {game.start(deal.group_seed).view("player_0").observation for deal in specs}
    seats = {"player_0": ("learner", validation)}
    Evaluator([(game, seats)], [], ["learner"], settings, RolloutConfig(max_turns=1), 0)()
    sparring.eval(game, test, max_turns=1)
    return train, validation.heard, test.heard


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (lambda: Task(PROMPTS[:30], lambda: 0, test=PROMPTS[30:]), (27, 3, 10)),
        (lambda: Task(PROMPTS[:35], lambda: 0, test=PROMPTS[30:]), (27, 3, 10)),
        (lambda: Task(lambda seed: f"Question {seed}", lambda: 0), (200, 60, 100)),
        (lambda: sparring.load_game("shop"), (32, 4, 12)),
    ],
    ids=["a test list", "overlapping lists", "generated", "shop"],
)
def test_the_three_sets_are_apart(make, sizes):
    train, validation, test = sets_of(make())
    assert (len(train), len(validation), len(test)) == sizes
    assert len(train | validation | test) == sum(sizes)


def test_a_fraction_for_testing_keeps_its_rows():
    task = Task(PROMPTS, lambda: 0, test=0.3)
    train, validation, test = sets_of(task)
    assert len(train | validation | test) == len(train) + len(validation) + len(test) == 40
    assert len(test) == task.for_split("test").task_count


def test_a_generator_leaves_out_the_listed_test_prompts():
    train, validation, test = sets_of(Task(lambda seed: PROMPTS[seed // 2 % 40], lambda: 0, test=PROMPTS[30:]))
    assert (train | validation, test) == (set(PROMPTS[:30]), set(PROMPTS[30:]))


def test_an_overlap_is_found_under_another_system_prompt_and_counted(caplog):
    chats = [{"prompt": [{"role": "system", "content": "Hi."}, {"role": "user", "content": f" {x}"}]} for x in "cd"]
    train, validation, _ = sets_of(Task(["a", "b", "c"], lambda: 0, test=chats, name="short"))
    assert train == validation == {"a", "b"}
    assert "The tasks of short: 2 trained on; 1 left out, as they are test tasks too." in caplog.text
    with pytest.raises(SparringError, match="Every training task of task is also a test task"):
        sets_of(Task(PROMPTS, lambda: 0, test=PROMPTS))


def test_tasks_that_share_one_prompt_are_told_apart_by_their_rows():
    rows = [{"prompt": "Guess my number.", "number": number} for number in range(40)]
    parts = hold_out(Task(rows[:35], lambda: 0, test=rows[30:]), 0.1)
    assert (len(parts.train), len(parts.validation), parts.repeated) == (27, 3, 5)


def test_the_order_of_the_rows_does_not_change_what_is_held_out():
    one, other = (hold_out(Task(prompts, lambda: 0), 0.1).unseen for prompts in (PROMPTS, PROMPTS[::-1]))
    assert one == other


@pytest.mark.parametrize(("share", "trained", "reported"), [(0.1, 32, 4), (0, 40, 40)])
def test_a_run_on_a_list_without_splits_is_scored_on_tasks_that_it_never_saw(tmp_path, share, trained, reported):
    game, settings = "tests.learn.test_holdout:Listed", {"updates": 1, "episodes": 80, "evaluate.hold_out": share}
    Listed.posed.clear()
    sparring.train("kuhn-table", out=tmp_path, settings=settings | {"game": game, "evaluate.episodes": 8})
    seen = set(Listed.posed)
    assert len(set(Steps.read(Run(tmp_path).step_files()[-1])["task"])) == trained
    found = sparring.eval(game, f"{tmp_path}@best", "random")
    assert (found.tasks, bool(found.notes)) == (reported, not share)
    assert set(range(40)) - seen == ({*map(int, found.results["task"])} if share else set())
    assert sparring.eval(game, "random").tasks == 40
    assert sparring.eval(game, "random", split="test").tasks == 4


def test_a_run_with_brackets_in_its_name_is_scored_on_its_held_out_tasks(tmp_path):
    game, out = "tests.learn.test_holdout:Listed", tmp_path / "run(lr=1)"
    sparring.train("kuhn-table", out=out, settings={"game": game, "updates": 1, "episodes": 8, "evaluate.every": 0})
    assert sparring.eval(game, str(out)).tasks == 4


def test_transcripts_of_held_out_prompts_are_left_out_and_counted(tmp_path, caplog):
    task = Task(PROMPTS[:30], lambda: 0, test=PROMPTS[30:])
    turns = [[("system", "Be brief."), ("user", f"{prompt}\n"), ("assistant", "Yes.")] for prompt in PROMPTS]
    chats = [{"messages": [{"role": role, "content": text} for role, text in own], "reward": 1} for own in turns]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    kept = without_held_out(Steps.read(tmp_path / "chats.jsonl"), [task], 0.1)
    assert {text.strip() for text in kept["observation"]} == sets_of(task)[0]
    assert "13 of the data's 40 episodes" in caplog.text


def test_steps_from_eval_on_generated_tasks_are_no_data():
    task = Task(lambda seed: f"Question {seed}", lambda: 0)
    with pytest.raises(SparringError, match="Every episode of the data poses a test"):
        without_held_out(sparring.eval(task, lambda view: "Yes.", tasks=3).steps, [task], 0.1)
    assert len(without_held_out(sparring.play(task, lambda view: "Yes.", episodes=3).steps, [task], 0.1)) == 3


def test_a_run_learns_nothing_from_data_on_held_out_tasks(tmp_path):
    played = [
        sparring.play(f"shop(split={x})", "bot:solver", episodes=n).steps for x, n in (("train", 36), ("test", 12))
    ]
    later = played[1].with_columns({"episode": played[1]["episode"] + 36})
    Steps.joined([played[0], later]).write(tmp_path / "all.parquet")
    settings = {"game": "shop", "learner": "clone", "updates": 1, "data.path": str(tmp_path / "all.parquet")}
    sparring.train("kuhn-table", out=tmp_path / "run", settings=settings | {"evaluate.episodes": 4})
    assert len(Steps.read(Run(tmp_path / "run").data)) == 32 * 3


def test_a_run_says_when_its_game_is_too_large_to_judge_exactly(tmp_path, caplog):
    settings = {"updates": 1, "episodes": 8, "evaluate.max_states": 11, "evaluate.episodes": 4}
    assert "vs_random/return" in sparring.train("kuhn-table", out=tmp_path, settings=settings).metrics
    assert "evaluate.max_states" in caplog.text
    assert "not judged exactly: its score is the return against random" in caplog.text
