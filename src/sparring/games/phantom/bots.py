"""Scripted players. They read only their view."""

import re

from sparring.games.interface import View
from sparring.games.phantom.world import MEN, WOMEN
from sparring.seeds import derive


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
