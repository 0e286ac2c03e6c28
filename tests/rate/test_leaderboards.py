"""Tables of scores as people have them: the right reading, or a question."""

import json

import numpy as np
import pytest

import sparring
from sparring import SparringError
from tests.helpers import cli_here, reference_file

MODELS = ["ash", "birch", "cedar", "dogwood", "elm"]
SCORES = {
    "math": [81.5, 70.2, 66.1, 40.7, 35.3],
    "code": [62.4, 64.9, 41.8, 30.2, 22.6],
    "law": [77.7, 60.3, 58.4, 51.9, 44.1],
}
ERRORS = [2.1, 4.3, 6.2, 9.4, 20.5]
MEANS = np.mean([*SCORES.values()], axis=0)


def board(**columns):
    return {"model": MODELS} | SCORES | columns


def order(source, **options):
    return [*sparring.rate(source, "borda", **options).ratings]


def turned(table):
    tasks = [name for name in table if name != "model"]
    return {"benchmark": tasks} | {x: [table[task][row] for task in tasks] for row, x in enumerate(table["model"])}


def melted(table):
    return [
        {"model": model, "task": task, "score": scores[row]}
        for task, scores in table.items()
        for row, model in enumerate(table["model"])
        if task != "model"
    ]


each_shape = pytest.mark.parametrize("shape", [dict, turned, melted])


@each_shape
@pytest.mark.parametrize("name", ["news WER ↓", "news ⬇️", "news (lower is better)", r"FID $\downarrow$"])
def test_an_arrow_says_that_lower_is_better(shape, name):
    assert order(shape({"model": MODELS, name: ERRORS, f"other {name}": ERRORS})) == MODELS
    mixed = sparring.rate(shape(board(**{name: ERRORS})), "borda")
    assert (mixed.ratings["ash"], mixed.ratings["elm"]) == (15, 0)
    assert f"lower is better ({name})" in mixed.format


@each_shape
@pytest.mark.parametrize("name", ["WER", "wer_news", "wikitext ppl", "Perplexity", "latency_ms", "RMSE"])
def test_an_error_without_an_arrow_is_asked_about(shape, name):
    table = shape({"model": MODELS, name: ERRORS, f"{name} 2": ERRORS[:1] + ERRORS[:4]})
    with pytest.raises(SparringError, match=f"'{name}'.*--lower"):
        sparring.rate(table)
    assert order(table, lower="*") == MODELS
    assert order(table, higher="*") == MODELS[::-1]


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("val_loss", ERRORS, "like an error"),
        ("Error rate (%)", ERRORS, "like an error"),
        ("$/1M", ["$5.00", "$3.00", "$1.00", "$0.50", "$0.10"], "like a price"),
        ("Price ↓", [5, 3, 1, 0.5, 0.1], "like a price"),
        ("tok/s", [20.5, 31.0, 55.2, 70.1, 90.3], "like a price"),
        ("cost_per_task", [5.5, 3, 1, 0.5, 0.1], "like a price"),
        ("n_wins", [88, 70, 60, 41, 30], "like a price"),
        ("avg_reward", [88.5, 70, 60, 41, 30], "like a summary"),
        ("x", ERRORS, "reverse"),
        ("x", [41.0, 48.5, 55.2, 60.7, 71.3], "reverse"),
        ("x", [900.5, 2100.1, 1500.7, 800.2, 1700.9], "outside the others' 0 to 100"),
        ("x", [800] * 5, "outside the others' 0 to 100"),
        ("x", [0.9, 1.4, 0.7, 1.6, 1.1], "far smaller"),
        ("x", [1, 2, 3, 5, 4], "places"),
        ("x", [2025, 2024, 2024, 2023, 2021], "years"),
        ("x", [131072, 32768, 8192, 4096, 4096], "powers of two"),
        ("x", [70, 34, 13, 7, 7], "sizes and counts"),
        ("x", [True, True, False, True, False], "only 0 and 1"),
    ],
)
def test_a_column_of_another_kind_is_asked_about(name, values, reason):
    table = board(**{name: values})
    with pytest.raises(SparringError, match=reason) as caught:
        sparring.rate(table)
    assert (repr(name) in str(caught.value), "'math'" in str(caught.value)) == (True, False)
    plain = sparring.rate(board(), "borda").ratings
    assert sparring.rate(table, "borda", only=[*SCORES]).ratings == plain
    assert sparring.rate(table, "borda", ignore=name).ratings == plain


@pytest.mark.parametrize(
    "guide", [{"Average WER ⬇️": np.add(ERRORS, 0.5)}, {"Rank": [1, 2, 3, 4, 5]}, {"books ↓": np.add(ERRORS, 0.5)}]
)
def test_a_rank_or_a_marked_error_shows_that_unmarked_columns_are_errors(guide):
    table = {"model": MODELS, **guide, "news": ERRORS, "calls": np.add(ERRORS, 1)}
    with pytest.raises(SparringError, match="'news' rises with"):
        sparring.rate(table)
    assert sparring.rate(table, "mean", lower="*").ratings["ash"] == pytest.approx(-2.6)


@pytest.mark.parametrize(
    "columns",
    [
        {"Genauigkeit": [90.1, 80.2, 70.3], "x": [2.1, 5.5, 9.9], "Dauer": [30.5, 12.1, 44.4]},
        {"P": [10] * 4, "W": [8, 5, 3, 1], "D": [1, 2, 2, 1], "x": [1, 3, 5, 8], "GF": [25, 15, 11, 4]},
    ],
)
def test_a_reverse_order_shows_among_few_agents(columns):
    with pytest.raises(SparringError, match=r"'x'.*reverse|reverse.*'x'"):
        sparring.rate({"model": MODELS[: len(columns["x"])]} | columns)


def test_picking_a_column_does_not_settle_its_direction():
    with pytest.raises(SparringError, match="like an error"):
        sparring.rate(board(wer=ERRORS), only="wer")
    with pytest.raises(SparringError, match="like an error"):
        sparring.rate(board(wer=ERRORS), columns={"score": "wer"})
    assert order(board(wer=ERRORS), only="wer", lower="wer") == MODELS
    with pytest.raises(SparringError, match=r"--lower: .*Did you mean 'math'"):
        sparring.rate(board(), lower="maths")
    with pytest.raises(SparringError, match="for tables of scores"):
        sparring.rate({"a": ["X"], "b": ["Y"], "score": [1]}, lower="score")


def test_a_long_table_names_its_measure_once():
    rows = melted({"model": MODELS, "news": ERRORS, "calls": ERRORS})
    with pytest.raises(SparringError, match="which way 'wer' runs"):
        sparring.rate([row | {"metric": "wer"} for row in rows])
    assert order([row | {"metric": "wer"} for row in rows], lower="wer") == MODELS
    assert order([row | {"higher_is_better": False} for row in rows]) == order(rows, lower="score") == MODELS


@pytest.mark.parametrize(
    "column",
    [
        {"Average ⬆️": MEANS},
        {"Avg.": MEANS + 1},
        {"TOTAL SCORE": 3 * MEANS},
        {"Moyenne": MEANS.round(1)},
        {"Mean accuracy": MEANS.round(2)},
        {"Points": (3 * MEANS).round(1)},
        {"#": [1, 2, 3, 4, 5]},
        {"#Params (B)": [7, 70, 13, 1, 3]},
        {"math standard error": ERRORS},
    ],
)
@pytest.mark.parametrize("flags", [{}, {"higher": "*"}])
def test_a_summary_or_a_detail_is_no_task(column, flags):
    rated = sparring.rate(board(**column), "mean", **flags)
    assert [*rated.ratings.values()] == pytest.approx(MEANS)
    assert f"Not taken as scores: {next(iter(column))}." in rated.notes


@each_shape
@pytest.mark.parametrize("label", ["Total", "AVERAGE", "Average (5 models)", "Mittelwert"])
def test_a_summary_is_no_agent_and_no_task_in_any_shape(shape, label):
    table = {"model": [*MODELS, label]} | {task: [*x, round(np.mean(x), 1)] for task, x in SCORES.items()}
    table["Overall"] = [*MEANS, 50]
    rated = sparring.rate(shape(table), "mean")
    assert rated.ratings == pytest.approx(dict(zip(MODELS, MEANS, strict=True)))


@each_shape
@pytest.mark.parametrize(
    "columns",
    [
        {"arena": [1290, 1251, 1262, 1180, 1102], "chat": [8.9, 8.1, 7.7, 7.9, 6.2], "qa": [0.81, 0.7, 0.6, 0.5, 0.5]},
        {"hard": [12.5, 9.1, 9.9, 4.2, 4.6], "poetry": [50.1, 70.3, 45.5, 66.0, 52.8]},
        {"salient_translation_error_detection": [60.1, 55, 50, 45, 20], "time_pilot": [91.2, 88, 70, 75, 60]},
    ],
)
def test_honest_tasks_are_rated(shape, columns):
    assert sum(sparring.rate(shape(board(**columns)), "borda").ratings.values()) == 10 * (3 + len(columns))


@each_shape
@pytest.mark.parametrize(("top", "step"), [(2, 1), (5, 1), (10, 0.5), (1, 0.01)])
def test_the_items_of_one_benchmark_are_rated(shape, top, step):
    """Among many items, some look odd by chance."""
    draw = np.random.default_rng(0)
    shares = np.clip(draw.uniform(size=(60, 1)) + draw.normal([0.2, 0.1, 0, -0.1], 0.3, (60, 4)), 0, 1)
    items = {f"item {number}": (top * row / step).round() * step for number, row in enumerate(shares)}
    assert order(shape({"model": MODELS[:4]} | items))[0] == "ash"


@pytest.mark.parametrize("name", ["agent57", "rainbow"])
def test_atari_is_rated_in_any_shape(name):
    import pandas as pd

    long = pd.read_csv(reference_file(f"rating/data/atari-{name}.csv"))
    wide = long.pivot_table(index="agent", columns="task", values="score").reset_index()
    assert sparring.rate(wide, "borda").ratings == sparring.rate(long, "borda").ratings


def test_the_flags(tmp_path):
    (file := tmp_path / "board.csv").write_text("name,acc,wer,avg_length\nash,61.5,2.5,900\nbirch,50.5,8.5,1500\n")
    assert "--only NAME" in cli_here("rate", file).stderr
    flags = ["--only", "acc", "--only", "wer", "--lower", "WER", "--method", "mean", "--json"]
    assert [x["rating"] for x in json.loads(cli_here("rate", file, *flags).stdout)["ranking"]] == [29.5, 21]
