import pytest

from sparring.distributed.pool import WorkerPool


@pytest.fixture
def answered(monkeypatch):
    """The answers that came from workers. Without it, a test would pass if all were played here."""
    answers, map_unordered = [], WorkerPool.map_unordered

    def recorded(*arguments):
        for number, answer in map_unordered(*arguments):
            answers.append(answer)
            yield number, answer

    monkeypatch.setattr(WorkerPool, "map_unordered", recorded)
    return answers
