"""Questions whose answers must be looked up, since their world is new each time."""

import re
from random import Random
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT
from sparring.games.phantom.bots import guesser, solver
from sparring.games.phantom.world import MEN, WOMEN, article, chains, make_world
from sparring.games.tasks.generated import Generated
from sparring.games.tasks.task import Task

_RULES = "Use search to find the answer. Then reply with only the names."
_NAMES = {name.casefold() for name in WOMEN + MEN}
_PEOPLE_PER_HOP = 4  # with fewer, a world seldom has a chain without a short cut


class Library:
    def __init__(self, articles: dict[str, str]) -> None:
        self._articles, self.searches = articles, 0

    def search(self, name: str) -> str:
        """Read about a person."""
        self.searches += 1
        if (person := name.strip().capitalize()) not in self._articles:
            raise LookupError("Nobody has that name.")
        return self._articles[person]


def reward(reply: str, subject: str, answer: list[str]) -> float:
    """F1 of the first names in the reply. The question's own is never an answer, and may be repeated for free."""
    said = _NAMES.intersection(re.findall(r"[a-z]+", reply.casefold())) - {subject.casefold()}
    return 2 * sum(name.casefold() in said for name in answer) / (len(said) + len(answer))


def _metrics(reply: str, subject: str, answer: list[str], hops: int, state: Library) -> dict[str, float]:
    return {"exact_match": reward(reply, subject, answer) == 1, "searches": state.searches, "hops": hops}


@dataclass(frozen=True, config=STRICT)
class Phantom(Generated):
    """Answer a multi-hop question about a generated world, with a search tool. The reward is the answer's F1.

    After PhantomWiki (github.com/kilian-group/phantom-wiki), with our own generator and shorter articles.

    Attributes:
        hops: How many relations a question chains: a number, or the least and the most.
        people: In each world.
        single_valued: Every hop leads to exactly one person.
        turns: The most moves. By default there are enough to search for one person at a time, and two to spare.
    """

    name = "phantom"
    bots: ClassVar[dict[str, Any]] = {"solver": solver, "guesser": guesser}
    hops: PositiveInt | tuple[PositiveInt, PositiveInt] = (1, 3)
    people: Annotated[int, Field(le=50)] = 20
    single_valued: bool = False
    turns: PositiveInt | None = None
    split: Literal["train", "test"] = "train"

    def __post_init__(self) -> None:
        if not self._hops:
            raise ValueError(f"hops gives the least and then the most, as in {sorted(self.hops)}")  # type: ignore[arg-type]
        if self.people < (needed := _PEOPLE_PER_HOP * self._hops[-1]) or self._hops[-1] > 8:
            raise ValueError(f"{self._hops[-1]} hops need {needed} people or more, and 8 hops are the most")

    @property
    def _hops(self) -> range:
        least, most = (self.hops, self.hops) if isinstance(self.hops, int) else self.hops
        return range(least, most + 1)

    def build(self) -> Task:
        turns = self.turns or (self._hops[-1] if self.single_valued else self.people) + 3
        return Task(self._pose, reward, Library, system=_RULES, split=self.split, turns=turns, metrics=_metrics)

    def _pose(self, seed: int) -> dict[str, Any]:
        chance = Random(seed)
        hops = chance.choice(self._hops)
        while True:
            world = make_world(self.people, chance)
            for subject in chance.sample(list(world), len(world)):
                for chain, answer in chains(world, {subject}, {subject}, hops, chance, single=self.single_valued):
                    return {
                        "prompt": f"Who is {''.join(f'the {relation} of ' for relation in reversed(chain))}{subject}?",
                        "subject": subject,
                        "answer": sorted(answer),
                        "hops": hops,
                        "articles": {person: article(world, person) for person in world},
                    }
