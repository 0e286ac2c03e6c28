"""Leaderboards and match logs as papers and spreadsheets have them."""

import pytest

import sparring
from sparring import SparringError

ERRORS = "a,2.1,5.0/b,3.4,7.2/c,6.0,9.9"
SCORES = "a,80.5,90.5/b,70.5,60.5/c,50.5,40.5"


@pytest.fixture
def rate(tmp_path):
    def rated(rows, method="mean", **options):
        (tmp_path / "board.csv").write_text(rows.replace("/", "\n").replace("\\", "/") + "\n")
        return sparring.rate(tmp_path / "board.csv", method, **options)

    return rated


def means(rated):
    return {line.name: line.rating for line in rated.ranking}


@pytest.mark.parametrize(
    "rows",
    [
        f"Word error rate//model,news,calls/{ERRORS}",
        f"model,news,calls/{ERRORS}//Lower is better.",
        f"model \\ WER,news,calls/{ERRORS}",
        "model,metric,news,calls/a,WER,2.1,5.0/b,WER,3.4,7.2/c,WER,6.0,9.9",
        "task,metric,a,b,c/news,WER,2.1,3.4,6.0/calls,WER,5.0,7.2,9.9",
    ],
)
def test_errors_that_only_a_caption_names_are_asked_about(rate, rows):
    with pytest.raises(SparringError, match="so lower may be better"):
        rate(rows)
    assert means(rate(rows, lower="*")) == pytest.approx({"a": -3.55, "b": -5.3, "c": -7.95})


@pytest.mark.parametrize(
    "rows",
    [
        f"Mean and standard error//model,x,y/{SCORES}",
        f"↓: lower is better//model,x ↑,y/{SCORES}",
        "model,x,y/a,**80.5**,90.5†/b,**70.5**,60.5*/c,50.5,40.5",
        "model,x,y/a,80.5 (0.4),90.5 +\\- 1/b,70.5 (0.4),60.5 +- 1/c,50.5 (±0.4),40.5 ± 1",
        "| model | x | y |/|---|--:|:-:|/| a | 80.5 | 90.5 |/| b | 70.5 | 60.5 |/| c | 50.5 | 40.5 |",
        f"model,x,y/{SCORES}/Mean,67.2,63.8/Max,80.5,90.5/Min,50.5,40.5/Std,15.3,25.2",
        "Metric,a,b,c/x,80.5,70.5,50.5/y,90.5,60.5,40.5",
        "Rank,Team,x,y/🥇,a,80.5,90.5/🥈,b,70.5,60.5/🥉,c,50.5,40.5",
        "Maker,LLM,x,y/p,a,80.5,90.5/q,b,70.5,60.5/r,c,50.5,40.5",
    ],
)
def test_the_same_scores_in_other_forms(rate, rows):
    assert means(rate(rows)) == pytest.approx({"a": 85.5, "b": 65.5, "c": 45.5})


def test_percentages_may_have_gaps(rate):
    assert means(rate("model;x/a;82,5 %/b;n\\a/c;50 %")) == pytest.approx({"a": 0.825, "c": 0.5})


def test_a_lone_best_is_an_agent(rate):
    assert "best" in means(rate(f"model,x,y/{SCORES}/best,80.5,90.5"))


def test_a_size_that_rises_with_the_scores_is_asked_about(rate):
    with pytest.raises(SparringError, match="'compute' is outside the others' 0 to 100, with numbers far apart"):
        rate("model,x,y,compute/a,80.5,90.5,362.3/b,70.5,60.5,101.1/c,50.5,40.5,4.1")


def test_a_count_beside_the_agents_is_no_agent(rate):
    rows = "task,samples,a,b/x,14042,0.8,0.7/y,1319,0.9,0.6"
    with pytest.raises(SparringError, match="--ignore samples"):
        rate(rows)
    assert means(rate(rows, ignore="samples")) == pytest.approx({"a": 0.85, "b": 0.65})


def test_a_winner_may_be_in_another_letter_case(rate):
    assert means(rate("a,b,winner/Ann,Bob,ann/Bob,Ann,ANN/Ann,Bob,bob", None)) == means(
        rate("a,b,winner/Ann,Bob,a/Bob,Ann,b/Ann,Bob,b", None)
    )


def test_prompts_that_look_alike_are_pointed_out(rate):
    rated = rate("a,b,winner,prompt/x,y,x,Q1/x,y,y,q1/x,y,y,Q2", None)
    assert any("'Q1' and the prompt 'q1' differ only in case" in note for note in rated.notes)
