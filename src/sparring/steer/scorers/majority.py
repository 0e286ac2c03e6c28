from collections import Counter
from collections.abc import Sequence

from sparring.steer.scorer import Ballot


class Majority:
    """The move that was proposed most often. It knows nothing of reward.

    Free texts count as the same if they differ only in spaces and letter case.

    Paper: self-consistency, arXiv:2203.11171.
    Follows: our own reading, as a vote on each move.
    """

    def scores(self, ballots: Sequence[Ballot]) -> list[list[int]]:
        return [_votes(ballot) for ballot in ballots]


def _votes(ballot: Ballot) -> list[int]:
    moves = [str(candidate.action) for candidate in ballot.candidates]
    if ballot.request.view.actions is None:
        moves = [" ".join(move.casefold().split()) for move in moves]
    counts = Counter(moves)
    return [counts[move] for move in moves]
