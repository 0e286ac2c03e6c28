# nim_players.py
import random

from sparring import Decision


def perfect(view):
    return str(int(view.observation.split()[0]) % 4 or 1)


class Careless:
    def __init__(self, slips=0.2):
        self.slips = slips

    def act(self, requests):
        return [Decision(self.choose(request.view, random.Random(request.seed))) for request in requests]

    def choose(self, view, rng):
        return rng.choice(view.actions) if rng.random() < self.slips else perfect(view)
