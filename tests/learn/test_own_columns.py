"""Columns from a game or from a reply's markers, the estimators that learn from them, and forks inside a reply."""

import json
from dataclasses import dataclass
from itertools import groupby
from math import sqrt

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import Outcome, SparringError, Steps, View
from sparring.credit.markers import Markers
from tests.credit.tables import columns_of
from tests.learn.test_estimators_in_training import Parts
from tests.networks.toys import assert_resumes_exactly

AGENT, TEACHER = "player_0", "teacher"


class Played:
    """The state of a game that is a function of the moves so far."""

    def __init__(self, game):
        self.game, self.moves = game, []

    def to_act(self):
        return [] if len(self.moves) == self.game.length else [self.game.actor(self.moves)]

    def view(self, agent):
        return View(observation=f"So far: {self.moves}", actions=self.game.menu(self.moves))

    def step(self, actions):
        [(agent, move)] = actions.items()
        self.moves.append(move)
        reward, columns, parts = self.game.settle(self.moves)
        metrics = {f"reward/{name}": x for name, x in parts.items()}
        columns = {agent: columns} if self.game.columns and agent == AGENT else {}
        return Outcome(rewards={AGENT: reward}, terminated=not self.to_act(), columns=columns, metrics=metrics)


class Small:
    agents, columns = (AGENT,), ()

    def actor(self, moves):
        return AGENT

    def start(self, seed):
        return Played(self)


@dataclass
class Errands(Small):
    """Pick an errand, run it, and again. One of the 16 ways pays 1, at the end."""

    tells: bool = True
    length = 4

    @property
    def columns(self):
        return ("switch", "strategy", "writes_strategy") if self.tells else ()

    def menu(self, moves):
        return ("left", "right") if len(moves) % 2 else ("goal shop", "goal bank")

    def settle(self, moves):
        first = {"strategy": moves[0], "writes_strategy": True} if len(moves) == 1 else {}
        return moves == ["goal bank", "right", "goal shop", "right"], first | {"switch": len(moves) % 2}, {}


class Confidence(Small):
    """An answer, which pays 1 if it is `no`, and then a claim about it, which pays 1 if it is true."""

    length, columns = 2, ("stratum",)

    def menu(self, moves):
        return ("sure", "unsure") if moves else ("yes", "no")

    def settle(self, moves):
        right = moves[0] == "no"
        return right if len(moves) == 1 else (moves[1] == "sure") == right, {"stratum": right}, {}


class Prefixes(Small):
    """A teacher gives 0, 1 or 2 of three right moves, which are all `b`. Any wrong move earns 0."""

    agents, length, columns = (AGENT, TEACHER), 4, ("prefix",)

    def __init__(self):
        self.cast = {TEACHER: "random"}

    def actor(self, moves):
        return AGENT if moves else TEACHER

    def menu(self, moves):
        return ("0", "1", "2") if not moves else ("b",) if len(moves) <= int(moves[0]) else ("a", "b")

    def settle(self, moves):
        return moves[1:] == ["b"] * 3, {"prefix": moves[0]}, {}


class OneReply(Small):
    """`Confidence` in one reply."""

    length = 1

    def menu(self, moves):
        return [f"{answer}; {claim}." for answer in ("yes", "no") for claim in ("sure", "lost")]

    def settle(self, moves):
        right = moves[0].startswith("no")
        parts = {"answer": right, "claim": ("sure" in moves[0]) == right}
        return sum(parts.values()), {}, parts


class Subgoals(Small):
    """Two replies, each of three choices. Each right choice pays a sixth, at the end."""

    length = 2

    def menu(self, moves):
        return [f"{a}; {b}, {c}" for a in ("keep", "new") for b in ("shop", "bank") for c in ("left", "right")]

    def settle(self, moves):
        right = sum(" ".join(moves).count(word) for word in ("new", "bank", "right"))
        return (len(moves) == 2) * right / 6, {}, {}


BLOCKS = {"answer": r"\w+;", "claim": r"\w+\."}
SUBGOALS = {"switch": r"(?:(new)|keep);", "subgoal": r"(\w+),"}
HERE = __name__


def settings_of(game, estimator, **learner):
    more = {f"learner.{key}": value for key, value in learner.items()}
    return {"game": f"{HERE}:{game}", "learner.estimator": estimator, "evaluate.every": 0, "episodes": 32, **more}


def last_returns(tmp_path, settings):
    history = sparring.train("maze-table", out=tmp_path, settings=settings).history
    return np.mean([row[f"return/{AGENT}"] for row in history[-3:]])


@pytest.mark.parametrize(
    ("game", "estimator", "markers", "best"),
    [
        ("Errands", "hae", {}, 1),
        ("Errands(tells=false)", "hae", {"switch": "goal"}, 1),
        ("Errands", "strata", {}, 1),
        ("Errands(tells=false)", "strata", {"strategy": "goal (bank|shop)"}, 1),
        ("Errands(tells=false)", "strata(rollouts=3)", {}, 1),
        ("Confidence", "blockwise", {}, 2),
        ("Prefixes", "staged", {}, 1),
    ],
)
def test_a_table_learns(tmp_path, game, estimator, markers, best):
    settings = settings_of(game, estimator, markers=markers, learning_rate=0.3) | {"updates": 20}
    assert last_returns(tmp_path, settings) > 0.9 * best  # uniform play earns at most half


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "estimator", "learner", "best"),
    [
        ("OneReply", "blockwise(blocks=[answer, claim])", {"markers": BLOCKS, "loss": "blockwise"}, 2),
        ("Subgoals", "hae", {"markers": SUBGOALS}, 1),
        ("Subgoals", "spo-tree(unit=token, interval=4, depth=2)", {}, 1),
    ],
)
def test_a_language_model_learns_each_part_of_its_reply(tiny, tmp_path, game, estimator, learner, best):
    settings = settings_of(game, estimator, learning_rate=0.01, **learner)
    settings |= {"policy": f"hf:{tiny()}(layers=1)", "updates": 20, "episodes": 16}
    assert last_returns(tmp_path, settings) > 0.9 * best  # uniform play earns half


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "estimator", "learner"),
    [
        ("Errands", "hae", {}),
        ("Errands", "strata(rollouts=2)", {}),
        ("Prefixes", "staged", {}),
        ("Subgoals", "hae", {"markers": SUBGOALS}),
        ("Subgoals", "spo-tree(unit=token, interval=3)", {}),
        ("OneReply", "blockwise(blocks=[answer, claim])", {"markers": BLOCKS}),
    ],
)
def test_a_resume_is_exact(tiny, tmp_path, game, estimator, learner):
    settings = settings_of(game, estimator, **learner) | {"updates": 4, "steps_every": 1, "checkpoint_every": 2}
    if game in ("Subgoals", "OneReply"):
        settings |= {"policy": f"hf:{tiny()}(layers=1)", "episodes": 8}
    assert_resumes_exactly(tmp_path, "maze-table", settings)


def test_the_critic_of_hae_learns_the_exact_values():
    parts = Parts(Errands(), config={"episodes": 200}, estimator="hae", critic={"warmup": 99})
    rows = {row["observation"]: row for row in parts.update(16).rows()}
    on_track = [rows[f"So far: {['goal bank', 'right', 'goal shop'][:turn]}"] for turn in range(4)]
    for name in ("value", "value_switch"):
        assert [row[name] for row in on_track] == pytest.approx([1 / 16, 1 / 8, 1 / 4, 1 / 2], abs=0.08)
    assert [row["value_high"] for row in on_track] == pytest.approx([1 / 16, 0, 1 / 4, 0], abs=0.08)


@pytest.mark.slow
def test_each_head_of_a_language_models_critic_knows_only_the_choices_before_it(tiny):
    policy = f"hf:{tiny()}(layers=1, temperature=1000)"
    critic = {"warmup": 99, "ridge": 1e-7}
    parts = Parts(Subgoals(), policy, {"episodes": 200}, estimator="hae", markers=SUBGOALS, critic=critic)
    for row in (row for row in parts.update(14).rows() if row["turn"] == 0):
        new, bank = ((word in row["action"]) - 0.5 for word in ("new", "bank"))
        expected = [0.5, 0.5 + new / 6, 0.5 + (new + bank) / 6]
        assert [row["value_switch"], row["value_high"], row["value"]] == pytest.approx(expected, abs=0.04)


def replies(*texts, **columns):
    """One episode for each reply, whose tokens are parted by `|`."""
    pieces = [text.split("|") for text in texts]
    table = {"episode": [*range(len(texts))], "reward": [0] * len(texts), "token_texts": pieces}
    return Steps(table | {"tokens": [[0] * len(own) for own in pieces]} | columns)


def test_a_marker_gives_a_column_and_ends_a_block():
    steps = Markers(SUBGOALS).annotate(replies("Hm |new|; sh|op,| left", "keep;| bank,|", "left"))
    assert steps.arrow.select(["switch", "subgoal", "token_markers"]).to_pydict() == {
        "switch": [True, False, False],
        "subgoal": ["shop", "bank", None],
        "token_markers": [["switch", "switch", "switch", "subgoal", None], ["switch", "subgoal", None], [None]],
    }


def test_hae_gives_each_part_of_a_reply_its_own_advantage():
    values = {"value": [0.5], "value_high": [0.25], "value_switch": [0.125], "reward": [1]}
    steps = Markers(SUBGOALS).annotate(replies("new|;| shop,| left|", **values))
    assert columns_of("hae", steps)["token_advantages"] == [[0.875, 0.875, 0.75, 0.5, 0.5]]


def test_strata_gives_the_strategys_tokens_its_advantage():
    texts = ["a.| x", "a.| y", "b.| x", "b.| y"]  # the best of a earns 3, and that of b 2
    steps = Markers({"strategy": r"\w\."}).annotate(replies(*texts, reward=[3, 0, 1, 2]))
    expected = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) * sqrt(0.5)
    assert_allclose(columns_of("strata", steps)["token_advantages"], expected, atol=1e-5)


def test_strata_takes_a_tree_for_its_strategies():
    rows = Parts(Errands(), estimator="strata(rollouts=4, top=1)").update().rows()
    returns = {row["episode"]: row["reward"] for row in rows}
    family = {row["episode"]: row["episode" if row["parent_episode"] is None else "parent_episode"] for row in rows}
    mean = {root: np.mean([returns[x] for x in family if family[x] == root]) for root in range(32)}
    assert len(returns) == 4 * 32
    assert any(mean.values())
    for row in rows:
        assert row["token_mask"] == [row["turn"] > 0 or row["parent_episode"] is None]
        root = family[row["episode"]]
        own, peers = returns[row["episode"]], [returns[x] for x in family if family[x] == root]
        if not row["turn"]:
            own, peers = mean[root], [mean[x] for x in mean if x // 8 == root // 8]
        assert row["advantage"] == pytest.approx((own - np.mean(peers)) / (np.std(peers, ddof=1) + 1e-6))


def test_blocks_of_one_reply():
    earned = [(1, 1), (1, 0), (0, 1), (0, 1)]
    metrics = [json.dumps({"reward/answer": answer, "reward/claim": claim}) for answer, claim in earned]
    texts = ["no|;| sure.|", "no;| hm| hm", "yes;| lost.", "hm| hm"]  # the second has no claim, and the last no block
    steps = Markers(BLOCKS).annotate(replies(*texts, episode_metrics=metrics))
    got = columns_of("blockwise(blocks=[answer, claim])", steps)
    assert got["token_advantages"] == [[0.5] * 4, [0.5, -0.5, -0.5], [-0.5, 0], [-0.5, -0.5]]
    assert got["token_blocks"] == [[0, 0, 1, 1], [0, 1, 1], [0, 1], [0, 0]]
    got = columns_of("blockwise(baseline=group, blocks=[answer, claim])", steps)
    assert got["token_advantages"][2] == [-0.5, 0.25]
    with pytest.raises(SparringError, match=r"Unknown part of the reward.*'clam'"):
        columns_of("blockwise(blocks=[answer, clam])", steps)


def test_the_blockwise_loss_counts_each_block_once(tiny):
    learner = {"estimator": "blockwise(baseline=none, blocks=[answer, claim])", "markers": BLOCKS, "loss": "blockwise"}
    parts = Parts(OneReply(), f"hf:{tiny()}(layers=1, temperature=9)", {"episodes": 8}, **learner)
    mean = parts.update()["reward"].mean()
    assert mean > 0
    assert parts.metrics["loss"] == pytest.approx(-mean)  # every ratio is 1


@pytest.mark.parametrize(
    ("game", "learner", "message"),
    [
        ("maze", {"estimator": "hae"}, "learner.markers.switch=REGEX"),
        ("maze", {"markers": {"switch": "("}}, "not a regular expression"),
        ("maze", {"markers": {"reward": "x"}}, "cannot give the column 'reward'"),
        ("maze", {"estimator": "blockwise(blocks=[a])"}, "as learner.markers.a"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(game, learner, message):
    with pytest.raises(SparringError, match=message):
        Parts(game, **learner)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"other": 1}, "List that name"), ({"reward": 1}, "cannot give"), ({"stratum": [1]}, "Give text, a number")],
)
def test_a_games_bad_column_is_named(columns, message):
    game = Confidence()
    game.columns, game.settle = ("stratum", "reward"), lambda moves: (0, columns, {})
    with pytest.raises(SparringError, match=message):
        sparring.play(game, "random", episodes=1)


def test_a_tree_that_forks_inside_replies():
    # Episode 0 forks before its token 1 into itself and 2, and 2 before its token 2 into itself and 3.
    # So V is 6 at 2's fork, (0 + 6) / 2 = 3 at 0's, and (3 + 1) / 2 = 2 at the root.
    origin = {"parent_episode": [None, None, 0, 2], "parent_turn": [None, None, 0, 0], "turn": [0] * 4}
    steps = replies("||", "|", "|||", "||", reward=[0, 1, 4, 8], parent_token=[None, None, 1, 2], **origin)
    got = columns_of("spo-tree(unit=token)", steps)
    assert got["token_advantages"] == [[1, -3, -3], [-1, -1], [0, 3, -2, -2], [0, 0, 2]]
    assert got["token_mask"] == [[True] * 3, [True] * 2, [False, True, True, True], [False, False, True]]


@pytest.mark.parametrize("mode", ["choose", "reason"])
def test_a_branch_repeats_its_parents_reply_up_to_the_fork(tiny, mode):
    policy = f"hf:{tiny()}(layers=1, mode={mode}, max_new_tokens=5, temperature=3)"
    config = {"episodes": 4, "group_size": 4, "invalid": "random"}
    parts = Parts(Subgoals(), policy, config, estimator="spo-tree(unit=token, interval=2, depth=3)")
    lines = {episode: list(rows) for episode, rows in groupby(parts.update().rows(), lambda row: row["episode"])}
    assert parts.metrics["ratio_gap"] < 1e-4
    assert any(rows[0]["parent_token"] for rows in lines.values())
    differs = False
    for rows in (rows for rows in lines.values() if rows[0]["parent_episode"] is not None):
        parent, turn, token = (rows[0][f"parent_{name}"] for name in ("episode", "turn", "token"))
        own, theirs = ([x for row in line for x in row["tokens"]] for line in (rows, lines[parent]))
        shared = sum(len(row["tokens"]) for row in rows[:turn]) + token
        assert shared in (2, 4, 6)
        assert (own[:shared], rows[turn]["prompt_tokens"]) == (theirs[:shared], lines[parent][turn]["prompt_tokens"])
        assert [x for row in rows for x in row["token_mask"]] == [place >= shared for place in range(len(own))]
        assert rows[turn]["logprob"] == pytest.approx(sum(rows[turn]["token_logprobs"]))
        differs |= rows[turn]["tokens"] != lines[parent][turn]["tokens"]
    assert differs
