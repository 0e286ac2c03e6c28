"""Choosing whom to consult, among scripted peers of unknown skill."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from random import Random
from statistics import fmean
from typing import Annotated

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.core.seeding import derive
from sparring.games.base import AGENT, Outcome, View

Skill = Annotated[float, Field(ge=0, le=1)]
Answer = Sequence[str]
_WORDS = (  # an answer has one of each row
    ("red", "blue", "green", "white"),
    ("oak", "iron", "glass", "stone"),
    ("door", "boat", "bell", "chair"),
    ("north", "south", "east", "west"),
    ("dawn", "noon", "dusk", "night"),
)


@dataclass(frozen=True, config=STRICT)
class Consult:
    """Each round, see the answers of scripted peers to a question, and choose whose to go by.

    Our own game, for the features of MACE, arXiv:2607.11250. The reward is the share of right words.

    Attributes:
        skills: For each peer, the chance that a word of its answer is right.
        own_skill: The same for the asker's first answer, which is only there to compare with.
        shuffle: Deal the skills anew in each episode, so that a peer's name says nothing.
    """

    name = "consult"
    agents = (AGENT,)
    skills: Annotated[tuple[Skill, ...], Field(min_length=2)] = (0.4, 0.3, 0.9, 0.5)
    own_skill: Skill = 0.5
    rounds: PositiveInt = 10
    shuffle: bool = False

    @cached_property
    def peers(self) -> tuple[str, ...]:
        return tuple(f"peer {number + 1}" for number in range(len(self.skills)))

    def start(self, seed: int) -> "ConsultState":
        return ConsultState(self, seed)


class ConsultState:
    def __init__(self, game: Consult, seed: int) -> None:
        self._game, self._seed, self.round = game, seed, 0
        skills = Random(derive(seed, "skills")).sample(game.skills, len(game.skills)) if game.shuffle else game.skills
        self._skills = dict(zip(game.peers, skills, strict=True))
        self._scores: dict[str, list[float]] = {peer: [] for peer in game.peers}
        self._ask()

    def to_act(self) -> Sequence[str]:
        return () if self.round == self._game.rounds else self._game.agents

    def view(self, agent: str) -> View:
        """A peer's features: its answer's distance from one's own and from the other peers', and its past score."""
        game, lines = self._game, [f"Your answer: {' '.join(self._own)}."]
        features = [self.round / game.rounds]
        for peer, answer in self._answers.items():
            scores = self._scores[peer]
            past = f"Its {len(scores)} earlier answer(s) earned you {fmean(scores):.2f} each." if scores else "Untried."
            lines.append(f"{peer} says: {' '.join(answer)}. {past}")
            apart = fmean(1 - _overlap(answer, other) for name, other in self._answers.items() if name != peer)
            features += [1 - _overlap(answer, self._own), apart, fmean(scores or [0])]
        return View(
            observation="\n".join(lines),
            actions=game.peers,
            rules=f"In each of {game.rounds} rounds a question has an answer of {len(_WORDS)} words. Choose the peer "
            "to go by. You earn the share of its words that are right. Some peers know more than others.",
            features=features,
            entities=(("self", 1, 1), ("action", len(game.peers), 3)),
        )

    def step(self, actions: Mapping[str, str]) -> Outcome:
        peer = actions[AGENT]
        score = _overlap(self._answers[peer], self.truth)
        self._scores[peer].append(score)
        self.round += 1
        if self.to_act():
            self._ask()
            return Outcome(rewards={AGENT: score})
        chosen = fmean(self._skills[peer] for peer, scores in self._scores.items() for _ in scores)
        metrics = {"regret": max(self._skills.values()) - chosen, "peers_tried": sum(map(bool, self._scores.values()))}
        return Outcome(rewards={AGENT: score}, terminated=True, metrics=metrics)

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """The rounds that are left pay nothing."""
        self.round = self._game.rounds
        return Outcome(terminated=True)

    def _ask(self) -> None:
        rng = Random(derive(self._seed, "question", self.round))
        self.truth = [rng.choice(words) for words in _WORDS]

        def answer(skill: float) -> Answer:
            wrong = [
                rng.choice([x for x in words if x != true]) for words, true in zip(_WORDS, self.truth, strict=True)
            ]
            return [true if rng.random() < skill else other for true, other in zip(self.truth, wrong, strict=True)]

        self._own = answer(self._game.own_skill)
        self._answers = {peer: answer(skill) for peer, skill in self._skills.items()}


def _overlap(first: Answer, second: Answer) -> float:
    return len({*first} & {*second}) / len(_WORDS)
