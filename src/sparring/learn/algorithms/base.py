"""What the loop asks of a learner, and how a learner's state is stored."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from sparring.core.errors import SparringError
from sparring.core.io import read_json, write_json
from sparring.core.specs import flatten
from sparring.games import Game
from sparring.play.config import EpisodeSpec, RolloutConfig
from sparring.policies.base import Trainable
from sparring.tables import Steps


class LearnerContext(NamedTuple):
    """What a learner is to learn from.

    Attributes:
        agents: The seats that its policy plays.
        data, held_out: Their rows of the recipe's `data`.
        rewarded: False if those came without rewards.
        resets: Episodes begin at the data's states, so it has a use even for a learner that does not read it.
        plans: The episodes of an update, counted from 0, for a learner that plays them in its own way.
    """

    games: Sequence[Game]
    agents: Sequence[str]
    seed: int
    data: Steps | None = None
    held_out: Steps | None = None
    rewarded: bool = True
    resets: bool = False
    specs: Callable[[int], list[EpisodeSpec]] = lambda update: []
    rollout_config: RolloutConfig = RolloutConfig()


class Learner(Protocol):
    """Turns batches into better weights.

    It may also have:
        prepare(policy, lesson): Called before `attach`. Only a learner that has it can be given `data`.
        plays: False if it needs no batch of the policy's own play. `update` then gets a table without rows.
        data_parallel: True if it reads every part that a policy scores, and takes a part's gradient before it asks
            for the next. Only then may it run under `accelerate launch`.
        held_out_logprob(): The mean log-probability of the lesson's held-out moves.
        recovered(): The reward that it has found in the data, as a `Recovered`.
    """

    estimator: Any  # tells the source which columns to supply, or is None

    def attach(self, policy: Trainable, updates: int) -> None:
        """Get ready to train this policy, for a run that is planned to have this many updates."""

    def sampling(self) -> AbstractContextManager[None]:
        """Inside, the policy plays with the weights that the next batch is to be sampled from."""

    def reference(self) -> AbstractContextManager[None]:
        """Inside, the policy plays as it did when training started."""

    def update(self, steps: Steps, others: Steps | None = None) -> tuple[Steps, dict[str, float]]:
        """Learn from a batch. Returns it with the columns that were worked out, and metrics.

        `others` are the other seats' rows, which are given only if the estimator wants `opponents`.
        """

    def imitate(self, steps: Steps, learning_rate: float | None) -> tuple[Steps, dict[str, float]]:
        """Before the first update, make the actions in `steps` likelier."""

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, apart from the policy. A value is JSON data or a dict of tensors."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def save_state(state: Mapping[str, Any], folder: Path) -> None:
    from safetensors.torch import save_file
    from torch import Tensor

    tensors = {
        key: value
        for key, value in state.items()
        if isinstance(value, dict) and any(isinstance(x, Tensor) for x in value.values())
    }
    save_file({name: x.contiguous() for name, x in flatten(tensors).items()}, folder / "learner.safetensors")
    try:
        write_json(folder / "learner.json", {key: value for key, value in state.items() if key not in tensors})
    except TypeError as error:
        raise SparringError(f"A state_dict may hold only text, numbers, lists and dicts: {error}.") from error


def load_state(folder: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    state = read_json(folder / "learner.json")
    try:
        tensors = load_file(folder / "learner.safetensors")
    except (OSError, SafetensorError) as error:
        raise SparringError(f"{folder} is damaged ({error}). Delete it to resume from the one before.") from error
    for path, tensor in tensors.items():
        key, _, name = path.partition(".")
        state.setdefault(key, {})[name] = tensor
    return state
