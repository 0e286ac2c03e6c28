from sparring.games import View
from sparring.policies.distribution import Distribution, legal_moves


class Uniform(Distribution):
    """Every legal move is equally likely."""

    def distribution(self, agent: str, view: View) -> list[float]:
        count = len(legal_moves(view))
        return [1 / count] * count
