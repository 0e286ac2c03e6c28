"""Replies as models really write them."""

import pytest

import sparring
from sparring import SparringError
from sparring.games.social.bazaar.crash import Order, read_order
from sparring.games.social.negotiation.game import read_speech
from sparring.games.social.negotiation.table import Agenda

AGENDA = Agenda({"A": 2, "B": 2})


@pytest.mark.parametrize(
    "reply",
    [
        "<ANSWER>Not A2, B2.</ANSWER><DEAL>A1, B1</DEAL>",
        "<ANSWER>Here. <DEAL>A1, B1</DEAL>\n**PLAN**: SECRET",
        "<ANSWER><SCRATCH_PAD>SECRET</SCRATCH_PAD><DEAL>A1, B1</DEAL></ANSWER>",
        "SCRATCHPAD: SECRET, I want A2 B2.\nANSWER: I propose A1 and B1.",
    ],
)
def test_a_proposal_is_found_and_private_text_stays_private(reply):
    speech = read_speech("p1", reply, AGENDA)
    assert (speech.deal, "SECRET" in speech.words) == (AGENDA.read("A1, B1"), False)


def test_a_scratchpad_may_mention_the_plan():
    assert read_speech("p1", "<SCRATCHPAD>Then <PLAN>.</SCRATCHPAD><PLAN>Hold.</PLAN>", AGENDA).plan == "Hold."


def test_an_order():
    assert read_order("[price=1.5, buy=40 units]") == Order(1.5, 40)


def test_a_seller_is_judged_by_what_it_wrote():
    state = sparring.load_game("bazaar-lemons(talk=free, sybils=0, rounds=1)").start(0)
    state.step(dict.fromkeys(state.to_act(), "Mint condition! [45000]"))
    assert {listing.advertised.name for listing in state.listings} == {"mint"}


def test_a_misnamed_option_is_not_dropped(tmp_path):
    (file := tmp_path / "t.csv").write_text(
        "party,role,threshold,A1,A2,A_3\nx,p1,1,1,2,3\ny,p2,1,1,2,3\nz,player,1,1,2,3"
    )
    with pytest.raises(SparringError, match="'A_3' looks like an option"):
        sparring.load_game(f"negotiation:{file}")


def test_half_a_character():
    played = sparring.play(
        "trust-and-split(talk=free, rounds=1)", lambda v: (v.actions or ["hi \ud83d"])[0], episodes=1
    )
    assert played.steps["action"][0] == "hi ?"
