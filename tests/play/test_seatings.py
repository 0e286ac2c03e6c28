"""A policy that plays from each seat on the same seeds: `score_group` must never compare one seat with another."""

import sparring
from sparring import Outcome, View


class Signed:
    """Both agents name a number at once. The game keeps the actions of each group that it is asked to score."""

    agents = ("first", "second")

    def __init__(self):
        self.groups = []

    def start(self, seed):
        return SignedState()

    def score_group(self, states):
        self.groups.append([(state.actions["first"], state.actions["second"]) for state in states])
        return [Outcome() for _ in states]


class SignedState:
    actions = None

    def to_act(self):
        return Signed.agents

    def view(self, agent):
        return View(observation=agent, actions=("1", "2"))

    def step(self, actions):
        self.actions = actions
        return Outcome(terminated=True)


def test_probe_scores_each_seating_as_a_group_of_its_own():
    game = Signed()
    game.bots = {"two": lambda view: "2"}
    sparring.probe(game, lambda view: "1", episodes=4, updates=0)
    against_the_bot = [group for group in game.groups if group != [("1", "1")]]
    assert sorted(against_the_bot) == [[("1", "2")]] * 2 + [[("2", "1")]] * 2


def test_evaluation_in_training_scores_each_seating_as_a_group_of_its_own(tmp_path):
    game, evaluate = Signed(), {"every": 1, "opponents": ["random"], "episodes": 3}
    recipe = {"game": game, "policy": "trainable-table", "updates": 1, "episodes": 4, "group_size": 4}
    sparring.train(recipe | {"evaluate": evaluate}, out=tmp_path)
    one_evaluation = [1] * 3 * 2  # seeds, seats
    assert [len(group) for group in game.groups] == [*one_evaluation, 4, *one_evaluation]
