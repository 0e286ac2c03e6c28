"""A fictional world of families and friends, its articles, and questions about it."""

from collections.abc import Iterator
from itertools import permutations
from random import Random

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


def make_world(people: int, chance: Random) -> World:
    """Family trees grow by a child or a spouse at a time. Friends are never close kin."""
    women, men = chance.sample(WOMEN, len(WOMEN)), chance.sample(MEN, len(MEN))
    world: World = {}
    while len(world) < people:
        _grow_family(world, min(people, len(world) + _FAMILY), women, men, chance)
    for _ in range(people):
        one, other = chance.sample(list(world), 2)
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
    world: World, people: set[str], known: set[str], hops: int, chance: Random, *, single: bool
) -> Iterator[tuple[list[str], set[str]]]:
    """In a random order, the chains of relations that lead on from these people, each with those that it reaches.

    No hop leads to anyone who is `known` from an earlier article, so none can be skipped.
    """
    if not hops:
        yield [], people
        return
    then_known = known.union(*(named_by(world, person) for person in people))
    for relation in chance.sample(RELATIONS, len(RELATIONS)):
        reached = {other for person in people for other in world[person].get(relation, ())}
        if reached and not reached & known and not (single and len(reached) > 1):
            for rest, answer in chains(world, reached, then_known, hops - 1, chance, single=single):
                yield [relation, *rest], answer


def _grow_family(world: World, size: int, women: list[str], men: list[str], chance: Random) -> None:
    def born(names: list[str]) -> str:
        world[name := names.pop()] = {}
        return name

    unmarried, couples = [born(chance.choice([women, men]))], list[tuple[str, str, list[str]]]()
    while len(world) < size:
        if unmarried and (not couples or chance.random() < 0.5):
            person = unmarried.pop(chance.randrange(len(unmarried)))
            wife, husband = (person, born(men)) if person in WOMEN else (born(women), person)
            _relate(world, wife, "husband", husband)
            _relate(world, husband, "wife", wife)
            couples.append((wife, husband, []))
            continue
        mother, father, children = couple = chance.choice(couples)
        child = born(chance.choice([women, men]))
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
