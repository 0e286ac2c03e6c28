# nim_players.py
import random

from sparring import Decision


def perfect(view):
    return str(int(view.observation.split()[0]) % 4 or 1)


class Careless:
    def __init__(self, slips=0.2):
        self.slips = slips

    def act(self, requests):
        return [Decision(self.move(request.view, random.Random(request.seed))) for request in requests]

    def move(self, view, luck):
        return luck.choice(view.actions) if luck.random() < self.slips else perfect(view)
