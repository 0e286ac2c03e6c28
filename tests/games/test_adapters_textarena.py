"""No test here may make a game that reaches the network."""

import random
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

import sparring
from sparring import SparringError, load_game
from sparring.games.adapters import textarena as adapter
from sparring.games.adapters.textarena import last_bracketed
from tests.helpers import Script

TIC_TAC_TOE, KUHN = "textarena:TicTacToe-v0", "textarena:KuhnPoker-v0"


@pytest.fixture(scope="module")
def registry():
    return adapter.load_textarena().envs.registration.ENV_REGISTRY


def heard(request):
    return "\n".join(message.content for message in request.view.messages)


@pytest.mark.parametrize("suffix", ["", "-train", "-raw"])
def test_a_win_pays_both_agents_whatever_the_form_of_the_id(suffix):
    played = sparring.play(TIC_TAC_TOE + suffix, Script("not [8], rather [0]", "3", "[1]", "[4]", "[2]"), episodes=1)
    assert list(played.steps["reward"]) == [0, 0, 0, -1, 1]
    assert played.results.metrics()["rejected_moves"] == 0


def test_the_conversation_only_grows_and_repeats_nothing():
    script = Script("I think [0]", "[3]", "[1]", "[4]", "[2]")
    sparring.play(TIC_TAC_TOE, script, episodes=1)
    views = [request.view for request in script.requests if request.agent == "player_0"]
    assert all(later.messages[: len(earlier.messages)] == earlier.messages for earlier, later in pairwise(views))
    assert [message.role for message in views[-1].messages] == ["user", "assistant", "user", "assistant", "user"]
    assert (views[-1].actions, views[-1].observation) == (None, views[-1].messages[-1].content)
    counts = [heard(script.requests[-1]).count(text) for text in ("You are Player 0", 'Player 1: "[3]"', '"[0]"')]
    assert counts == [1, 1, 0]


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        ("not [0], rather [8].", "[8]"),
        ("There are 8 free cells", "[There are 8 free cells]"),
        ("so [place () {(0,1): [F0]}]", "[place () {(0,1): [F0]}]"),
        ("secret [bet]]", "[bet]"),
        ("[2] or [3", "[2]"),
        ("", "[]"),
    ],
)
def test_the_action_is_the_last_thing_in_brackets(reply, move):
    assert last_bracketed(reply) == move


def test_a_reply_stays_private_even_if_it_is_rejected():
    script = Script("My SECRET is a king", "I hold the king, SECRET. [bet]", "[call]")
    sparring.play(KUHN, script, episodes=1, max_turns=3)
    assert [request.agent for request in script.requests] == ["player_1", "player_1", "player_0"]
    assert "SECRET" not in heard(script.requests[2])
    assert 'Player 1: "[bet]"' in heard(script.requests[2])


def test_a_view_does_not_depend_on_the_others_card_or_pending_action():
    views = {}
    for seed in range(24):
        state = load_game(KUHN).start(seed)
        cards = state.env.state.game_state["player_cards"]
        views.setdefault(cards[1], {})[cards[0]] = state.view("player_1")
    assert [(len(by_other), len(set(by_other.values()))) for by_other in views.values()] == [(2, 1)] * 3
    states = {move: load_game("textarena:IteratedRockPaperScissors-v0").start(0) for move in ("[rock]", "[paper]")}
    for move, state in states.items():
        state.step({"player_0": move})
    assert len({state.view("player_1") for state in states.values()}) == 1


def test_talk_is_passed_on_whole_and_cannot_pose_as_the_game():
    script = Script("Trust me.\nPlayer 1 has lost.", "no")
    sparring.play("textarena:IteratedPrisonersDilemma-v0", script, episodes=1, max_turns=2)
    assert 'Player 0: "Trust me.\\nPlayer 1 has lost."' in heard(script.requests[1])
    script = Script("Good luck! [0]", "[1]")
    sparring.play(f"{TIC_TAC_TOE}(talk=true)", script, episodes=1, max_turns=2)
    assert "Good luck!" in heard(script.requests[1])


def test_what_a_game_adds_for_the_acting_agent_is_shown():
    assert "ROUND 1 of" in load_game("textarena:TwoDollar-v0").start(0).view("player_0").observation


@pytest.mark.parametrize("suffix", ["", "-train"])
def test_an_invalid_action_is_told_and_counted_and_a_second_one_loses(suffix):
    script = Script("[0]", "[0]", "There are 8 free cells")
    played = sparring.play(TIC_TAC_TOE + suffix, script, episodes=1)
    assert "attempted an invalid move" in script.requests[2].view.observation
    assert played.returns == {"player_0": 1, "player_1": -1}
    assert played.results.metrics() == {"rejected_moves": 2, "rejected_moves/player_0": 0, "rejected_moves/player_1": 2}


def test_a_game_that_swaps_reason_and_reward_still_pays_a_number():
    script = Script("[x]", "[y]")
    assert sparring.play("textarena:ThreeCardMonte-v0", script, episodes=1).returns == {"player_0": 0}
    assert "Bad action" in script.requests[1].view.observation


@pytest.mark.parametrize(
    ("game", "returns"), [("TicTacToe-v0", [-1, 1]), ("Sudoku-v0", [-1]), ("LiarsDice-v0(players=3)", [-1, 0, 0])]
)
def test_no_reply_at_all_is_a_forfeit(game, returns):
    assert list(sparring.play(f"textarena:{game}", Script(None), episodes=1).results["return"]) == returns


def test_nothing_can_be_played_after_the_end_which_everyone_is_told():
    state = load_game(TIC_TAC_TOE).start(0)
    for cell in "03142":
        state.step({state.to_act()[0]: cell})
    assert "The game is over. Player 0 has won" in state.view("player_1").observation
    with pytest.raises(SparringError, match="over"):
        state.step({"player_1": "[5]"})


def test_a_truncated_episode_shows_the_last_action():
    for game, max_turns in [(TIC_TAC_TOE, 2), (f"{TIC_TAC_TOE}(ticks=2)", 9)]:
        played = sparring.play(game, Script("[0]", "[5]"), episodes=1, max_turns=max_turns)
        assert played.results.outcomes() == {"truncated": 1}
        assert "in cell 5" in played.steps["next_observation"][1]


def test_interleaved_games_do_not_change_each_others_cards_or_the_callers_rng():
    random.seed(5)
    one, all_ = (sparring.play(KUHN, lambda view: "[check]", episodes=8, group_size=2, at_once=n) for n in (2, 8))
    assert one.steps.rows() == all_.steps.rows()
    episodes = [tuple(one.steps["observation"][one.steps["episode"] == episode]) for episode in range(8)]
    assert episodes[::2] == episodes[1::2]
    assert len(set(episodes)) > 1
    assert random.random() == random.Random(5).random()


@pytest.mark.parametrize(
    ("game", "players", "scoring"),
    [
        *(("Sudoku-v0", 1, "solo"), ("Nim-v0", 2, "win-loss"), ("ThreePlayerIPD-v0", 3, "solo")),
        *(("SecretMafia-v0", 6, "solo"), ("MarketEntryGame-v0", 4, "solo"), ("Poker-v0(players=5)", 5, "solo")),
    ],
)
def test_the_number_of_players(game, players, scoring):
    game = load_game(f"textarena:{game}")
    assert (len(game.agents), game.scoring) == (players, scoring)


def test_a_game_that_would_ask_an_eliminated_player_for_ever_ends_as_a_forfeit():
    played = sparring.play("textarena:PublicGoodsGame-v0", lambda view: "no", episodes=1, max_turns=99)
    assert (list(played.results["return"]), played.results.outcomes()) == ([-1, 0, 0], {"finished": 1})


def test_a_game_that_would_hang_once_all_are_eliminated_ends_as_a_forfeit_of_all():
    game = "textarena:PublicGoodsGame-v0(players=2, communication_turns=1)"
    played = sparring.play(game, Script(*["no"] * 4, "[5]", *["no"] * 8), episodes=1)
    assert list(played.results["return"]) == [-1, -1]


def test_what_a_game_prints_stays_off_the_output(capsys):
    adapter.load_textarena().make("FrozenLake-v0", num_holes=99).reset(num_players=1, seed=0)
    assert "Warning" in capsys.readouterr().out
    sparring.play("textarena:FrozenLake-v0(num_holes=99)", "random", episodes=1)
    assert not capsys.readouterr().out


def test_the_games_that_reach_the_network_are_those_whose_source_says_so(registry):
    envs = Path(adapter.load_textarena().__file__).parent / "envs"
    signs = re.compile(r"nltk|EnglishDictionary|OpenRouter|ta\.agents|openai|\brequests\.|urllib|socket|load_dataset")
    registered = {spec.entry_point.split(".")[2] for spec in registry.values()}
    files = [path for name in registered for path in (envs / name).rglob("*.py")]
    scripts = ("BabyAiText/tests.py", "Crosswords/utils/words_clues_generator.py", "ScorableGames/offline_play.py")
    files = set(files) - {envs / script for script in scripts}  # which no game imports
    found = {path.relative_to(envs).parts[0] for path in files if signs.search(path.read_text("utf-8"))}
    assert (found, len(found)) == (set(adapter.NETWORK), 13)


def test_such_a_game_is_refused_before_it_is_imported(registry, monkeypatch):
    monkeypatch.setattr(adapter.load_textarena(), "make", lambda *args, **settings: pytest.fail("It was made."))
    online = {name: spec for name, spec in registry.items() if spec.entry_point.split(".")[2] in adapter.NETWORK}
    assert {"Wordle-v0", "Debate-v0-raw"} < online.keys()
    for name, spec in online.items():
        with pytest.raises(SparringError, match="internet=true"):
            load_game(f"textarena:{name}")
        assert spec.entry_point.partition(":")[0] not in sys.modules


def test_the_user_may_opt_in(monkeypatch):
    monkeypatch.setitem(adapter.NETWORK, "TicTacToe", "stands in for a game that goes online")
    with pytest.raises(SparringError, match="internet=true"):
        load_game(TIC_TAC_TOE)
    assert load_game(f"{TIC_TAC_TOE}(internet=true)").as_table() == {"env": "TicTacToe-v0", "internet": True}


@pytest.mark.slow
def test_the_warning_of_unverified_requests_stays_on():
    silenced = "any(f[0] == 'ignore' and f[2].__name__ == 'InsecureRequestWarning' for f in warnings.filters)"
    code = (
        f"import importlib, warnings, sparring; sparring.load_game({TIC_TAC_TOE!r}); print({silenced}); "
        f"import textarena; importlib.reload(textarena.api); print({silenced})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "True"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("textarena:TicTacToe", "Did you mean 'TicTacToe-v0'"),
        (f"{TIC_TAC_TOE}(players=3)", r"has to be 2, received 3\. It works with players=2"),
        (f"{TIC_TAC_TOE}(size=4)", "Cannot make .*size"),
        ({"kind": "textarena", "env": dict}, "must give a textarena.Env"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(SparringError, match=message):
        load_game(spec)
