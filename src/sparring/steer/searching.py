"""The base of the policies that search as they play: determinized worlds, the planned route, and what it cost."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from itertools import pairwise
from math import isfinite
from typing import Any, Literal, NamedTuple

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import Outage, SparringError
from sparring.core.registry import STRICT
from sparring.core.seeding import derive
from sparring.games import Game, State, View
from sparring.games.base import GameInfo, StateInfo, close_state, name_of, npcs_of, players_of
from sparring.play.config import EpisodeSpec, RolloutConfig
from sparring.play.replay import TRIES, Replay, check_repeatable
from sparring.play.runner import TIMEOUT
from sparring.play.tree_search import Explorer, Node
from sparring.policies import Decision, Request, load_policy
from sparring.policies.base import PolicyInfo, forget
from sparring.policies.dispatch import decide
from sparring.policies.loading import describe_policy, load_npcs
from sparring.steer.scorer import LoadedScorer
from sparring.steer.steered import Steered, with_usage


class Planned(NamedTuple):
    """A decision, and the view in which to take it."""

    view: View
    decision: Decision


class SearchMemory(NamedTuple):
    """What a searching policy keeps between two decisions.

    Attributes:
        base: The base's own memory.
        ahead: The actions that are still planned.
        gave_up: No world could be made. A replay only gets harder as the episode goes on, so it tries no more.
    """

    base: Any = None
    ahead: Sequence[Planned] = ()
    gave_up: bool = False


@dataclasses.dataclass(eq=False)
class Search:
    """The search for one decision.

    Attributes:
        roots: One in each redrawn world. `lost` are those whose world could not be made.
        route: What it found. Empty if all branches failed.
    """

    request: Request
    roots: list[Node] = field(default_factory=list)
    lost: list[Node] = field(default_factory=list)
    route: Sequence[Planned] = ()
    gave_up: bool = False
    scorer_calls: int = 0

    def take(self, end: Node) -> None:
        steps = pairwise(reversed([*end.path()]))
        self.route = [Planned(node.request.view, child.decision) for node, child in steps if child.decision]


class RestOfEpisode:
    """The rest of an episode as a game of its own. Each seed redraws all that the searching agent cannot see."""

    def __init__(self, game: Game, branch: Callable[[int], State]) -> None:
        self.name, self.agents, self.cast = name_of(game), game.agents, npcs_of(game)
        self.concurrency, self._branch = GameInfo(game).concurrency, branch

    def start(self, seed: int) -> State:
        return self._branch(seed)


@dataclass(kw_only=True, eq=False, config=STRICT)
class Searching(Steered):
    """A policy that searches. It follows its route while it sees what it expected, and then searches again.

    Attributes:
        others: Who is assumed to play the other agents. By default the base.
        max_turns: A branch is cut off after this many decisions.
        invalid: What an invalid action leads to in a branch: `forfeit`, or a `random` action.
    """

    scorer: Any = None
    others: Any = None
    max_turns: PositiveInt = 1000
    invalid: Literal["forfeit", "random"] = "forfeit"

    def __post_init__(self) -> None:
        _check_game(self.game)
        super().__post_init__()
        self._rest = self.policy if self.others is None else load_policy(self.others, self.game)
        if PolicyInfo(self._rest).ended:
            raise SparringError("A person, or a policy that learns between episodes, cannot play in a search.")
        self._policies = dict.fromkeys(players_of(self.game), ("others", self._rest)) | load_npcs(self.game)
        self._warned = False

    @property
    def explorer(self) -> Explorer:
        return Explorer(RolloutConfig(max_turns=self.max_turns, invalid=self.invalid, timeout=TIMEOUT.get()))

    def search(self, searches: Sequence[Search]) -> None:
        """Give each its route."""
        raise NotImplementedError

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        searches = []
        for request in requests:
            memory, ahead, gave_up = request.memory or SearchMemory()
            expected = ahead and ahead[0].view == request.view
            searches.append(Search(replace(request, memory=memory), route=ahead if expected else (), gave_up=gave_up))
        self.search([search for search in searches if not (search.route or search.gave_up)])
        routeless = [search.request for search in searches if not search.route]
        unsteered = iter(decide([self.policy] * len(routeless), routeless))
        return [self._decision(search, None if search.route else next(unsteered)) for search in searches]

    def plant(self, searches: Sequence[Search], worlds: int) -> None:
        """Where the first world cannot be made, no time is spent on the others."""
        for numbers in (range(1), range(1, worlds)):
            wanted = [(search, number) for search in searches if not search.gave_up for number in numbers]
            specs = [self._spec(search.request, number) for search, number in wanted]
            roots = self.explorer.plant(specs, [search.request.agent for search, _ in wanted])
            for (search, _), root in zip(wanted, roots, strict=True):
                (search.lost if root.ended else search.roots).append(root)
                search.gave_up = not search.roots

    def worth(self, nodes: Sequence[tuple[Search, Node]]) -> dict[Node, float]:
        """The reward since the root, and the scorer's value of what is still to come. All in one call."""
        going = {node: search for search, node in nodes if not node.ended}
        values = [*map(float, self.scorer.values([node.request for node in going]))] if going else []
        if len(values) != len(going) or not all(map(isfinite, values)):
            raise SparringError(f"{type(self.scorer).__name__}.values must give a finite number for each request.")
        for search in going.values():
            search.scorer_calls += 1
        to_come = dict(zip(going, values, strict=True))
        return {node: node.earned + to_come.get(node, 0.0) for _, node in nodes}

    def find_scorer(self) -> LoadedScorer:
        return LoadedScorer(None) if self.scorer is None else super().find_scorer()

    def forget(self) -> None:
        super().forget()
        for _, policy in self._policies.values():
            forget(policy)

    def as_table(self) -> dict[str, Any]:
        others = {} if self.others is None else {"others": describe_policy(self._rest, self.others)}
        return super().as_table() | others

    def _spec(self, request: Request, number: int) -> EpisodeSpec:
        if request.branch is None:
            raise SparringError("A policy that searches needs an episode in progress, and was given only a view.")
        seed, policies = derive(request.seed, "world", number), self._policies | {request.agent: ("base", self.policy)}
        game, memories = RestOfEpisode(self.game, request.branch), {request.agent: request.memory}
        return EpisodeSpec(game, policies, group=seed, episode=seed, group_seed=seed, memories=memories)

    def _decision(self, search: Search, unsteered: Decision | None) -> Decision:
        trees = [root.tree for root in (*search.roots, *search.lost)]
        calls, errors = [x for tree in trees for x in tree.calls], [x for tree in trees for x in tree.errors]
        if unsteered:
            calls.append(unsteered.columns)
            if errors and not self._warned:
                self._warned = True
                logging.getLogger("sparring").warning("A search failed, so its base acts alone. %s", errors[0])
        chosen = unsteered or search.route[0].decision
        chosen = replace(chosen, memory=SearchMemory(chosen.memory, search.route[1:], search.gave_up))
        return with_usage(chosen, calls, search.scorer_calls, failed_branches=len(errors))


def _check_game(game: Game | None) -> None:
    if game is None:
        raise SparringError("A policy that searches needs its game, as in load_policy(spec, game).")
    if GameInfo(game).score_group:
        raise SparringError(f"{name_of(game)} scores its episodes in groups, so a search cannot score just one.")
    check_repeatable(game)
    state = game.start(0)
    try:
        if acting := state.to_act():
            agent, branch = acting[0], StateInfo(state).branch
            if branch:
                branch(agent, 0)  # it may refuse
            elif len(game.agents) > 1:
                raise _unsearchable(game, "cannot redraw what a player does not see")
            else:
                close_state(Replay(game, [], state.view(agent))(0))
    except Outage as error:
        raise _unsearchable(game, f"did not show the same start again in {TRIES} tries") from error
    finally:
        close_state(state)


def _unsearchable(game: Game, why: str) -> SparringError:
    return SparringError(
        f"{name_of(game)} {why}, so a search would have to peek. Give its state a method branch(agent, seed), or use "
        "a policy that does not search, such as best-of-n."
    )
