"""On-policy distillation: the estimator against worked numbers, and the teacher's scores against Transformers'."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparring
from sparring import Outcome, Request, SparringError, Steps, View
from sparring.games.tasks.task import Task
from sparring.learn.sources.teacher import hint_for
from sparring.play.config import EpisodeSpec
from sparring.play.record import EpisodeRecord
from sparring.policies.distribution import Stated
from sparring.runs import Run
from tests.credit.tables import columns_of, random_rows
from tests.helpers import run_contents
from tests.tiny_models import CHAT_TEMPLATE

SUMS = "sparring.recipes.running_total:RunningTotal"
MOVES = ("go left", "go right", "stop")
TEACHER = (0.7, 0.2, 0.1)


@dataclass
class Choice:
    """One decision, which is its own state."""

    pays: tuple = (0, 0, 0)
    agents = ("a",)

    def start(self, seed):
        return Choice(self.pays)

    def to_act(self):
        return self.agents

    def view(self, agent):
        return View(observation="Pick.", actions=MOVES[: len(self.pays)])

    def step(self, actions):
        return Outcome(rewards={"a": self.pays[MOVES.index(actions["a"])]}, terminated=True)


class Fixed(Stated):
    def __init__(self, chances=TEACHER):
        super().__init__(lambda agent, view: chances)
        self.chances = chances


def train(out, game, policy, teacher, estimator="distill", learner=None, **settings):
    learner = {"estimator": estimator, **(learner or {})}
    recipe = {"game": game, "policy": policy, "teacher": teacher, "learner": learner, "evaluate": {"every": 0}}
    return sparring.train(recipe | {"updates": 1, "episodes": 6} | settings, out=out)


def last_rows(trained):
    return Steps.read(Run(trained.path).step_files()[-1]).rows()


def plain_logprobs(folder, prompt, tokens, temperature=1.0):
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[*prompt, *tokens]])).logits[0]
    return (logits[len(prompt) - 1 : -1] / temperature).log_softmax(-1)[range(len(tokens)), tokens]


def plain_prompt(folder, messages, **more):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **more)


def changed(folder, copy, change):
    """A copy of a model, with a change to its tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(folder, copy))
    change(tokenizer)
    tokenizer.save_pretrained(copy)
    return str(copy)


def with_template(folder, copy, template):
    return changed(folder, copy, lambda tokenizer: setattr(tokenizer, "chat_template", template))


def test_the_advantages_of_a_uniform_student_and_their_expected_gradient():
    rows = [
        {"episode": k, "reward": 5, "token_logprobs": [np.log(1 / 3)], "teacher_token_logprobs": [np.log(chance)]}
        for k, chance in enumerate(TEACHER)
    ]
    advantage = np.array(columns_of("distill", rows)["advantage"])
    assert_allclose(advantage, [0.7419, -0.5108, -1.2040], atol=1e-4)
    assert_allclose(advantage @ (np.eye(3) - 1 / 3) / 3, [0.3554, -0.0622, -0.2932], atol=1e-4)
    assert_allclose(columns_of("distill(estimator=reinforce, weight=2)", rows)["advantage"], 5 + 2 * advantage)


@pytest.mark.parametrize("base", ["grpo", "ktae", "spo-tree", "best-of-group"])
def test_the_teachers_term_is_added_to_each_token_of_any_estimator(base):
    for seed in range(3):
        rows = random_rows(seed)
        alone, both = columns_of(base, rows), columns_of(f"distill(estimator={base}, weight=0.5)", rows)
        assert both.get("token_mask") == alone.get("token_mask")
        earned = alone.get("token_advantages", alone["advantage"])
        for row, own, found in zip(rows, earned, both["token_advantages"], strict=True):
            assert_allclose(found, own + 0.5 * np.subtract(row["teacher_token_logprobs"], row["token_logprobs"]))


@pytest.mark.parametrize(
    ("pays", "teacher", "estimator", "expected"),
    [
        ((9, 0, -9), TEACHER, "distill", TEACHER),
        ((-1, 1, -1), TEACHER, "distill(estimator=reinforce)", (0.3073, 0.6488, 0.0439)),
        ((1, 0), (0.2, 0.8), "distill(estimator=rloo, weight=0.5)", (0.6488, 0.3512)),
    ],
)
def test_a_table_ends_at_the_teacher_tilted_by_the_rewards(tmp_path, pays, teacher, estimator, expected):
    rate = {"learning_rate": {"start": 0.3, "end": 0.005}, "betas": (0.5, 0.9)}
    settings = {"updates": 50, "episodes": 400, "group_size": 8, "steps_every": 0}
    trained = train(tmp_path, Choice(pays), "trainable-table", Fixed(teacher), estimator, rate, **settings)
    [chances] = trained.policy.probabilities([Request(view=Choice(pays).view("a"), agent="a")])
    assert_allclose(chances, expected, atol=0.02)


def test_over_many_turns_a_solver_teaches_its_equilibrium(tmp_path):
    settings = {"updates": 30, "episodes": 128, "steps_every": 0, "learner.learning_rate.start": 0.4}
    history = sparring.train("kuhn-distill", out=tmp_path, settings=settings).history
    assert history[-1]["exploitability"] < 0.1  # from 0.46
    assert history[-1]["teacher_kl"] < history[1]["teacher_kl"] / 4


def test_a_network_is_graded_by_another_that_reads_the_same_features(tmp_path):
    teacher = train(tmp_path / "teacher", "kuhn", "network", "cfr", learner={"learning_rate": 0.1}).path
    rows = last_rows(train(tmp_path / "student", "kuhn", str(teacher), str(teacher), episodes=20))
    assert np.ptp([row["logprob"] for row in rows]) > 0.1
    assert_allclose([row["teacher_logprob"] for row in rows], [row["logprob"] for row in rows], atol=1e-5)


def test_a_table_teaches_a_model_token_by_token(tiny, tmp_path):
    rows = last_rows(train(tmp_path, Choice(), f"hf:{tiny()}(temperature=50)", Fixed(), episodes=24))
    forks = {"go left": [0.9, 7 / 9], "go right": [0.9, 2 / 9], "stop": [0.1]}
    assert {row["action"] for row in rows} == set(MOVES)
    for row in rows:
        assert_allclose([np.exp(x) for x in row["teacher_token_logprobs"] if x], forks[row["action"]])
        assert np.exp(row["teacher_logprob"]) == pytest.approx(TEACHER[MOVES.index(row["action"])])


@pytest.mark.parametrize("student", ["trainable-table", "hf:{}"])
def test_a_model_that_chooses_grades_by_its_chance_of_each_action(tiny, tmp_path, student):
    teacher = sparring.load_policy(f"hf:{tiny('deep-llama')}(temperature=3)")
    [chances] = teacher.probabilities([Request(view=Choice().view("a"), agent="a")])
    for row in last_rows(train(tmp_path, Choice(), student.format(tiny()), teacher)):
        assert np.exp(row["teacher_logprob"]) == pytest.approx(chances[MOVES.index(row["action"])], abs=1e-5)


def test_a_larger_model_scores_the_students_own_ids_at_its_own_temperature(tiny, tmp_path):
    student, teacher = f"hf:{tiny()}(max_new_tokens=12, temperature=2)", tiny("deep-llama")
    rows = last_rows(train(tmp_path, SUMS, student, f"hf:{teacher}(temperature=0.5)"))
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    assert any(tokenizer.encode(row["response"]) != row["tokens"][:-1] for row in rows)
    assert {row["turn"] for row in rows} == {0, 1}
    for row in rows:
        expected = plain_logprobs(teacher, row["prompt_tokens"], row["tokens"], 0.5)
        assert_allclose(row["teacher_token_logprobs"], expected, atol=1e-4)


def test_an_invalid_reply_keeps_the_teachers_praise_but_not_what_its_substitute_won(tiny, tmp_path):
    student, teacher = f"hf:{tiny()}(mode=reason, max_new_tokens=3)", f"hf:{tiny()}(temperature=0.5)"
    rows = last_rows(train(tmp_path, "kuhn", student, teacher, "distill(estimator=reinforce:0)", invalid="random"))
    gaps = [np.subtract(row["teacher_token_logprobs"], row["token_logprobs"]) for row in rows]
    assert any(row["reward"] > 0 < gap.max() for row, gap in zip(rows, gaps, strict=True))
    for row, gap in zip(rows, gaps, strict=True):
        assert row["invalid"]
        assert_allclose(row["token_advantages"], gap + min(row["reward"], 0))


def test_a_teacher_reads_its_own_template_with_its_default_system_message_and_the_tools(tiny, tmp_path):
    def look(word: str) -> str:
        """Look a word up."""
        return word

    calls = "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    native = "{{ tools | tojson if tools }}" + CHAT_TEMPLATE.replace("}}<|end|>", "}}" + calls + "<|end|>")
    student = with_template(tiny(), tmp_path / "student", native)
    default = "{% if messages[0].role != 'system' %}<|start|>system\nYou are wise.<|end|>\n{% endif %}"
    teacher = with_template(tiny("deep-llama"), tmp_path / "teacher", default + native)
    game = Task(data=[{"prompt": "Hello.", "word": "king"}], reward=lambda reply: 0, tools=[look], turns=1)
    told = {"policy": f"hf:{teacher}", "context": "Say {word}."}
    tools = [tool.schema() for tool in game.start(0).view("player_0").tools]
    prompt = plain_prompt(teacher, [{"role": "user", "content": "Hello.\n\nSay king."}], tools=tools)
    assert all(x in AutoTokenizer.from_pretrained(teacher).decode(prompt) for x in ("wise", "Look a word up"))
    for row in last_rows(train(tmp_path / "run", game, f"hf:{student}(max_new_tokens=4)", told, episodes=2)):
        assert_allclose(row["teacher_token_logprobs"], plain_logprobs(teacher, prompt, row["tokens"]), atol=1e-4)


def test_with_privileged_context_the_teacher_is_the_starting_model_and_a_row_without_any_has_only_its_reward(
    tiny, tmp_path
):
    data = [{"prompt": "One?", "answer": "king"}, {"prompt": "Two?", "answer": 0}, {"prompt": "Three?", "answer": None}]
    game, told = Task(data=data, reward=lambda reply: -1), {"context": "It is {answer}."}
    student, rate = f"hf:{tiny()}(max_new_tokens=4)", {"learning_rate": 0.03}
    rows = last_rows(train(tmp_path, game, student, told, "distill(estimator=reinforce)", rate, updates=2))
    asked = {"One?": "One?\n\nIt is king.", "Two?": "Two?\n\nIt is 0."}
    assert {row["observation"] for row in rows} == {*asked, "Three?"}
    for row in rows:
        assert row["messages"] == [{"role": "user", "content": row["observation"]}]
        assert not np.allclose(row["token_logprobs"], plain_logprobs(tiny(), row["prompt_tokens"], row["tokens"]))
        if row["observation"] in asked:
            prompt = plain_prompt(tiny(), [{"role": "user", "content": asked[row["observation"]]}])
            assert_allclose(row["teacher_token_logprobs"], plain_logprobs(tiny(), prompt, row["tokens"]), atol=1e-4)
        else:
            assert row["token_advantages"] == [row["reward"]] * len(row["tokens"])


def test_the_hint_follows_the_conversation_to_its_last_question(tiny, tmp_path):
    rows = last_rows(train(tmp_path, SUMS, f"hf:{tiny()}(max_new_tokens=12)", {"context": "Say {second_total}."}))
    second = [row for row in rows if row["turn"] == 1]
    assert second
    for row in second:
        *earlier, last = row["messages"]
        total = sum(map(int, row["task"].split("+")))
        prompt = plain_prompt(tiny(), [*earlier, last | {"content": f"{last['content']}\n\nSay {total}."}])
        assert_allclose(row["teacher_token_logprobs"], plain_logprobs(tiny(), prompt, row["tokens"]), atol=1e-4)


def test_an_episode_from_a_worker_has_no_state_so_its_task_is_posed_again():
    game = Task(data=[{"prompt": "One?", "answer": 1}, {"prompt": "Two?", "answer": 2}], reward=lambda reply: 0)
    episode = EpisodeRecord(spec := EpisodeSpec(game, {}, 0, 0, group_seed=1)).portable()
    episode.spec = spec
    assert hint_for(episode, "It is {answer}, {{really}}.") == "It is 2, {really}."


def test_a_prompt_that_does_not_fit_the_teacher_is_not_graded(tiny, tmp_path, caplog):
    game = Task(data=["Hi.", "A much longer question, which goes on and on."], reward=lambda reply: 0)
    teacher = f"hf:{tiny('deep-llama')}(max_context=30)"
    rows = last_rows(train(tmp_path, game, f"hf:{tiny()}(max_new_tokens=3)", teacher))
    assert {(row["observation"] == "Hi.", any(row["token_advantages"])) for row in rows} == {(True,) * 2, (False,) * 2}
    assert "do not fit the teacher's context of 30 tokens" in caplog.text


@pytest.mark.parametrize("kind", ["a run", "context"])
def test_a_run_resumes_exactly_after_its_teacher_has_gone(tiny, tmp_path, kind):
    student, teacher = f"hf:{tiny()}(max_new_tokens=6, layers=1)", {"context": "Say {first_total}."}
    if kind == "a run":
        teacher = str(train(tmp_path / "teacher", SUMS, student, teacher, learner={"learning_rate": 0.05}).path)
    whole = train(tmp_path / "whole", SUMS, student, teacher, updates=3, checkpoint_every=1)
    assert whole.metrics["grad_norm"] > 0
    train(tmp_path / "part", SUMS, student, teacher, checkpoint_every=1)
    shutil.rmtree(tmp_path / "teacher", ignore_errors=True)
    assert run_contents(sparring.train(resume=tmp_path / "part", settings={"updates": 3}).path) == run_contents(
        whole.path
    )


def test_a_teacher_with_another_tokenizer_or_reply_format_is_refused(tiny, tmp_path):
    other = shutil.copytree(tiny(), tmp_path / "other")
    saved = json.loads((other / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(saved))
    teachers = {
        f"hf:{other}": "has another tokenizer than",
        f"hf:{tiny()}(template_args={{thinking=true}})": "begins or ends a reply otherwise",
        f"hf:{tiny()}(temperature=0)": "At temperature 0",
        f"hf:{tiny()}(mode=reason)": "so the teacher must be too",
    }
    for teacher, message in teachers.items():
        with pytest.raises(SparringError, match=message):
            train(tmp_path / "run", SUMS, f"hf:{tiny()}", teacher)
        assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("game", "policy", "teacher", "estimator", "message"),
    [
        ("kuhn", "trainable-table", None, "distill", "needs a teacher. Add --set teacher=POLICY"),
        ("kuhn", "trainable-table", "cfr", "mars", "Nothing in this recipe asks its `teacher`"),
        ("kuhn", "trainable-table", {"context": " "}, "distill", "name a `policy`"),
        ("kuhn", "trainable-table", {"contxt": "x"}, "distill", "teacher.context"),
        ("kuhn", "trainable-table", {"context": "Bet."}, "distill", "must be language models"),
        ("tic-tac-toe", "trainable-table", "mcts:2", "distill", "does not say how likely each action is"),
        ("kuhn", "hf:{}(mode=reason)", "cfr", "distill", "its teacher must be a language model"),
        (SUMS, "hf:{}(max_new_tokens=2)", "random", "distill", "does not list its actions"),
        ("kuhn", "hf:{}", {"context": "{card}"}, "distill", "kuhn has no rows"),
        (SUMS, "hf:{}(max_new_tokens=2)", {"context": "{first_totl}"}, "distill", "teacher.context: .*first_total"),
        (SUMS, "hf:{}(max_new_tokens=2)", {"context": "{"}, "distill", "teacher.context: .*a brace as"),
    ],
)
def test_a_teacher_that_cannot_teach_is_told_why(tiny, tmp_path, game, policy, teacher, estimator, message):
    with pytest.raises(SparringError, match=message):
        train(tmp_path, game, policy.format(tiny()), teacher, estimator)
