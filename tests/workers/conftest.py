import pytest

from sparring.distributed.crew import Crew


@pytest.fixture
def answered(monkeypatch):
    """The answers that came from workers. Without it, a test would pass if all were played here."""
    answers, work = [], Crew.work

    def overheard(*arguments):
        for number, answer in work(*arguments):
            answers.append(answer)
            yield number, answer

    monkeypatch.setattr(Crew, "work", overheard)
    return answers
