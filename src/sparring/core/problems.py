"""The catalogue's methods and recipes, grouped by the problem that they answer.

A member is a kind and a name. To add one, give it a line under `more`, in as many groups as it serves. The `first` ones
are also those of docs/how-to/which-method.md. Run docs/reference.py after a change.
"""

from typing import NamedTuple

from sparring.core.built_in import CLASSES

START, OTHER = "start", "other"


class Problem(NamedTuple):
    """A group: the two or three members to try first, and the rest."""

    title: str
    first: tuple[str, ...] = ()
    more: tuple[str, ...] = ()


PROBLEMS = {
    START: Problem(
        "Start here",
        first=("estimator grpo", "learner clone", "learner ppo"),
        more=(
            "learner policy-gradient",
            "recipe maze-table",
            "recipe maze-lm",
            "recipe tool-lm",
            "recipe tool-4b",
            "recipe tool-8b",
        ),
    ),
    "no-reward": Problem(
        "No episode ever earns a reward",
        first=("recipe adhint", "recipe actguide", "recipe phantom-lm"),
        more=(
            "estimator adhint",
            "estimator aapo",
            "estimator distill",
            "learner sac-glam",
            "recipe sac-glam",
            "recipe adhint-lm",
            "recipe actguide-lm",
            "recipe shop-hindsight",
            "recipe a3t",
        ),
    ),
    "rare-reward": Problem(
        "Successes are rare, and each should count more than once",
        first=("recipe r3", "recipe a3t", "recipe digirl"),
        more=(
            "estimator r3",
            "estimator signed",
            "estimator digirl",
            "recipe r3-lm",
            "recipe rapo",
        ),
    ),
    "sparse-reward": Problem(
        "The reward is sparse, and comes after many turns",
        first=("estimator gigpo", "estimator state-baseline", "estimator turn-gae"),
        more=(
            "estimator gae",
            "estimator hgpo",
            "estimator bipace",
            "estimator gagpo",
            "estimator salt",
            "estimator a3",
            "estimator spae",
            "estimator dae",
            "estimator position-baseline",
            "estimator day-baseline",
            "estimator progress-advantage",
            "recipe steppo",
            "recipe turn-ppo",
            "recipe vl-dac",
            "recipe canopy",
        ),
    ),
    "one-reward": Problem(
        "Each try at a task gets one score",
        first=("estimator dr-grpo", "estimator rloo", "recipe dapo"),
        more=(
            "estimator grpo",
            "estimator reinforce",
            "estimator reinforce-pp",
            "estimator reinforce-pp-baseline",
            "estimator opo",
            "estimator grpo-passk",
            "estimator remax",
            "estimator qae",
            "estimator canon",
            "estimator mapo",
            "estimator ha-dw",
            "estimator a-grae",
            "estimator adora",
            "estimator rapo",
            "estimator capo",
            "loss reinforce",
        ),
    ),
    "long-replies": Problem(
        "A long reply or plan has parts that deserve their own credit",
        first=("estimator spo-tree", "estimator strata", "recipe vapo"),
        more=(
            "estimator hae",
            "estimator blockwise",
            "estimator staged",
            "estimator spo-chain",
            "estimator token-gae",
            "estimator vapo",
            "estimator t-ppo",
            "estimator ktae",
            "loss blockwise",
        ),
    ),
    "teacher": Problem(
        "You have a teacher, or demonstrations",
        first=("estimator distill", "learner clone", "learner inverse-soft-q"),
        more=(
            "estimator openclaw",
            "estimator pi-play",
            "learner targeted-acquisition",
            "recipe openclaw",
            "recipe pi-play",
            "recipe targeted-acquisition",
            "recipe distill-lm",
            "recipe self-distill-lm",
            "recipe kuhn-distill",
            "recipe kuhn-clone",
            "recipe kuhn-clone-lm",
            "learner maq",
            "recipe two-modes-maq",
            "recipe maze-inverse-soft-q-lm",
        ),
    ),
    "self-training": Problem(
        "The model should imitate its own best episodes",
        first=("estimator rejection-sampling", "estimator best-of-group"),
        more=(
            "estimator optima",
            "estimator signed",
            "estimator digirl",
            "learner optima-dpo",
            "recipe rejection-sampling",
            "recipe dpa-lm",
        ),
    ),
    "preferences": Problem(
        "You have preferences, and no reward",
        first=("learner dpo", "estimator openclaw", "learner marlhf"),
        more=("recipe dpo-lm", "recipe openclaw", "recipe marlhf"),
    ),
    "token-budget": Problem(
        "Replies must fit a token budget",
        first=("estimator optima", "learner optima-dpo", "recipe dpa-lm"),
        more=("estimator canon", "recipe optima-lm", "recipe optima-dpo-lm"),
    ),
    "stale": Problem(
        "A batch is used again, or comes from older weights",
        first=("loss ppo-clip", "loss dppo", "loss gspo"),
        more=(
            "loss cispo",
            "loss sao",
            "recipe off-policy-grpo",
        ),
    ),
    "self-play": Problem(
        "Self-play in a competitive game",
        first=("estimator mars", "estimator history-baseline", "loss mmd"),
        more=(
            "estimator mars-released",
            "estimator role-baseline",
            "loss neurd",
            "loss proximal-kl",
            "loss logit-penalty",
            "recipe kuhn-table",
            "recipe kuhn-lm",
            "recipe kuhn-reason-lm",
            "recipe kuhn-psro",
            "recipe leduc-table",
            "recipe leduc-exact",
            "recipe leduc-network",
            "recipe leduc-lm",
            "recipe liars-dice-table",
            "recipe tic-tac-toe-lm",
            "recipe generalist-lm",
            "recipe mars-generalist",
        ),
    ),
    "cooperation": Problem(
        "Agents should cooperate without being exploited",
        first=("estimator advantage-alignment", "estimator loqa"),
        more=(
            "recipe ipd-table",
            "recipe ipd-lm",
            "recipe ipd-loqa",
            "recipe coin-game-loqa",
            "recipe trust-and-split-table",
            "recipe bazaar-crash-table",
            "recipe bazaar-crash-lm",
            "recipe bazaar-lemons-lm",
        ),
    ),
    "teams": Problem(
        "A team shares one reward",
        first=("learner mappo", "learner qmix", "learner hasac"),
        more=(
            "learner vdn",
            "learner mra",
            "learner cfcql",
            "estimator public-baseline",
            "recipe spread-mappo",
            "recipe spread-qmix",
            "recipe spread-mra",
            "recipe resource-mra",
            "recipe two-step-qmix",
            "recipe two-step-vdn",
            "recipe trap-hasac",
            "recipe sequential-ppo",
            "policy seqcomm",
            "recipe seqcomm",
            "learner hammer",
            "recipe sum-hammer",
            "policy smaa",
        ),
    ),
    "control": Problem(
        "A small network should control one agent",
        first=("learner ppo", "learner sac"),
        more=(
            "learner sd-sac",
            "learner porl",
            "recipe cartpole-ppo",
            "recipe pendulum-sac",
            "learner arsq",
            "learner e2o",
            "recipe two-modes-arsq",
        ),
    ),
    "offline": Problem(
        "You have offline data with rewards, and cannot play",
        first=("learner iql", "learner shiq", "learner cfcql"),
        more=(
            "learner riql",
            "learner fql",
            "learner porl",
            "learner digi-q-actor",
            "recipe mini-gems-iql",
            "recipe mini-gems-riql",
            "recipe mini-gems-porl",
            "recipe two-modes-fql",
            "learner e2o",
            "recipe two-modes-e2o",
            "recipe two-step-cfcql",
            "recipe maze-shiq-lm",
            "recipe maze-digi-q-actor",
        ),
    ),
    "inverse": Problem(
        "You want the reward behind demonstrations",
        first=("learner mamql", "learner equilibrium-fit"),
        more=(
            "learner ma-airl",
            "learner iq-learn",
            "learner mamql-released",
            "recipe mini-gems-mamql",
            "recipe gems-mamql",
            "recipe mini-gems-ma-airl",
            "recipe mini-gems-equilibrium-fit",
            "recipe mini-gems-clone",
        ),
    ),
    "frozen": Problem(
        "You cannot train the agent's weights",
        first=("policy best-of-n", "learner step-q", "policy tree-search"),
        more=(
            "policy particles",
            "policy veto",
            "policy notes",
            "learner agent-pro",
            "recipe agent-pro",
            "policy linucb",
            "learner linucb",
            "recipe mace",
            "learner mc-value",
            "learner qlass",
            "learner digi-q",
            "learner read-critics",
            "scorer log-ratio",
            "scorer value-model",
            "scorer progress-advantage",
            "scorer majority",
            "scorer soft-self-consistency",
            "scorer exact-q",
            "recipe maze-step-q",
            "recipe tic-tac-toe-step-q",
            "recipe shop-step-q-lm",
            "recipe maze-mc-value",
            "recipe maze-qlass",
            "recipe maze-digi-q",
            "recipe trap-read",
        ),
    ),
    "ranking": Problem(
        "You want to rank agents",
        first=("schedule active", "rating bradley-terry", "rating nash-averaging"),
        more=(
            "rating davidson",
            "rating elo-online",
            "rating elo-batch",
            "rating borda",
            "rating copeland",
            "rating kemeny",
            "rating ranked-pairs",
            "rating maximal-lottery",
            "rating soft-condorcet",
            "rating nash-averaging-tasks",
            "rating mean",
            "schedule round-robin",
            "schedule uniform",
            "schedule ucb",
        ),
    ),
    OTHER: Problem("Others"),  # whatever is in no group, such as another package's methods
}


def problems_of(kind: str, name: str) -> list[str]:
    """The groups that a name is in. A game is in none, and neither is a policy that does not steer another."""
    found = [key for key, problem in PROBLEMS.items() if f"{kind} {name}" in (*problem.first, *problem.more)]
    steers = kind == "policy" and CLASSES[kind].get(name, "").startswith("sparring.steer.")
    return found or ([OTHER] if steers or kind not in ("game", "policy") else [])
