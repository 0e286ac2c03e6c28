import pytest

import sparring
from sparring import SparringError, Task

ROWS = [{"table": f"t{number % 3}", "Question": f"Count {number}?"} for number in range(30)]
TEMPLATE = 'On {table}: {question} Give {"n": 1} in \\boxed{n}, not {{table}}.'


def prompts(task, episodes):
    return set(sparring.play(task, lambda view: "0", episodes=episodes).steps["observation"])


def test_a_template_is_filled_from_a_list_and_from_a_file(tmp_path):
    (tmp_path / "rows.csv").write_text("table,Question\n" + "".join(f"{x['table']},{x['Question']}\n" for x in ROWS))
    (tmp_path / "prompt.txt").write_text(TEMPLATE)
    expected = {f'On t{n % 3}: Count {n}? Give {{"n": 1}} in \\boxed{{n}}, not {{table}}.' for n in range(30)}
    assert prompts(Task(ROWS, lambda: 0, prompt=TEMPLATE), 30) == expected
    assert prompts(Task(tmp_path / "rows.csv", lambda: 0, prompt=tmp_path / "prompt.txt"), 30) == expected
    assert prompts(Task(["{x}"], lambda: 0, prompt="Say {word}."), 1) == {"Say {x}."}


def test_tasks_are_told_apart_by_the_whole_prompt():
    task = Task(ROWS, lambda: 0, prompt=TEMPLATE, test=0.3)
    assert len({*task.task_keys, *task.for_split("test").task_keys}) == 30


@pytest.mark.parametrize(
    ("rows", "cause"),
    [([{"question": "?", "tables": "t"}], "Did you mean 'tables'"), ([{"question": None, "table": "t"}], "no value")],
)
def test_a_field_that_is_missing_is_refused(rows, cause):
    with pytest.raises(SparringError, match=f"Row 1: prompt: .*{cause}"):
        Task(rows, lambda: 0, prompt=TEMPLATE)
