"""The policy interface: `Request`, `Decision` and `Policy`, its optional hooks, and what training needs of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from sparring.games.base import Action, Game, State, View
from sparring.games.hooks import COUNT, FLAG, METHOD, NUMBER, TEXT, CachedInfo, hook
from sparring.games.layout import Layout
from sparring.games.rng import Seeds
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints

if TYPE_CHECKING:
    from torch import Tensor

STOP_SEQUENCE = "stop_sequence"  # the `finish_reason` of a reply that ended at a text of `ReplyOptions.stop`


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """What the client of an endpoint asks of a language model's reply.

    Attributes:
        max_tokens: It can lower the policy's own limit, but not raise it.
        stop: The reply ends before the first of these texts.
        temperature: In place of the policy's own.
        tool_choice, response_format: As Chat Completions has them. Only an API model's server can enforce them.
    """

    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    temperature: float | None = None
    tool_choice: Any = None
    response_format: Any = None


@dataclass(slots=True, kw_only=True)
class Request:
    """One decision to make.

    Attributes:
        view: All that the agent may know.
        agent: Who is to act.
        episode: Tells apart the episodes of one batch.
        seed: The source of all randomness in this decision.
        memory: What the policy returned with this agent's last decision in this episode.
        branch: Where the game allows, makes from a seed a copy of the state with all hidden things redrawn. A game
            of one agent that has no such method is replayed, which raises an Outage if no replay fits.
        prefix: For a language model, the tokens that its reply must start with.
        options: For a language model, what the client has asked for if the request came through an endpoint.
    """

    view: View
    agent: str
    episode: int = 0
    seed: int = 0
    memory: Any = None
    branch: Callable[[int], State] | None = None
    prefix: Sequence[int] = ()
    options: ReplyOptions = ReplyOptions()


@dataclass(frozen=True, slots=True)
class Decision:
    """An action, or why there is none.

    Attributes:
        action: Text, or numbers where the view has a box. None for an invalid reply.
        columns: More columns for its row.
        memory: Comes back with this agent's next request in this episode.
        error: The cause of an outage, which makes the episode missing data.
        truncated: Why the agent cannot go on, as with a full context. It forfeits.
    """

    action: Action | None
    columns: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    memory: Any = field(default=None, kw_only=True)
    error: str | None = field(default=None, kw_only=True)
    truncated: str | None = field(default=None, kw_only=True)


class Policy(Protocol):
    """Decides for a batch of requests, over many episodes and agents. `PolicyInfo` lists what else it may have."""

    def act(self, requests: Sequence[Request]) -> Sequence[Decision]:
        """A decision for each request, in order."""


class PolicyInfo(CachedInfo):
    """The optional hooks of a policy, read once: `PolicyInfo(policy).ended`. A missing method is None."""

    # What tables call it.
    name: str | None = hook(TEXT, if_wrong="ignore")
    # The probability of each legal action in order, for exact evaluation. Ask `knows_probabilities` first.
    probabilities: Callable[[Sequence[Request]], Any] | None = hook(METHOD, if_wrong="refuse on use")
    # Told each episode's agent, last view and return. The episodes of such a policy are played one by one.
    ended: Callable[[str, View, float], None] | None = hook(METHOD)
    # Raises if the policy was made for another game. Called when it is loaded for one.
    check_game: Callable[[Game], None] | None = hook(METHOD)
    # Drops caches that could change the rounding of later results.
    forget: Callable[[], None] | None = hook(METHOD, if_wrong="ignore")

    # No decision depends on which other requests share its batch, as with a script or a fixed table.
    batch_invariant: bool = hook(FLAG, False)
    # How many episodes it computes as one array, so that it is faster in a batch.
    together: int = hook(COUNT, 1, "ignore")

    # Of a `Trainable`: its weights by name.
    weights: Callable[[], Mapping[str, "Tensor"]] | None = hook(METHOD, if_wrong="ignore")
    # The name of the only learner that can train it.
    trained_by: str | None = hook(TEXT, if_wrong="ignore")
    # The default of the learners that can train any policy.
    typical_learning_rate: float | None = hook(NUMBER)
    # Of a language model: the length of its longest reply.
    max_new_tokens: int | None = hook(COUNT, if_wrong="ignore")
    # Of a language model: these rows with the tokens of their `action`, which may be any legal one.
    encode_actions: Callable[[Steps], Steps] | None = hook(METHOD, if_wrong="ignore")
    # Of a language model in choose mode: for each request, a `Menu` with the decision for each legal action.
    menus: Callable[[Sequence[Request]], Any] | None = hook(METHOD, if_wrong="ignore")

    @property
    def remote(self) -> bool:
        """Whether it is the client of a server. A wrapper or a subclass is not, as it may have changed `act`."""
        return "remote_session" in vars(type(self.owner))

    @property
    def needs_fixed_batches(self) -> bool:
        """False if it is remote or scripted. Any other policy may round differently in another batch."""
        return not (self.remote or self.batch_invariant)


class Scores(NamedTuple):
    """Log-probabilities for part of a table. A position is a token, or the whole decision where there are no tokens."""

    positions: Ints  # indices into all positions of the table, in row order
    logprob: "Tensor"
    entropy: "Tensor"


@runtime_checkable
class Trainable(Policy, Protocol):
    """A policy that a learner can train."""

    def start_training(self, seed: int) -> None:
        """Make the weights trainable, drawing any new ones from `seed`."""

    def weights(self) -> Mapping[str, "Tensor"]:
        """The trainable weights by name. Scoring may add new ones, which start at 0."""

    def learning(self) -> AbstractContextManager[None]:
        """Spans one update, so that work done in sampling can be used again for the gradient."""

    def score(self, steps: Steps, *, entropy: bool = True) -> Iterator[Scores]:
        """Score the actions in `steps`, whole rows at a time. Each part has its own graph."""

    def follow(self, request: Request, action: Action) -> Decision:
        """The decision that takes another's action, with all the columns that `score` needs."""

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the weights, and return the table that builds the policy, with "." for the folder."""


@runtime_checkable
class HasLogits(Trainable, Protocol):
    """Learns from any policy's rows, and its logits can be read as Q-values."""

    def repeat(self, request: Request | None, row: Mapping[str, Any], memory: Any) -> Decision:
        """Like `follow`, for a row of a table. Without a request, the row itself has to say what was seen.

        If it cannot take the row's invalid action, another stands in, and the column `blank` is true. An error says
        what is wrong with the row, and reads on from "Row 7".
        """

    def open_positions(self, steps: Steps) -> NDArray[np.bool_]:
        """At which positions it has a say. At any other there is only one way on."""

    def soft_values(self, steps: Steps) -> Iterator[tuple[Ints, "Tensor"]]:
        """Like `score`: some positions, and [2, those] with the log-probability and the logsumexp of the logits."""


@runtime_checkable
class HasPrompts(Protocol):
    """A language model that can say how a view would be put to it."""

    def prompt_tokens(self, view: View, memory: Any = None) -> Sequence[int]: ...


@runtime_checkable
class HasStates(HasPrompts, Protocol):
    """A language model whose hidden states can be read."""

    def hidden_states(self, steps: Steps, *, layer: int | None, per_token: bool = False) -> tuple[Ints, Any]:
        """[distinct, width] hidden states, and which of them comes before each row's reply, or each token."""


class HasProbabilities(Policy, Protocol):
    def probabilities(self, requests: Sequence[Request]) -> Sequence[Sequence[float]]: ...


def knows_probabilities(policy: Policy) -> TypeGuard[HasProbabilities]:
    """Whether it gives its action probabilities. A language model that reasons has the method, but answers None."""
    probabilities = PolicyInfo(policy).probabilities
    return probabilities is not None and probabilities([]) is not None


def forget(policy: Policy) -> None:
    """Drop its caches. A resumed run starts with none, so an unbroken one must drop them too, to round alike."""
    if drop_caches := PolicyInfo(policy).forget:
        drop_caches()


class Situations(NamedTuple):
    """A batch of observations from a vector env, one to a row."""

    layout: Layout  # of the game
    seat: Ints
    features: Floats  # [rows, width]
    legal: NDArray[np.bool_]  # [rows, actions]
    seeds: Seeds  # the source of all randomness in this decision
    lasting: Seeds  # the same for all of one agent's decisions in one episode


@runtime_checkable
class ArrayPolicy(Protocol):
    """A policy that can play in a vector env."""

    def act_on(self, situations: Situations) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        """Indices into the layout's actions, or points of its box; and columns of one number for each row."""
