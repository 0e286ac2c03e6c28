"""The same table, saved in other ordinary ways, gives the same ranking."""

import json
from math import log10

import pytest

import sparring
from sparring import SparringError

MATCHES = [["Model A", "Model B", "Score", "Count"], ["ash", "birch", "1", "7"], ["birch", "ash", "0.5", "3"]]
MATCHES += [["birch", "cedar", "1", "5"], ["cedar", "ash", "0", "4"], ["cedar", "birch", "1", "2"]]
WIDE = [["Model", "Math", "Code"], ["ash", "81.5", "62.25"], ["birch", "45.0", "70.5"], ["cedar", "66.75", "5.5"]]
TOTALS = {"matches": ["Total", "", "", "21"], "wide": ["Total", "193.25", "138.25"]}


def written(rows, separator=",", quote="", end="\n"):
    return "".join(separator.join(f"{quote}{cell}{quote}" for cell in row) + end for row in rows)


def with_commas(rows):
    return [[cell.replace(".", ",") for cell in row] for row in rows]


WAYS = {
    "semicolons": lambda rows, total: written(rows, ";"),
    "tabs": lambda rows, total: written(rows, "\t"),
    "decimal commas": lambda rows, total: written(with_commas(rows), ";"),
    "quoted decimal commas": lambda rows, total: written(with_commas(rows), quote='"'),
    "Excel": lambda rows, total: "\ufeff" + written(rows, end="\r\n"),
    "a title": lambda rows, total: "Results of May\n\n" + written(rows),
    "a total": lambda rows, total: written([*rows, total]),
    "upper case": lambda rows, total: written([[x.upper() for x in rows[0]], *rows[1:]]),
    "rows reversed": lambda rows, total: written([rows[0], *rows[:0:-1]]),
    "all at once": lambda rows, total: "Results\n\n" + written(with_commas([*rows, total]), ";", end="\r\n"),
}


@pytest.fixture
def rate(tmp_path):
    def read(text, method=None, name="table.csv", **options):
        (tmp_path / name).write_bytes(text.encode())
        return sparring.rate(tmp_path / name, method, **options)

    return read


@pytest.mark.parametrize("way", WAYS)
def test_matches(rate, way):
    assert rate(WAYS[way](MATCHES, TOTALS["matches"]), "borda").ratings == {"ash": 12.5, "birch": 6.5, "cedar": 2}


@pytest.mark.parametrize("way", WAYS)
def test_a_wide_table(rate, way):
    assert rate(WAYS[way](WIDE, TOTALS["wide"]), "mean").ratings == {"ash": 71.875, "birch": 57.75, "cedar": 36.125}


def test_cells_that_a_row_leaves_off_are_missing_scores(rate):
    rated = rate("model,math,code,law\nash,80,70\nbirch,60,50,40\ncedar,30\ndogwood,20,10,5\n", "mean")
    assert rated.ratings == pytest.approx({"ash": 75, "birch": 50, "cedar": 30, "dogwood": 35 / 3})


@pytest.mark.parametrize(
    "text",
    [
        "a,b,score\nGPT,x,1\ngpt,x,0\n",
        "agent,task,score\nGPT,t,1\ngpt,u,0\nx,t,0\nx,u,1\n",
        "agent,task,score\nx,GPT,1\ny,gpt,0\nx,u,0\ny,u,1\n",
    ],
)
def test_one_name_in_two_letter_cases_is_not_taken_for_two(rate, text):
    with pytest.raises(SparringError, match="'GPT' and 'gpt' differ only in letter case"):
        rate(text)


def test_judgements_in_both_orders_that_disagree_are_a_draw(rate):
    verdicts = [(1, 1)] * 5 + [(2, 2), (1, 2), (2, 1)]
    pair = {"model_1": "ash", "model_2": "birch"}
    rows = [pair | {"g1_winner": f"model_{first}", "g2_winner": f"model_{second}"} for first, second in verdicts]
    rows.append(pair | {"g1_winner": "model_2", "g2_winner": "error"})
    rated = rate("\n".join(map(json.dumps, rows)), name="judged.jsonl", settings={"l2": 0})
    assert rated.ratings["ash"] - rated.ratings["birch"] == pytest.approx(400 * log10(6 / 2))
    assert (rated.first_seat, sum(rated.left_out.values())) == (None, 1)
