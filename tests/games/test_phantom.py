import re
from statistics import mean

import pytest

import sparring
from sparring import SparringError
from sparring.games.base import AGENT
from sparring.games.tasks.phantom import MEN, WOMEN

INVERSES = {"mother": "son daughter", "father": "son daughter", "son": "mother father", "daughter": "mother father"}
INVERSES |= {"sister": "sister brother", "brother": "sister brother", "wife": "husband", "husband": "wife"}
INVERSES |= {"friend": "friend"}


def look_up(game, seed, person):
    """A person's relations, read word by word from what the tool says."""
    state = game.start(seed)
    state.step({AGENT: f'search(name="{person}")'})
    sentences = [sentence.split() for sentence in state.view(AGENT).observation.split(".") if sentence]
    return {words[1].removesuffix("s"): set(words[3::2]) for words in sentences}


def walk(game, seed):
    """Whom each hop of the question reaches, from its subject on."""
    *words, subject = game.start(seed).view(AGENT).observation.rstrip("?").split()
    reached = [{subject}]
    for relation in words[3::3][::-1]:
        reached.append({x for person in reached[-1] for x in look_up(game, seed, person).get(relation, ())})
    return reached


def score(game, seed, names):
    return game.start(seed).step({AGENT: ", ".join(names)}).rewards[AGENT]


@pytest.mark.parametrize(
    ("settings", "hops"),
    [("", {1, 2, 3}), ("hops=[2, 4], single_valued=true", {2, 3, 4}), ("hops=1, people=4", {1})],
)
def test_the_answer_is_what_the_articles_say_and_no_hop_can_be_skipped(settings, hops):
    game = sparring.load_game(f"phantom({settings})")
    walks = [walk(game, seed) for seed in range(40)]
    assert {len(reached) - 1 for reached in walks} == hops
    assert (max(len(people) for reached in walks for people in reached) == 1) == ("single" in settings)
    for seed, reached in enumerate(walks):
        assert score(game, seed, reached[-1]) == 1
        early = [look_up(game, seed, person) for people in reached[:-2] for person in people]
        assert not any(reached[-1] & named for relations in early for named in relations.values())


def test_the_path_leads_from_the_subject_to_the_answer_by_facts_of_the_articles():
    game = sparring.load_game("phantom")
    for row in map(game.row_of, range(30)):
        people, facts = {row["subject"]}, re.findall(r"(\w+)'s (\w+) is (\w+)\.", row["path"])
        for relation in reversed(re.findall(r"the (\w+) of", row["prompt"])):
            people = {other for person, how, other in facts if person in people and how == relation}
        assert sorted(people) == row["answer"]
        for person, relation, other in facts:
            assert re.search(rf" {relation}(?: is|s are) [^.]*\b{other}\b", row["articles"][person])


def test_articles_agree_with_each_other():
    game = sparring.load_game("phantom(people=50)")
    assert len({*WOMEN, *MEN}) == len(WOMEN + MEN)
    world, waiting = {}, walk(game, 0)[0]
    while waiting:
        world[person] = look_up(game, 0, person := waiting.pop())
        waiting |= set().union(*world[person].values()) - world.keys()
    assert len(world) > 24
    for person, relations in world.items():
        for relation, others in relations.items():
            assert all(any(person in world[x].get(back, ()) for back in INVERSES[relation].split()) for x in others)
            assert relation == "friend" or others <= set(WOMEN if re.match("mo|wi|si|da", relation) else MEN)


def test_the_reward_is_f1():
    game = sparring.load_game("phantom(hops=1)")
    seed, ([subject], (one, two)) = next((s, r) for s in range(50) if len((r := walk(game, s))[-1]) == 2)
    wrong = [name for name in MEN if name not in (subject, one, two)]
    assert score(game, seed, [one]) == pytest.approx(2 / 3)
    assert score(game, seed, [one, one, wrong[0]]) == pytest.approx(1 / 2)
    assert score(game, seed, [f"{subject}'s are {one.upper()} and {two}."]) == 1
    assert score(game, seed, []) == 0
    assert score(game, seed, WOMEN + MEN) < 0.04


def test_only_searching_pays():
    solved = sparring.play("phantom(hops=[1, 5])", "bot:solver", episodes=100).results
    assert set(solved["return"]) == set(solved["exact_match"]) == {1}
    assert all(solved["searches"] >= solved["hops"])
    guessed = sparring.play("phantom", "bot:guesser", episodes=300).results
    assert mean(guessed["return"]) < 0.04
    assert not guessed["searches"].any()


def test_the_first_view_names_only_the_subject_and_the_splits_differ():
    game = sparring.load_game("phantom")
    for seed in range(20):
        assert len(set(re.findall(r"\w+", repr(game.start(seed).view(AGENT)))) & {*WOMEN, *MEN}) == 1
    train, test = ({str(walk(on, seed)) for seed in range(20)} for on in (game, game.for_split("test")))
    assert len(train | test) == 40


@pytest.mark.parametrize("settings", ["hops=0", "hops=[3, 1]", "hops=4, people=8", "hops=9, people=50", "people=51"])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(SparringError, match=r"Bad phantom setting.*(hops|people)"):
        sparring.load_game(f"phantom({settings})")
