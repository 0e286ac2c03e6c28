"""Multi-hop questions about a generated world of families and friends, whose answers must be looked up with a tool."""

import re
from collections.abc import Iterator
from itertools import permutations
from random import Random
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.core.seeding import derive
from sparring.games.base import View
from sparring.games.tasks.task import Generated, Task

WOMEN = """Ada Alice Amy Ann Anna Barbara Beth Betty Carol Claire Clara Diana Donna Dorothy Edith Elena Ella Ellen Emily
Emma Eva Hannah Helen Jane Janet Jean Jenny Joan Joyce Judy Julia Julie Karen Kate Kim Laura Lily Linda Lisa Lucy Maria
Martha Mary Maya Nancy Nina Rachel Ruth Sally Sara Susan Zoe""".split()  # noqa: SIM905
MEN = """Adam Alan Albert Alex Andrew Arthur Ben Bob Brian Carl Dan David Eric Fred Gary George Greg Harry Henry Ian
Ivan Jack James Jason Jeff Jim Joe John Keith Kevin Leo Louis Luke Martin Max Mike Neil Nick Oscar Paul Peter Ralph
Roger Roy Ryan Sam Scott Simon Steve Ted Tim Tom""".split()  # noqa: SIM905
RELATIONS = ("mother", "father", "husband", "wife", "sister", "brother", "daughter", "son", "friend")
_FAMILY = 12  # people in one family tree, at most
_FRIENDS = 2  # of one person, at most

World = dict[str, dict[str, list[str]]]  # person, relation, people

_RULES = "Use search to find the answer. Then reply with only the names."
_NAMES = {name.casefold() for name in WOMEN + MEN}
_PEOPLE_PER_HOP = 4  # with fewer, a world seldom has a chain without a short cut


def make_world(people: int, rng: Random) -> World:
    """Family trees grow by a child or a spouse at a time. Friends are never close kin."""
    women, men = rng.sample(WOMEN, len(WOMEN)), rng.sample(MEN, len(MEN))
    world: World = {}
    while len(world) < people:
        _grow_family(world, min(people, len(world) + _FAMILY), women, men, rng)
    for _ in range(people):
        one, other = rng.sample(list(world), 2)
        if other not in named_by(world, one) and all(len(world[x].get("friend", ())) < _FRIENDS for x in (one, other)):
            _relate(world, one, "friend", other)
            _relate(world, other, "friend", one)
    return world


def article(world: World, person: str) -> str:
    sentences: list[str] = []
    for relation in RELATIONS:
        if others := world[person].get(relation):
            whose = f"{person}'s" if not sentences else "Her" if person in WOMEN else "His"
            sentences.append(f"{whose} {relation}{' is' if len(others) == 1 else 's are'} {' and '.join(others)}.")
    return " ".join(sentences) or f"{person} lives alone."


def named_by(world: World, person: str) -> set[str]:
    return {other for others in world[person].values() for other in others}


def chains(
    world: World, people: set[str], known: set[str], hops: int, rng: Random, *, single: bool
) -> Iterator[tuple[list[str], set[str]]]:
    """In a random order, the chains of relations that lead on from these people, each with those that it reaches.

    No hop leads to anyone who is `known` from an earlier article, so none can be skipped.
    """
    if not hops:
        yield [], people
        return
    then_known = known.union(*(named_by(world, person) for person in people))
    for relation in rng.sample(RELATIONS, len(RELATIONS)):
        reached = {other for person in people for other in world[person].get(relation, ())}
        if reached and not reached & known and not (single and len(reached) > 1):
            for rest, answer in chains(world, reached, then_known, hops - 1, rng, single=single):
                yield [relation, *rest], answer


def path_of(world: World, subject: str, chain: list[str]) -> str:
    """The facts that lead from the subject to the answer, hop by hop."""
    people, facts = [subject], []
    for relation in chain:
        found = [(person, other) for person in people for other in world[person].get(relation, ())]
        facts += [f"{person}'s {relation} is {other}." for person, other in found]
        people = list(dict.fromkeys(other for _, other in found))
    return " ".join(facts)


def _grow_family(world: World, size: int, women: list[str], men: list[str], rng: Random) -> None:
    def born(names: list[str]) -> str:
        name = names.pop()
        world[name] = {}
        return name

    unmarried, couples = [born(rng.choice([women, men]))], list[tuple[str, str, list[str]]]()
    while len(world) < size:
        if unmarried and (not couples or rng.random() < 0.5):
            person = unmarried.pop(rng.randrange(len(unmarried)))
            wife, husband = (person, born(men)) if person in WOMEN else (born(women), person)
            _relate(world, wife, "husband", husband)
            _relate(world, husband, "wife", wife)
            couples.append((wife, husband, []))
            continue
        mother, father, children = couple = rng.choice(couples)
        child = born(rng.choice([women, men]))
        for relation, parent in (("mother", mother), ("father", father)):
            _relate(world, child, relation, parent)
            _relate(world, parent, "daughter" if child in WOMEN else "son", child)
        for sibling in children:
            for one, other in permutations([child, sibling]):
                _relate(world, one, "sister" if other in WOMEN else "brother", other)
        children.append(child)
        unmarried.append(child)
        if len(children) == 3:
            couples.remove(couple)


def _relate(world: World, person: str, relation: str, other: str) -> None:
    world[person].setdefault(relation, []).append(other)


def solver(view: View) -> str:
    """Follows the question from its end, and searches for all the people of one hop at once."""
    question = view.messages[0].content
    articles = {re.split(r"\W", m.content)[0]: m.content for m in view.messages if m.role == "tool"}
    people = [question.removesuffix("?").split()[-1]]
    for relation in reversed(re.findall(r"the (\w+) of", question)):
        if unread := [person for person in people if person not in articles]:
            return "\n".join(f'search(name="{person}")' for person in unread)
        listed = re.findall(rf" {relation}(?: is|s are) (.*?)\.", " ".join(articles[person] for person in people))
        people = list(dict.fromkeys(" and ".join(listed).split(" and ")))
    return ", ".join(people)


def guesser(view: View) -> str:
    """Names someone without a search."""
    names = WOMEN + MEN
    return names[derive(view.observation) % len(names)]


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

    After PhantomWiki (github.com/kilian-group/phantom-wiki), with our own generator and shorter articles. A row's
    `path` has the facts that lead to its `answer`, for a teacher's `context`.

    Attributes:
        hops: How many relations a question chains: a number, or the least and the most, up to 8.
        people: In each world: at least 4 for each hop, and at most 50.
        single_valued: Every hop leads to exactly one person.
        turns: The most actions. By default there are enough to search for one person at a time, and two to spare.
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
        needed = _PEOPLE_PER_HOP * self._hops[-1]
        if self.people < needed or self._hops[-1] > 8:
            raise ValueError(f"{self._hops[-1]} hops need {needed} people or more, and 8 hops are the most")

    @property
    def _hops(self) -> range:
        least, most = (self.hops, self.hops) if isinstance(self.hops, int) else self.hops
        return range(least, most + 1)

    def build(self) -> Task:
        turns = self.turns or (self._hops[-1] if self.single_valued else self.people) + 3
        return Task(self._pose, reward, Library, system=_RULES, split=self.split, turns=turns, metrics=_metrics)

    def _pose(self, seed: int) -> dict[str, Any]:
        rng = Random(seed)
        hops = rng.choice(self._hops)
        while True:
            world = make_world(self.people, rng)
            for subject in rng.sample(list(world), len(world)):
                found = next(chains(world, {subject}, {subject}, hops, rng, single=self.single_valued), None)
                if found:
                    chain, answer = found
                    return {
                        "prompt": f"Who is {''.join(f'the {relation} of ' for relation in reversed(chain))}{subject}?",
                        "subject": subject,
                        "answer": sorted(answer),
                        "hops": hops,
                        "path": path_of(world, subject, chain),
                        "articles": {person: article(world, person) for person in world},
                    }
