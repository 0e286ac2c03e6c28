"""What every learner promises: bootstrapping on truncation only, masks, exact resume, and a clear stop on divergence.

Each learner of the catalogue runs a short recipe twice, with one thing changed that must matter, or must not.
"""

import inspect
from itertools import islice

import numpy as np
import pytest
import torch

import sparring
from sparring import SparringError, Steps
from sparring.core import registry
from sparring.core.built_in import CLASSES, PRESETS
from sparring.credit.chain import Chain
from sparring.games import ArrayGame, load_game
from sparring.games.layout import random_views
from sparring.learn import Learner
from sparring.learn.build import build_trainer
from sparring.learn.config import configure, read_recipe
from sparring.policies import Network, QTable
from sparring.policies.network.layers import EnsembleMLP
from tests.helpers import WITH_A_NETWORK, WITH_A_Q_TABLE, shortened
from tests.networks.toys import assert_resumes_exactly

pytestmark = pytest.mark.slow

ON_A_TABLE = {"policy": "trainable-table", "learner.optimizer": "adam", "data.policy": "random", "data.held_out": 0}
ON_A_MODEL = {"policy.model": "TINY", "policy.layers": 1}
ANY_PAIR = {"learner.min_value": -1, "learner.min_gap": 0}
# The recipe of each learner, and what is changed in it. A preset that is not here has the recipe of its class.
RECIPE_OF = {
    "policy-gradient": ("maze-table", {"episodes": 32, "graph": False, "learner.estimator": "gae"}),
    "clone": ("mini-gems-clone", {}),
    "targeted-acquisition": ("targeted-acquisition", {}),
    "inverse-soft-q": ("maze-inverse-soft-q-lm", ON_A_TABLE),
    "shiq": ("maze-shiq-lm", ON_A_TABLE),
    "dpo": ("dpo-lm", ON_A_MODEL),
    "optima-dpo": ("optima-dpo-lm", ON_A_MODEL | ANY_PAIR | {"episodes": 2, "learner.iterations": 2}),
    "sac-glam": ("sac-glam", ON_A_MODEL | {"episodes": 2, "learner.critic_steps": 2, "learner.critic_hidden": [4]}),
    "agent-pro": ("agent-pro", {"policy.base": "hf:TINY(max_new_tokens=4)"}),
    "marlhf": ("marlhf", {"data.episodes": 16}),
    "step-q": ("maze-step-q", {"learner.iterations": 8}),
    "mc-value": ("maze-mc-value", {"data.episodes": 40}),
    "qlass": ("maze-qlass", {"learner.rollouts": 4}),
    "digi-q": ("maze-digi-q", {"game": "two-step", "data.episodes": 40}),
    "digi-q-actor": ("maze-digi-q-actor", {}),
    "read-critics": ("trap-read", {"game": "two-step", "data.episodes": 40}),
    "linucb": ("mace", {}),
    "ppo": ("cartpole-ppo", {}),
    "mappo": ("spread-mappo", {}),
    "sac": ("pendulum-sac", {}),
    "sd-sac": ("mini-gems-porl", {}),
    "porl": ("mini-gems-porl", {}),
    "set-sac": ("resource-set-sac", {}),
    "e2o": ("two-modes-e2o", {}),
    "arsq": ("two-modes-arsq", {}),
    "maq": ("two-modes-maq", {}),
    "qmix": ("two-step-qmix", {}),
    "dqn": ("cartpole-dqn", {}),
    "mo-mix": ("mini-gems-mo-mix", {}),
    "ma-usfa": ("mini-gems-ma-usfa", {}),
    "hasac": ("trap-hasac", {}),
    "hammer": ("sum-hammer", {}),
    "cfcql": ("two-step-cfcql", {}),
    "mra": ("resource-mra", {}),
    "refil": ("spread-refil", {}),
    "clam": ("ipd-clam", {}),
    "iql": ("mini-gems-iql", {}),
    "idql": ("mini-gems-idql", {}),
    "fql": ("two-modes-fql", {}),
    "ofql": ("two-modes-ofql", {}),
    "safe-fql": ("two-modes-safe-fql", {}),
    "mamql": ("mini-gems-mamql", {}),
    "ma-airl": ("mini-gems-ma-airl", {}),
    "equilibrium-fit": ("mini-gems-equilibrium-fit", {}),
    "comi-irl": ("ipd-comi-irl", {}),
    "q-learning": ("maze-q-learning", {}),
    "rosac": ("maze-rosac", {}),
    "sqirl": ("stopping-sqirl", {"episodes": 32}),
    "dr-sac": ("stopping-dr-sac", {"episodes": 32, "learner.gamma": 0.9}),
    "rf-express": ("lock-rf-express", {}),
    "lamps": ("maze-lamps", {}),
}
LEARNERS = [*CLASSES["learner"], *PRESETS["learner"]]
NO_NEXT_VALUE = {
    *("clone", "targeted-acquisition", "maq", "digi-q-actor", "dpo", "equilibrium-fit"),  # they fit the actions alone
    *("step-q", "qlass", "optima-dpo"),  # they grow trees of their own, and read no table
    *("linucb", "agent-pro"),  # they have no values
}
NO_STEP_SIZE = {"linucb", "equilibrium-fit", "agent-pro"}  # a solved system, a convex fit, and text
NO_LISTED_MOVES = {"arsq", "maq", "fql", "ofql", "meanflow-ql", "bfq", "safe-fql", "dpo", "optima-dpo"}
NO_LISTED_MOVES |= {"linucb"}  # it scores the features that the game gives with each legal move
# Other games for those whose own has continuous actions, or would leave a single move.
FOR_MASKS = {name: {"game": "trap"} for name in ("sac", "e2o", "hammer", "rf-express", "sqirl", "dr-sac", "comi-irl")}
FOR_MASKS |= {
    "clam": {"game": "trap", "pool.fixed": ["random"], "evaluate.opponents": []},
    "rosac": {"game": "subtasks(base=maze, goals={west='column 0', north='row 0'}, first=west)"},
    "digi-q-actor": {"learner.threshold": -1},
    "clone": {"learner.l2": 0},  # which would count the raised output
}
SEEN = ("observation", "prompt_tokens", "legal", "global_features")
each_learner = pytest.mark.parametrize("name", LEARNERS)


@pytest.fixture(autouse=True)
def tiny_model(tiny, monkeypatch):
    for _, changes in RECIPE_OF.values():
        for key, value in [*changes.items()]:
            if isinstance(value, str):
                monkeypatch.setitem(changes, key, value.replace("TINY", tiny()))


def case(name):
    """A recipe, and the settings that make it short and give it this learner."""
    cls = registry.parse("learner", name)[0]
    recipe, changes = RECIPE_OF.get(name) or RECIPE_OF[registry.name_of("learner", cls)]
    settings = shortened(recipe) | {"updates": 3, "evaluate.every": 0} | changes
    return recipe, settings | ({"learner.kind": name} if name in PRESETS["learner"] else {})


def outcome(name, rewrite=lambda steps: steps, prepare=lambda learner: None, **changes):
    """The metrics of each update, with each table that the learner gets rewritten, and the actions that it made."""
    (recipe, settings), attach, metrics, made = case(name), Learner.attach, [], set()

    def attach_rewritten(self, policy, context):
        attach(self, policy, context._replace(data=context.data and rewrite(context.data)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "attach", attach_rewritten)
        trainer = build_trainer(configure(read_recipe(recipe), settings | changes, recipe))
    roles = trainer.roles
    prepare(roles.trained[-1].learner)
    for update in range(1, trainer.config.updates + 1):
        with roles.learning():
            with roles.exploring():
                steps = trainer.source.next(update)
            made |= {*map(str, steps["action"])} if len(steps) else set()
            metrics.append(roles.update(roles.credit(rewrite(steps) if len(steps) else steps)))
        roles.sync(update)
    return metrics, made


def ending(how, elsewhere):
    """Ends each trajectory in this way, back in its last state, or else in another."""

    def rewrite(steps):
        chain, rows = Chain.of(steps), steps.rows()
        for own in chain.split():
            last = rows[own[-1]]
            after = rows[own[0]] if elsewhere else last
            last |= {"terminated": how == "terminated", "truncated": how == "truncated"}
            last |= {f"next_{key}": after[key] for key in SEEN if key in after}
            if after.get("features"):
                last["next_features"] = [x + elsewhere for x in after["features"]]
        return Steps(rows)

    return rewrite


@each_learner
def test_what_follows_a_termination_counts_for_nothing(name):
    assert outcome(name, ending("terminated", False)) == outcome(name, ending("terminated", True))


@each_learner
def test_what_follows_a_truncation_is_bootstrapped(name):
    same = outcome(name, ending("truncated", False)) == outcome(name, ending("truncated", True))
    assert same == (name in NO_NEXT_VALUE)


def hide_a_move(name, monkeypatch):
    """Makes the game's first move illegal everywhere. Returns all its moves, and the settings for that game."""
    (recipe, settings), changes = case(name), FOR_MASKS.get(name, {})
    config = configure(read_recipe(recipe), settings | changes, recipe)
    game = load_game(config.game[0])
    met = (move for _, view, _ in islice(random_views(game), 200) for move in view.actions)
    moves, inner = [*dict.fromkeys(met)], inspect.unwrap(game)
    changes = changes | ({"data.policy": "random"} if config.data else {})
    if not isinstance(inner, ArrayGame):
        return moves, changes | {"game": {"kind": "allowed", "base": config.game[0], "only": moves[1:]}}
    legal = type(inner).legal
    monkeypatch.setattr(type(inner), "legal", lambda *given: legal(*given) & (np.arange(len(moves)) > 0))
    return moves, changes


def last_biases(learner):
    """Of the MLPs in its policy, its critics and their targets."""
    parts = [getattr(learner.policy, "module", None), *learner.parts().values()]
    modules = torch.nn.ModuleList(part for part in parts if isinstance(part, torch.nn.Module)).modules()
    return [[*layers.parameters()][-1].detach() for layers in modules if isinstance(layers, EnsembleMLP)]


@pytest.mark.parametrize("name", [name for name in LEARNERS if name not in NO_LISTED_MOVES])
def test_an_illegal_move_is_neither_made_nor_backed_up(monkeypatch, name):
    """A network has an output for it, which is raised above all others. Any other policy must never be asked."""
    moves, changes = hide_a_move(name, monkeypatch)
    learners, raised = [], []

    def tempt(learner):
        learners.append(learner)
        raised.extend(bias[..., 0].add_(50) for bias in last_biases(learner) if bias.shape[-1] == len(moves))

    (usual, _), (tempted, made) = outcome(name, **changes), outcome(name, prepare=tempt, **changes)
    [policy] = [learner.policy for learner in learners]
    assert moves[0] not in made
    assert tempted == [pytest.approx(row, rel=1e-4, abs=1e-6) for row in usual]
    if isinstance(policy, Network) and name != "ma-usfa":  # whose outputs are for the entries of its library
        assert raised
    if isinstance(policy, QTable):
        assert {move for row in policy.values.values() for move in row} == {*moves[1:]}


@each_learner
def test_it_resumes_exactly(tmp_path, name):
    recipe, settings = case(name)
    assert_resumes_exactly(tmp_path, recipe, settings | {"updates": 4})


@pytest.mark.parametrize("name", [name for name in LEARNERS if name not in NO_STEP_SIZE])
def test_it_stops_once_it_has_diverged(tmp_path, name):
    recipe, settings = case(name)
    in_float32 = recipe in WITH_A_NETWORK or "policy.model" in settings
    reckless = {"learner.learning_rate": 1e30 if in_float32 else 1e308}
    if recipe in WITH_A_Q_TABLE:  # whose steps cannot overshoot
        reckless = {"learner.max_value": 1e-9}
    if name == "comi-irl":
        reckless = {"learner.inverse": "iq-learn(learning_rate=1e30)"}
    with pytest.raises(SparringError, match="Training has diverged"):
        sparring.train(recipe, out=tmp_path, settings=settings | reckless)
