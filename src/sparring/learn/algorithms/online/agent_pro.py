import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from sparring.core.seeding import derive
from sparring.games import Message, View
from sparring.games.base import GameInfo, sides_of
from sparring.learn.algorithms.base import Learner, Metrics, configurable
from sparring.play.config import EpisodeSpec
from sparring.play.episode import Episode
from sparring.play.runner import play_out, report_failures
from sparring.play.tabulation import rows_of, tabulate
from sparring.play.views import after_news
from sparring.policies import Request, load_policy
from sparring.policies.base import forget
from sparring.policies.dispatch import decide
from sparring.policies.loading import describe_policy
from sparring.policies.wrappers import spent
from sparring.tables import Steps

Returns = list[float | None]  # of each episode of a trial; None where it failed
_OPPONENT = "first notes"
_SHOWN_TURNS = 20  # the last of an episode
_TASK = (
    "You coach a player of a game. Work out why it did badly, and write better notes for it: a short strategy that it "
    "will read before each move. Reply with the new notes and nothing else."
)


@dataclass
class NoteSearch:
    """The state of a depth-first search over texts.

    Attributes:
        first, best: The notes that the run began with, and the best so far.
        path: From the root down, each text with its versions that are still to be tried.
        returns: Of every text that was tried.
    """

    first: str
    best: str
    path: list[tuple[str, list[str]]] = field(default_factory=list)
    returns: dict[str, Returns] = field(default_factory=dict)

    def next(self) -> str:
        """Backtrack to an untried version. If there is none, the search begins again from the best."""
        while self.path:
            _, versions = self.path[-1]
            versions[:] = [text for text in versions if text not in self.returns]
            if versions:
                return versions.pop(0)
            self.path.pop()
        return self.best

    def accepts(self, text: str, returns: Returns, margin: float) -> bool:
        """Take note of a trial, and say whether to descend into it."""
        self.returns[text] = returns
        if self._gain(text, self.best) > margin:
            self.best = text
        return not self.path or self._gain(text, self.path[-1][0]) > margin

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"returns": [*self.returns.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, returns=dict(state["returns"]))

    def _gain(self, text: str, other: str) -> float:
        """Paired, on the episodes that both have finished."""
        both = zip(self.returns[text], self.returns[other], strict=True)
        return round(fmean([a - b for a, b in both if a is not None and b is not None] or [0]), 9)


@configurable
class AgentPro(Learner):
    """Agent-Pro: searches for the text of a `notes` policy by reflection on lost episodes. It needs no gradient.

    An update plays one version of the notes, always on the same `episodes`. If its mean return is more than `margin`
    above its parent's, the reflector reads its worst episodes and writes `width` new versions, which are tried next.
    If none of those gains, the search goes back to the parent's next version. The policy has the best so far.

    Among rivals, a version plays each seat in turn, and the policy's other seats have the first notes. The search
    favours what is lucky on its own episodes, so judge it by the run's evaluation, which has others.

    Paper: arXiv:2402.17574.
    Follows: our own reading for the search, which the authors' code does not have, and for the reflector's prompt.

    Attributes:
        reflector: Any policy that writes free text. By default the base of the notes.
        width: How many versions it is asked for at a time.
        shown: How many lost episodes it reads for each.
        margin: On the scale of the returns.
    """

    plays = False
    writes_notes: ClassVar = True

    reflector: Any = None
    width: PositiveInt = 4
    shown: PositiveInt = 2
    margin: NonNegativeFloat = 0.0

    def build(self) -> None:
        self._reflector = self.policy.policy if self.reflector is None else load_policy(self.reflector)
        if self.reflector is not None:
            self.reflector = describe_policy(self._reflector, self.reflector)
        self.search = NoteSearch(self.policy.text, self.policy.text)

    def credit(self, steps: Steps, others: Steps | None = None) -> Steps:
        """Play the next version, and return its rows."""
        self._text = self.search.next()
        specs = self._seated(self._text)
        self._episodes = play_out(specs, self.context.rollout_config)
        report_failures(self._episodes, len(specs))
        own, _ = rows_of(tabulate(self._episodes).steps, specs[0].label_of(self._agents(specs[0])[0]))
        return own

    def learn(self, steps: Steps) -> Metrics:
        search, episodes = self.search, self._episodes
        returns: Returns = [None if episode.failed else self._return(episode) for episode in episodes]
        calls = [columns for episode in episodes for columns in episode.columns]
        accepted = search.accepts(self._text, returns, self.margin)
        if accepted:
            versions, reflections = self._reflect([episode for episode in episodes if not episode.failed])
            search.path.append((self._text, versions))
            calls += reflections
        self.policy.text = search.best
        own, best = (fmean(x for x in search.returns[text] if x is not None) for text in (self._text, search.best))
        return {
            "return": own,
            "best_return": best,
            "accepted": int(accepted),
            "depth": len(search.path),
            **spent(calls),
        }

    def _seated(self, text: str) -> list[EpisodeSpec]:
        """The episodes of the first update, once for each side that the policy plays."""
        version, first = copy.copy(self.policy), copy.copy(self.policy)
        version.text, first.text = text, self.search.first
        specs: list[EpisodeSpec] = []
        for spec in self.context.specs(0):
            own = [agent for agent, (_, policy) in spec.policies.items() if policy is self.policy]
            sides = [own] if GameInfo(spec.game).scoring == "team" else sides_of(spec.game)
            for side in [side for side in sides if set(side) & set(own)] or [own]:
                seats = {x: (spec.label_of(x), version) if x in side else (_OPPONENT, first) for x in own}
                specs.append(spec._replace(policies={**spec.policies, **seats}, features=True))
        return [spec._replace(group=number, episode=number) for number, spec in enumerate(specs)]

    def _agents(self, spec: EpisodeSpec) -> list[str]:
        """Those that have the version on trial."""
        return [x for x in self.context.agents if x in spec.policies and spec.label_of(x) != _OPPONENT]

    def _return(self, episode: Episode) -> float:
        return fmean(episode.earned[agent] for agent in self._agents(episode.spec))

    def _reflect(self, episodes: Sequence[Episode]) -> tuple[list[str], list[Mapping[str, Any]]]:
        """New versions of the notes on trial, and the columns of the calls that wrote them."""
        lost, requests = sorted(episodes, key=self._return), []
        for index in range(self.width):
            own = lost[index % len(lost) :: self.width][: self.shown]
            text = "\n\n".join(
                [
                    f"The rules:\n{self._rules(own[0])}",
                    f"The player's notes:\n{self._text or '(none)'}",
                    *map(self._transcript, own),
                    f"Write version {index + 1} of {self.width} of the new notes.",
                ]
            )
            view = View(observation=text, rules=_TASK, messages=[Message("user", text)])
            requests.append(Request(view=view, agent="reflector", seed=derive(self.context.seed, self.updates, index)))
        forget(self._reflector)
        replies = decide([self._reflector] * self.width, requests)
        versions = [text for reply in replies if isinstance(reply.action, str) and (text := reply.action.strip())]
        if not versions:
            cause = replies[0].error or replies[0].truncated or "Its replies were empty, or cut at its token limit."
            logging.getLogger("sparring").warning("The reflector wrote no notes. %s", cause)
        return versions, [reply.columns for reply in replies]

    def _turns(self, episode: Episode) -> list[dict[str, Any]]:
        """The rows of the version on trial. What other agents saw is not the reflector's to know."""
        agents, rows = self._agents(episode.spec), zip(episode.rows, episode.columns, strict=True)
        return [row | dict(columns) for row, columns in rows if row["agent"] in agents]

    def _rules(self, episode: Episode) -> str:
        turns = self._turns(episode)
        return after_news(View(observation=""), turns[0].get("view")).rules if turns else ""

    def _transcript(self, episode: Episode) -> str:
        lines = [f"An episode with the return {self._return(episode):g}:"]
        for row in self._turns(episode)[-_SHOWN_TURNS:]:
            move = f"{row.get('response') or row['action']}{' (invalid)' if row['invalid'] else ''}"
            lines += [f"{row['agent']} saw: {row['observation']}", f"{row['agent']} played: {move}"]
            lines += [f"{row['agent']} was told: {said['content']}" for said in row.get("final_messages", ())]
        return "\n".join(lines)
