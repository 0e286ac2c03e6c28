import json

import pandas as pd
import polars as pl
import pytest
from typer.testing import CliRunner

import sparring
from sparring import Results, SparringError
from sparring.cli.app import app
from tests.rate.inputs import matches, results


@pytest.fixture
def rate(tmp_path):
    def read(text, method="borda", name="table.csv", **options):
        (tmp_path / name).write_text(text.replace("|", "\n") + "\n")
        return sparring.rate(tmp_path / name, method, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "a,b,score|X,Y,1|Y,X,0|X,Y,0.5|Y,X,1",
        "A;B;Score|X;Y;1|Y;X;0|X;Y;0,5|Y;X;1,0",
        "model_a,model_b,winner|X,Y,model_a|Y,X,model_b|X,Y,tie (bothbad)|Y,X,model_a",
        "id,model_x,model_y,winner,left,right|0,7,8,left,X,Y|1,8,7,right,Y,X|2,7,8,tie,X,Y|3,8,7,LEFT,Y,X",
        "Player1,Player2,Result|X,Y,winner1st|Y,X,disqualified1st|X,Y,draw|Y,X,winner1st",
        "Player 1,Player 2,Winner|X,Y,Player 1|Y,X,player2|X,Y,Draw|Y,X,p1",
        "player_0,player_1,winner|X,Y,player_0|Y,X,player_1|X,Y,draw|Y,X,player_0",
        "White,Black,Result|X,Y,1-0|Y,X,0-1|X,Y,1/2-1/2|Y,X,1-0|X,Y,*",
        "agent,opponent,result|X,Y,win|Y,X,loss|X,Y,draw|Y,X,W|X,Y,timeout",
        "a,b,winner|X,Y,X|Y,X,X|X,Y,tie|Y , X ,Y|X,X,X|X,Y,",
        "home,away,home_score,away_score|X,Y,3,1|Y,X,0,2|X,Y,1,1|Y,X,4,3",
        "model_a,model_b,winner_model_a,winner_model_b,winner_tie|X,Y,1,0,0|Y,X,0,1,0|X,Y,0,0,1|Y,X,1,0,0",
        "a,b,score,count|X,Y,1,2|X,Y,0,1|X,Y,0.5,1|X,Z,1,0",
        "a,b,score,failed|X,Y,1,false|Y,X,0,|X,Y,0.5,no|Y,X,1,false|Y,X,1,true",
        "a,b,wins_a,wins_b,draws|X,Y,1,1,1|Y,X,0,1,0",
        "a,b,win_rate,count|X,Y,0.625,4",
        "HomeTeam,AwayTeam,Result|X,Y,H|Y,X,A|X,Y,D|X,Y,A",
        "left,right,winner|X,Y,L|Y,X,R|X,Y,tie|X,Y,R",
        "question_id,model_a,model_b,winner,turn|1,X,Y,model_a,1|1,X,Y,model_a,2|2,X,Y,tie,1|2,X,Y,model_b,2",
        "game,a,b,score,turn|1,X,Y,1,1|1,X,Y,1,2|2,X,Y,0.5,1|2,X,Y,0,2",
        "voter,agent,rank,count|1,X,1,2|1,Y,2,2|3,X,1,1|3,Y,1,1|4,X,2,1|4,Y,1,1",
        "algorithm,env,seed,return|X,e,1,9|Y,e,1,2|X,e,2,5|Y,e,2,3|X,e,3,0|Y,e,3,0|X,e,4,1|Y,e,4,2",
        "model,seed,t1,t2,t3,t4|X,0,9,5,1,0|X,1,9,3,1,0|Y,0,2,3,1,3",
        "Model,Params (B),Average ⬆️,t1,t1_std,t2,t3,t4|X,1,0,9 ± 1,0,5,1,0|Y,70,9,2 ± 1,1,4,1,3",
        "a,b,payoff|X,Y,4|Y,X,-1|X,Y,0|Y,X,3",
        "game_id,move,a,b,score|1,1,X,Y,1|1,2,X,Y,1|2,1,Y,X,0|3,1,X,Y,0.5|4,1,Y,X,1|4,2,Y,X,1",
        "Season 3||a,b,score|X,Y,1|Y,X,0||X,Y,0.5|Y,X,1",
        "ranking|X > Y|X>Y|X = Y|Y > X|X",
        'vote,count|"[""X"", ""Y""]",2|"[[""X"", ""Y""]]",1|"[""Y"", ""X""]",1',
        "voter,agent,rank|1,X,1|1,Y,2|2,Y,2|2,X,1|3,X,1|3,Y,1|4,X,2|4,Y,1",
        "agent,task,score|X,1,9|Y,1,2|X,2,-1|Y,2,-3|X,3,0|Y,3,0|X,4,1|X,4,3|Y,4,2.5|Y,5,",
        "Model,Lab,t1,t2,t3,t4,t5,Average|X,us,9,5,1,0,-,9|Y,them,2,4,1,3,8,1|Mean,,5,5,5,5,5,5",
        ",t1,t2,t3,t4|X,90%,50%,1%,0%|Y,20%,40%,1%,3%",
        "benchmark,X,Y|t1,9,2|t2,5,4|t3,1,1|t4,0,3",
    ],
)
def test_every_format_gives_the_same_points(rate, text):
    assert rate(text).ratings == {"X": 2.5, "Y": 1.5}


def test_more_formats(rate):
    assert rate("winner,loser|X,Y|X,Y|Y,X").ratings == {"X": 2, "Y": 1}
    assert rate("winner,loser|X,Y").first_seat is None
    assert rate("first,second,third|a,b,c|a,c,").ratings == {"a": 3, "b": 1, "c": 0}
    assert rate("ranking|m(k=1) > m(k=2) = z").ratings == {"m(k=1)": 2, "m(k=2)": 0.5, "z": 0.5}
    assert rate("model,a,b|X,1,2|Y,0,1|Z,3,0").ratings == {"X": 3, "Z": 2, "Y": 1}
    assert rate('{"ranking": ["X", "Y"]}|{"ranking": ["X", "Y"]}', name="votes.jsonl").ratings == {"X": 2, "Y": 0}


@pytest.mark.parametrize(
    "text",
    [
        ",a,b|a,0,3|b,-3,0",
        "X,A,B|a,0,3|b,-3,0",
        "agent,b,a,Total|a,3,-,3|b,-,-3,-3",
        "x,a,b|b,,0|a,0,3",
        "x,a,b|a,5,8|b,,5",
    ],
)
def test_payoff_tables(rate, text):
    assert rate(text, None).ratings == {"a": 0, "b": -3}


def test_choosing_the_scores_of_a_wide_table(rate):
    assert rate("model,loss|X,1|Y,0", "mean", columns={"score": "-1*loss"}).ratings == {"Y": 0, "X": -1}
    assert rate("model,t1,price|X,1,0|Y,0,9", "mean", ignore=["Price"]).ratings == {"X": 1, "Y": 0}
    nested = {"X": {"t1": 3, "t2": 1}, "Y": {"t1": 0}}
    assert (
        rate(json.dumps(nested), "mean", "t.json").ratings == sparring.rate(nested, "mean").ratings == {"X": 2, "Y": 0}
    )


def test_counts_and_failures_among_scores(rate):
    text = "agent,task,score,count,failed|X,t,1,99,|X,t,0,1,|Y,t,1,3,|Y,t,0,2,|Y,t,0,50,true"
    assert rate(text, "mean").ratings == {"X": 0.99, "Y": 0.6}


def test_a_win_rate_is_no_surer_than_its_games(rate):
    assert rate("a,b,score,count|X,Y,0.75,40", None).ranking == rate("a,b,score,count|X,Y,1,30|X,Y,0,10", None).ranking


def test_names_stay_as_they_are_written(rate):
    assert set(rate("a,b,score|1.0,1.10,1|1.1,007,1|1.0,NA,0").ratings) == {"1.0", "1.10", "1.1", "007", "NA"}
    assert rate("a,b,winner|1,2,2|2,1,2").ratings == {"2": 2, "1": 0}
    assert rate("a,b,winner|A,B,A|B,A,A").ratings == {"A": 2, "B": 0}
    assert rate("a,b,winner|A,B,A|C,B,A").ratings == {"A": 1, "C": 1, "B": 0}
    assert "differ only in letter case" in rate("a,b,score|gpt,GPT,1").notes[0]


def test_columns_and_outcomes_can_be_named(rate):
    text = "me,you,end,score|X,Y,resigned,7|X,Y,resigned,7|Y,X,mate,7|Y,X,mate,7|X,Y,mate,7|X,Y,void,7"
    columns = {"a": "me", "b": "you", "winner": "end"}
    with pytest.raises(SparringError, match=r"'mate' in 3 row\(s\), 'resigned' in 2 row\(s\), 'void' in 1"):
        rate(text, columns=columns)
    rated = rate(text, columns=columns, outcomes={"mate": "a", "Resigned": "b", "void": "skip"})
    assert (rated.ratings, rated.left_out) == ({"Y": 4, "X": 1}, {"matches that failed or have no result": 1})
    assert rated.format.startswith("matches of me against you; end: mate = me wins (3), resigned = you wins (2)")
    assert rate("model,task,loss|X,1,1|Y,1,2", columns={"score": "-1*loss"}).ratings == {"X": 1, "Y": 0}
    assert rate("level,X,Y|t1,9,2|t2,5,4", columns={"task": "level"}).ratings == {"X": 2, "Y": 0}
    assert rate("a,b,winner|X,Y,1|X,Y,0", outcomes={1: "a", 0: "draw"}).ratings == {"X": 1.5, "Y": 0.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,score|X,Y,1|X,Y,-1|X,Y,-1", r"'-1' in 2 row"),
        ("a,b,winner|X,Y,0|X,Y,1", "not known: '0' in 1"),
        ("a,b,winner|X,Y,Z|Z,X,X", "Row 1 has the winner 'Z', who is neither"),
        ("a,b,note|X,Y,1", "no column says who won"),
        ("a,b,score|X,Y,1|,Y,1", "Row 2 has no name in the column 'a'"),
        ("a,b,score|X,X,1", "between two different agents"),
        ("a,b,score", "no rows"),
        ("a,b,score,count|X,Y,1,-2", "Row 1 needs a number"),
        ("a,b,score,move|X,Y,1,1", "a row for each action"),
        ("model_0,model_1,label|X,Y,0", "not known: '0'"),
        ("model,task,metric,value|X,t,acc,1|X,t,stderr,0", "several metrics: acc, stderr"),
        ("winner,loser,draw|X,Y,true", "there is an outcome"),
        ("who,whom,how|X,Y,1|X,Z,0", "'X' is in several rows.*--column a=NAME"),
        ("who,whom|X,Y", "Cannot tell what this table holds"),
        ("agent,task,score|X,1,1|Y,1,high", "Row 2 has the score 'high'"),
        ("agent,task,score|X,1,1|Y,1,inf", "Row 2 has an infinite score"),
        ("agent,task,score|X,1,1|X,2,1", "two agents or more"),
        ("model,t1,t2|X,1,2|Y,3,oops|Z,4,5", "Row 2 has the t2 'oops'"),
        ("ranking|X > Y > X", "ranks 'X' twice"),
        ("ranking|X < Y", "best first"),
        ("x,a,b|a,,0.7|b,,", "win rates or returns"),
        ("x,a,b,c|a,0,1,|b,-1,0,1|c,,-1,0", "no value for 'a' against 'c'"),
    ],
)
def test_bad_tables(rate, text, message):
    with pytest.raises(SparringError, match=message):
        rate(text)


def test_frames_and_rows():
    columns = matches([(1, 2, 1.0), (2, 1, 0.5)], tokens_a=[10, 1], tokens_b=[2, 30])
    for source in (
        pd.DataFrame(columns).astype({"a": "category", "b": float}),
        pl.DataFrame(columns),
        pd.DataFrame(columns).to_dict("records"),
    ):
        assert [(x.name, x.rating, x.tokens_per_win) for x in sparring.rate(source, "borda").ranking] == [
            ("1", 1.5, 40),
            ("2", 0.5, None),
        ]


def test_chips_count_where_hands_would_mislead():
    hands = [{"bold": 1, "wise": -1}] * 3 + [{"wise": 5, "bold": -5}]
    assert [*sparring.rate(results(*hands)).ratings] == ["wise", "bold"]
    assert [*sparring.rate(results(*hands, scoring=["win-loss"] * 4)).ratings] == ["bold", "wise"]
    assert sparring.rate(results(*hands), "mean").ratings == {"wise": 0.5, "bold": -0.5}


def test_failures_are_left_out_and_tokens_are_shown():
    rows = results(
        {"X": 1, "Y": -1},
        {"Y": -1, "X": 1},
        {"X": -1, "Y": 1},
        {"X": None, "Y": None},
        {"Y": 1, "X": -1},
        match=[0, 0, 1, 2, 2],
        output_tokens=[10, 20, 30, 99, 99],
    )
    rated = sparring.rate(Results(rows), "borda")
    assert [(x.name, x.rating, x.games, x.tokens_per_win) for x in rated.ranking] == [("X", 2, 3, 30), ("Y", 1, 3, 60)]
    assert rated.left_out == {"failed episodes": 1, "episodes whose match had a failed one": 1}


def test_what_play_and_eval_give(tmp_path):
    played = sparring.play("tic-tac-toe", "mcts:5", "random", episodes=20, out=tmp_path / "steps.csv")
    played.results.write(tmp_path / "results.csv")
    points = 10 * (1 + played.returns["player_0"])
    for source in (played, tmp_path / "results.csv", tmp_path / "steps.csv"):
        assert sparring.rate(source, "borda").ratings == pytest.approx({"mcts:5": points, "random": 20 - points})
    found = sparring.eval("support-desk", "bot:solver", "random", tasks=6, out=tmp_path / "eval.parquet")
    for source in (found, tmp_path / "eval.parquet"):
        assert sparring.rate(source, "borda").ratings == {"bot:solver": 6, "random": 0}
    with pytest.raises(SparringError, match="No two policies met"):
        sparring.rate(sparring.play("kuhn", "random"))


def test_run_folders(tmp_path):
    def train(name, **settings):
        return sparring.train(
            "kuhn-table", out=tmp_path / name, settings={"updates": 2, "episodes": 16, "evaluate.every": 0} | settings
        ).path

    pool = train("pool", pool={"mode": "fixed", "fixed": ["random"]})
    [books] = json.loads((pool / "checkpoints/000002/pool.json").read_text())["games"]
    assert sparring.rate(pool, "borda").ratings == pytest.approx(
        {"pool@2": books["points"], "fixed:0 (random)": 32 - books["points"]}
    )
    assert set(sparring.rate(train("roles", roles={"player_1": {"policy": "random"}})).ratings) == {
        "learner",
        "player_1",
    }
    for folder, message in [
        (train("plain"), "sparring arena GAME"),
        (tmp_path, "No file of a table"),
        (tmp_path / "x", "no file or folder"),
    ]:
        with pytest.raises(SparringError, match=message):
            sparring.rate(folder)


def test_the_command(tmp_path):
    (file := tmp_path / "m.csv").write_text("p,q,end\nX,\x1b[31mY,a=b\nX,\x1b[31mY,ko\n")
    flags = "--column a=p --column b=q --column result=end --outcome ko=a --set l2=0 --anchor X=0"
    arguments = ["rate", str(file), *flags.split()]
    found = json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)
    assert [(x["name"], round(x["rating"], 3), x["component"]) for x in found["ranking"]] == [
        ("X", 0, 0),
        ("\x1b[31mY", -190.849, 0),
    ]
    shown = CliRunner().invoke(app, arguments).stdout
    assert "-190.8" in shown
    assert "\x1b" not in shown
