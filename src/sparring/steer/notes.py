"""A frozen policy that is steered by text."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.games.context import with_note
from sparring.policies import Decision, Request, load_policy
from sparring.policies.base import ArrayPolicy, PolicyInfo, forget, knows_probabilities
from sparring.policies.baselines import Uniform
from sparring.policies.dispatch import decide
from sparring.policies.loading import describe_policy, label
from sparring.policies.tabular import TablePolicy, TrainableTable

NOTES_ONLY = "The policy `notes` and the learner `agent-pro` go together: only that learner writes its text."
_FILE = "notes.txt"


@dataclass(kw_only=True, eq=False, config=registry.STRICT)
class Notes:
    """A frozen policy that reads notes after the game's rules, such as a strategy. `agent-pro` searches for good ones.

    Paper: arXiv:2402.17574.
    Follows: the authors' code for the strategy in the prompt. Their beliefs before each action are left to the base's
    own reasoning and `history`.

    Attributes:
        base: Any policy that reads the rules, an `api` model too.
        text: The notes. By default those in `start`, or none.
        start: A checkpoint folder to go on from.
    """

    internal = ("start",)

    base: Any
    text: str | None = None
    start: str | None = None
    game: Any = None

    def __post_init__(self) -> None:
        self.policy = load_policy(self.base, self.game)
        if isinstance(self.policy, Uniform | TablePolicy | TrainableTable | ArrayPolicy):
            raise SparringError(f"{label(self.base)} cannot read notes. Set the `base` to hf:NAME or api:MODEL@URL.")
        if PolicyInfo(self.policy).ended:
            raise SparringError("A person, or a policy that learns between episodes, cannot be given notes.")
        self.batch_invariant = PolicyInfo(self.policy).batch_invariant
        if self.text is None:
            self.text = Path(self.start, _FILE).read_bytes().decode() if self.start else ""

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return decide([self.policy] * len(requests), self._noted(requests))

    def probabilities(self, requests: Sequence[Request]) -> Sequence[Sequence[float]] | None:
        return self.policy.probabilities(self._noted(requests)) if knows_probabilities(self.policy) else None

    def forget(self) -> None:
        forget(self.policy)

    def as_table(self) -> dict[str, Any]:
        return {"base": describe_policy(self.policy, self.base), "text": self.text}

    def start_training(self, seed: int) -> None:
        """Nothing to draw: its text is all that is learnt."""

    def weights(self) -> Mapping[str, Any]:
        return {}

    def learning(self) -> AbstractContextManager[None]:
        self.forget()
        return nullcontext()

    def score(self, *arguments: Any, **options: Any) -> NoReturn:
        raise SparringError(NOTES_ONLY)

    follow = score

    def save(self, folder: Path) -> dict[str, Any]:
        """The text is a file of its own, since a setting that looks like a path is taken for one."""
        (folder / _FILE).write_bytes(str(self.text).encode())
        return {"kind": "notes", "base": describe_policy(self.policy, self.base), "start": "."}

    def _noted(self, requests: Sequence[Request]) -> list[Request]:
        return [replace(request, view=with_note(request.view, self.text or "")) for request in requests]
