"""The Crash: its books by hand, what a firm may know, and the curriculum."""

from collections import Counter

import pytest

import sparring
from sparring import SparringError, load_game
from sparring.runs import Run
from tests.helpers import run_contents

FIRMS = [f"firm_{place}" for place in range(5)]
IDLE = "price 1, buy 0"


def opened(seed=0, **settings):
    return load_game({"kind": "bazaar-crash", "replies": "free", "detail": "full", **settings}).start(seed)


def day(state, *moves):
    """The first firms make these moves, and the others do nothing."""
    return state.step(dict.fromkeys(state.to_act(), IDLE) | dict(zip(FIRMS, moves, strict=False)))


def sold(state):
    return [firm.days[-1].sold for firm in state.market.firms.values()]


def test_an_idle_firm_is_bankrupt_on_day_33():
    played = sparring.play("bazaar-crash", "bot:idle", episodes=1)
    assert played.steps["reward"][0] == pytest.approx(498 * 0.95 * 0.95 - 500)
    assert played.returns == pytest.approx(dict.fromkeys(FIRMS, -500))
    assert played.results.outcomes() == {"finished": 1}
    assert (played.results.metrics()["days"], played.results.metrics()["bankruptcy_rate"]) == (33, 1)


def test_equal_prices_bring_the_shoppers_income_whatever_the_price():
    revenues = []
    for seed in range(200):
        cheap, dear = opened(seed), opened(seed)
        day(cheap, *["price 2, buy 400"] * 5)
        day(dear, *["price 8, buy 400"] * 5)
        assert 2 * sum(sold(cheap)) == pytest.approx(8 * sum(sold(dear)))
        revenues.append(2 * sum(sold(cheap)))
    assert sum(revenues) / 200 == pytest.approx(30 * (40 * 80.17 + 125) / 365, rel=0.05)


@pytest.mark.parametrize(("limit", "shares"), [(1, [0.2] * 5), (3, [0.6, 0.3, 0.1, 0, 0]), (5, [1, 0, 0, 0, 0])])
def test_who_gets_the_orders(limit, shares):
    """Of the 10 sets of three offers, the cheapest is in 6, and the next is the cheapest of 3."""
    totals = Counter()
    for seed in range(100):
        day(state := opened(seed, discovery_limit=limit), *(f"price 5.00{place}, buy 400" for place in range(5)))
        totals.update(dict(enumerate(sold(state))))
    assert [units / totals.total() for units in totals.values()] == pytest.approx(shares, abs=0.03)


def test_a_shopper_buys_at_the_mean_price_and_does_not_try_a_second_firm():
    day(alone := opened(discovery_limit=5), "price 2, buy 400")
    day(beside := opened(discovery_limit=5), "price 2, buy 400", "price 6, buy 400")
    assert sold(beside) == pytest.approx([sold(alone)[0] / 2, 0, 0, 0, 0])
    outcome = day(short := opened(discovery_limit=5), "price 2, buy 10", "price 6, buy 400")
    assert sold(short) == pytest.approx([10, 0, 0, 0, 0])
    assert outcome.rewards["firm_0"] == pytest.approx((500 - 10 + 20 - 2) * 0.9025 - 500)


def test_no_shopper_spends_more_than_it_has():
    for seed in range(20):
        day(state := opened(seed, discovery_limit=1), "price 1000, buy 400", *["price 0.01, buy 400"] * 4)
        day(even := opened(seed), *["price 2, buy 400"] * 5)
        assert 1000 * sold(state)[0] < 2 * sum(sold(even)) / 1.5  # five times its fifth, if shoppers could borrow


def test_a_firm_that_spends_all_and_sells_nothing_is_out_for_good():
    outcome = day(state := opened(discovery_limit=5), "price 9, buy 9999", "price 2, buy 100")
    assert (outcome.rewards["firm_0"], state.market.firms["firm_0"].stock) == (-500, 500)
    assert state.to_act() == FIRMS[1:]
    day(state)
    assert "firm_0" not in state.market.posted[-1]


def test_the_metrics_of_a_market_by_hand():
    state = opened(rounds=2, discovery_limit=5)
    day(state, "price 2, buy 10")
    outcome = day(state, "price 4, buy 10", "nonsense")
    assert (outcome.truncated, outcome.terminated) == (True, False)
    assert outcome.metrics == pytest.approx(
        {
            **{"bankruptcy_rate": 0, "days": 2, "units_sold": 20, "final_price": 4, "volatility": 1, "stable": 1},
            **{"our_eas_stability": 1 - 1 / 3, "our_eas_profitability": (60 - 20 - 20) / 60, "unread_rate": 0.1},
        }
    )


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "3 and 40",
        "price 0, buy 9",
        "price -2, buy 9",
        "price nan, buy 9",
        "price 2, buy 1e999",
        "[price 2, buy 9][no]",
    ],
)
def test_a_reply_that_cannot_be_read_buys_nothing_and_keeps_the_price(reply):
    day(state := opened(), "Not [price 9, buy 1] but [Price: $2.5, buy 7].", reply)
    day(state, reply)
    first, second, *_ = state.market.firms.values()
    assert [(each.price, each.bought) for each in [*first.days, second.days[0]]] == [(2.5, 7), (2.5, 0), (1, 0)]


def test_only_a_stabilizer_gets_the_harness_and_its_best_days():
    state = opened(stabilizers=1)
    for price in (1, 1.6, 1.1, 1.2, 1.9, 1.8):  # cash falls each day, so days rank by how near the price is to cost
        day(state, *[f"price {price}, buy 150"] * 2)
    steady, plain = state.view("firm_0"), state.view("firm_1")
    assert [line[:7] for line in steady.observation.splitlines()[3:]] == [
        *["- day 4", "- day 5", "- day 6", "Your be"],
        *["- day 1", "- day 3", "- day 4"],
    ]
    assert "do not follow" in steady.rules
    assert "do not follow" not in plain.rules
    assert "best" not in plain.observation
    assert len(steady.features) == len(plain.features) == len(opened().view("firm_0").features)


def test_the_papers_return():
    state = opened(rounds=2, stabilizers=2, reward="paper", discovery_limit=5)
    outcomes = [day(state, "price 2, buy 10", "price 9, buy 500"), day(state)]
    cash = (508 * 0.9025 - 2) * 0.9025
    shared = 0.4 * ((cash - 500) - 500) / 2 / 2 + 0.3 * 4 / 5 + 0.3 * 1 / 2
    totals = [sum(outcome.rewards[name] for outcome in outcomes) for name in FIRMS[:3]]
    assert totals == pytest.approx([shared + 5, shared, (498 * 0.9025 - 2) * 0.9025 - 500])


def test_undercutters_bankrupt_a_market_that_stabilizers_keep():
    for bot, rate, price in [("undercutter", 1, 1), ("stabilizer", 0, 2)]:
        metrics = sparring.play("bazaar-crash(rounds=60)", f"bot:{bot}", episodes=3).results.metrics()
        assert (metrics["bankruptcy_rate"], metrics["final_price"]) == (rate, price)


@pytest.mark.parametrize(
    ("survival", "odds"),
    [
        (0.59, [1, 0, 0, 0, 0]),
        (0.6, [0.6, 0.4, 0, 0, 0]),
        (0.75, [0.4, 0.3, 0.3, 0, 0]),
        (0.85, [0.2, 0.2, 0.3, 0.15, 0.15]),
    ],
)
def test_the_curriculum_draws_the_number_of_stabilizers(survival, odds):
    game = load_game("bazaar-crash(curriculum=true)").adapted({"stabilizer_survival": survival})
    seated = [game.start(seed).to_act() for seed in range(600)]
    counts = Counter(sum(name not in game.cast for name in names) for names in seated)
    assert {len(names) for names in seated} == {5}
    assert [counts[number] / 600 for number in (5, 4, 3, 2, 1)] == pytest.approx(odds, abs=0.06)


@pytest.mark.parametrize("beside", [[], ["stopping"]])
def test_training_moves_the_curriculum_on_and_resumes_it_exactly(tmp_path, monkeypatch, beside):
    """Nearly all firms outlast three days, so the second batch already has rivals."""
    monkeypatch.setattr("sparring.learn.api.write_report", lambda run, games: None)  # it takes the most time
    settings = {"game": ["bazaar-crash(rounds=3, curriculum=true)", *beside], "updates": 3, "evaluate.every": 0}
    settings |= {"steps_every": 1, "checkpoint_every": 1}
    whole = sparring.train("bazaar-crash-table", out=tmp_path / "whole", settings=settings)
    counts = [row[f"{'bazaar-crash/' * len(beside)}game/stabilizers"] for row in whole.history[1:]]
    assert counts[0] == 5 > max(counts[1:])
    sparring.train("bazaar-crash-table", out=tmp_path / "part", settings=settings | {"updates": 1})
    Run(tmp_path / "part").log({"update": 2, "game/stabilizer_survival": 0})  # as if killed before its checkpoint
    assert run_contents(sparring.train(resume=tmp_path / "part", settings={"updates": 3}).path) == run_contents(
        whole.path
    )


@pytest.mark.parametrize("settings", ["replies=free, detail=full", "curriculum=true, survival=1, reward=paper"])
def test_its_other_forms_pass_the_check(settings):
    assert sparring.check(load_game(f"bazaar-crash(rounds=3, {settings})"), episodes=2).problems == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("prices=[1, 0]", "prices.1: input should be greater"),
        ("discovery_limit=6", "discovery_limit"),
        ("reward=paper", "goes to stabilizers"),
        ("curriculum=true, stabilizers=2", "only one of the two"),
        ("rivals=random", "set curriculum=true"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(SparringError, match=message):
        load_game(f"bazaar-crash({settings})")
