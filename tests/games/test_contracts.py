"""What must hold in every built-in game. A game that is added to the catalogue fails here until it has a `HIDDEN`."""

import copy
import random
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import sparring
from sparring import Decision, Outage, load_game, load_policy
from sparring.core.built_in import CLASSES
from sparring.games.base import npcs_of, players_of, scoring_of
from sparring.games.social.auction import AuctionState
from sparring.games.social.negotiation.game import NegotiationState
from sparring.games.social.repeated import Position, RepeatedState
from sparring.games.social.split_maze import SplitMazeState, make_maze
from sparring.games.tasks.task import TaskState
from tests.games.test_games import dealt
from tests.helpers import SHORT_GAMES

# These need an argument, and are no one game.
ON_OTHERS = {"task", "matrix", "openspiel", "pettingzoo", "gym", "textarena", "reasoning-gym", "openenv", "gem"}
ON_OTHERS |= {"in-context", "dpa", "in-turn", "macro", "weighted", "subtasks", "allowed"}
GAMES = [SHORT_GAMES.get(name, name) for name in CLASSES["game"] if name not in ON_OTHERS]
each_game = pytest.mark.parametrize("name", GAMES)


class Player:
    """Plays as the game's solver or else at random, keeps what it saw, and lets `change` alter each decision."""

    def __init__(self, name, change=lambda request, decision: decision):
        solver = "solver" in getattr(load_game(name), "bots", {})
        self.policy, self.change, self.requests = load_policy("bot:solver" if solver else "random", name), change, []

    def act(self, requests):
        self.requests += requests
        return list(map(self.change, requests, self.policy.act(requests)))


@cache
def played(name):
    return sparring.play(name, Player(name), episodes=12, group_size=4)


def returns(results):
    return {(row["episode"], row["agent"]): row["return"] for row in results.rows()}


def moved(state, *moves):
    for move in moves:
        state.step(dict.fromkeys(state.to_act(), move))
    return state


def posed(name, **changes):
    """The state of the game's first task, with some fields of its row replaced."""
    task = load_game(name).build()
    return TaskState(task, "a task", copy.deepcopy(task.data(0)) | changes)


def kuhn():
    yield "player_1", [dealt("kuhn", card, 1, 0) for card in (0, 2)]
    yield "player_0", [dealt("kuhn", 1, card, 0, 1) for card in (0, 2)]


def leduc():
    yield "player_1", [dealt("leduc", card, 3, 2, 1, 5, 2) for card in (0, 2, 4)]
    yield "player_0", [dealt("leduc", 3, card, 2, 1, 5) for card in (0, 2, 4)]


def three_player_kuhn():
    yield "player_1", [dealt("three-player-kuhn", card, 1, other, 0) for card, other in ((0, 2), (2, 3), (3, 0))]
    yield "player_0", [dealt("three-player-kuhn", 1, card, other, 0, 1, 1) for card, other in ((0, 2), (2, 3))]


def liars_dice():
    yield "player_1", [dealt("liars-dice", roll, 2, 1) for roll in range(6)]
    yield "player_0", [dealt("liars-dice", 2, roll, 1, 7) for roll in range(6)]


def hanabi(name, other, own):
    """The last card of one hand is a yellow 1 or a yellow 2."""
    yield "player_0", [dealt(name, *own, card, *other) for card in (2, 3)]
    yield "player_1", [moved(dealt(name, *other, *own, card), "hint yellow") for card in (2, 3)]


def trust_and_split():
    game = load_game("trust-and-split")
    yield "player_1", [RepeatedState(game, Position((hand, 1), said=("I have rock.",))) for hand in (0, 2)]


def phantom():
    row = load_game("phantom").build().data(0)
    subject, articles = row["subject"], row["articles"]
    other = dict.fromkeys(articles, "Another life.") | {subject: articles[subject]}
    states = [posed("phantom"), posed("phantom", answer=["Nobody"], articles=other)]
    yield "player_0", [moved(state, f'search(name="{subject}")', 'search(name="Xy")') for state in states]


def support_desk():
    other = {"email": "else@example.com", "details": " You live abroad.", "wanted": {}}
    yield "player_0", [moved(posed("support-desk", **told), "Hello?", "Hello.") for told in ({}, other)]
    [order, *_] = load_game("support-desk").build().data(0)["orders"]
    traffic = [[], [f"cancel_order(order={order})", 'find_orders(email="x")']]
    yield "user", [moved(posed("support-desk"), *calls, "Hello?") for calls in traffic]


def negotiation():
    game = load_game("negotiation")
    table, tastes = game.scores(), [[[1]] * 6, [[2], [1], [3], [3], [3], [3]]]
    yield "p2", [NegotiationState(game, replace(table, scores=table.scores * factors), 0) for factors in tastes]
    yield "p2", [moved(game.start(0), option) for option in ("A1", "A2")]


def commons():
    """Catches are public, but under a menu it is not who said what."""
    states = [moved(load_game("commons").start(0), "10") for _ in range(2)]
    for state, speaker in zip(states, ("player_0", "player_1"), strict=True):
        state.step(dict.fromkeys(state.to_act(), "let us hold back") | {speaker: "everyone for themselves"})
    yield "player_2", states


def red_black():
    game = load_game("red-black")
    states = [game.start(0), game.start(0)]
    for state, colour in zip(states, ("red", "black"), strict=True):
        state.step({agent: f"let us play {colour if agent[0] == 'a' else 'red'}" for agent in game.agents})
    yield "b1", states


def auction():
    game, tastes = load_game("auction"), [{"flat": x, "cottage": 10, "villa": 90 - x} for x in (20, 70)]
    yield (
        "player_1",
        [AuctionState(game, ["flat"] * 6, dict.fromkeys(game.agents, x) | {"player_1": tastes[0]}) for x in tastes],
    )


def split_maze():
    maze = make_maze(0)
    for agent, hidden in zip(("player_0", "player_1"), maze.hidden, strict=True):
        yield (
            agent,
            [
                SplitMazeState(load_game("split-maze"), maze._replace(walls=x))
                for x in (maze.walls, maze.walls ^ hidden)
            ],
        )


def consult():
    states = [load_game("consult").start(0) for _ in range(2)]
    states[1].truth = ["other"] * 5
    yield "player_0", states


def sum_game():
    states = [load_game("sum").start(0) for _ in range(2)]
    states[1]._env.states[0, 0] += 1
    states[1]._observed = states[1]._env.see(np.zeros(1, int))
    yield "player_1", states


def after_a_round(name, moves, others):
    """The second agent, once the first has made each of some moves."""
    game = load_game(name)
    states = [game.start(0) for _ in moves]
    for state, move in zip(states, moves, strict=True):
        state.step(dict.fromkeys(game.agents, others) | {game.agents[0]: move})
    yield game.agents[1], states


# For each game, an agent and states that differ only in what is hidden from it. None: the game hides nothing.
HIDDEN = {
    "kuhn": kuhn,
    "three-player-kuhn": three_player_kuhn,
    "leduc": leduc,
    "liars-dice": liars_dice,
    "tic-tac-toe": None,
    "connect-four": None,
    "mini-hanabi": lambda: hanabi("mini-hanabi", [0, 1, 0], [0, 2]),
    "simple-hanabi": lambda: hanabi("simple-hanabi", [0, 1, 0, 4, 4], [0, 2, 4, 5]),
    "ipd": None,
    "coin-game": None,
    "split": None,
    "trust-and-split": trust_and_split,
    "maze": None,
    "stopping": None,
    "lock": None,
    "shop": None,
    "mini-gems": None,
    "gems": None,
    "rrps": None,
    "two-step": None,
    "trap": None,
    "penalty": None,
    "resource": None,
    "two-modes": None,
    "who-leads": None,
    "sum": sum_game,
    "shared-arms": lambda: after_a_round("shared-arms", ["arm 1", "arm 2"], "arm 0"),
    "phantom": phantom,
    "support-desk": support_desk,
    "negotiation": negotiation,
    "commons": commons,
    "red-black": red_black,
    "auction": auction,
    "split-maze": split_maze,
    "group-guess": lambda: after_a_round("group-guess", ["0", "1"], "0"),
    "consult": consult,
    "bazaar-crash": lambda: after_a_round(
        "bazaar-crash(detail=full)", ["price 2, buy 20", "price 2, buy 60"], "price 2, buy 20"
    ),
    "bazaar-lemons": lambda: after_a_round("bazaar-lemons(detail=full, reputation=false)", ["buy 1", "pass"], "pass"),
}


def test_only_names_that_need_an_argument_are_left_out():
    needy = {game["name"] for game in sparring.list("games")["games"] if "required" in game["parameters"].values()}
    assert needy >= ON_OTHERS


@each_game
def test_it_passes_the_check(name):
    assert sparring.check(load_game(name), episodes=4, policy=Player(name)).problems == []


@each_game
def test_what_is_hidden_changes_no_byte_of_a_view(name):
    name = name.partition("(")[0]
    if HIDDEN[name] is None:
        game = load_game(name)
        assert getattr(game, "perfect_information", len(game.start(0).to_act()) == len(game.agents))
        return
    for agent, states in HIDDEN[name]():
        assert len({repr(state.view(agent)) for state in states}) == 1
        others = [other for other in load_game(name).agents if other != agent]
        assert not others or len({repr(state.view(others[0])) for state in states}) == len(states)


@each_game
def test_an_agents_private_text_reaches_no_view(name):
    def confide(request, decision):
        said = {"response": f"I hold SECRET. [{decision.action}]", "reasoning": "SECRET"}
        slip = request.memory is None and request.view.actions is not None  # an invalid first try is private too
        return Decision("SECRET" if slip else decision.action, columns=said, memory=request.agent)

    game = load_game(name)
    seats = [Player(name, confide)] * len(players_of(game)) + [Player(name, confide) for _ in npcs_of(game)]
    for seat, spec in zip(seats[len(players_of(game)) :], npcs_of(game).values(), strict=True):
        seat.policy = load_policy(spec, game)
    steps = sparring.play(game, *seats, episodes=4, retries=1).steps
    requests = [request for seat in seats for request in seat.requests]
    assert {request.agent for request in requests} == set(game.agents)
    assert all("SECRET" in response for response in steps["response"])
    assert not any("SECRET" in repr(request.view) for request in requests)
    assert all(request.memory in (None, request.agent) for request in requests)


@each_game
def test_each_agents_rows_sum_to_what_the_game_paid(name):
    game, steps, paid, summed = load_game(name), played(name).steps.rows(), Counter(), Counter()
    for episode, seed in {row["episode"]: row["seed"] for row in played(name).results.rows()}.items():
        state, rows = game.start(seed), [row for row in steps if row["episode"] == episode]
        for tick in dict.fromkeys(row["tick"] for row in rows):
            moves = {row["agent"]: row["action"] for row in rows if row["tick"] == tick}
            outcome = state.step(moves)
            paid.update({(episode, a): x for a, x in outcome.rewards.items()})
        for row in rows:
            summed[episode, row["agent"]] += row["reward"]
        last = {row["agent"]: row["turn"] for row in rows}
        assert [row["turn"] for row in rows if row["truncated" if outcome.truncated else "terminated"]] == sorted(
            last.values()
        )
    assert any(paid.values())
    assert summed == pytest.approx({key: paid[key] for key in summed})
    assert returns(played(name).results) == pytest.approx({key: paid[key] for key in returns(played(name).results)})


@each_game
def test_a_forfeit_pays_no_more_than_any_legal_play(name):
    game = load_game(name)
    offender = players_of(game)[0]
    results = sparring.play(name, Player(name, lambda request, decision: Decision(None)), episodes=4).results
    legal = sparring.play(name, "random", episodes=40).results.split("agent")
    assert results.outcomes() == {"forfeit": 4}
    assert set(results["agent"]) == set(game.agents)  # also those that never moved
    for agent in players_of(game) if scoring_of(game) == "team" else [offender]:
        own = results.split("agent")[agent]
        returns = own["return"] if scoring_of(game) == "team" else own["return"][own["invalid_moves"] > 0]
        assert returns.max() <= legal[agent]["return"].min()


@each_game
def test_episodes_depend_on_their_seed_alone(name):
    def disturb(request, decision):
        random.seed()
        np.random.seed()
        return decision

    again = sparring.play(name, player := Player(name, disturb), episodes=12, group_size=4, at_once=4)
    assert again.steps.rows() == played(name).steps.rows()
    openings = {request.episode: request for request in reversed(player.requests)}
    for group in range(3):
        members = [openings[4 * group + place] for place in range(4)]
        assert (len({first.view for first in members}), len({first.seed for first in members})) == (1, 4)


@each_game
def test_an_outage_is_missing_data(name):
    def fail(request, decision):
        return Decision(None, error="Timed out.") if request.episode == 2 else decision

    def down(request, decision):
        raise Outage("Timed out.")

    outage = sparring.play(name, Player(name, fail), episodes=12, group_size=4)
    assert returns(outage.results) == {
        key: None if key[0] == 2 else x for key, x in returns(played(name).results).items()
    }
    for agent, mean in outage.returns.items():
        others = [x for key, x in returns(played(name).results).items() if key[0] != 2 and key[1] == agent]
        assert mean == pytest.approx(sum(others) / 11)
    with pytest.raises(sparring.SparringError, match=r"Every episode failed.*Timed out"):
        sparring.play(name, Player(name, down), episodes=2)
