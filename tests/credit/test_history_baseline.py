import json
import math
import random
from collections import defaultdict
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import SparringError, Steps
from sparring.credit.estimator import estimate
from sparring.credit.turn.history_baseline import HistoryBaseline
from tests.credit.tables import random_rows
from tests.helpers import cli_here


def credited(estimator, rows):
    return estimator(rows if isinstance(rows, Steps) else Steps(rows))["advantage"]


class PlainLoop:
    """The formula, a row at a time, with each history as a tuple."""

    def __init__(self, decay):
        self.decay, self.known = decay, defaultdict(dict)  # history -> action -> its p, weight and q

    def mean(self, history, agent, by):
        pairs = self.known[history].values()
        total = sum(pair[by] for pair in pairs)
        return sum(pair[by] * pair["q"][agent] for pair in pairs) / total if total else 0

    def __call__(self, rows):
        rows = [dict(row) for row in rows]
        for key in {(row["group"], row["episode"]) for row in rows}:
            self.follow([row for row in rows if (row["group"], row["episode"]) == key])
        for row in rows:
            agent, pairs = row["agent"], self.known[row["h"]]
            covered = sum(pair["p"] for pair in pairs.values())
            row["V"] = covered * self.mean(row["h"], agent, "p") + (1 - covered) * self.mean(row["h"], agent, "weight")
            row["error"] = row["R"][agent] - (pairs[row["action"]]["q"][agent] if row["action"] in pairs else row["V"])
        for row in rows:
            peers = [x for x in rows if x is not row and all(x[k] == row[k] for k in ("group", "agent", "turn"))]
            luck = sum(x["loss_weight"] * x["error"] for x in peers) / (sum(x["loss_weight"] for x in peers) + 1)
            row["A"] = row["R"][row["agent"]] - row["V"] - luck
        for history in {row["h"] for row in rows}:
            self.fit(self.known[history], [row for row in rows if row["h"] == history])
        return [row["A"] for row in rows]

    def follow(self, rows):
        past = ()
        for row in rows:
            row["h"] = (*past, row["game"], row["agent"], row["observation"])
            row["p"] = 0 if row["logprob"] is None else math.exp(row["logprob"])
            past = (*row["h"], row["action"])
        for t, row in enumerate(rows):
            row["R"] = {}
            for agent in "ab":
                latest = max((u for u in range(t + 1) if rows[u]["agent"] == agent), default=0)
                row["R"][agent] = sum(x["reward"] for x in rows[latest:] if x["agent"] == agent)
                for x in rows[t + 1 :]:
                    if x["p"] and (pair := self.known[x["h"]].get(x["action"])):
                        row["R"][agent] -= pair["p"] / x["p"] * (pair["q"][agent] - self.mean(x["h"], agent, "p"))

    def fit(self, pairs, rows):
        for pair in pairs.values():
            pair["weight"] *= self.decay ** len(rows)
        for row in rows:
            pair = pairs.setdefault(row["action"], {"weight": 0, "q": {"a": 0, "b": 0}})
            pair["weight"] += row["loss_weight"]
            pair["p"] = np.mean([x["p"] for x in rows if x["action"] == row["action"]])
            for agent in "ab":
                pair["q"][agent] += (row["R"][agent] - pair["q"][agent]) * row["loss_weight"] / pair["weight"]
        taken = {row["action"] for row in rows}
        left = max(1 - sum(pairs[action]["p"] for action in taken), 0)
        others = sum(pair["p"] for action, pair in pairs.items() if action not in taken)
        for action in pairs.keys() - taken:
            pairs[action]["p"] *= min(left / others, 1) if others else 0


def batch(seed, groups=12):
    """Histories repeat, rewards come on any row, and some rows have no probability."""
    draw = random.Random(seed)
    return [
        {name: row[name] for name in ("game", "group", "episode", "agent", "turn", "action")}
        | {"observation": draw.choice("uuuv"), "reward": draw.gauss(1, 1), "loss_weight": draw.uniform(0.2, 2)}
        | {"logprob": None if draw.random() < 0.1 else math.log(draw.uniform(0.2, 0.8))}
        for row in random_rows(seed, groups)
    ]


def shuffled(estimator, steps):
    order = np.random.default_rng(0).permutation(len(steps))
    return credited(estimator, steps.take(order))[np.argsort(order)]


def with_coded_text(estimator, steps):
    coded = {name: steps.arrow[name].dictionary_encode() for name in ("game", "agent", "observation", "action")}
    return credited(estimator, steps.with_columns(coded))


@pytest.mark.parametrize("ways", [[credited] * 3, [shuffled, with_coded_text, credited]])
def test_it_agrees_with_a_plain_loop(ways):
    estimator, loop = HistoryBaseline(decay=0.9), PlainLoop(0.9)
    for seed, way in enumerate(ways * 2):
        assert_allclose(way(estimator, Steps(batch(seed))), loop(batch(seed)), atol=1e-9)


REPLIES = {"x": "x", "I say x": "x", "y": "y", "?": None}  # two mean the same, and one gets a substitute


def policy_of(seed):
    def probabilities(agent, observation):
        draw = random.Random(f"{seed} {agent} {observation}")
        weights = {reply: draw.uniform(0.1, 1) for reply in (REPLIES if agent == "b" else "xy")}
        return {reply: weight / sum(weights.values()) for reply, weight in weights.items()}

    return probabilities


def every_episode(policy, card, payoffs):
    """A general-sum game. a sees a card, b moves at the same time, c gives no logprob, and after x a moves again."""

    def continuations(rows, chance):
        moves = "".join(row["action"] for row in rows)
        if len(rows) == 3 + moves.startswith("x"):
            draw = random.Random(f"{payoffs} {card} {moves}")
            yield chance, [row | {"reward": draw.uniform(-3, 5)} for row in rows]
            return
        agent, observation = "abca"[len(rows)], [card, "nothing", card + moves[:1], card + moves][len(rows)]
        for reply, p in policy(agent, observation).items():
            actions = REPLIES[reply] or "xy"
            row = {"agent": agent, "observation": observation, "response": reply, "invalid": not REPLIES[reply]}
            row["logprob"] = None if agent == "c" else math.log(p)
            for action in actions:
                yield from continuations([*rows, row | {"action": action}], chance * p / len(actions))

    return list(continuations([], 1.0))


def every_group(policy, size, payoffs=0):
    """All groups that share a card, as one table. Each row has its group's probability, and its reward to go."""
    rows = []
    for card, dealt in (("high", 0.3), ("low", 0.7)):
        for episodes in product(every_episode(policy, card, payoffs), repeat=size):
            about = {"group": len(rows), "chance": dealt * math.prod(chance for chance, _ in episodes)}
            for number, (_, episode) in enumerate(episodes):
                for t, row in enumerate(episode):
                    to_go = sum(later["reward"] for later in episode[t:] if later["agent"] == row["agent"])
                    rows.append(about | row | {"episode": number, "to_go": to_go})
    return rows


def mean_gradient(policy, rows, advantages):
    gradient = defaultdict(float)
    for row, advantage in zip(rows, advantages, strict=True):
        for reply, p in policy(row["agent"], row["observation"]).items():
            score = (reply == row["response"]) - p
            gradient[row["agent"], row["observation"], reply] += row["chance"] * advantage * score
    return dict(gradient)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("capacity", [20, 1000])
def test_a_wrong_critic_and_stale_probabilities_leave_no_bias(size, capacity):
    estimator, policy = HistoryBaseline(capacity=capacity), policy_of("now")
    for seed in range(2):  # other payoffs, another policy, and not every episode
        credited(estimator, [row for row in every_group(policy_of(seed), 1, f"wrong {seed}") if row["group"] % 7])
    rows = every_group(policy, size)
    advantages, to_go = credited(estimator, rows), [row["to_go"] for row in rows]
    assert np.abs(advantages - to_go).max() > 1
    assert mean_gradient(policy, rows, advantages) == pytest.approx(mean_gradient(policy, rows, to_go), abs=1e-12)


def bets(logprob=None):
    """a bets 1 or 2, and then b wins or loses that. Each is an episode in a group of its own."""
    rows = []
    for episode, (bet, sign) in enumerate(product((1, 2), (1, -1))):
        about = {"group": episode, "episode": episode, "observation": "", "logprob": logprob}
        rows.append(about | {"agent": "a", "turn": 0, "action": str(bet), "reward": sign * bet})
        rows.append(about | {"agent": "b", "turn": 1, "action": str(sign), "reward": -sign * bet})
    return Steps(rows)


def test_the_luck_of_an_opponents_move_is_taken_out():
    estimator, steps = HistoryBaseline(), bets(math.log(0.5))
    own, others = steps.take(steps["agent"] == "a"), steps.take(steps["agent"] == "b")
    assert_allclose(estimate(estimator, own, others)["advantage"], [1, -1, 2, -2])  # it knows nothing yet
    assert_allclose(estimate(estimator, own, others)["advantage"], 0, atol=1e-12)


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"logprob": [-800.0] * 8},
        {"logprob": [0.4] * 8, "action": pa.array([[x] for x in [1, 1, 1, 0, 2, 1, 2, 0]])},
    ],
    ids=["none", "vanishing", "density"],
)
def test_without_probabilities_it_is_a_baseline(columns):
    estimator, steps = HistoryBaseline(), bets().with_columns(columns)
    steps = steps.with_columns({"reward": steps["reward"] + 10})
    credited(estimator, steps)
    assert_allclose(credited(estimator, steps), [1, -1, -1, 1, 2, -2, -2, 2])


def test_policies_do_not_share_a_critic():
    estimator, steps = HistoryBaseline(), bets(math.log(0.5))
    credited(estimator, steps.with_columns({"policy": ["one"] * 8}))
    assert_allclose(credited(estimator, steps.with_columns({"policy": ["other"] * 8})), steps["reward"])


def test_histories_that_never_repeat_do_not_crowd_out_those_that_do():
    estimator = HistoryBaseline(capacity=30)
    for update in range(20):
        observations = [*(f"{update} {number}" for number in range(10)), "again"]
        table = {"group": range(11), "episode": range(11), "observation": observations}
        advantages = credited(estimator, Steps(table | {"action": ["x"] * 11, "reward": [1] * 11}))
    assert_allclose(advantages, [1] * 10 + [0], atol=1e-12)
    assert len(estimator.state_dict()["key"]) == 30


@pytest.mark.parametrize("before", [0, 3])
def test_it_resumes_exactly(before):
    unbroken, resumed = HistoryBaseline(capacity=200), HistoryBaseline(capacity=200)
    for seed in range(before):
        credited(unbroken, batch(seed))
    resumed.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
    for seed in range(3, 6):
        assert credited(resumed, batch(seed)).tolist() == credited(unbroken, batch(seed)).tolist()


def test_turns_that_are_counted_for_each_agent_are_refused():
    with pytest.raises(SparringError, match="Rows 1 and 2 have the same episode and turn"):
        credited(HistoryBaseline(), bets().with_columns({"turn": [0] * 8}))


def test_the_audit_warms_up_only_what_has_state():
    cold, warm = (sparring.audit("kuhn", "history-baseline", "rloo", batches=4, warmup=count) for count in (0, 30))
    assert (cold.warmed_up, warm.warmed_up) == ({}, {"history-baseline": 30})
    assert warm["history-baseline"].advantage_error < cold["history-baseline"].advantage_error
    assert all(warm[name] == cold[name] for name in ("reinforce", "oracle", "rloo"))


def test_the_warm_up_is_not_shown_the_batches_that_are_measured():
    class Recorder:
        state_dict = dict

        def __init__(self):
            self.batches = []

        def __call__(self, steps):
            self.batches.append(tuple(steps["reward"]))
            return {"advantage": steps["reward"]}

    sparring.audit("kuhn", recorder := Recorder(), batches=5, warmup=300)
    assert len(set(recorder.batches)) == len(recorder.batches) == 305


def test_the_audit_says_that_it_warmed_up(tmp_path):
    command = ("audit", "kuhn", "--method", "history-baseline", "--batches", 4, "--warmup", 7)
    sentence, saved = "Warmed up on 7 earlier batches: history-baseline.", tmp_path / "audit.json"
    assert sentence in cli_here(*command).stdout
    saved.write_text(cli_here(*command, "--json").stdout)
    assert json.loads(saved.read_text())["warmed_up"] == {"history-baseline": 7}
    sparring.report(saved, out=tmp_path / "audit.html")
    assert sentence in (tmp_path / "audit.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"), [({"warmup": -1}, r"warmup \(-1\)"), ({"warmup": 5, "staleness": 1}, "warmup has no use")]
)
def test_a_bad_warm_up_is_refused(options, message):
    with pytest.raises(SparringError, match=message):
        sparring.audit("kuhn", **options)
